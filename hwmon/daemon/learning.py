"""Learns programs round by round, from events that are old enough to be known as unflagged.

Each round is first judged against the baseline so far, without alerts. That shows when the baseline is
stable, and calibrates level two on activity that the baseline had not seen.
"""

import math
import time
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from hwmon.classifiers.memory.baseline import Baseline, Calibration, learn, merge
from hwmon.classifiers.memory.facets import FIRST_WEIGHED
from hwmon.classifiers.memory.level_two import BLOCK_SAMPLES
from hwmon.classifiers.memory.scorer import Scorer
from hwmon.collectors.live import LiveCollector
from hwmon.collectors.schema import Coverage, Events
from hwmon.daemon.config import Learning
from hwmon.daemon.profile import QUIET, Profile
from hwmon.daemon.profiles import Profiles
from hwmon.daemon.programs import State
from hwmon.daemon.tracking import Tracked

_ROUNDS_PER_AGE = 8  # a round lasts this share of the baseline's age, so learning costs ever less
_LONGEST_ROUND = 600.0
_SAMPLES_PER_ROUND = 1 / 6  # of min_samples; a round with fewer goes on for up to _PATIENCE times as long
_PATIENCE = 4
_FOREVER = 2**63 - 1


@dataclass
class _Round:
    began: float
    generation: int
    coverage: Coverage
    images: set[int] = field(default_factory=set)  # those in the scorer
    run: Baseline | None = None  # of those that have left it
    trial: Calibration | None = None
    peak: float = 0
    has_start: bool = False


def activity(scorer: Scorer, images: list[int], profile: Profile, coverage: Coverage) -> Baseline:
    """What the images have done, as a baseline of one run."""
    catalog = scorer.histograms.catalog
    executable = catalog.modules[catalog.images[images[0]].module]
    return learn(scorer.histograms, scorer.cells_of(images), profile.program.source, executable, coverage)


class Learner:
    def __init__(
        self, collector: LiveCollector, profiles: Profiles, images: dict[int, Tracked], settings: Learning
    ) -> None:
        self.settings = settings
        self._collector, self._profiles, self._images = collector, profiles, images
        self._scorer = Scorer(collector.catalog, self._enrol)
        self._rounds: dict[Profile, _Round] = {}
        self._pupils: dict[int, Profile] = {}  # the images in the scorer
        self._fed_from = 0

    def feed(self, events: Events, exits: list[int], last: bool = False) -> None:
        self._fed_from = int(events.time[0]) if events.size else 0
        for profile, own in list(self._rounds.items()):
            if own.generation != profile.generation or profile.program not in self._profiles.by_program:
                self.discard(profile)
        self._release([number for number in self._pupils if not self._until(number)])
        numbers, inverse = np.unique(events.image, return_inverse=True)
        until = np.array([self._until(number) for number in numbers.tolist()], np.uint64)
        if (chosen := events.time < until[inverse]).any():
            self._scorer.feed(events if chosen.all() else events.select(chosen))
        ended = defaultdict(list)
        for number in exits:
            if number in self._pupils:
                ended[self._pupils[number]].append(number)
        due = [profile for profile, own in self._rounds.items() if last or self._is_due(profile, own)]
        leaving = {**ended, **{profile: list(self._rounds[profile].images) for profile in due}}
        for profile, images in leaving.items():
            self._harvest(profile, images)
        self._release([number for images in leaving.values() for number in images])
        for profile in due:
            self._close(profile, self._rounds.pop(profile))

    def discard(self, profile: Profile) -> None:
        if profile in self._rounds:
            self._release(list(self._rounds[profile].images))
            del self._rounds[profile]

    def _until(self, number: int) -> int:
        """The time up to which an image's events may be learned."""
        tracked = self._images.get(number)
        if not tracked or tracked.tainted or not (profile := tracked.profile):
            return 0
        if self._pupils.get(number, profile) is not profile:
            return 0
        return _FOREVER if profile.learns else tracked.grace * (profile.progress.state == State.MONITORING)

    def _enrol(self, number: int) -> Baseline | None:
        tracked = self._images[number]
        assert tracked.profile
        profile = self._pupils[number] = tracked.profile
        if profile not in self._rounds:
            self._rounds[profile] = _Round(time.monotonic(), profile.generation, self._collector.coverage)
        self._rounds[profile].images.add(number)
        unseen_start = tracked.grace > self._fed_from
        return profile.baseline if profile.progress.rounds and not unseen_start else None

    def _release(self, numbers: list[int]) -> None:
        self._scorer.forget(numbers)
        for number in numbers:
            self._rounds[self._pupils.pop(number)].images.remove(number)

    def _is_due(self, profile: Profile, own: _Round) -> bool:
        age = max(time.time() - profile.progress.since, self.settings.min_seconds) * profile.learns
        length, lasted = min(age / _ROUNDS_PER_AGE, _LONGEST_ROUND), time.monotonic() - own.began
        if lasted < length or lasted >= _PATIENCE * length:
            return lasted >= length
        slots = [self._scorer.watches[number].slot for number in own.images]
        samples = int(self._scorer.tallies["samples"][slots].sum()) + (own.run.samples if own.run else 0)
        return samples >= _SAMPLES_PER_ROUND * self.settings.min_samples

    def _harvest(self, profile: Profile, numbers: list[int]) -> None:
        own, scorer = self._rounds[profile], self._scorer
        if profile.progress.state.guards:  # what comes near an alert must not become normal by degrees
            numbers = [n for n in numbers if scorer.tests["peak"][scorer.watches[n].slot] < QUIET]
        if not numbers:
            return
        if tried := [scorer.watches[n].slot for n in numbers if scorer.watches[n].baseline]:
            trial = _calibration(
                scorer.tests[tried], int(scorer.tallies["samples"][tried].sum()), scorer.nats
            )
            own.trial = trial | (own.trial or Calibration())
            own.peak = max(own.peak, float(scorer.tests["peak"][tried].max()))
        images = [self._images[number].image for number in numbers]
        own.has_start |= any(not image.attached and not image.forked for image in images)
        run = activity(scorer, numbers, profile, _common(own.coverage, self._collector.coverage))
        own.run = merge([own.run, run], same_run=True) if own.run else run

    def _close(self, profile: Profile, own: _Round) -> None:
        if not (own.run and len(own.run.rows)):
            return
        before = profile.progress.state
        profile.progress.has_start |= own.has_start
        profile.add_round(own.run, own.trial, own.peak, self.settings)
        if profile.progress.state != before:
            profile.save()
            self._profiles.replaced.add(profile)
            message = f"is now monitored, after {profile.progress.samples:,} samples"
            self._profiles.tell(profile, "monitoring", message)
        elif before.guards:
            self._profiles.extended.add(profile)


def _calibration(tests: NDArray, samples: int, nats: float) -> Calibration:
    """In theory the highest of n blocks has ln(n) nats. A channel is lowered by its excess over that."""
    peaks = ((tests["parts"] * nats + tests["offset"]) * (tests["parts"] > 0)).max(axis=0)
    offsets = np.maximum(peaks - math.log(samples / BLOCK_SAMPLES + 1), 0)
    offsets[FIRST_WEIGHED:] = 0  # their allowance is in nats already
    return Calibration(tuple(tests["highs"].max(axis=0).tolist()), tuple(offsets.tolist()))


def _common(first: Coverage, last: Coverage) -> Coverage:
    """What was recorded all through a round, though the governor may have stepped in."""
    names = tuple(name for name in first.syscalls if name in last.syscalls)
    return Coverage(
        period=last.period, faults=first.faults and last.faults, kernel=last.kernel, syscalls=names
    )
