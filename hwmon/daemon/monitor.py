"""One turn of the daemon's work: read events, judge them, raise alerts, learn, and hold the budget."""

import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from hwmon.alerts.alerter import Alerter
from hwmon.board import Board
from hwmon.classifiers.memory import level_two
from hwmon.classifiers.memory.baseline import to_model
from hwmon.classifiers.memory.facets import FIRST_WEIGHED
from hwmon.classifiers.memory.judgement import Judgement
from hwmon.classifiers.memory.level_two import SUSPICION
from hwmon.classifiers.memory.model import Settings
from hwmon.classifiers.memory.scorer import Scorer, Step
from hwmon.classifiers.modelfile import Model
from hwmon.collectors import procfs
from hwmon.collectors.excerpts import excerpt
from hwmon.collectors.live import LiveCollector
from hwmon.collectors.schema import Events, new_events
from hwmon.daemon import bundles
from hwmon.daemon.config import Config
from hwmon.daemon.drift import Drift
from hwmon.daemon.governor import Governor
from hwmon.daemon.learning import Learner, activity
from hwmon.daemon.profile import QUIET, Entry
from hwmon.daemon.profiles import Profiles
from hwmon.daemon.programs import Progress
from hwmon.daemon.tracking import Tracked, Tracking
from hwmon.opinions.models import Adviser
from hwmon.opinions.panel import Panel

_REARM_SECONDS = 600.0
_MOST_WAITING_WRITES = 64
_BUNDLES_PER_TURN = 8
_MOST_ENDED = 256


class Monitor:
    """It lives as long as the collector's catalog does."""

    def __init__(
        self,
        collector: LiveCollector,
        profiles: Profiles,
        governor: Governor,
        alerter: Alerter,
        config: Config,
        model: Model | None,
        advisers: Sequence[Adviser] = (),
    ) -> None:
        self.collector, self.profiles, self.governor, self.alerter = collector, profiles, governor, alerter
        self._tainted: dict[int, int] = {}  # from the monitor before: pids, and when they were in use
        self._model, trained = model, profiles.model
        self.tracking = Tracking(collector, profiles, config)
        self.scorer = Scorer(
            collector.catalog,
            self.tracking.baseline_of,
            channels=(trained.settings if trained else Settings()).chosen_channels(),
            classifier=trained.classifier if trained else None,
        )
        self.scorer.review = self.tracking.review
        self.board = Board(self.scorer)
        self._panel = Panel(advisers, collector.trace.header, self.scorer, live=True) if advisers else None
        self._ending: list[Tracked] = []  # they have ended, and wait for second opinions
        self.ended_bundles: dict[int, Path] = {}  # by image
        self._learner = Learner(collector, profiles, self.tracking.images, config.learning)
        self._recent = bundles.Recent(config.state.bundle_seconds)
        self._drift = Drift(profiles, self.tracking.images)
        self._starting: list[Tracked] = []
        self._lost, self._last_loss = collector.lost, -9
        self.configure(config)

    def configure(self, config: Config) -> None:
        self._config, self._learner.settings = config, config.learning
        self._recent.seconds = config.state.bundle_seconds
        self.scorer.nats = level_two.threshold(config.detection.false_alerts_per_day)
        self.tracking.configure(config)
        self.scorer.forget([number for number in self.tracking.excluded if number in self.scorer.watches])
        self.governor.forget(self.tracking.excluded)

    def take_over(self, before: Monitor) -> None:
        running = before.tracking.running()
        known = {**before._tainted, **{each.image.pid: each.image.time for each in running if each.tainted}}
        self._tainted = {pid: since for pid, since in known.items() if procfs.is_same_process(pid, since)}

    def turn(self, last: bool = False) -> Events:
        scorer, tracking = self.scorer, self.tracking
        everything = events = self.collector.read(last)
        lost, self._lost = self.collector.lost - self._lost, self.collector.lost
        self._last_loss = self._recent.batches if lost else self._last_loss
        begun, ended = tracking.take(events, bool(lost))
        for tracked in begun:
            self._welcome(tracked)
        self.follow_profiles()
        if tracking.excluded:
            events = events.select(~np.isin(events.image, list(tracking.excluded)))
        self._recent.add(events, scorer)
        step = scorer.feed(events)
        self.follow_profiles()  # an updated library must not raise an alert
        over = self._consult(step, ended)
        self._raise([number for number in step.raised if self._is_credible(tracking.images[number])])
        self._recent.end([tracked.number for tracked in over])
        for tracked in over:
            if tracked.bundles and (entry := self.activity_of(tracked)):
                self.profiles.store.later(partial(bundles.update_activity, tracked.bundles, entry))
                self.ended_bundles[tracked.number] = tracked.bundles[-1]
        for number in list(self.ended_bundles)[:-_MOST_ENDED]:
            del self.ended_bundles[number]
        self.board.retire(number for number in step.ended if tracking.images[number].alerted)
        self.governor.forget(tracked.number for tracked in ended)
        flagged = step.epochs["slot"][step.evidence[:, :FIRST_WEIGHED].any(axis=1)].tolist()
        slots = dict.fromkeys([*flagged, *step.hinted])
        noted = [watch.image for watch in map(scorer.watch_in, slots) if watch]
        scorer.forget(step.ended)
        suspects, noted = (
            [number for number in numbers if not tracking.images[number].ended]
            for numbers in (scorer.above(SUSPICION), noted)
        )
        self.governor.update(everything, suspects, noted, lost)
        self._end_graces()
        self.learn()
        return everything

    def learn(self, last: bool = False) -> None:
        for events, ended in self._recent.take_old(last):
            if last:  # all the seconds by which learning lags, at once
                self.collector.empty_rings()
            self._drift.weigh(events, self.scorer.histograms.function_keys, self._config.learning.min_samples)
            self._learner.feed(events, ended)
            self.tracking.drop(ended)
            self.follow_profiles()
        if last:
            self.collector.empty_rings()
            self._learner.feed(new_events(0), [], last)
            self.collector.empty_rings()

    def follow_profiles(self) -> None:
        """Bring the running images into line with the profiles that have changed."""
        profiles, scorer = self.profiles, self.scorer
        if not (profiles.replaced or profiles.extended):
            return
        replaced, extended = profiles.replaced, profiles.extended - profiles.replaced
        profiles.replaced, profiles.extended = set(), set()
        affected = [tracked for tracked in self.tracking.images.values() if tracked.profile in replaced]
        for tracked in affected:
            if tracked.profile and profiles.by_program.get(tracked.profile.program) is not tracked.profile:
                tracked.profile = None
                if not tracked.ended:
                    self.tracking.assign(tracked)
        self.pardon([tracked for tracked in affected if tracked.profile in profiles.pardoned])
        profiles.pardoned.clear()
        # An alert stands until someone accepts it.
        self.restart([t for t in affected if t.number in scorer.watches and not t.alerted])
        calm: dict = {profile: [] for profile in extended if profile.progress.state.guards}
        for number, watch in scorer.watches.items() if calm else ():
            profile = self.tracking.images[number].profile
            if profile in calm and watch.baseline and scorer.tests["level"][watch.slot] < QUIET / 2:
                calm[profile].append(number)
        for profile, numbers in calm.items():
            if numbers:
                scorer.rebase(numbers, profile.baseline)

    def pardon(self, images: list[Tracked]) -> None:
        running = [tracked for tracked in images if tracked.number in self.scorer.watches]
        for tracked in running:
            tracked.tainted, tracked.alerted, tracked.bundles = False, 0, ()
        self.restart(running)

    def restart(self, images: list[Tracked]) -> None:
        self.scorer.restart([tracked.number for tracked in images])
        for tracked in images:
            tracked.first_batch = self._recent.batches

    def activity_of(self, tracked: Tracked) -> Entry | None:
        if not (tracked.profile and tracked.number in self.scorer.watches):
            return None
        run = activity(self.scorer, [tracked.number], tracked.profile, self.collector.coverage)
        return tracked.profile.program, Progress(), run

    def tidy(self) -> None:
        """Let a process that has long been calm raise a new alert, and forget old coverage."""
        now, catalog = time.monotonic(), self.collector.catalog
        for tracked in self.tracking.running():
            is_old = tracked.alerted and now - tracked.alerted > _REARM_SECONDS
            if (
                is_old
                and tracked.number in self.scorer.watches
                and self.scorer.rearm(tracked.number, SUSPICION)
            ):
                tracked.alerted = 0
        oldest = time.monotonic_ns() - int(2e9 * self._recent.seconds)
        before = {part.image: part for part in catalog.coverage if part.time < oldest}
        in_force = [part for image, part in before.items() if image in catalog.images]
        catalog.coverage[:] = [*in_force, *(part for part in catalog.coverage if part.time >= oldest)]

    def _welcome(self, tracked: Tracked) -> None:
        if tracked.image.attached and (since := self._tainted.pop(tracked.image.pid, 0)):
            tracked.tainted = procfs.is_same_process(tracked.image.pid, since) or tracked.ended
        if tracked.starting:
            self._starting.append(tracked)
        if not (tracked.ended or tracked.excluded) and self.tracking.is_32_bit(tracked):
            self.governor.add_32_bit(tracked.number)

    def _end_graces(self) -> None:
        over = [tracked for tracked in self._starting if tracked.grace <= self.collector.seen_until]
        for tracked in over:
            tracked.starting = False
        self._starting = [tracked for tracked in self._starting if tracked.starting]
        self.restart([t for t in over if t.number in self.scorer.watches and not t.alerted])

    def _consult(self, step: Step, ended: list[Tracked]) -> list[Tracked]:
        """Returns the images that have ended, and on which no second opinion is still to come."""
        if not self._panel:
            return ended
        self._panel.consult(step, self.collector.seen_until)
        ended, held = self._ending + ended, self._panel.held
        self._ending = [tracked for tracked in ended if tracked.number in held]
        return [tracked for tracked in ended if tracked.number not in held]

    def _is_credible(self, tracked: Tracked) -> bool:
        scorer, watch = self.scorer, self.scorer.watches[tracked.number]
        if scorer.tests["peak"][watch.slot] < 1:  # it has started afresh since
            return False
        if watch.baseline and self._recent.batches - self._last_loss <= 2 and not self._is_running(tracked):
            tracked.tainted = True  # the record of an exec may be lost, and this be another program's work
            return False
        if not watch.baseline and tracked.profile and tracked.profile.progress.accepted:
            cells = scorer.cells_of([tracked.number])
            if np.isin(cells["key"][cells["flagged"] > 0], tracked.profile.baseline.rows["key"]).all():
                self.restart([tracked])
                return False
        return True

    def _is_running(self, tracked: Tracked) -> bool:
        with suppress(OSError):
            path = str(Path(f"/proc/{tracked.image.pid}/exe").readlink()).removesuffix(" (deleted)")
            return not tracked.ended and path == self.collector.catalog.modules[tracked.image.module].path
        return False

    def _raise(self, numbers: list[int]) -> None:
        bundled = 0
        for judgement in self.scorer.judge(numbers) if numbers else ():
            tracked = self.tracking.images[judgement.image]
            tracked.alerted = time.monotonic()
            self.tracking.taint(tracked)
            profile, owner = tracked.profile, tracked.owner
            identity, model_id, bundle = profile.id if profile else "", "", None
            if not self.alerter.is_repeat(judgement, identity):
                model = self._model_for(tracked)
                model_id = model.id if self.scorer.watches[tracked.number].baseline else ""
                if bundled < _BUNDLES_PER_TURN and self.profiles.store.backlog < _MOST_WAITING_WRITES:
                    bundle, bundled = self._save_bundle(tracked, judgement, model), bundled + 1
            self.alerter.alert(
                judgement,
                since=tracked.image.time,
                model_id=(profile and profile.progress.model_id) or model_id,
                build_id=self.collector.catalog.modules[tracked.image.module].build_id,
                baseline=identity,
                bundle=bundle,
                **(
                    {"uid": owner.uid, "unit": owner.unit, "container": owner.container.image}
                    if owner
                    else {}
                ),
            )

    def _model_for(self, tracked: Tracked) -> Model:
        """All that judged an image, as `replay` takes it."""
        baseline, trained = self.scorer.watches[tracked.number].baseline, self.profiles.model
        settings = msgspec.structs.replace(
            trained.settings if trained else Settings(),
            false_alerts_per_day=self._config.detection.false_alerts_per_day,
        )
        model = to_model([baseline] if baseline else [], settings=msgspec.to_builtins(settings))
        model.arrays = {**(self._model.arrays if self._model else {}), **model.arrays}  # its classifier
        return model

    def _save_bundle(self, tracked: Tracked, judgement: Judgement, model: Model) -> Path:
        store, collector = self.profiles.store, self.collector
        events, resume = self._recent.of(tracked, self.scorer)
        trace = excerpt(events, tracked.number, collector.trace.header, collector.catalog)
        model = Model(model.detector, {**model.meta, "resume": msgspec.to_builtins(resume)}, model.arrays)
        identity = tracked.profile.id if tracked.profile else "unprofiled"
        folder = store.bundles / f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}-{identity}-{judgement.pid}"
        tracked.bundles = (*tracked.bundles[-3:], folder)
        store.later(bundles.Bundle(folder, trace, model, self.activity_of(tracked), tracked).write)
        store.later(store.trim)
        return folder
