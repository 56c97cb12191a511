"""Level one: bounds each cell's share from the baseline, and flags the counts that clearly pass it."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hwmon.classifiers.memory.counting import UNBOUNDED, detail_of, mix, wide
from hwmon.classifiers.memory.expected import Expected, Standing
from hwmon.classifiers.memory.facets import FIRST_WEIGHED, Channel, Facet
from hwmon.collectors.schema import ANONYMOUS_FUNCTION, Access, Region
from hwmon.jit import helper, kernel, lean

FINDING = np.dtype([("row", "i4"), ("channel", "i4"), ("amount", "f8")])

DECISIVE = 1000.0  # nats; more than any threshold
_NEVER = 1e-5  # the bound on what a program never did and no other would
_HINT, _HINT_WINDOW = 0.5, 48  # nats and samples. Smaller windows pass their bounds all the time
_WRITE = 2
_FOR_WRITING = 3  # O_ACCMODE, and also the bits of the usual socket domains
_WRITES_CODE = Region.CODE << 2 | Access.WRITE
_GUARDED = (Region.CODE.value, Region.OTHER_DATA.value, Region.GENERATED.value)


@helper
def _search(keys: NDArray, key: int) -> int:
    low, high = 0, len(keys)
    while low < high:
        middle = (low + high) >> 1
        if keys[middle] == key:
            return middle
        low, high = (middle + 1, high) if keys[middle] < key else (low, middle)
    return -1


@kernel
def modules_involved(cells: NDArray, numbers: NDArray, function_modules: NDArray) -> tuple[NDArray, NDArray]:
    """A cell is about its function's module, and the one that it touches.

    Returns each distinct `slot << 32 | module`, and in two rows each cell's places among those.
    """
    places, pairs = np.empty((2, len(numbers)), np.int32), np.empty(2 * len(numbers), np.int64)
    index, count = np.zeros(4 * len(numbers), np.int32), 0
    for at, number in enumerate(numbers):
        cell = cells[number]
        for side in range(2):
            pair = wide(cell.slot) << 32 | (wide(cell.target) if side else function_modules[cell.function])
            bucket = (mix(pair, 0) >> 20 & 0xFFFFFFFF) * len(index) >> 32
            while index[bucket] and pairs[index[bucket] - 1] != pair:
                bucket = (bucket + 1) % len(index)
            if not index[bucket]:
                pairs[count], index[bucket], count = pair, count + 1, count + 1
            places[side, at] = index[bucket] - 1
    return pairs[:count], places


@lean
def set_bounds(
    cells: NDArray,
    numbers: NDArray[np.int64],
    owners: NDArray[np.uint8],
    targets: NDArray[np.uint8],
    function_keys: NDArray[np.int64],
    module_keys: NDArray[np.int64],
    expected: Expected,
    calls: NDArray,
) -> None:
    """`owners` and `targets` give the Standing of each cell's function and of the module that it touches."""
    rows = expected.rows
    for at, number in enumerate(numbers):
        cell = cells[number]
        cell.bound, cell.weight = UNBOUNDED, 0
        if len(rows) == 0:
            if cell.facet == Facet.MAPPING and (targets[at] == Standing.MEMFD or _unlocks_code(cell)):
                cell.bound, cell.channel, cell.weight = 0, Channel.MAPPING.value, DECISIVE
            continue
        if Standing.CHANGED.value in (owners[at], targets[at]) and not _unlocks_code(cell):
            continue
        if cell.call and not expected.recorded_calls[cell.call]:
            continue
        own, group = _search(rows["key"], cell.key), _search(rows["key"], cells[cell.group].key)
        trained = rows[group].total if group >= 0 else 0.0
        usual = max(rows[own].peak, rows[own].total / max(trained, 1.0)) if own >= 0 else 0.0
        detail = detail_of(wide(cell.facet), module_keys[cell.target], wide(cell.value))
        place = _search(expected.details, detail)
        familiar = place >= 0
        if cell.facet == Facet.OWN_FAULT:
            code = detail_of(wide(Facet.CODE.value), module_keys[cell.target], wide(0))
            _bound_faults(
                cell, _search(rows["key"], mix(function_keys[cell.function], code)), usual, expected
            )
        elif Facet.CALL <= cell.facet <= Facet.MAPPING:
            _weigh(cell, owners[at], targets[at], usual, familiar, expected, calls[cell.call])
        else:
            margins = expected.margins
            room = (margins.doubt / (trained + margins.doubt)) ** 2
            if group >= 0 and Facet.REGION <= cell.facet <= Facet.LEVEL:
                if cell.facet == Facet.STREAK:  # its samples come in runs, so only a rare one can be judged
                    room = math.sqrt(room) if usual < 0.2 and trained > 200 else 1.0
                if cell.facet == Facet.SPREAD and cell.value == 0:
                    room += margins.narrower
                room += margins.restless * expected.restless[group, cell.facet - Facet.REGION.value]
            elif cell.facet == Facet.CODE and (familiar or owners[at] == Standing.INSTALLED):
                room += expected.module_rooms[place]
            _bound_share(cell, owners[at], targets[at], usual, room, familiar, expected)


@helper
def _unlocks_code(cell: Any) -> bool:
    return cell.facet == Facet.MAPPING and cell.value >> 3 == Region.CODE and cell.value & _WRITE != 0


@helper
def _raised(share: float, odds: float) -> float:
    return odds * share / (1 + (odds - 1) * share)


@helper
def _bound_share(
    cell: Any, owner: int, target: int, usual: float, room: float, familiar: bool, expected: Expected
) -> None:
    facet, region, margins = cell.facet, cell.value >> 2, expected.margins
    bound, channel = _raised(usual, margins.odds) + max(room, _NEVER), Channel.DATA.value
    cell.weight = margins.significant
    if facet == Facet.CODE:
        if cell.function == ANONYMOUS_FUNCTION and expected.generates_code:
            return
        odds = margins.function_odds * min(1 + usual / margins.warm, 5)
        bound = _raised(usual, odds) + room + margins.function_room
        channel = Channel.FUNCTION.value
        if owner >= Standing.FOREIGN:
            bound, channel = _NEVER, Channel.FOREIGN_CODE.value
    elif facet == Facet.STACK and not usual:
        bound, channel = _NEVER, Channel.STACK.value
    elif facet == Facet.REGION and cell.value == _WRITES_CODE and not familiar:
        bound, channel, cell.weight = 0.0, Channel.MAPPING.value, DECISIVE
    elif facet == Facet.REGION and cell.value:
        if not familiar and Standing.INSTALLED.value not in (owner, target) and region in _GUARDED:
            bound, channel = min(bound, 0.02), Channel.STRANGE_DATA.value
    elif facet == Facet.PAGE:
        if usual:  # which known page is busiest depends on the input
            return
        cell.weight *= bound > 0.02  # each of many new pages gets too few samples to be significant
    elif Facet.REGION <= facet <= Facet.LEVEL:
        channel = (
            Channel.REACH.value if facet == Facet.SPREAD or facet == Facet.STREAK else Channel.PATTERN.value
        )
    elif facet == Facet.AFTER_CALL_REGION and expected.all_calls and not usual:
        bound, channel = math.sqrt(room), Channel.PATTERN.value
    elif facet >= Facet.IN_CALL_CODE and expected.kernel and not usual:
        # Interrupts, reclaim and file systems run during any syscall, so known kernel code gets more room.
        bound, channel = room if owner == Standing.FOREIGN else math.sqrt(room), Channel.KERNEL.value
    else:
        return
    cell.bound, cell.channel = bound if bound < 1 else UNBOUNDED, channel


@helper
def _bound_faults(cell: Any, code: int, usual: float, expected: Expected) -> None:
    """A function's growth can hide in that of its program. `code` is the row of its samples, if any."""
    margins = expected.margins
    if expected.growth and code >= 0:
        trained = expected.rows[code]
        if trained.total >= margins.steady and trained.runs >= expected.runs > 1:
            cell.bound = margins.more_faults**2 * usual + margins.own_fault_room
            cell.channel, cell.weight = Channel.OWN_GROWTH.value, margins.fault_weight


@helper
def _weigh(
    cell: Any,
    owner: int,
    target: int,
    usual: float,
    familiar: bool,
    expected: Expected,
    call: Any,
) -> None:
    """An event that training never had weighs by itself. One that it had can only come too fast."""
    facet, region, margins = cell.facet, cell.value >> 2, expected.margins
    if facet == Facet.FAULT:
        if expected.growth:
            cell.bound = margins.more_faults * usual + margins.fault_room
            cell.channel, cell.weight = Channel.GROWTH.value, margins.fault_weight
        return
    changes = call.paced and (call.flags == 0 or cell.value & _FOR_WRITING != 0)
    if facet == Facet.CALL and call.paced and usual:
        cell.bound = (margins.more_calls if changes else margins.more_calls**2) * usual + margins.call_room
        cell.channel, cell.weight = Channel.ACTIVITY.value, margins.call_weight
    if usual:
        return
    weight, channel = 0.0, Channel.SYSCALL.value
    if facet == Facet.CALL:
        weight = max(call.weight, 5.0 * changes)
    elif facet == Facet.SITE:
        if owner >= Standing.FOREIGN and not (owner == Standing.GENERATED and expected.generates_code):
            weight = DECISIVE
        elif not familiar and owner != Standing.INSTALLED:  # its module has never made a syscall
            weight = 12.0 if call.weight else 3.0
        elif call.weight:
            weight = 2.0
    elif facet == Facet.BUFFER:
        weight = 0.0 if familiar else 8.0 if region == Region.CODE else 0.5
    else:
        channel = Channel.MAPPING.value
        if _unlocks_code(cell) or target >= Standing.FOREIGN:
            weight = DECISIVE
        elif target == Standing.INSTALLED:
            weight = 2.0
        elif cell.value >> 3 != Region.CODE:
            weight = 2.0 if expected.generates_code else DECISIVE
    if weight:
        cell.bound, cell.channel, cell.weight = 0, channel, weight


@kernel
def flag(
    cells: NDArray, excesses: NDArray, functions: NDArray[np.uint32], hinted: NDArray[np.bool_]
) -> NDArray:
    """Findings, in the order of their rows. `hinted` marks each slot where more samples might give one."""
    findings = np.empty(len(excesses), FINDING)
    count = 0
    for excess in excesses:
        cell = cells[excess.cell]
        if not excess.recent > cell.bound * excess.window:
            continue
        if cell.channel >= FIRST_WEIGHED:
            amount = _nats(cell, excess)
        else:
            significance = _significance(cell, excess)
            amount = 1.0 if significance >= cell.weight else 0.0
            hinted[cell.slot] |= significance >= _HINT and excess.window >= _HINT_WINDOW
        if amount > 0:
            findings[count].row, findings[count].channel, findings[count].amount = (
                excess.row,
                cell.channel,
                amount,
            )
            count += 1
            cell.flagged += amount
            cell.flagged_share = excess.recent / max(excess.window, 1)
            cell.flagged_function = functions[excess.row]
    return findings[:count]


@helper
def _significance(cell: Any, excess: Any) -> float:
    """The nats by which a binomial test finds the share over its bound, or -1."""
    window = max(excess.window, excess.recent)
    share = min(excess.recent / window, 1 - 1e-6)
    ratio = share * math.log(share / cell.bound) + (1 - share) * math.log((1 - share) / (1 - cell.bound))
    return window * ratio if share > cell.bound else -1.0


@helper
def _nats(cell: Any, excess: Any) -> float:
    """Both kinds grow with the logarithm of the count. A new event weighs in full at first."""
    if cell.bound == 0:
        return cell.weight if excess.total == 1 else 0.4 * cell.weight / excess.total
    return (
        cell.weight * min(excess.many, math.ceil(excess.recent - cell.bound * excess.window)) / excess.recent
    )
