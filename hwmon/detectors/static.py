"""The static detector: judges executables without running them, and rows of feature tables.

A model has one part for ELF files and one for everything else, where the training data had both.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import repeat
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from hwmon import console
from hwmon.classifiers.modelfile import Model
from hwmon.classifiers.static import learner, nearest
from hwmon.classifiers.static.encoding import Columns
from hwmon.classifiers.static.settings import NEAREST, NETWORK, Settings
from hwmon.classifiers.verdict import Verdict
from hwmon.collectors.features.names import ELF_PREFIX
from hwmon.collectors.features.rows import Frame, Layout, gather
from hwmon.collectors.features.sources import files_in, read_inputs
from hwmon.detectors import static_columns
from hwmon.detectors.base import Example, Loaded, ReadOptions, Score
from hwmon.detectors.static_columns import is_extractable, listing
from hwmon.errors import InputError, UsageError

VERSION = 1


class StaticDetector:
    settings = Settings
    files_in = staticmethod(files_in)

    def __init__(self) -> None:
        self._opened: tuple[Model, list[learner.Learned]] | None = None  # a scan scores many chunks

    def load(self, inputs: Sequence[Path], options: ReadOptions) -> Loaded:
        loaded = Loaded()
        for frame in read_inputs(inputs, options.label, options.jobs, loaded.failures, loaded.notes):
            if options.label == "none":
                frame.malicious = None
            loaded.notes += frame.notes + static_columns.leak_warnings(frame)
            examples = _examples(frame)
            labelled = [example for example in examples if example.malicious is not None]
            if 0 < len(labelled) < len(examples):  # or they would pass for benign
                count = len(examples) - len(labelled)
                loaded.notes.append(
                    f"{frame.input}: left out {count:,} unlabelled rows; --label none keeps them"
                )
            loaded.examples += labelled or examples
        return loaded

    def fit(self, examples: Sequence[Example], settings: Settings, start: Model | None = None) -> Model:
        if start:
            raise UsageError(
                "a static model cannot be updated", "Train a new one on the old and the new inputs."
            )
        settings.algorithms(supervised=True)  # a wrong name should fail before any work
        layouts = list({example.data.layout for example in examples})
        static_columns.require_known(settings.listed("drop", str), layouts)
        by_format = defaultdict(list)
        for example in examples:
            by_format[_is_elf(example.data.layout.names)].append(example)
        descriptions: list[dict] = []
        arrays: dict[str, NDArray] = {}
        report: list[str] = []
        # The largest part must succeed. A stray file of the other format must not stop it.
        for part in sorted(by_format.values(), key=len, reverse=True):
            if descriptions and (lack := _lack(part, settings)):
                report.append(f"left out {len(part):,} {_subject(part)}, such as {part[0].input}: {lack}")
                continue
            fitted = _fit_part(part, settings)
            arrays |= learner.prefixed(str(len(descriptions)), fitted.arrays)
            descriptions.append(msgspec.to_builtins(fitted.description))
            report += fitted.report
        meta = {"version": VERSION, "parts": descriptions, "settings": msgspec.to_builtins(settings)}
        return Model("static", meta | {"report": report}, arrays)

    def score(self, model: Model, examples: Sequence[Example], explain: bool = True) -> list[Score]:
        opened = self._opened
        if not opened or opened[0] is not model:
            self._opened = opened = model, _open(model)
        by_layout = defaultdict(list)
        for place, example in enumerate(examples):
            by_layout[example.data.layout].append(place)
        scores: dict[int, Score] = {}
        for places in by_layout.values():
            judged = _score_alike(opened[1], [examples[place] for place in places], explain)
            scores.update(zip(places, judged, strict=True))
        return [scores[place] for place in range(len(examples))]


def _examples(frame: Frame) -> list[Example]:
    count = len(frame.numbers)
    places = range(count) if frame.layout.kind == "table" else [None]
    labels, families = frame.malicious or [None] * count, frame.families or [""] * count
    return list(
        map(Example, frame.rows(), repeat(frame.input), places, labels, frame.fingerprints(), families)
    )


def _is_elf(names: Sequence[str]) -> bool:
    return names[0].startswith(ELF_PREFIX)


def _subject(examples: Sequence[Example]) -> str:
    kinds = sorted({example.data.layout.kind for example in examples})
    return " and ".join("table rows" if kind == "table" else f"{kind} files" for kind in kinds)


def _lack(examples: Sequence[Example], settings: Settings) -> str:
    """Why these examples are not enough for a part of their own."""
    benign = {example.fingerprint for example in examples if not example.malicious}
    supervised = any(example.malicious for example in examples)
    if len(benign) < (1 if supervised else nearest.FEWEST):
        return "too few of them are benign"
    return "" if supervised or settings.algorithm in ("auto", NEAREST) else "none of them is malicious"


def _fit_part(examples: Sequence[Example], settings: Settings) -> learner.Fitted:
    malicious = np.array([bool(example.malicious) for example in examples])
    if malicious.all():
        raise InputError(f"all {len(examples):,} {_subject(examples)} are malicious", "Add benign ones.")
    sources = {example.data.layout: example.input for example in examples}
    columns, left_out = static_columns.choose(
        [example.data for example in examples], sources, malicious, settings
    )
    groups = np.unique(
        [example.fingerprint or str(id(example)) for example in examples], return_inverse=True
    )[1]
    slow = NETWORK in settings.algorithms(supervised=True)
    with console.progress("training", 1) if slow else nullcontext() as advance:
        fitted = learner.fit(columns, malicious, groups, settings, advance)
    report = [
        f"learned {(~malicious).sum():,} benign and {malicious.sum():,} malicious {_subject(examples)}, by "
        f"{' + '.join(fitted.description.algorithms)} on {len(columns.keys):,} features",
        *fitted.report,
        *left_out,
    ]
    if any(layout.kind == "table" for layout in sources):
        report.append(_reach(columns))
    if len({example.input for example in examples}) > 1:  # loading has checked a single table
        warnings = static_columns.number_warnings(columns.names, columns.numbers, malicious)
        report += [f"warning: {warning}" for warning in warnings]
    return replace(fitted, report=report)


def _reach(columns: Columns) -> str:
    lacking = [
        name for name, key in zip(columns.names, columns.keys, strict=True) if not is_extractable(name, key)
    ]
    if lacking:
        return f"it scans tables only: executables do not give {listing(lacking, 5)}"
    return f"it scans {'ELF' if _is_elf(columns.names) else 'PE'} files, and tables with these columns"


def _open(model: Model) -> list[learner.Learned]:
    if model.detector != "static":
        raise UsageError(f"{model.name} is a {model.detector} model, not a static one")
    try:
        if (version := model.meta["version"]) > VERSION:
            message = (
                f"{model.name}: static model version {version} is newer than this hwmon reads ({VERSION})"
            )
            raise InputError(message, "Upgrade hwmon.")
        first, *others = msgspec.convert(model.meta["parts"], list[learner.Description])
        return [
            learner.Learned(description, learner.under(str(index), model.arrays), model.name)
            for index, description in enumerate([first, *others])
        ]
    except (msgspec.ValidationError, ValueError, TypeError, LookupError) as error:
        raise InputError(
            f"{model.name}: the model is malformed", "Make a new one with `hwmon train`."
        ) from error


def _score_alike(parts: list[learner.Learned], examples: Sequence[Example], explain: bool) -> list[Score]:
    """Score examples that share a layout."""
    layout: Layout = examples[0].data.layout
    name = examples[0].input
    part = max(parts, key=lambda part: np.mean([key in layout.places for key in part.recipe.keys]))
    keys, names = part.recipe.keys, part.recipe.names
    lacking = [column for key, column in zip(keys, names, strict=True) if key not in layout.places]
    if lacking and layout.kind == "table":
        raise InputError(f"{name}: the table lacks columns that the model needs: {listing(lacking)}")
    if lacking and all(map(is_extractable, names, keys, strict=True)):
        known = "ELF" if _is_elf(names) else "PE"
        reason = f"the model knows {known} files only: {layout.kind} files lack {listing(lacking, 3)}"
        return [Score(Verdict.UNPROFILED, 0.0, [reason]) for _ in examples]
    if lacking:
        fix = "Scan tables with this model, or train it again with --set extractable=true."
        raise InputError(
            f"{name}: the model needs columns that {layout.kind} files do not give: {listing(lacking)}",
            fix if len(lacking) < len(keys) else "Scan tables with this model, or train one on executables.",
        )
    numeric = len(keys) - len(part.recipe.words)
    for key, column in zip(keys[:numeric], names, strict=False):
        if layout.places[key] in layout.text:
            raise InputError(f"{name}: column {column} holds text, but the model learned numbers there")
    numbers, text = gather([example.data for example in examples], keys[:numeric], keys[numeric:])
    return [Score(*result) for result in part.judge(Columns(keys, names, numbers, text), explain)]


DETECTOR = StaticDetector()
