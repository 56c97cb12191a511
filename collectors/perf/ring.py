"""One CPU's ring buffer."""

import mmap
import platform
import threading

import numpy as np

from hwmon.collectors.perf.words import Bytes

_HEAD, _TAIL = 1024 // 8, 1032 // 8  # in struct perf_event_mmap_page
_NEEDS_FENCE = platform.machine() not in ("x86_64", "i686")


class Ring:
    def __init__(self, memory: mmap.mmap) -> None:
        """`memory` is a control page, then a power of two of data pages."""
        self._control = np.frombuffer(memory, np.uint64, _TAIL + 1)
        self._data = np.frombuffer(memory, np.uint8, offset=mmap.PAGESIZE)

    @property
    def waiting(self) -> int:
        return int(self._control[_HEAD]) - int(self._control[_TAIL])

    def drain(self) -> Bytes:
        """Copy out all waiting records."""
        head, tail, size = int(self._control[_HEAD]), int(self._control[_TAIL]), len(self._data)
        if head == tail:
            return self._data[:0].copy()
        _fence()
        first, last = tail % size, head % size
        parts = [self._data[first:last]] if first < last else [self._data[first:], self._data[:last]]
        copied = np.concatenate(parts)
        _fence()
        self._control[_TAIL] = head
        return copied


def _fence() -> None:
    """Weakly ordered CPUs need a barrier here. Releasing a lock and then taking it is one."""
    if _NEEDS_FENCE:
        lock = threading.Lock()
        for _ in range(2):
            with lock:
                pass
