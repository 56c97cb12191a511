"""Runs batches of events through the histograms and both levels, and keeps a verdict on each image."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from hwmon.classifiers.memory import level_one, level_two, supervised
from hwmon.classifiers.memory.baseline import About, Baseline
from hwmon.classifiers.memory.calls import call_table
from hwmon.classifiers.memory.expected import Expected, Standing, is_runtimes_copy, standing_of
from hwmon.classifiers.memory.facets import CHANNELS, Channel
from hwmon.classifiers.memory.histograms import Histograms, grown
from hwmon.classifiers.memory.judgement import WORTH_NAMING, Judgement, Watch, judge
from hwmon.classifiers.memory.level_one import FINDING
from hwmon.classifiers.memory.supervised import Learned
from hwmon.classifiers.verdict import Opinion
from hwmon.collectors.schema import Catalog, Events, Kind, Module

_NO_BASELINE = Baseline(About("", Module("")))
_STEPS = (1, level_two.MALICIOUS)


@dataclass
class Step:
    """What one batch led to."""

    events: Events
    ended: list[int]  # images; their state lasts until `forget`
    raised: list[int]  # images that became suspicious or malicious
    epochs: NDArray
    evidence: NDArray[np.float64]  # of each epoch, by channel, in thresholds
    features: NDArray[np.float32] | None = None  # the supervised classifier's input
    hinted: Sequence[int] = ()  # slots with a share over its bound, if not yet clearly
    is_last: bool = False  # it has no events, and ends all images


_BY_CHANNEL = Annotated[tuple[float, ...], msgspec.Meta(min_length=CHANNELS, max_length=CHANNELS)]


class Resume(msgspec.Struct, frozen=True):
    """Where one image's test stood before a trace of its last seconds begins."""

    pid: int
    started: int  # the image's time
    time: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
    sums: _BY_CHANNEL
    flagged_epochs: _BY_CHANNEL
    standings: dict[str, Standing] = {}  # by a module's identity
    opinions: list[Opinion] = []  # those that it had at the alert


class Scorer:
    """Only event order matters: the same events give the same verdicts, in batches of any size."""

    def __init__(
        self,
        catalog: Catalog,
        baseline_of: Callable[[int], Baseline | None],
        false_alerts_per_day: float = 0.1,
        channels: Collection[Channel] = tuple(Channel),
        classifier: Learned | None = None,
        makes_features: bool = False,
        resume: Resume | None = None,
    ) -> None:
        """`baseline_of` is asked once for each image, by its number."""
        self.histograms = Histograms(catalog)
        self.watches: dict[int, Watch] = {}  # by image
        self.tests, self.tallies = np.zeros(16, level_two.TEST), np.zeros(16, level_two.TALLY)  # by slot
        self.nats = level_two.threshold(false_alerts_per_day)
        # May correct what a module, by its number, is to an image's baseline.
        self.review: Callable[[Watch, int, Standing], Standing] = self._resumed_standing
        self._resume = resume
        self._baseline_of, self._classifier = baseline_of, classifier
        self.weights = np.array([channel in channels for channel in Channel], np.float64)
        self._open_features = np.zeros(0, supervised.OPEN) if classifier or makes_features else None
        self._by_slot: dict[int, Watch] = {}
        self._totals = np.zeros(2, np.int64)

    def feed(self, events: Events) -> Step:
        events = events.frozen()
        slots, new_images = self.histograms.slots_of(events)
        for image in new_images:
            self._begin(image)
        counted = self.histograms.count(events, slots)
        self._set_bounds(counted.new_cells)
        hinted = np.zeros(len(self.tests), np.bool_)
        findings = level_one.flag(self.histograms.cells, counted.excesses, events.function, hinted)
        features = None
        if self._open_features is not None:
            self._open_features = grown(self._open_features, len(self.histograms.cells))
            rows, features = supervised.histograms_of(
                events, counted.code_cells, findings, self._open_features
            )
            findings = self._classify(findings, rows, features, counted.code_cells)
        epochs = level_two.close_epochs(
            events, slots, counted.code_cells, findings, self.tallies, self._totals
        )
        evidence, raised = self._weigh(epochs)
        exits = events.image[events.kind == Kind.EXIT].tolist()
        ended = [image for image in dict.fromkeys(exits) if image in self.watches]
        return Step(events, ended, raised, epochs, evidence, features, np.flatnonzero(hinted).tolist())

    def set_opinions(self, image: int, opinions: list[Opinion], highest: NDArray[np.float64]) -> bool:
        """Add other detectors' evidence, also to the `highest` evidence that the image had without theirs.

        Returns whether that raised its verdict.
        """
        watch = self.watches[image]
        self.withdraw_opinions(image)
        watch.opinions, watch.suspected, test = opinions, True, self.tests[watch.slot]
        most = test["most"][Channel.OPINION] * self.nats
        test["sums"][Channel.OPINION] = min(sum(max(each.nats, 0) for each in opinions), most)
        parts, before = highest.copy(), float(test["peak"])
        parts[Channel.OPINION] = self._opinions_part(test)
        test["level"] += parts[Channel.OPINION]
        if parts.sum() > before:
            test["peak"], test["parts"] = parts.sum(), parts
        if before < 1 <= test["peak"]:
            test["alert_time"], test["alert_cpu"] = test["time"], self.tallies[watch.slot]["open"]["cpu"]
        return any(before < step <= test["peak"] for step in _STEPS)

    def withdraw_opinions(self, image: int) -> None:
        watch = self.watches[image]
        test = self.tests[watch.slot]
        test["level"] = max(test["level"] - self._opinions_part(test), 0)
        test["sums"][Channel.OPINION], watch.suspected = 0, False

    def _opinions_part(self, test: np.void) -> float:
        return float(test["sums"][Channel.OPINION] / self.nats * self.weights[Channel.OPINION])

    def judge(self, images: list[int]) -> list[Judgement]:
        """The verdicts so far."""
        watches = [self.watches[image] for image in images]
        noted = [watch.slot for watch in watches if self.tests["peak"][watch.slot] >= WORTH_NAMING]
        rows = self.histograms.flagged_cells(noted) if noted else {}
        return [
            judge(
                watch, self.tests[watch.slot], self.tallies[watch.slot], self.histograms, rows.get(watch.slot)
            )
            for watch in watches
        ]

    def cells_of(self, images: list[int]) -> NDArray:
        """A copy of the images' cells, as `baseline.learn` takes them."""
        used = self.histograms.used
        return used[np.isin(used["slot"], [self.watches[image].slot for image in images])]

    def restart(self, images: list[int]) -> None:
        """Judge images afresh from here on: with empty histograms, and asking anew for their baselines."""
        if images:
            self.forget(images)
            self.histograms.admit(images)
        for image in images:
            self._begin(image)

    def rebase(self, images: list[int], baseline: Baseline) -> None:
        """Judge images against a baseline that has grown, and keep their histograms and evidence."""
        fresh, slots = level_two.new_test(baseline.about.calibration), []
        for image in images:
            watch = self.watches[image]
            watch.baseline, watch.standings = baseline, {}
            slots.append(watch.slot)
        for column in ("rise", "fall", "allowed", "offset"):
            self.tests[column][slots] = fresh[column]
        self._set_bounds(np.flatnonzero(np.isin(self.histograms.used["slot"], slots)))

    def rearm(self, image: int, calm: float) -> bool:
        """Clear an image's verdict if its evidence has fallen under `calm`, so that it can be raised anew."""
        test = self.tests[self.watches[image].slot]
        if test["level"] < calm:
            test["peak"], test["parts"] = test["level"], 0
        return bool(test["level"] < calm)

    def above(self, level: float) -> list[int]:
        """The images whose evidence now passes `level`, in thresholds. The worst comes first."""
        slots = np.flatnonzero(self.tests["level"] > level)
        return [self.image_in(slot) for slot in slots[np.argsort(-self.tests["level"][slots])].tolist()]

    def evidence(self) -> dict[int, np.void]:
        """A copy of the test of each image that has any evidence."""
        slots = np.flatnonzero(self.tests["sums"].any(axis=1))
        return dict(zip(map(self.image_in, slots.tolist()), self.tests[slots], strict=True))

    def watch_in(self, slot: int) -> Watch | None:
        return self._by_slot.get(slot)

    def image_in(self, slot: int) -> int:
        return self._by_slot[slot].image

    def forget(self, images: list[int]) -> None:
        if not images:
            return
        slots = [self.watches.pop(image).slot for image in images]
        for slot in slots:
            del self._by_slot[slot]
        self.tests["level"][slots] = self.tests["sums"][slots] = 0
        kept = self.histograms.forget(images)
        if kept is not None and self._open_features is not None:
            self._open_features = self._open_features[kept]

    def _begin(self, image: int) -> None:
        slot, baseline = self.histograms.slots[image], self._baseline_of(image)
        self.watches[image] = self._by_slot[slot] = Watch(image, slot, baseline)
        self.tests, self.tallies = grown(self.tests, slot + 1), grown(self.tallies, slot + 1)
        self.tests[slot] = level_two.new_test((baseline or _NO_BASELINE).about.calibration)
        self.tallies[slot] = 0
        if resume := self._resume_of(image):
            for column in ("time", "sums", "flagged_epochs"):
                self.tests[column][slot] = getattr(resume, column)
            self.set_opinions(image, resume.opinions, np.zeros(CHANNELS))

    def _resume_of(self, image: int) -> Resume | None:
        own, resume = self.histograms.catalog.images[image], self._resume
        return resume if resume and (resume.pid, resume.started) == (own.pid, own.time) else None

    def _resumed_standing(self, watch: Watch, module: int, standing: Standing) -> Standing:
        if resume := self._resume and self._resume_of(watch.image):
            return resume.standings.get(self.histograms.catalog.modules[module].identity, standing)
        return standing

    def _is_runtimes_copy(self, watch: Watch, module: int) -> bool:
        catalog = self.histograms.catalog
        return is_runtimes_copy(catalog.modules[module], catalog.images[watch.image], catalog)

    def _set_bounds(self, numbers: NDArray[np.int64]) -> None:
        if not len(numbers):
            return
        histograms = self.histograms
        cells, modules = histograms.cells, histograms.catalog.modules
        pairs, inverse = level_one.modules_involved(cells, numbers, histograms.function_modules)
        standings, group_of_pair = bytearray(), []
        baselines: defaultdict[Baseline, int] = defaultdict(lambda: len(baselines))
        # Many images of a batch have the same modules and baseline.
        usual = cache(lambda module, baseline: standing_of(modules[module], baseline))
        for pair in pairs.tolist():
            watch, module = self._by_slot[pair >> 32], pair & 0xFFFFFFFF
            baseline = watch.baseline or _NO_BASELINE
            group_of_pair.append(baselines[baseline])
            if module and module not in watch.standings:
                standing = usual(module, baseline)
                if standing == Standing.MEMFD and self._is_runtimes_copy(watch, module):
                    standing = Standing.INSTALLED
                watch.standings[module] = self.review(watch, module, standing)
            standings.append(watch.standings.get(module, Standing.KNOWN))
        owners, targets = np.frombuffer(standings, np.uint8)[inverse]
        keys = histograms.function_keys, histograms.module_keys
        groups = np.array(group_of_pair)[inverse[0]]
        for baseline, group in baselines.items():
            own = groups == group
            level_one.set_bounds(
                cells, numbers[own], owners[own], targets[own], *keys, Expected.of(baseline), call_table()
            )

    def _classify(self, findings: NDArray, rows: NDArray, features: NDArray, code_cells: NDArray) -> NDArray:
        if not (self._classifier and len(rows)):
            return findings
        rows = rows[self._classifier.flags(features)]
        np.add.at(self.histograms.cells["learned"], code_cells[rows], supervised.SAMPLES)
        learned = np.zeros(len(rows), FINDING)
        learned["row"], learned["channel"], learned["amount"] = rows, Channel.LEARNED, supervised.SAMPLES
        return np.insert(findings, np.searchsorted(findings["row"], rows), learned)

    def _weigh(self, epochs: NDArray) -> tuple[NDArray[np.float64], list[int]]:
        if not len(epochs):
            return np.zeros((0, CHANNELS)), []
        before = np.searchsorted(_STEPS, self.tests["peak"], "right")
        evidence = level_two.weigh(epochs, self.tests, self.nats, self.weights)
        raised = np.flatnonzero(np.searchsorted(_STEPS, self.tests["peak"], "right") > before)
        return evidence, [self._by_slot[slot].image for slot in raised.tolist()]
