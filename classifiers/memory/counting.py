"""The kernel that counts events into cells.

Each cell holds a total, and a count over a recent window. A window belongs to a cell's group, and is halved
whenever it fills: those halvings are the epochs of level one.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from hwmon.classifiers.memory.facets import DISTANCES, SPREAD_ACCESSES, STREAK_ACCESSES, Facet
from hwmon.collectors.schema import MOST_FAULTS_PER_EVENT, NO_CALL, NO_FUNCTION, Access, Events, Kind, Region
from hwmon.jit import helper, lean

CELL = np.dtype(
    [
        ("recent", "f4"),
        ("halved", "i4"),  # the group's halvings when `recent` was last brought up to date
        ("bound", "f4"),  # the highest plausible share; level one sets it
        ("peak", "f4"),  # the highest share so far
        ("total", "f8"),
        ("group", "i4"),
        ("window", "f4"),  # of a group: the recent count that its cells are shares of
        ("halvings", "i4"),
        ("full", "i4"),
        ("accesses", "i2"),  # of a function, like the next four
        ("streak", "i2"),
        ("last_address", "i8"),
        ("first_page", "i8"),
        ("pages", "i8"),  # a Bloom filter
        ("key", "i8"),  # the same in every run of the program
        ("slot", "i4"),
        ("function", "u4"),
        ("target", "u4"),
        ("value", "i4"),
        ("call", "u2"),
        ("facet", "u1"),
        ("channel", "u1"),  # level one's, like the rest
        ("weight", "f4"),  # nats: what an event weighs, or what a test of a share must reach
        ("flagged", "f4"),
        ("flagged_share", "f4"),
        ("flagged_function", "u4"),
        ("learned", "f4"),  # samples of a function that the supervised classifier flagged
    ],
    align=True,
)
# A count that level one must look at: it passed its cell's bound, or the cell has none yet.
EXCESS = np.dtype(
    [("row", "i4"), ("cell", "i4"), ("recent", "f4"), ("window", "f4"), ("total", "f8"), ("many", "f8")]
)
SLOT = np.dtype([("samples", "i4"), ("clock", "i4"), ("last_call", "i4"), ("since_call", "i4")])

UNBOUNDED, NO_BOUND_YET = np.float32(np.inf), -1.0
NO_SLOT = -1
MOST_CELLS_PER_EVENT = 16
# Where windows are halved: in a function's or syscall's samples, an image's samples, and its milliseconds.
_OWN_WINDOW, _SAMPLES_WINDOW, _CLOCK_WINDOW = 192, 512, 2048
_CAUTION = 1.5  # standard deviations by which a share must pass the peak so far, so that chance sets none
_EPOCH_AFTER_CALL = 8  # samples
_WRITE, _EXEC = 2, 4
CELLS_USED, EXCESSES = 0, 1

# One integer type for all arguments, so that each helper compiles once.
wide = cast(Callable[[Any], int], np.int64)


class Tables(NamedTuple):
    cells: NDArray
    buckets: NDArray[np.int64]  # open addressing: pairs of a hash and a cell's number, 0 where free
    excesses: NDArray
    counters: NDArray[np.int64]
    function_keys: NDArray[np.int64]
    module_keys: NDArray[np.int64]
    function_modules: NDArray[np.int64]


@helper
def mix(first: int, second: int) -> int:
    mixed = (first ^ second) * -0x61C8864680B583EB
    return (mixed ^ (mixed >> 29 & 0x7FFFFFFFF)) + second


@helper
def detail_of(facet: int, module_key: int, value: int) -> int:
    """Identifies what a cell counts, whichever function or syscall it belongs to."""
    return mix(module_key + facet, value << 8 | facet)


@helper
def _position(buckets: NDArray, hashed: int) -> int:
    mask = len(buckets) - 1
    at = (hashed >> 20) & mask
    while buckets[np.uint64(at), 1] and buckets[np.uint64(at), 0] != hashed:
        at = (at + 1) & mask
    return at


@lean
def reindex(cells: NDArray, buckets: NDArray) -> None:
    for number in range(1, len(cells)):
        hashed = mix(cells[number].key, cells[number].slot)
        at = _position(buckets, hashed)
        buckets[at, 0], buckets[at, 1] = hashed, number


@helper
def _cell(
    t: Tables, slot: int, group: int, facet: Facet, function: int, call: int, target: int, value: int
) -> int:
    detail = detail_of(facet.value, t.module_keys[np.uint64(target)], value)
    key = mix(t.function_keys[np.uint64(function)] + call, detail)
    hashed = mix(key, slot)
    at = np.uint64(_position(t.buckets, hashed))
    if t.buckets[at, 1] == 0:
        t.buckets[at, 0], t.buckets[at, 1] = hashed, t.counters[CELLS_USED]
        t.counters[CELLS_USED] += 1
        cell = t.cells[t.buckets[at, 1]]
        cell.key, cell.slot, cell.group, cell.bound = key, slot, group, NO_BOUND_YET
        cell.full = (
            _CLOCK_WINDOW
            if facet == Facet.CLOCK
            else _SAMPLES_WINDOW
            if facet == Facet.SAMPLES
            else _OWN_WINDOW
        )
        cell.facet, cell.function, cell.call, cell.target, cell.value = (
            facet.value,
            function,
            call,
            target,
            value,
        )
    return t.buckets[at, 1]


@helper
def _advance(group: Any, amount: float) -> None:
    group.window += amount
    if group.window >= group.full:
        group.window /= 2
        group.halvings += 1


@helper
def _total(t: Tables, slot: int, facet: Facet, call: int, amount: float) -> int:
    """Count in a cell that is only the group of others."""
    number = _cell(t, slot, 0, facet, 0, call, 0, 0)
    t.cells[number].total += amount
    _advance(t.cells[number], amount)
    return number


@helper
def _add(
    t: Tables, row: int, group: int, facet: Facet, function: int, call: int, target: int, value: int
) -> int:
    return _add_many(t, row, group, facet, function, call, target, value, 1.0)


@helper
def _add_many(
    t: Tables,
    row: int,
    group: int,
    facet: Facet,
    function: int,
    call: int,
    target: int,
    value: int,
    many: float,
) -> int:
    whole = t.cells[np.uint64(group)]
    number = _cell(t, wide(whole.slot), group, facet, function, call, target, value)
    cell = t.cells[np.uint64(number)]
    if cell.halved != whole.halvings:
        cell.recent /= 1 << min(whole.halvings - cell.halved, 40)
        cell.halved = whole.halvings
    cell.recent += many
    cell.total += many
    # An image's first moments say little about its shares, so those windows start half full.
    window = whole.window if whole.full == _OWN_WINDOW else max(whole.window, whole.full / 2)
    above = cell.recent - cell.peak * window
    variance = cell.recent * max(1 - cell.recent / (window + 4), 0) + 1
    if above * abs(above) > _CAUTION**2 * variance:
        cell.peak = (cell.recent - _CAUTION * math.sqrt(variance)) / window
    if cell.recent > cell.bound * window:
        excess = t.excesses[t.counters[EXCESSES]]
        excess.row, excess.cell, excess.total = row, number, cell.total
        excess.recent, excess.window, excess.many = cell.recent, window, many
        t.counters[EXCESSES] += 1
    return number


@lean
def count(
    t: Tables,
    events: Events,
    slots: NDArray,
    images: NDArray,
    calls: NDArray,
    code_cells: NDArray,
    first: int,
) -> int:
    """Count from row `first` on, while there is room. Returns the row where it stopped.

    `code_cells` gets each user sample's CODE cell.
    """
    for row in range(max(first, 0), len(slots)):
        room = min(len(t.cells) - t.counters[CELLS_USED], len(t.excesses) - t.counters[EXCESSES])
        if room < MOST_CELLS_PER_EVENT:
            return row
        slot, kind = wide(slots[row]), events.kind[row]
        if slot == NO_SLOT or kind > Kind.MAP:
            continue
        image = images[slot]
        if image.samples == 0:
            image.samples, image.clock = (
                _total(t, slot, Facet.SAMPLES, 0, 0.0),
                _total(t, slot, Facet.CLOCK, 0, 0.0),
            )
        samples, clock = wide(image.samples), wide(image.clock)
        function, call, target = wide(events.function[row]), wide(events.call[row]), wide(events.target[row])
        region, access, stack = wide(events.region[row]), wide(events.access[row]), wide(events.stack[row])
        # malloc takes the heap or a mapping by size and thread alone, so the two count as one.
        place = (Region.HEAP.value if region == Region.ANONYMOUS else region) << 2
        if kind == Kind.SAMPLE:
            milliseconds = min(max(events.value[row], 0) * 1e-6, _CLOCK_WINDOW / 2)
            t.cells[clock].total += milliseconds
            _advance(t.cells[clock], milliseconds)
        if kind == Kind.MAP:
            flags = wide(events.flags[row]) & (_WRITE | _EXEC)
            if flags & _EXEC or (flags and region == Region.CODE):
                _add(t, row, clock, Facet.MAPPING, 0, 0, target, region << 3 | flags)
        elif kind == Kind.RETURN:
            image.last_call, image.since_call = call * calls[call].ends_epoch, 0
        elif kind == Kind.SAMPLE and t.function_keys[function] & 1:  # the kernel's functions have odd keys
            if call != NO_CALL:
                group = _total(t, slot, Facet.IN_CALL, call, 1.0)
                _add(t, row, group, Facet.IN_CALL_CODE, function, call, 0, 0)
                if region != Region.UNKNOWN:
                    _add(t, row, group, Facet.IN_CALL_REGION, 0, call, 0, place | access)
        elif function != NO_FUNCTION:  # else its mappings are unknown or stale, and none of it is sure
            module = t.function_modules[function]
            if kind == Kind.SAMPLE:
                t.cells[samples].total += 1
                _advance(t.cells[samples], 1.0)
                code = code_cells[row] = _add(t, row, samples, Facet.CODE, function, 0, module, 0)
                _advance(t.cells[code], 1.0)
                if access == Access.NONE:
                    _add(t, row, code, Facet.REGION, function, 0, 0, 0)
                elif region == Region.UNKNOWN:
                    t.cells[code].streak = 0
                else:
                    # Every function both reads and writes its stack.
                    _access(
                        t,
                        events,
                        row,
                        image,
                        code,
                        place | (Access.UNDIRECTED.value if region == Region.STACK else access),
                    )
            elif kind == Kind.SYSCALL:
                _add(t, row, clock, Facet.CALL, 0, call, 0, wide(events.flags[row]) & calls[call].flags)
                _add(t, row, clock, Facet.SITE, function, call, module, 0)
                if region != Region.UNKNOWN:
                    _add(t, row, clock, Facet.BUFFER, 0, call, target, place)
            elif place >> 2 == Region.HEAP:
                many = float(min(max(events.value[row], 1), MOST_FAULTS_PER_EVENT))
                _add_many(t, row, clock, Facet.FAULT, 0, 0, 0, place, many)
                _add_many(t, row, clock, Facet.OWN_FAULT, function, 0, module, 0, many)
            if stack != Region.STACK and stack != Region.UNKNOWN:
                _add(t, row, samples, Facet.STACK, 0, 0, 0, stack)
    return len(slots)


@helper
def _access(t: Tables, events: Events, row: int, image: Any, code: int, how: int) -> None:
    at = np.uint64(row)
    function, target = wide(events.function[at]), wide(events.target[at])
    _add(t, row, code, Facet.REGION, function, 0, target, how)
    cell = t.cells[np.uint64(code)]
    cell.streak = min(cell.streak + 1, 2 * STREAK_ACCESSES) * (how >> 2 == Region.STACK)
    for length in range(1, cell.streak // STREAK_ACCESSES + 1):
        _add(t, row, code, Facet.STREAK, function, 0, 0, length)
    if image.last_call != NO_CALL and image.since_call < _EPOCH_AFTER_CALL:
        image.since_call += 1
        group = _total(t, wide(cell.slot), Facet.AFTER_CALL, wide(image.last_call), 1.0)
        _add(t, row, group, Facet.AFTER_CALL_REGION, 0, wide(image.last_call), target, how)
    if target:
        _add(t, row, code, Facet.PAGE, function, 0, target, wide(events.offset[at]) >> 12)
    elif how >> 2 == Region.HEAP or how >> 2 == Region.FILE:
        _pattern(t, row, code, wide(events.address[at]))
    if events.latency[at]:
        _add(t, row, code, Facet.LATENCY, function, 0, 0, _bit_length(wide(events.latency[at])) // 2)
    if events.level[at]:
        _add(t, row, code, Facet.LEVEL, function, 0, 0, wide(events.level[at]))


@helper
def _pattern(t: Tables, row: int, code: int, address: int) -> None:
    cell = t.cells[np.uint64(code)]
    if cell.last_address:
        _add(
            t, row, code, Facet.DISTANCE, wide(cell.function), 0, 0, distance_bin(address - cell.last_address)
        )
    else:
        cell.first_page = address >> 12
    cell.last_address = address
    page = 1 << (mix((address >> 12) - cell.first_page, 0) >> 40 & 63)  # the same under any ASLR
    _add(t, row, code, Facet.SPREAD, wide(cell.function), 0, 0, wide(cell.pages & page == 0))
    cell.accesses = (cell.accesses + 1) % SPREAD_ACCESSES
    cell.pages = cell.pages | page if cell.accesses else page


@helper
def distance_bin(distance: int) -> int:
    found = 0
    for limit in DISTANCES:
        found += abs(distance) >= limit
    return found


@helper
def _bit_length(number: int) -> int:
    length = 0
    while number >> length:
        length += 1
    return length
