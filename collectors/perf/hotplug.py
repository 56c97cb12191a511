"""Notices CPUs that come or go. One that goes offline, as in hibernation, loses its events for good."""

import os

from hwmon.collectors.perf import abi
from hwmon.collectors.perf.session import online_cpus


class CpuWatch:
    """Make it before the events that it stands for. It needs the right to watch the whole host."""

    def __init__(self) -> None:
        self._cpus = online_cpus()
        self.clocks: dict[int, bytes] = {}  # by descriptor: the last reading
        counting = abi.Attr(type=abi.TYPE_SOFTWARE, config=abi.SW_CPU_CLOCK, exclude_kernel=1)
        try:
            for cpu in self._cpus:
                self.clocks[abi.perf_event_open(counting, -1, cpu)] = b""
        except OSError:
            self.close()
            raise

    def has_changed(self) -> bool:
        """A CPU that is back already shows by its clock, which has stood still since the call before."""
        before, self.clocks = self.clocks, {fd: os.read(fd, 8) for fd in self.clocks}
        return online_cpus() != self._cpus or any(before[fd] == now for fd, now in self.clocks.items())

    def close(self) -> None:
        while self.clocks:
            os.close(self.clocks.popitem()[0])
