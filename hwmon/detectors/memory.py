"""The memory detector. An example is one recorded run."""

import copy
import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from hwmon import console
from hwmon.classifiers.memory import model as memory
from hwmon.classifiers.memory.judgement import Judgement
from hwmon.classifiers.memory.training import Run
from hwmon.classifiers.modelfile import Model
from hwmon.classifiers.verdict import Verdict
from hwmon.collectors.formats import open_trace
from hwmon.collectors.inputs import expand
from hwmon.collectors.schema import Trace
from hwmon.detectors.base import Example, Loaded, ReadOptions, Score
from hwmon.errors import HwmonError, InputError
from hwmon.pipeline import judgements


@dataclass(frozen=True)
class Held:
    """A run that can be read only once, kept in memory."""

    trace: Trace

    @classmethod
    def of(cls, trace: Trace) -> Held:
        return cls(Trace(trace.name, trace.header, trace.catalog, list(trace), trace.notes))

    def __call__(self) -> Trace:
        return copy.copy(self.trace)


class MemoryDetector:
    settings = memory.Settings

    def load(self, inputs: Sequence[Path], options: ReadOptions) -> Loaded:
        loaded = Loaded()
        for path in (path for named in inputs for path in self._files(named, loaded.failures)):
            try:
                trace = open_trace(path, options.binary)
                if path.is_file():
                    trace.close()  # its header is sound, and it is opened again for each reading
                    with path.open("rb") as file:
                        fingerprint = hashlib.file_digest(file, "sha256").hexdigest()
                    run: Run = partial(open_trace, path, options.binary)
                else:
                    fingerprint, run = str(path), Held.of(trace)
            except (HwmonError, OSError) as error:
                known = error if isinstance(error, HwmonError) else InputError(f"{path}: {error.strerror}")
                loaded.failures.append(known)
            else:
                loaded.examples.append(Example(run, str(path), fingerprint=fingerprint))
        return loaded

    def _files(self, path: Path, failures: list[HwmonError]) -> Iterable[Path]:
        return [path] if str(path) == "-" else expand([path], failures)

    def fit(
        self, examples: Sequence[Example], settings: memory.Settings, start: Model | None = None
    ) -> Model:
        # A run that is named twice would be left out against itself, and calibrate nothing.
        distinct = {(e.fingerprint or id(e), bool(e.malicious)): e for e in examples}.values()
        traces: dict[str, list[str]] = {}
        with console.progress("Learning", 2 * len(distinct)) as advance:

            def read(example: Example) -> Trace:
                advance(1)
                trace = example.data()
                traces[example.input] = trace.notes
                return trace

            benign, malicious = (
                [partial(read, e) for e in distinct if bool(e.malicious) == bad] for bad in (False, True)
            )
            model = memory.fit(benign, malicious, settings, start)
        for name, notes in traces.items():
            for text in notes:
                console.note(f"{name}: {text}")
        return model

    def score(self, model: Model, examples: Sequence[Example], explain: bool = True) -> list[Score]:
        loaded = memory.MemoryModel.of(model)
        return [score_run(judgements(example.data(), loaded)) for example in examples]


def score_run(images: Iterable[Judgement]) -> Score:
    """A run is as bad as its worst image. It is benign only if most of its samples were in benign images."""
    worst, alerts = None, []
    samples = dict.fromkeys(Verdict, 0)
    for image in images:
        samples[image.verdict] += image.samples
        if image.alert_cpu_seconds is not None:
            alerts.append(image.alert_cpu_seconds)
        if not worst or (image.score, image.samples) > (worst.score, worst.samples):
            worst = image
    if not worst:
        return Score(Verdict.UNDECIDED, 0.0, ["the trace holds no program"])
    verdict = (
        worst.verdict
        if worst.verdict.flagged
        else max(samples, key=lambda v: (samples[v], v == worst.verdict))
    )
    reasons = [f"{function.name}: {function.reason}" for function in worst.functions] or [worst.why] * bool(
        worst.why
    )
    return Score(verdict, worst.score, reasons, min(alerts, default=None))


DETECTOR = MemoryDetector()
