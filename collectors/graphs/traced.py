"""The dynamic graph of a trace. It knows each syscall's site, and how each function touches memory."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from hwmon.collectors.graphs.dynamic import Builder, presence, result_class, scaled
from hwmon.collectors.graphs.graph import NO_ADDRESS, Link, Program
from hwmon.collectors.schema import (
    KERNEL_FUNCTION,
    MOST_FAULTS_PER_EVENT,
    Access,
    Catalog,
    Events,
    Kind,
    Module,
    Origin,
    Region,
    Trace,
    concatenate,
)
from hwmon.collectors.syscalls import call_name

MAX_EVENTS = 1 << 21
MAX_FUNCTIONS = 2048  # those with the most events
FEWEST_EVENTS = 20
MOST_LOST = 0.25  # records for each one that was kept
_STRIDES = (1, 1 << 6, 1 << 12, 1 << 17, 1 << 22)
_LAST_ERRNO = 4095
_DOUBT = 10  # samples added to each function's, so that one with few says little
_RESULTS = (-1, 0, 1, _LAST_ERRNO + 1)  # one of each class


def graph_of_trace(trace: Trace) -> tuple[Program, Module]:
    """The run, still without its static graph, and the executable that has the most events."""
    batches, size = [], 0
    for batch in trace:
        batches.append(batch)
        if (size := size + batch.size) > MAX_EVENTS:
            break
    events, catalog = concatenate(batches).select(slice(MAX_EVENTS)), trace.catalog
    lost = int(events.value[events.kind == Kind.LOST].sum())
    events = events.select(np.flatnonzero(events.kind <= Kind.MAP))
    by_module = np.zeros(len(catalog.modules))
    for image, count in zip(*np.unique(events.image, return_counts=True), strict=True):
        by_module[catalog.images[image].module] += count
    program, builder = int(by_module.argmax()), Builder()
    # Which kernel function serves a call depends on the host, not on the program.
    in_kernel = np.array([catalog.modules[each.module].origin == Origin.KERNEL for each in catalog.functions])
    events.function[in_kernel[events.function]] = KERNEL_FUNCTION
    # Thread by thread, so that neighbouring rows follow each other.
    order = np.argsort(events.tid, kind="stable")
    events, when = events.select(order), order / max(len(order), 1)
    nodes = _functions(builder, events, catalog, program)
    _accesses(builder, events, when, nodes)
    _calls(builder, events, when, nodes)
    _sites(builder, events, catalog, program)
    _mappings(builder, events)
    graph = builder.graph(size > MAX_EVENTS) if events.size >= FEWEST_EVENTS else None
    run = Program(None, graph, trace.header.source, None, lost > MOST_LOST * events.size)
    if not any(coverage.all_syscalls for coverage in catalog.coverage):
        run.calls = frozenset(name for coverage in catalog.coverage for name in coverage.syscalls)
    if run.lossy:
        run.caveats.append(f"{lost:,} records were lost")
    return run, catalog.modules[program]


def _distinct(*columns: NDArray) -> tuple[list[list[int]], NDArray, NDArray, NDArray]:
    """Each distinct row of small numbers, where it first stands, each row's number, and the counts."""
    keys = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        keys = keys * (int(column.max(initial=0)) + 1) + column
    _, firsts, inverse, counts = np.unique(keys, True, True, True)
    return np.stack([column[firsts] for column in columns], axis=1).tolist(), firsts, inverse, counts


def _counted(*columns: NDArray) -> Iterator[tuple[list[int], int, int]]:
    rows, firsts, _, counts = _distinct(*columns)
    return zip(rows, firsts.tolist(), counts.tolist(), strict=True)


def _functions(builder: Builder, events: Events, catalog: Catalog, program: int) -> NDArray:
    """Adds a node for each function, and returns each event's; -1 for none."""
    placed = events.kind <= Kind.SYSCALL
    counts = np.bincount(events.function[placed], minlength=len(catalog.functions))
    samples = np.bincount(events.function[events.kind == Kind.SAMPLE], minlength=len(counts))
    nodes = np.full(len(counts), -1)
    for number in np.argsort(-counts, kind="stable")[: min(np.count_nonzero(counts), MAX_FUNCTIONS)].tolist():
        function = catalog.functions[number]
        module, own = catalog.modules[function.module], function.module == program
        address = function.start if own and module.origin == Origin.FILE else NO_ADDRESS
        nodes[number] = node = builder.node("function", function.name, number, address)
        builder.add(node, f"code:{_whose(catalog, number, program)}")
        if name := _library_name(catalog, number, program):
            builder.add(node, f"name:{name}", samples[number] / (samples[number] + _DOUBT))
    return np.where(placed, nodes[events.function], -1)


def _whose(catalog: Catalog, function: int, program: int) -> str:
    module = catalog.functions[function].module
    return "own" if module == program else Origin(catalog.modules[module].origin).name.lower()


def _sites(builder: Builder, events: Events, catalog: Catalog, program: int) -> None:
    rows = np.flatnonzero(events.kind == Kind.SYSCALL)
    for (code, function), _, _ in _counted(events.call[rows], events.function[rows]):
        node = builder.call(_name(code))
        builder.mark(node, f"site:{_whose(catalog, function, program)}")
        if name := _library_name(catalog, function, program):
            builder.mark(node, f"site:{name}()")


def _library_name(catalog: Catalog, function: int, program: int) -> str:
    """The program's own names are no evidence: its author chooses them."""
    name = catalog.functions[function].name
    return name if _whose(catalog, function, program) == "file" and not name.startswith("sub_") else ""


def _name(code: int) -> str:
    return call_name(code) if code else "syscall_unknown"


def _accesses(builder: Builder, events: Events, when: NDArray, nodes: NDArray) -> None:
    rows = np.flatnonzero((events.kind == Kind.SAMPLE) & (nodes >= 0))
    node, totals = nodes[rows], np.bincount(nodes[rows])

    def histogram(rows: NDArray, values: NDArray, label: str, names: list[str]) -> None:
        for (owner, value), _, count in _counted(nodes[rows], values):
            builder.add(owner, f"{label}:{names[value]}", count / (totals[owner] + _DOUBT))

    for owner in np.flatnonzero(totals).tolist():
        builder.add(owner, "share", (totals[owner] / len(rows)) ** 0.5)
    regions = [region.name.lower() for region in Region]
    places = [f"{region} {access.name.lower()}" for region in regions for access in Access]
    histogram(rows, events.region[rows] * len(Access) + events.access[rows], "touches", places)
    histogram(rows, events.stack[rows], "stack", regions)
    touching = rows[events.access[rows] > 0]
    touching = touching[np.argsort(nodes[touching], kind="stable")]
    same = np.diff(nodes[touching]) == 0
    strides = np.searchsorted(_STRIDES, np.abs(np.diff(events.address[touching].view(np.int64))), "right")
    histogram(touching[1:][same], strides[same], "stride", ["0", *map(str, _STRIDES)])
    faults = np.flatnonzero((events.kind == Kind.FAULT) & (nodes >= 0))
    pairs, _, pair_of, _ = _distinct(nodes[faults], events.region[faults])
    counts = np.bincount(pair_of, events.value[faults].clip(1, MOST_FAULTS_PER_EVENT))
    for (owner, region), count in zip(pairs, counts.tolist(), strict=True):
        builder.add(owner, f"faults:{regions[region]}", scaled(count))
    using = np.flatnonzero((events.region > 0) & (nodes >= 0))
    for (owner, region), first, count in _counted(nodes[using], events.region[using]):
        builder.link(owner, _memory(builder, region), Link.USES, count, when[using[first]])
    _succession(builder, events, when, rows, node, Link.NEXT_FUNCTION)


def _memory(builder: Builder, region: int) -> int:
    name = Region(region).name.lower()
    return builder.node(f"memory:{name}", f"[{name.replace('_', ' ')}]")


def _calls(builder: Builder, events: Events, when: NDArray, nodes: NDArray) -> None:
    both = np.flatnonzero((events.kind == Kind.SYSCALL) | (events.kind == Kind.RETURN))
    entering = events.kind[both] == Kind.SYSCALL
    rows = both[entering]
    codes, _, which, totals = _distinct(events.call[rows])
    own = np.array([builder.call(_name(code)) for (code,) in codes], int)
    for node, total in zip(own.tolist(), totals.tolist(), strict=True):
        builder.add(node, "count", scaled(total))
    for (call, flags), _, count in _counted(which, events.flags[rows]):
        if flags:
            builder.add(own[call], f"flag:{_name(codes[call][0])} {flags:#x}", presence(count / totals[call]))
    for (call, bits), _, count in _counted(which, np.frexp(events.value[rows].clip(0))[1] // 4):
        if bits:
            builder.add(own[call], f"size:{16**bits}", presence(count / totals[call]))
    answered = np.flatnonzero(entering[:-1] & ~entering[1:] & (np.diff(events.tid[both]) == 0))
    result, asked = events.value[both[answered + 1]], which[np.cumsum(entering)[answered] - 1]
    classes = np.searchsorted(_RESULTS[1:], np.where(result < -_LAST_ERRNO, _RESULTS[-1], result), "right")
    for (call, kind), _, count in _counted(asked, classes):
        builder.add(own[call], result_class(kind == 0, _RESULTS[kind]), presence(count / totals[call]))
    for (site, call), first, count in _counted(nodes[rows] + 1, which):
        if site:
            builder.link(
                site - 1, own[call], Link.MAKES, count, when[rows[first]], 0, _arguments(events, rows[first])
            )
    for (call, region), first, count in _counted(which, events.region[rows]):
        if region:
            builder.add(own[call], f"buffer:{Region(region).name.lower()}", presence(count / totals[call]))
            builder.link(own[call], _memory(builder, region), Link.USES, count, when[rows[first]])
    _succession(builder, events, when, rows, own[which], Link.NEXT_CALL)


def _mappings(builder: Builder, events: Events) -> None:
    rows = np.flatnonzero(events.kind == Kind.MAP)
    for (region, protection), _, count in _counted(events.region[rows], events.flags[rows] & 7):
        builder.add(
            _memory(builder, region), f"mapped:{Region(region).name.lower()} {protection}", scaled(count)
        )


def _succession(
    builder: Builder, events: Events, when: NDArray, rows: NDArray, nodes: NDArray, kind: Link
) -> None:
    steps = np.flatnonzero(np.diff(events.tid[rows]) == 0)
    pairs, firsts, inverse, counts = _distinct(nodes[steps], nodes[steps + 1])
    gaps = np.bincount(inverse, np.diff(events.time[rows].view(np.int64))[steps] / 1e9, len(pairs)) / counts
    for (source, target), row, count, gap in zip(pairs, rows[steps[firsts] + 1], counts, gaps, strict=True):
        builder.link(source, target, kind, count, when[row], gap, _arguments(events, row))


def _arguments(events: Events, row: int) -> str:
    return str(events.flags[row]) if events.kind[row] == Kind.SYSCALL and events.flags[row] else ""
