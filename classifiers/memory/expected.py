"""What a baseline leads one to expect: of a module, and of how far each function may move."""

import re
from enum import IntEnum
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from hwmon.classifiers.memory.baseline import ROW, Baseline, add_details
from hwmon.classifiers.memory.facets import MARGINS, Facet, Margins
from hwmon.classifiers.memory.histograms import content_key
from hwmon.collectors.schema import Catalog, Image, Module, Origin, Region

_SYSTEM_FOLDERS = ("/usr/", "/lib/", "/lib32/", "/lib64/", "/opt/", "/nix/store/", "/snap/")
_RUNTIMES_COPY = re.compile(r"/memfd:(runc|crun)_cloned:/proc/self/exe")


class Standing(IntEnum):
    """What a module is to a baseline."""

    KNOWN = 0
    CHANGED = 1  # another file at a known path, of which the baseline can say nothing
    INSTALLED = 2  # new to the program, but from where the system keeps libraries
    FOREIGN = 3
    MEMFD = 4
    GENERATED = 5  # anonymous code, in a program that never had any


def standing_of(module: Module, baseline: Baseline) -> Standing:
    if module.identity in baseline.identities:
        return Standing.KNOWN
    known = baseline.about.modules
    if module.origin in (Origin.ANONYMOUS, Origin.MEMFD):
        if any(module.origin == other.origin for other in known):
            return Standing.INSTALLED
        return Standing.MEMFD if module.origin == Origin.MEMFD else Standing.GENERATED
    if module.origin in (Origin.VDSO, Origin.UNKNOWN) or any(module.path == other.path for other in known):
        return Standing.CHANGED
    return Standing.INSTALLED if _is_installed(module) else Standing.FOREIGN


def is_runtimes_copy(module: Module, image: Image, catalog: Catalog) -> bool:
    """Whether it is the copy of itself that runc or crun runs, so that no container can write to its file."""
    named = _RUNTIMES_COPY.fullmatch(module.path)
    if not named or module.path != catalog.modules[image.module].path:
        return False
    if image.attached or image.forked:  # there is no exec to judge
        return True
    if not (parent := catalog.images.get(image.parent)):
        return False
    original = catalog.modules[parent.module]
    differs = module.digest and original.digest and module.digest != original.digest
    return (named[1] in original.name or original.path == module.path) and not differs


def _is_installed(module: Module) -> bool:
    return module.origin == Origin.INFERRED or module.path.startswith(_SYSTEM_FOLDERS)


class Expected(NamedTuple):
    """A baseline, as the kernel takes it."""

    rows: NDArray
    details: NDArray[np.int64]
    recorded_calls: NDArray[np.bool_]
    all_calls: bool
    growth: bool  # whether its rate of page faults is known, and steady enough to judge
    kernel: bool
    generates_code: bool
    restless: NDArray[np.float32]
    module_rooms: NDArray[np.float64]
    margins: Margins
    runs: int

    @staticmethod
    def of(baseline: Baseline) -> Expected:
        if baseline in _EXPECTED:
            return _EXPECTED[baseline]
        coverage, rows = baseline.about.coverage, baseline.rows
        mapped = rows["value"][rows["facet"] == Facet.MAPPING] >> 3
        generates = Region.GENERATED in mapped or any(
            m.origin == Origin.ANONYMOUS for m in baseline.about.modules
        )
        details, rooms, versatile = _module_rooms(baseline)
        recorded = (
            baseline.recorded_calls,
            coverage.all_syscalls,
            coverage.faults and not versatile,
            coverage.kernel,
        )
        expected = _EXPECTED[baseline] = Expected(
            rows, details, *recorded, generates, _restlessness(rows), rooms, MARGINS, baseline.about.runs
        )
        return expected


_EXPECTED: WeakKeyDictionary[Baseline, Expected] = WeakKeyDictionary()


def _module_rooms(baseline: Baseline) -> tuple[NDArray[np.int64], NDArray[np.float64], bool]:
    """The baseline's details and, at each module's, the share that any of its functions may newly take.

    Input shifts time among the functions of a busy module. And where one run had a function that no other
    had, as with a new compression level or script, the next may too. A last entry is for new modules.

    Also says whether that makes the program versatile, as an interpreter is. The system's libraries then
    do whatever it asks of them.
    """
    about, code = baseline.about, baseline.rows[baseline.rows["facet"] == Facet.CODE]
    system = [module for module in about.modules if module == about.program or _is_installed(module)]
    blanks = np.zeros(len(system), ROW)
    blanks["facet"] = Facet.CODE
    add_details(blanks, np.array([content_key(module.identity) for module in system], np.int64))
    details = np.union1d(baseline.rows["detail"], blanks["detail"])
    modules, size = np.searchsorted(details, code["detail"]), len(details) + 1
    shares = np.bincount(modules, code["total"], size) / max(baseline.samples, 1)
    surprises = np.zeros(size)
    if about.runs > 1:
        np.maximum.at(surprises, modules, code["peak"] * (code["runs"] == 1) * min(5 / about.runs, 1))
    rooms = np.minimum(shares / 4, MARGINS.busy_room) + MARGINS.surprise * surprises
    rooms[-1] = rooms.max()
    if versatile := bool(rooms[-1] >= MARGINS.versatile):
        rooms[-1] = rooms[np.searchsorted(details, blanks["detail"])] = 1
    return details, rooms, versatile


def _restlessness(rows: NDArray) -> NDArray[np.float32]:
    """For each function's row, and each facet from REGION to LEVEL: how far its histogram moved in training.

    That sums how far its bins rose above their means: at their peaks, or in the only runs that had them.
    """
    functions = np.flatnonzero(rows["facet"] == Facet.CODE)
    functions = functions[np.argsort(rows["function"][functions])]
    bins = rows[(rows["facet"] >= Facet.REGION) & (rows["facet"] <= Facet.LEVEL)]
    bins = bins[np.isin(bins["function"], rows["function"][functions])]
    owners = functions[np.searchsorted(rows["function"][functions], bins["function"])]
    means = bins["total"] / rows["total"][owners]
    missed = means * np.maximum(rows["runs"][owners] / bins["runs"] - 1, bins["total"] == 1)
    moved = np.where(bins["facet"] == Facet.PAGE, missed, np.maximum(bins["peak"] - means, missed))
    restless = np.zeros((len(rows), Facet.LEVEL - Facet.REGION + 1), np.float32)
    np.add.at(restless, (owners, bins["facet"] - Facet.REGION), moved)
    return restless
