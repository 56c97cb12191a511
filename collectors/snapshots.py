"""Fills in from /proc what the records of a live recording do not say.

That is: processes that ran before it began, ranges that mremap moved or munmap removed, and whatever lost
records held, the ends of processes included.
"""

import time

import numpy as np
from numpy.typing import NDArray

from hwmon.collectors import procfs
from hwmon.collectors.attribution.attributor import Attributor
from hwmon.collectors.perf.parser import parse_mappings
from hwmon.collectors.records import RECORD, What
from hwmon.collectors.schema import ANONYMOUS_MODULE, NO_FUNCTION, NO_MODULE, Catalog, Events, Kind, Region

_REST_PER_READ = 200  # re-reading a process's maps takes at most 1/200 of the time
# V8 maps each new page of its heap at a random address. What it has unmapped would slow every later record.
_STALE_MAPPINGS = 4096
_SWEEP_SECONDS, _SWEEP_AFTER_LOSS = 30.0, 2.0


class Snapshots:
    def __init__(self, attributor: Attributor, catalog: Catalog) -> None:
        self._attributor, self._catalog = attributor, catalog
        self._doubted: set[int] = set()
        self._checked_since_loss: set[int] | None = None
        self._next_read = 0.0
        self._running: dict[int, int] = {}  # the image of each pid
        self._real_sizes: dict[int, int] = {}  # by pid: its mappings when they were last counted
        self._gone: dict[int, int] = {}  # when each image's process was found to be gone
        self._next_sweep = time.monotonic() + _SWEEP_SECONDS

    def complete(self, records: NDArray) -> NDArray:
        """Put a snapshot before the first record of each process that needs one."""
        what = records["what"]
        if (what == What.LOST).any():
            self.doubt_all()
            self._next_sweep = min(self._next_sweep, time.monotonic() + _SWEEP_AFTER_LOSS)
        forks = (what == What.FORK) & (records["value"] != records["pid"])
        active = np.flatnonzero((what <= What.MAP) & (records["kernel"] == 0) | forks)
        pids = np.where(forks, records["value"], records["pid"])[active]
        turns = np.flatnonzero(np.diff(pids, prepend=-1))
        pids, first = np.unique(pids[turns], return_index=True)
        announced = set(records["pid"][forks | (what == What.EXEC)].tolist())
        rows, inserts = [], []
        known, firsts = self._attributor.describe(pids).tolist(), active[turns[first]].tolist()
        for pid, (executable, size), row in zip(pids.tolist(), known, firsts, strict=True):
            is_stale = executable >= 0 and size > 2 * self._real_sizes.get(pid, 0) + _STALE_MAPPINGS
            if pid > 0 and pid not in announced and (self._needs_snapshot(pid, executable) or is_stale):
                inserts.append(snapshot := self._snapshot(pid, executable, int(records["time"][row])))
                rows += [row] * len(snapshot)
                if is_stale:
                    self._make_way(pid, snapshot)
        return np.insert(records, rows, np.concatenate(inserts)) if inserts else records

    def doubt_all(self) -> None:
        """Read each process's mappings again at its next record."""
        self._checked_since_loss = set()

    def notice(self, events: Events) -> None:
        """Remember the processes that touched memory of which we know nothing."""
        nowhere = (events.region == Region.UNKNOWN) & (events.access != 0) | (events.function == NO_FUNCTION)
        images = np.unique(events.image[nowhere & (events.kind <= Kind.FAULT)]).tolist()
        self._doubted = {self._catalog.images[image].pid for image in images if image in self._catalog.images}
        rows = np.flatnonzero((events.kind == Kind.START) | (events.kind == Kind.EXIT))
        for kind, image in zip(events.kind[rows].tolist(), events.image[rows].tolist(), strict=True):
            pid = self._catalog.images[image].pid
            if kind == Kind.START:
                self._running[pid] = image
            else:
                self._running.pop(pid, None)
                self._real_sizes.pop(pid, None)

    def missed_exits(self, seen_until: int) -> NDArray:
        """Records that end the processes whose own were lost, or came after they left the watched cgroup."""
        due = [image for image, noticed in self._gone.items() if noticed < seen_until]
        pids = [self._catalog.images[image].pid for image in due if image in self._catalog.images]
        ended = [pid for pid in pids if self._running.get(pid) in self._gone]
        for image in due:
            del self._gone[image]
        if time.monotonic() >= self._next_sweep:
            self._next_sweep = time.monotonic() + _SWEEP_SECONDS
            for pid, image in self._running.items():
                if not procfs.is_same_process(pid, self._catalog.images[image].time):
                    self._gone.setdefault(image, time.monotonic_ns())
        exits = np.zeros(len(ended), RECORD)
        exits["what"], exits["flags"], exits["time"] = What.EXIT, 1, seen_until
        exits["pid"] = exits["tid"] = ended
        return exits

    def _needs_snapshot(self, pid: int, executable: int) -> bool:
        if self._checked_since_loss is not None and pid not in self._checked_since_loss:
            if len(self._checked_since_loss) > 1 << 16:
                self._checked_since_loss.clear()
            self._checked_since_loss.add(pid)
            return True
        return executable < 0 or (pid in self._doubted and time.monotonic() >= self._next_read)

    def _make_way(self, pid: int, snapshot: NDArray) -> None:
        if len(snapshot):
            self._attributor.forget_plain_memory(pid)
        # What is left counts too, or a space that cannot shrink would be read at every batch.
        self._real_sizes[pid] = len(snapshot) + int(self._attributor.describe(np.array([pid]))[0, 1])

    def _snapshot(self, pid: int, executable: int, at: int) -> NDArray:
        began = time.thread_time()
        records = self._attributor.identify(parse_mappings(procfs.mappings(pid, time.monotonic_ns())))
        records["time"] = at
        if executable >= 0:
            self._next_read = time.monotonic() + _REST_PER_READ * (time.thread_time() - began)
        modules = records["module"][records["module"] > ANONYMOUS_MODULE]
        if executable >= NO_MODULE and len(modules) and not self._is_same(executable, modules[0]):
            unseen_exec = np.zeros(1, RECORD)
            unseen_exec[["what", "pid", "tid", "time", "flags"]] = (What.EXEC, pid, pid, at, 1)
            return np.concatenate([unseen_exec, records])
        return records

    def _is_same(self, first: int, second: int) -> bool:
        """A file that was renamed keeps its digest. One that we can no longer open keeps its path.

        One that has been hashed only now begins a new image, which can be matched with a baseline.
        """
        one, other = self._catalog.modules[first], self._catalog.modules[second]
        return one.identity == other.identity or (not other.digest and one.path == other.path)
