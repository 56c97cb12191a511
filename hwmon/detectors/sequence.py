"""The sequence detector: syscalls and API calls, in the order in which each thread made them."""

from collections.abc import Sequence
from pathlib import Path

from hwmon import console
from hwmon.classifiers.modelfile import Model
from hwmon.classifiers.sequence.scoring import Judgement, Scorer
from hwmon.classifiers.sequence.settings import Settings
from hwmon.classifiers.verdict import Verdict
from hwmon.collectors.calllists import CallReader, files_in
from hwmon.collectors.calls import CallList
from hwmon.detectors.base import Example, Loaded, ReadOptions, Score

MOST_LOST = 0.25  # lost records per recorded call, past which a trace cannot be called benign


class SequenceDetector:
    settings = Settings
    files_in = staticmethod(files_in)

    def load(self, inputs: Sequence[Path], options: ReadOptions) -> Loaded:
        reader = CallReader(options.label)
        examples = [
            Example(found.calls, found.input, found.row, found.malicious, found.fingerprint, found.family)
            for found in reader.read(inputs)
        ]
        return Loaded(examples, reader.failures, reader.notes)

    def fit(self, examples: Sequence[Example], settings: Settings, start: Model | None = None) -> Model:
        from hwmon.classifiers.sequence import learning

        labels = [bool(example.malicious) for example in examples]
        with console.progress("Training", 1) as advance:
            return learning.fit([example.data for example in examples], labels, settings, start, advance)

    def score(self, model: Model, examples: Sequence[Example], explain: bool = True) -> list[Score]:
        lists = [example.data for example in examples]
        return list(map(_allowing_for_gaps, lists, Scorer(model).score(lists, explain), strict=True))


def _allowing_for_gaps(calls: CallList, judged: Judgement) -> Score:
    if calls.sampled and not calls.stretches:
        return Score(Verdict.UNDECIDED, 0.0, ["no part of the trace has every syscall recorded"])
    if calls.lost and judged.verdict == Verdict.BENIGN and calls.lost > MOST_LOST * len(calls):
        return Score(Verdict.UNDECIDED, judged.score, [f"{calls.lost:,} records were lost"])
    if calls.partial:
        return Score(judged.verdict, judged.score, [*judged.reasons, "only part of the run was recorded"])
    return Score(*judged)


DETECTOR = SequenceDetector()
