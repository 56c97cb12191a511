"""Open perf events and their rings, one ring for each CPU."""

import errno
import fcntl
import mmap
import os
import platform
import select
import struct
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from hwmon.collectors.perf import abi, events
from hwmon.collectors.perf.events import Event
from hwmon.collectors.perf.layouts import Layouts
from hwmon.collectors.perf.ring import Ring
from hwmon.collectors.perf.words import Bytes
from hwmon.errors import HostError

_SMALLEST_RING = 16 << 10
_INHERIT_THREAD = 1 << 9  # among an Attr's later flags. It came with commit 2b26f0aa0049, in Linux 5.13


class Scope(NamedTuple):
    """Whose events to take. The default is everyone's."""

    tasks: Sequence[int] = (-1,)  # threads, with their future children; or a cgroup's descriptor
    is_cgroup: bool = False
    from_exec: bool = False  # only those children that run a new program, from then on
    one_process: bool = False  # of the threads' children, only further threads


# The descriptor and the id of each opened event.
Opened = list[tuple[int, int]]


def parse_cpus(text: str) -> list[int]:
    """Read a list such as `0-3,8`."""
    bounds = [[int(number) for number in part.split("-")] for part in text.strip().split(",") if part]
    return [cpu for pair in bounds for cpu in range(pair[0], pair[-1] + 1)]


def online_cpus() -> list[int]:
    return parse_cpus(Path("/sys/devices/system/cpu/online").read_text())


class Session:
    def __init__(self, ring_bytes: int) -> None:
        """Rings get `ring_bytes` each, or as much as the limit on locked memory allows."""
        self.layouts = Layouts(platform.machine())
        self.cpus = online_cpus()
        self.ring_bytes = ring_bytes
        self._rings: list[Ring] = []
        self._owners: dict[int, int] = {}
        self._open: set[int] = set()
        self._lost_by_closed = 0
        self._closed_ids: list[int] = []
        self.fullest = 0.0  # the largest share of a ring that the last drain found in use
        self._read_format = abi.FORMAT_LOST
        self._poll = select.poll()
        try:
            self._make_rings()
        except BaseException:
            self.close()
            raise

    def open(self, wanted: Iterable[Event], scope: Scope) -> Opened:
        """Open all of the events or, with an OSError, none. Threads that have ended are passed over."""
        opened: Opened = []
        try:
            leaders: dict[tuple[int, int], int] = {}
            for event in wanted:
                first = len(opened)
                attr = abi.Attr.from_buffer_copy(event.attr)
                attr.inherit = not scope.is_cgroup and scope.tasks[0] >= 0
                attr.enable_on_exec, attr.disabled = scope.from_exec, 1
                attr.later_flags |= _INHERIT_THREAD * scope.one_process
                for place in ((task, cpu) for task in scope.tasks for cpu in self.cpus):
                    if event.cpus is not None and place[1] not in event.cpus:
                        continue
                    group = leaders.get(place, -1) if event.follows else -1
                    try:
                        fd = self._open_event(attr, *place, group, abi.FLAG_PID_CGROUP * scope.is_cgroup)
                    except ProcessLookupError:
                        continue
                    leaders[place] = fd if group < 0 else group
                    opened.append((fd, struct.unpack("Q", fcntl.ioctl(fd, abi.IOC_ID, bytes(8)))[0]))
                    fcntl.ioctl(fd, abi.IOC_SET_OUTPUT, self._owners[place[1]])
                    if event.condition:
                        fcntl.ioctl(fd, abi.IOC_SET_FILTER, event.condition.encode() + b"\0")
                self.layouts.add(attr, [event_id for _, event_id in opened[first:]], event.meaning)
        except OSError:
            self.layouts.add(attr, [event_id for _, event_id in opened[first:]], event.meaning)
            self.shut(opened)
            raise
        if not scope.from_exec:
            self.switch(opened, on=True)
        return opened

    def shut(self, opened: Opened) -> None:
        """Close events. Their layouts stay until `forget_closed`, for the records still in the rings."""
        self.switch(opened, on=False)
        for fd, event_id in opened:
            self._closed_ids.append(event_id)
            self._lost_by_closed += self._lost(fd)
            self._open.remove(fd)
            os.close(fd)

    def forget_closed(self) -> None:
        """Call it once the parser has all that was drained since events were closed."""
        if self._closed_ids:
            self.layouts.remove(self._closed_ids)
            self._closed_ids = []

    def switch(self, opened: Opened, on: bool) -> None:
        for fd, _ in opened:
            fcntl.ioctl(fd, abi.IOC_ENABLE if on else abi.IOC_DISABLE)

    def set_period(self, opened: Opened, period: int) -> None:
        for fd, _ in opened:
            fcntl.ioctl(fd, abi.IOC_PERIOD, struct.pack("Q", period))

    def wait(self, seconds: float, wakers: Sequence[int] = ()) -> None:
        """Sleep until a ring is a quarter full, one of `wakers` is readable, or the time is up."""
        for fd in wakers:
            self._poll.register(fd, select.POLLIN)
        deadline = time.monotonic() + seconds
        # The kernel wakes us after so many bytes, however many of them we have read since.
        while ready := self._poll.poll(max(deadline - time.monotonic(), 0) * 1000):
            is_ring = all(fd not in wakers and what == select.POLLIN for fd, what in ready)
            if not is_ring or 4 * max(ring.waiting for ring in self._rings) >= self.ring_bytes:
                break
        for fd in wakers:
            self._poll.unregister(fd)

    def drain(self) -> list[Bytes]:
        drained = [data for ring in self._rings if len(data := ring.drain())]
        self.fullest = max(map(len, drained), default=0) / self.ring_bytes
        return drained

    def stop(self) -> None:
        for fd in self._open:
            fcntl.ioctl(fd, abi.IOC_DISABLE)

    def lost(self) -> int:
        """How many records were lost in all, which the rings may not have said yet."""
        return self._lost_by_closed + sum(map(self._lost, self._open))

    def close(self) -> None:
        self._rings.clear()
        while self._open:
            os.close(self._open.pop())

    def _lost(self, fd: int) -> int:
        return struct.unpack("QQ", os.read(fd, 16))[1] if self._read_format else 0

    def _open_event(self, attr: abi.Attr, task: int, cpu: int, group: int = -1, flags: int = 0) -> int:
        attr.read_format = self._read_format
        fd = abi.perf_event_open(attr, task, cpu, group, flags)
        self._open.add(fd)
        return fd

    def _make_rings(self) -> None:
        """The rings belong to idle events on our main thread, so they outlast whatever is watched."""
        while True:
            attr = events.new_attr(
                abi.TYPE_SOFTWARE, abi.SW_DUMMY, 1, exclude_kernel=1, disabled=1, watermark=1
            )
            attr.wakeup_watermark = self.ring_bytes // 8
            try:
                self._owners = {cpu: self._open_event(attr, os.getpid(), cpu) for cpu in self.cpus}
            except OSError as error:
                if error.errno != errno.EINVAL or not self._read_format:
                    raise
                self._read_format = 0  # it came with commit 119a784c8127, in Linux 6.0
                continue
            try:
                size = mmap.PAGESIZE + max(self.ring_bytes, mmap.PAGESIZE)
                self._rings = [Ring(mmap.mmap(fd, size)) for fd in self._owners.values()]
                break
            except OSError as error:
                self.close()
                self.ring_bytes //= 2
                if self.ring_bytes < _SMALLEST_RING:
                    fix = "Raise `ulimit -l`, or run `sudo sysctl kernel.perf_event_mlock_kb=2052`."
                    raise HostError(
                        f"no locked memory is left for perf's rings: {error.strerror}", fix
                    ) from error
        self.layouts.add(attr, (), events.Meaning())
        for fd in self._owners.values():
            self._poll.register(fd, select.POLLIN)
