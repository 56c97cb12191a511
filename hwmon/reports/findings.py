"""Reads traces once, and keeps what a report shows of them: a bounded amount, however large they are."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from hwmon.board import detail_of
from hwmon.classifiers.memory.counting import NO_SLOT
from hwmon.classifiers.memory.judgement import Judgement
from hwmon.classifiers.memory.model import MemoryModel
from hwmon.classifiers.verdict import Verdict
from hwmon.collectors.schema import Header, Kind, Trace
from hwmon.opinions.models import Adviser
from hwmon.overview import Detail
from hwmon.pipeline import steps
from hwmon.reports.timelines import Timeline, Timelines

MOST_DETAILED, MOST_LISTED = 12, 500


@dataclass
class Recording:
    name: str
    header: Header
    notes: list[str]
    kinds: dict[str, int] = field(default_factory=dict)
    model_id: str = ""


@dataclass
class Finding:
    judgement: Judgement
    recording: Recording
    detail: Detail | None = None
    timeline: Timeline | None = None

    @property
    def rank(self) -> tuple[float, int]:
        """The flagged come first, by score; then the busiest."""
        judged = self.judgement
        return -judged.score * judged.verdict.flagged, -judged.samples


@dataclass
class Findings:
    listed: list[Finding] = field(default_factory=list)  # in order of rank; the first ones have details
    verdicts: Counter[Verdict] = field(default_factory=Counter)
    recordings: list[Recording] = field(default_factory=list)

    def add(self, other: Findings) -> None:
        self.verdicts += other.verdicts
        self.recordings += other.recordings
        self.rank(other.listed)

    def rank(self, new: list[Finding]) -> None:
        self.listed = sorted(self.listed + new, key=lambda finding: finding.rank)[:MOST_LISTED]
        for finding in self.listed[MOST_DETAILED:]:
            finding.detail = finding.timeline = None


def investigate(
    trace: Trace, model: MemoryModel, pids: frozenset[int] = frozenset(), advisers: Sequence[Adviser] = ()
) -> Findings:
    """With `pids`, all other processes are left out."""
    scorer, timelines = model.scorer(trace), Timelines()
    recording = Recording(trace.name, trace.header, trace.notes)
    found = Findings(recordings=[recording])

    def is_wanted(image: int) -> bool:
        return not pids or trace.catalog.images[image].pid in pids

    for step in steps(trace, scorer, advisers):
        if (events := step.events).size:
            slots = scorer.histograms.slots_of(events)[0]
            if pids:
                slots[~np.isin(events.image, list(filter(is_wanted, scorer.watches)))] = NO_SLOT
            timelines.count(events, slots)
            timelines.add_levels(step.epochs, np.einsum("ec,c->e", step.evidence, scorer.weights))
        if not step.ended:
            continue
        judgements = scorer.judge(list(filter(is_wanted, step.ended)))
        found.verdicts.update(judgement.verdict for judgement in judgements)
        found.rank([Finding(judgement, recording) for judgement in judgements])
        for finding in found.listed[:MOST_DETAILED]:
            if not finding.detail:
                finding.detail = detail_of(scorer, finding.judgement.image)
                finding.timeline = timelines.of(scorer.watches[finding.judgement.image].slot)
        timelines.forget([scorer.watches[image].slot for image in step.ended])
    recording.kinds = {kind.name.lower(): int(timelines.kinds[kind]) for kind in Kind}
    return found
