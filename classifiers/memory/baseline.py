"""What one program normally does, and how baselines add up and are stored."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import msgspec
import numpy as np
from numpy.typing import NDArray

from hwmon.classifiers.memory.calls import call_table
from hwmon.classifiers.memory.counting import detail_of, wide
from hwmon.classifiers.memory.facets import CHANNELS, Facet
from hwmon.classifiers.memory.histograms import Histograms
from hwmon.classifiers.modelfile import Model
from hwmon.collectors.schema import Coverage, Module
from hwmon.collectors.syscalls import codes_of
from hwmon.errors import InputError
from hwmon.jit import kernel

ROW = np.dtype(
    [
        ("key", "i8"),
        ("detail", "i8"),
        ("function", "i8"),  # its key
        ("total", "f8"),
        ("peak", "f4"),
        ("runs", "u4"),  # how many had it
        ("value", "i4"),
        ("facet", "i4"),
    ]
)


class Calibration(msgspec.Struct, frozen=True):
    """By channel, from benign runs that the baseline had not seen. Empty until there are such runs."""

    highs: tuple[float, ...] = ()  # the highest flagged share that they sustained, or their most nats
    offsets: tuple[float, ...] = ()  # by how many nats its evidence ran higher than theory says

    def __post_init__(self) -> None:
        for values in (self.highs, self.offsets):
            if len(values) not in (0, CHANNELS) or not all(0 <= value < 1e9 for value in values):
                raise ValueError("calibration out of range")

    def __or__(self, other: Calibration) -> Calibration:
        """The more lenient of the two."""
        pairs = ((self.highs, other.highs), (self.offsets, other.offsets))
        return Calibration(*(tuple(map(max, a, b, strict=True)) if a and b else a or b for a, b in pairs))


class About(msgspec.Struct, frozen=True):
    source: str
    program: Module
    modules: tuple[Module, ...] = ()
    coverage: Coverage = Coverage()  # all that any of its runs recorded
    runs: int = 1
    calibration: Calibration = Calibration()


@dataclass(frozen=True, eq=False)
class Baseline:
    about: About
    rows: NDArray = field(default_factory=lambda: np.zeros(0, ROW))  # sorted by key

    @cached_property
    def samples(self) -> int:
        return int(self.rows["total"][self.rows["facet"] == Facet.SAMPLES].sum())

    @cached_property
    def identities(self) -> frozenset[str]:
        return frozenset(module.identity for module in self.about.modules)

    @property
    def cpu_seconds(self) -> float:
        return float(self.rows["total"][self.rows["facet"] == Facet.CLOCK].sum()) / 1000

    @property
    def functions(self) -> int:
        return int(np.count_nonzero(self.rows["facet"] == Facet.CODE))

    @cached_property
    def covered(self) -> float:
        """The share of a new run's samples to expect in known functions: Good and Turing's estimate."""
        code = self.rows[self.rows["facet"] == Facet.CODE]
        once = code["runs"] == 1 if self.about.runs > 1 else code["total"] == 1
        return 1 - float(code["total"][once].sum()) / self.samples if self.samples else 0.0

    @property
    def recorded_calls(self) -> NDArray[np.bool_]:
        recorded = np.full(len(call_table()), self.about.coverage.all_syscalls)
        recorded[codes_of(self.about.coverage.syscalls)] = True
        return recorded

    def row(self, key: int) -> np.void | None:
        at = np.searchsorted(self.rows["key"], key)
        return self.rows[at] if at < len(self.rows) and self.rows["key"][at] == key else None

    def with_about(self, **changes: object) -> Baseline:
        return Baseline(msgspec.structs.replace(self.about, **changes), self.rows)


def joint_coverage(coverages: Iterable[Coverage]) -> Coverage:
    parts = list(coverages)
    return Coverage(
        period=max((part.period for part in parts), default=0),
        faults=any(part.faults for part in parts),
        kernel=any(part.kernel for part in parts),
        all_syscalls=any(part.all_syscalls for part in parts),
        syscalls=tuple(sorted({name for part in parts for name in part.syscalls})),
    )


def learn(
    histograms: Histograms, cells: NDArray, source: str, program: Module, coverage: Coverage
) -> Baseline:
    """A baseline of one run, from cells of any number of images of one program."""
    cells = cells[cells["total"] > 0]
    rows = np.zeros(len(cells), ROW)
    for column in ("key", "total", "peak", "value", "facet"):
        rows[column] = cells[column]
    rows["function"], rows["runs"] = histograms.function_keys[cells["function"]], 1
    add_details(rows, histograms.module_keys[cells["target"]])
    numbers = np.union1d(cells["target"], histograms.function_modules[cells["function"]]).tolist()
    modules = tuple(histograms.catalog.modules[number] for number in numbers if number)
    return merge([Baseline(About(source, program, modules, coverage), rows)], same_run=True)


@kernel
def add_details(rows: NDArray, module_keys: NDArray[np.int64]) -> None:
    for row, module_key in zip(rows, module_keys):  # noqa: B905  # numba has no `strict`
        row.detail = detail_of(wide(row.facet), module_key, wide(row.value))


def merge(baselines: Sequence[Baseline], same_run: bool = False) -> Baseline:
    """Add baselines of one program and source. The first one names the program."""
    rows = np.concatenate([baseline.rows for baseline in baselines])
    rows = rows[np.argsort(rows["key"], kind="stable")]
    firsts = np.flatnonzero(np.diff(rows["key"], prepend=~rows["key"][:1]))
    merged = rows[firsts]
    if len(rows):
        for column, combine in (
            ("total", np.add),
            ("peak", np.maximum),
            ("runs", np.maximum if same_run else np.add),
        ):
            merged[column] = combine.reduceat(rows[column], firsts)
    abouts = [baseline.about for baseline in baselines]
    calibration = Calibration()
    for about in abouts:
        calibration |= about.calibration
    return Baseline(abouts[0], merged).with_about(
        modules=tuple(dict.fromkeys(module for about in abouts for module in about.modules)),
        coverage=joint_coverage(about.coverage for about in abouts),
        runs=(max if same_run else sum)(about.runs for about in abouts),
        calibration=calibration,
    )


def to_model(baselines: Sequence[Baseline], **meta: object) -> Model:
    rows = np.concatenate([np.zeros(0, ROW), *(baseline.rows for baseline in baselines)])
    arrays = {f"rows.{column}": rows[column] for column in ROW.names or ()}
    arrays["sizes"] = np.array([len(baseline.rows) for baseline in baselines], np.int64)
    abouts = msgspec.to_builtins([baseline.about for baseline in baselines])
    return Model("memory", {"baselines": abouts, **meta}, arrays)


def from_model(model: Model) -> list[Baseline]:
    if model.detector != "memory":
        raise InputError(f"{model.name}: a {model.detector} model, not a memory model", "Use `hwmon scan`.")
    try:
        abouts = msgspec.convert(model.meta["baselines"], list[About])
        rows = np.zeros(len(model.arrays["rows.key"]), ROW)
        for column in ROW.names or ():
            rows[column] = model.arrays[f"rows.{column}"]
        parts = np.split(rows, np.cumsum(model.arrays["sizes"]))[:-1]
        return [Baseline(about, part) for about, part in zip(abouts, parts, strict=True)]
    except (KeyError, ValueError, TypeError) as error:
        raise InputError(f"{model.name}: its baselines are damaged: {error}") from error
