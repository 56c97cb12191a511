"""The memory detector's model: its settings, how it is fitted, and how it is stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import msgspec
import numpy as np

from hwmon.classifiers.memory import training
from hwmon.classifiers.memory.baseline import Baseline, from_model, to_model
from hwmon.classifiers.memory.facets import Channel
from hwmon.classifiers.memory.judgement import FEWEST_SAMPLES
from hwmon.classifiers.memory.scorer import Resume, Scorer
from hwmon.classifiers.memory.supervised import Learned
from hwmon.classifiers.memory.training import Baselines, Run
from hwmon.classifiers.modelfile import Model
from hwmon.collectors.schema import Trace
from hwmon.errors import InputError, UsageError

_CLASSIFIER = "classifier."


class Settings(msgspec.Struct, frozen=True):
    false_alerts_per_day: Annotated[float, msgspec.Meta(ge=1e-9, le=1e6)] = 0.1
    channels: str = "all"  # or those to weigh, with commas between
    # For training with malicious runs:
    algorithm: str = "decision-tree"
    select: Annotated[int, msgspec.Meta(ge=0)] = 0  # keep only this many features, the best by F-score
    trees: Annotated[int, msgspec.Meta(ge=1)] = 50
    depth: Annotated[int, msgspec.Meta(ge=0)] = 0
    min_leaf: Annotated[int, msgspec.Meta(ge=1)] = 20
    seed: Annotated[int, msgspec.Meta(ge=0)] = 0

    def __post_init__(self) -> None:
        self.chosen_channels()

    def chosen_channels(self) -> list[Channel]:
        names = [name.strip().upper() for name in self.channels.split(",")]
        if names == ["ALL"]:
            return list(Channel)
        if not set(names) <= set(Channel.__members__):
            raise ValueError(f"channels are 'all', or some of: {', '.join(Channel.__members__).lower()}")
        return [Channel[name] for name in names]


@dataclass
class MemoryModel:
    baselines: Baselines
    settings: Settings
    classifier: Learned | None = None
    resume: Resume | None = None  # in the model of an alert's bundle

    @classmethod
    def of(cls, model: Model) -> MemoryModel:
        baselines = {training.program_of(baseline): baseline for baseline in from_model(model)}
        try:
            settings = msgspec.convert(model.meta.get("settings", {}), Settings)
            resume = msgspec.convert(model.meta.get("resume"), Resume | None)
        except msgspec.ValidationError as error:
            raise InputError(f"{model.name}: its settings are damaged: {error}") from error
        arrays = {
            k.removeprefix(_CLASSIFIER): v for k, v in model.arrays.items() if k.startswith(_CLASSIFIER)
        }
        return cls(baselines, settings, Learned(arrays, model.name) if arrays else None, resume)

    def scorer(self, trace: Trace) -> Scorer:
        return training.scorer_for(
            trace,
            self.baselines,
            false_alerts_per_day=self.settings.false_alerts_per_day,
            channels=self.settings.chosen_channels(),
            classifier=self.classifier,
            resume=self.resume,
        )


def fit(
    benign: Sequence[Run], malicious: Sequence[Run], settings: Settings, start: Model | None = None
) -> Model:
    """Reads each benign run twice, or three times if there are malicious ones."""
    if not benign:
        raise InputError("the memory detector needs benign runs to learn from")
    earlier = MemoryModel.of(start) if start else MemoryModel({}, settings)
    learned = [training.learn_run(run()) for run in benign]
    baselines = training.combine([earlier.baselines, *learned])
    if not any(baseline.samples for baseline in baselines.values()):
        raise InputError("the benign runs hold no samples of any known program", "Record longer runs.")
    others = training.left_out([*learned, earlier.baselines])[:-1]
    classifier = earlier.classifier
    if malicious:
        # A benign run is seen against a baseline that lacks it, as any new run will be.
        runs = [(run, {**baselines, **other}) for run, other in zip(benign, others, strict=True)]
        runs += [(run, baselines) for run in malicious]
        features = [training.histograms_of(run(), known, settings.seed) for run, known in runs]
        labels = np.repeat(np.arange(len(runs)) >= len(benign), list(map(len, features)))
        shape = {name: getattr(settings, name) for name in ("select", "trees", "depth", "min_leaf")}
        classifier = Learned.fit(settings.algorithm, np.concatenate(features), labels, settings.seed, **shape)
    elif settings.algorithm != Settings().algorithm:
        raise UsageError(
            f"{settings.algorithm} needs malicious runs too", "Add --malicious, or drop --algorithm."
        )
    epochs = [
        training.epochs_of(run(), other, classifier)
        for run, other in zip(benign, others, strict=True)
        if other
    ]
    for program, baseline in baselines.items():
        if unseen := [run[program] for run in epochs if program in run]:
            baselines[program] = baseline.with_about(
                calibration=baseline.about.calibration | training.calibrate(unseen)
            )
    ranked = sorted(baselines.values(), key=lambda baseline: -baseline.samples)
    model = to_model(ranked, settings=msgspec.to_builtins(settings), report=list(map(describe, ranked)))
    if classifier:
        model.arrays |= {_CLASSIFIER + name: array for name, array in classifier.arrays.items()}
    return model


def describe(baseline: Baseline) -> str:
    about = baseline.about
    runs = f"{about.runs} run{'s' * (about.runs != 1)}"
    text = f"{about.program.path}: {runs}, {baseline.samples:,} samples in {baseline.functions:,} functions"
    if baseline.samples < FEWEST_SAMPLES:
        return f"{text}; too few to call a run benign"
    text += f"; covers about {baseline.covered:.1%} of a new run's samples"
    return text if about.calibration.highs else f"{text}; not calibrated, which takes a second run"
