"""Raw records in, events out."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from hwmon.collectors import syscalls
from hwmon.collectors.attribution import tasks, tracker
from hwmon.collectors.attribution.modules import Finder, Mapped, ModuleTable
from hwmon.collectors.attribution.tracker import Output
from hwmon.collectors.perf.parser import Parsed
from hwmon.collectors.records import PROT_EXEC, PROT_WRITE, Backing, What
from hwmon.collectors.schema import (
    ANONYMOUS_MODULE,
    Abi,
    Catalog,
    Events,
    Image,
    call_code,
    concatenate,
    new_events,
)
from hwmon.jit import lean

_NO_EVENTS, _NO_IMAGES = new_events(0), np.zeros(0, tasks.TASK)
_NO_CODES, _NO_SITES = np.zeros(0, np.int32), np.zeros(0, np.int64)
_STARTS = 64  # the images that a batch has room for at first


class Attributor:
    """Feed it all records of one recording, in time order: `identify` them, then `attribute` them."""

    def __init__(self, catalog: Catalog, find: Finder, decodes: bool) -> None:
        """`decodes` says whether any sample of the recording will carry registers to decode."""
        self.modules = ModuleTable(catalog, find)
        self._catalog = catalog
        self._state = tasks.new_state()
        # Decoding needs each sample's module, and gives an address that needs the mappings of that same
        # moment. So a second tracker goes through each batch first.
        self._scout = tasks.new_state() if decodes else None
        self._is_mremap = np.zeros(1 << 16, np.bool_)
        for abi in Abi:
            if "mremap" in syscalls.numbers(abi):
                self._is_mremap[call_code(abi, syscalls.numbers(abi)["mremap"])] = True

    @property
    def is_full(self) -> bool:
        """Whether there are more tasks and mappings at once than it can follow."""
        return bool(self._state.counters["room"][0] > tasks.MAX_ROOM)

    def identify(
        self, parsed: Parsed, complete: Callable[[Mapped], Mapped] = lambda mapped: mapped
    ) -> NDArray:
        """Name the module of each executable mapping. `complete` adds what its record does not say."""
        records = parsed.records
        maps = np.flatnonzero(records["what"] == What.MAP)
        is_code = (records["flags"][maps] & PROT_EXEC != 0) & (records["backing"][maps] == Backing.FILE)
        rows, found = maps[is_code], set[tuple]()
        # By the first of some alike mappings: its module, and how far it lies from its load address.
        settled: dict[int, tuple[int, int]] = {}
        named = []
        for row, first in zip(rows.tolist(), parsed.first_alike(rows).tolist(), strict=True):
            if not (pair := settled.get(first)):
                module, base = self.modules.identify(mapped := complete(parsed.mapped(row)), found)
                pair = module, (mapped.start - base + 2**63) % 2**64 - 2**63
                if mapped.description in found:
                    settled[first] = pair
            named.append(pair)
        if named:
            modules, distances = np.array(named, np.int64).T
            if self.modules.not_elf:  # a saved heap, such as a Lisp's, holds generated code
                is_writable = records["flags"][rows] & PROT_WRITE != 0
                modules[is_writable & np.isin(modules, list(self.modules.not_elf))] = ANONYMOUS_MODULE
            records["module"][rows] = modules
            records["base"][rows] = (records["address"][rows] - distances) * (modules != ANONYMOUS_MODULE)
        return records

    def attribute(self, records: NDArray, parsed: Parsed | None = None) -> Events:
        """`parsed` holds the samples' registers. `records` may be its own with others put among them."""
        if self._scout and len(records):
            codes, sites = np.empty(len(records), np.int32), np.empty(len(records), np.int64)
            self._scout, _ = self._track(self._scout, records, Output(_NO_EVENTS, _NO_IMAGES, codes, sites))
            if parsed:
                self._decode(records, parsed, codes, sites)
        counters = self._state.counters[0]
        counters["events"] = counters["new_images"] = 0
        out = Output(new_events(len(records) + _STARTS), np.empty(_STARTS, tasks.TASK), _NO_CODES, _NO_SITES)
        self._state, out = self._track(self._state, records, out)
        fields = ["image", "pid", "module", "time", "parent", "forked", "attached"]
        for row in out.images[: counters["new_images"]][fields].tolist():
            number, pid, module, time, parent, forked, attached = row
            self._catalog.images[number] = Image(pid, module, time, parent, bool(forked), bool(attached))
        events = out.events.select(slice(counters["events"]))
        self.modules.functions.number(events.function, events.site)
        return events.frozen()

    def describe(self, pids: NDArray) -> NDArray[np.int64]:
        """A row for each process: its executable, or -1 where it is not known, and its count of mappings."""
        found = np.empty((len(pids), 2), np.int64)
        tracker.describe(self._state, pids.astype(np.int64), found)
        return found

    def forget_plain_memory(self, pid: int) -> None:
        for state in filter(None, (self._state, self._scout)):
            tracker.forget_plain_memory(state, pid)

    def release(self) -> None:
        """Close the binaries that have gone out of use. Call it now and then."""
        mappings, owners = self._state.mappings, self._state.tasks[self._state.tasks["space_size"] > 0]
        spaces = [mappings["module"][at : at + mappings["start"][at]] for at in owners["space_at"].tolist()]
        self.modules.release(set(np.unique(np.concatenate(spaces)).tolist()))

    def _track(self, state: tasks.State, records: NDArray, out: Output) -> tuple[tasks.State, Output]:
        row = 0
        while (row := tracker.track(state, records, row, self.modules.facts, self._is_mremap, out)) < len(
            records
        ):
            counters = state.counters[0]
            if len(out.images) and counters["new_images"] == len(out.images):
                out = out._replace(images=np.resize(out.images, 2 * len(out.images)))
            elif len(out.images) and counters["events"] + 2 > out.events.size:
                out = out._replace(events=concatenate([out.events, new_events(len(records))]))
            else:
                state = tasks.enlarged(state)
        return state, out

    def _decode(self, records: NDArray, parsed: Parsed, codes: NDArray, sites: NDArray) -> None:
        rows, registers = parsed.registers(records)
        sites = sites[rows]
        _store(records, rows, sites, *self.modules.decoder.resolve(codes[rows], sites, registers))


@lean
def _store(
    records: NDArray, rows: NDArray, sampled: NDArray, addresses: NDArray, accesses: NDArray, sites: NDArray
) -> None:
    for index in range(len(rows)):
        record = records[rows[index]]
        record.address, record.access = addresses[index], accesses[index]
        record.shift = sites[index] - sampled[index]
