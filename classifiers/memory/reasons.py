"""Puts a flagged cell into words that a person can check."""

import numpy as np

from hwmon.classifiers.memory.baseline import Baseline
from hwmon.classifiers.memory.facets import DISTANCES, STREAK_ACCESSES, Channel, Facet
from hwmon.collectors.schema import ANONYMOUS_FUNCTION, Access, Catalog, Level, Origin, Region
from hwmon.collectors.syscalls import call_name

_PLACES = {
    Region.UNKNOWN: "unknown memory",
    Region.STACK: "the stack",
    Region.HEAP: "the heap",
    Region.ANONYMOUS: "anonymous memory",
    Region.OWN_DATA: "{}'s data",
    Region.OTHER_DATA: "{}'s data",
    Region.CODE: "{}'s code",
    Region.FILE: "a mapped file",
    Region.KERNEL: "kernel memory",
    Region.GENERATED: "executable anonymous memory",
}
_VERBS = {Access.NONE: "touch", Access.READ: "read", Access.WRITE: "write", Access.UNDIRECTED: "touch"}


def _size(size: int) -> str:
    return f"{size >> 20} MiB" if size >> 20 else f"{size >> 10} KiB" if size >> 10 else f"{size} bytes"


def bin_label(facet: int, value: int, module: str) -> str:
    """What the samples in one bin of a function's or syscall's histogram do."""
    if facet in (Facet.REGION, Facet.AFTER_CALL_REGION, Facet.IN_CALL_REGION):
        if not value:
            return "give no data address"
        return f"{_VERBS[Access(value & 3)]} {_PLACES[Region(value >> 2)].format(module)}"
    if facet == Facet.PAGE:
        return f"touch {module}+{value << 12:#x}"
    if facet == Facet.DISTANCE:
        sizes = [_size(limit) for limit in DISTANCES]
        spans = [
            f"under {sizes[0]}",
            *map("{} to {}".format, sizes, sizes[1:], strict=False),
            f"over {sizes[-1]}",
        ]
        return f"lie {spans[value]} from the one before"
    if facet == Facet.SPREAD:
        return (
            "touch a page that it had not just touched"
            if value
            else "stay on the pages that it had just touched"
        )
    if facet == Facet.STREAK:
        return f"come after {value * STREAK_ACCESSES} or more that touched only the stack"
    if facet == Facet.LATENCY:
        return f"take {max(4**value // 2, 1)} to {2 * 4**value - 1} cycles"
    return f"are served by {Level(value).name}"


def reason(cell: np.void, group: np.void, catalog: Catalog, baseline: Baseline | None) -> str:
    facet, value, module = cell["facet"], int(cell["value"]), catalog.modules[cell["target"]]
    own, whole = (baseline.row(each["key"]) if baseline else None for each in (cell, group))
    seen, trained = (0 if row is None else int(row["total"]) for row in (own, whole))
    share, count = f"{min(float(cell['flagged_share']), 1):.0%}", f"{int(cell['total']):,}"
    before = f"{seen:,} of {trained:,} in training"
    never = "never in training" if baseline else "a clear sign in any program"
    call = call_name(int(cell["call"])) if cell["call"] else ""
    if facet == Facet.CODE:
        code = catalog.modules[catalog.functions[cell["function"]].module]
        if cell["channel"] != Channel.FOREIGN_CODE:
            return f"it took {share} of the program's recent samples; {before}"
        place = "anonymous memory" if cell["function"] == ANONYMOUS_FUNCTION else code.path
        return f"{count} samples ran code in {place}; {before}"
    if facet == Facet.STACK:
        return (
            f"{count} events had the stack pointer in {_PLACES[Region(value)].format('a module')}; {before}"
        )
    if facet == Facet.REGION and cell["bound"] == 0:
        return f"{count} of its samples {bin_label(facet, value, module.name)}; {never}"
    if Facet.REGION <= facet <= Facet.LEVEL:
        return f"{share} of its recent samples {bin_label(facet, value, module.name)}; {before}"
    if facet == Facet.AFTER_CALL_REGION:
        return f"{share} of the accesses just after {call} {bin_label(facet, value, module.name)}; {before}"
    if facet in (Facet.IN_CALL_CODE, Facet.IN_CALL_REGION):
        does = "run it" if facet == Facet.IN_CALL_CODE else bin_label(facet, value, "a module")
        return f"{share} of the kernel's samples during {call} {does}; {before}"
    if facet == Facet.SITE:
        return f"it called {call} itself ({count} times); {never}"
    if facet == Facet.BUFFER:
        return f"{call} was given an address in {_PLACES[Region(value >> 2)].format(module.name)}; {never}"
    if facet == Facet.MAPPING:
        if value >> 3 != Region.CODE:
            place = "the stack" if value >> 3 == Region.STACK else "anonymous memory"
            return f"{place} was made executable; {never}"
        if value & 2 and module.origin != Origin.MEMFD:
            return f"{module.name}'s code was made writable; {never}"
        return f"code was mapped from {module.path}; {never}"
    what = (
        "faults on new memory"
        if facet in (Facet.FAULT, Facet.OWN_FAULT)
        else f"calls of {call}" + f" with flags {value:#x}" * bool(value)
    )
    if cell["bound"] == 0:
        return f"{count} {what}; {never}"
    rate, fastest = 1000 * cell["flagged_share"], 0 if own is None else 1000 * own["peak"]
    return f"{rate:,.0f} {what} per CPU second; at most {fastest:,.0f} in training"
