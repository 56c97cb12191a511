"""Records more of single processes for a while, on top of what a live collector records of all."""

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from hwmon.collectors import procfs, syscalls
from hwmon.collectors.perf import events
from hwmon.collectors.perf.session import Opened, Scope
from hwmon.collectors.records import What
from hwmon.collectors.schema import Abi, Coverage, call_code
from hwmon.collectors.sources import SOURCES
from hwmon.errors import HostError

if TYPE_CHECKING:
    from hwmon.collectors.live import LiveCollector

MOST_EVENTS = 4096  # for one process: each thread needs a few on each CPU
_STILL_ON = 2**63 - 1


@dataclass
class _Span:
    pid: int
    rate: int  # of both samplers together, or 0 if there is no second one
    all_syscalls: bool
    since: int
    opened: Opened
    until: int = _STILL_ON


class Escalations:
    def __init__(self, collector: LiveCollector) -> None:
        self._collector = collector
        self.active: dict[int, _Span] = {}  # by image
        self._spans: list[_Span] = []  # with those whose records may still come

    def begin(self, image: int, rate: int = 0, all_syscalls: bool = False, faults: bool = False) -> bool:
        """Sample an image at `rate` in all. False if it is gone, has too many threads or cannot be opened."""
        collector, own = self._collector, self._collector.catalog.images[image]
        resting, session = collector.coverage, collector.session
        rate = rate if rate > collector.rate and collector.source != "ibs" else 0  # a CPU runs one IBS event
        faults = faults and not resting.faults
        self.end(image)
        try:
            sampler = SOURCES[collector.source]
            wanted = sampler(rate - collector.rate, resting.kernel).events if rate else []
            raw = events.marked(events.all_syscalls()) if all_syscalls and not resting.all_syscalls else []
            wanted = [*wanted, *raw, *[events.faults()] * faults]
            threads = procfs.threads(own.pid)
            if not 0 < len(wanted) * len(threads) * len(session.cpus) <= MOST_EVENTS:
                return False
            since = time.monotonic_ns()
            opened = session.open(wanted, Scope(threads, one_process=True))
        except OSError, HostError:
            return False
        if not (opened and procfs.is_same_process(own.pid, own.time)):
            session.shut(opened)
            return False
        self.active[image] = _Span(own.pid, rate, bool(raw), since, opened)
        self._spans.append(self.active[image])
        period = sampler(rate, resting.kernel).period if rate else 0
        collector.catalog.coverage.append(Coverage(since, image, period, faults, all_syscalls=bool(raw)))
        return True

    def end(self, image: int) -> None:
        if span := self.active.pop(image, None):
            span.until = time.monotonic_ns()
            self._collector.session.shut(span.opened)
            self._collector.catalog.coverage.append(Coverage(span.until, image))

    def end_all(self) -> None:
        for image in list(self.active):
            self.end(image)

    def adjust(self, records: NDArray) -> None:
        """Count each syscall and each moment of CPU time once, though two events saw it."""
        self._spans = [span for span in self._spans if span.until + 10**9 >= self._collector.seen_until]
        if not self._spans:
            return
        what, times = records["what"], records["time"]
        timed, doubled = (what == What.SAMPLE) & (records["value"] > 0), np.zeros(len(records), np.bool_)
        for span in self._spans:
            inside = (records["pid"] == span.pid) & (span.since <= times) & (times <= span.until)
            if span.rate:
                records["value"][inside & timed] = 10**9 // span.rate
            if span.all_syscalls:
                doubled |= inside
        layouts, names = self._collector.session.layouts, self._collector.coverage.syscalls
        is_raw = (layouts.tables.layouts["sample_type"] & events.MARK != 0)[records["layout"]]
        native = syscalls.ABI_OF_MACHINE.get(layouts.machine, Abi.UNKNOWN)
        numbers = syscalls.numbers(native)
        # A call's own tracepoint sees only the native ABI, and no result but mremap's.
        for kind, own in ((What.SYSCALL, names), (What.RETURN, {"mremap"} & set(names))):
            codes = [call_code(native, numbers[name]) for name in own if name in numbers]
            is_covered = np.isin(records["call"], codes)
            # Where the call's own tracepoint is thinned, the raw one has them all.
            what[(what == kind) & np.where(is_raw, is_covered, doubled & ~is_covered)] = What.NOTHING
