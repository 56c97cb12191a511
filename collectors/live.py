"""The live collector: samples a target through perf, and yields attributed events in time order."""

import os
import platform
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from hwmon.collectors import procfs
from hwmon.collectors.attribution.attributor import Attributor
from hwmon.collectors.digests import Digests
from hwmon.collectors.escalations import Escalations
from hwmon.collectors.perf import access, events
from hwmon.collectors.perf.parser import END_OF_TIME, Parser, parse_mappings
from hwmon.collectors.perf.session import Opened, Scope, Session
from hwmon.collectors.records import RECORD, What
from hwmon.collectors.schema import Catalog, Coverage, Events, Header, Trace
from hwmon.collectors.snapshots import Snapshots
from hwmon.collectors.sources import SOURCES
from hwmon.collectors.syscalls import OPENS
from hwmon.collectors.targets import Target
from hwmon.errors import HostError, UsageError

MAX_RATE = 100_000  # the kernel's timers fire at most every 10 µs
_SETTLE = 20_000_000  # nanoseconds that a record may take from its time stamp into its ring
_CLUTTER = (1000, 4000, 50_000)  # modules, files and functions
_FILLING = 5.0  # seconds


@dataclass(frozen=True)
class Recording:
    """What to record."""

    source: str = "auto"
    rate: int = 1000  # samples per second of CPU time
    syscalls: bool | tuple[str, ...] = True  # all, none or those named
    faults: bool = True
    fault_thinning: int = 1  # one in so many is recorded
    kernel: bool = True
    ring_bytes: int = 8 << 20  # for each CPU; a power of two
    all_rings: int = 256 << 20  # on a host with many CPUs, each gets less
    hashes_late: bool = False  # huge binaries go unnamed for a while, where they would hold up the rings
    interval: float = 0.05  # seconds between reads of the rings


class LiveCollector:
    """Starts watching when it is made. Iterate over `trace`, or call `read` yourself; then `close`."""

    def __init__(self, target: Target, recording: Recording) -> None:
        if not 1 <= recording.rate <= MAX_RATE:
            raise UsageError(f"the rate must be from 1 to {MAX_RATE} Hz, not {recording.rate}")
        if recording.source not in ("auto", *SOURCES):
            raise UsageError(
                f"there is no source '{recording.source}'", f"Choose from: auto, {', '.join(SOURCES)}."
            )
        self.target, self.recording = target, recording
        self.stopping = False  # set it, from a signal handler too, to end `trace`
        self.lost = 0
        self.lacks: list[str] = []  # what this host or user cannot record
        self.passed_over: list[str] = []  # why `auto` took no better source
        self.sampler: Opened = []
        self.source = ""
        self.rate = recording.rate
        self.ignored_pid = 0  # besides 0 itself, which stands for all tasks outside our pid namespace
        self.seen_until = 0  # no event that is older is still to come
        self._reported_lost = 0
        self.open_thinning = 1  # one in so many opens for reading is recorded
        self._calls: dict[str, Opened] = {}
        self._reading_opens: Opened = []
        self._faults: Opened = []
        self._switched_off: set[str] = set()
        procfs.check_pid_namespace()
        self._digests, self._hashed_late = Digests() if recording.hashes_late else None, 0
        self._new_tables()
        try:
            fair_share = 1 << (recording.all_rings // (os.cpu_count() or 1)).bit_length() - 1
            self.session = Session(min(recording.ring_bytes, fair_share))
        except OSError as error:
            raise access.refusal(error, target.name, target.paranoid_needed) from error
        self._parser = Parser(self.session.layouts)
        self.escalations = Escalations(self)
        try:
            self._warm_up()
            target.attach(self._open)
        except BaseException:
            self.close()
            raise
        access.allow_many_files()  # one for each binary; a command that we started has kept its own limit
        header = Header("live", self.source, platform.machine(), procfs.wall_clock_offset())
        self.trace = Trace(target.name, header, self.catalog, self._batches())

    def read(self, last: bool = False) -> Events:
        """Whatever has happened since the call before. After the `last` read, nothing more is recorded."""
        if last:
            self.session.stop()
        now = time.monotonic_ns()
        self.empty_rings()
        self.session.forget_closed()
        parsed = self._parser.release(END_OF_TIME if last else now - _SETTLE)
        raw = parsed.records
        raw["what"][((raw["pid"] == 0) | (raw["pid"] == self.ignored_pid)) & (raw["what"] != What.LOST)] = (
            What.NOTHING
        )
        self.escalations.adjust(raw)
        if self._digests and self._digests.finished != self._hashed_late:
            self._hashed_late = self._digests.finished
            self._snapshots.doubt_all()
        records = self._snapshots.complete(self.attributor.identify(parsed))
        before, after = self._snapshots.missed_exits(self.seen_until), self._count_losses(records, last, now)
        if len(before) or len(after):
            records = np.concatenate([before, records, after])
        self.seen_until = now - _SETTLE
        batch = self.attributor.attribute(records, parsed)
        self._snapshots.notice(batch)
        return batch

    def empty_rings(self) -> None:
        """Keeps them from overflowing during other work. The next `read` has their records."""
        for data in self.session.drain():
            self._parser.push(data)

    @property
    def coverage(self) -> Coverage:
        """What is being recorded of every image."""
        return next(part for part in reversed(self.catalog.coverage) if not part.image)

    def set_rate(self, rate: int) -> None:
        """For a cgroup or the whole host."""
        sampling, old = SOURCES[self.source](rate, self.coverage.kernel), self.sampler

        def reopen(scope: Scope) -> None:
            self.sampler = self.session.open(sampling.events, scope)

        self.target.attach(reopen)
        self.session.shut(old)
        self.rate = rate
        self._cover(period=sampling.period)

    def switch_syscall(self, name: str, on: bool) -> None:
        """One of those that the recording names. Of opens, only those that write."""
        self.session.switch(self._calls[name], on)
        (self._switched_off.discard if on else self._switched_off.add)(name)
        self._cover_syscalls()

    def switch_faults(self, on: bool) -> None:
        """If the recording has them."""
        self.session.switch(self._faults, on)
        self._cover(faults=on)

    def has_syscall(self, name: str) -> bool:
        return name in self._calls and name not in self._switched_off

    def thin_reading_opens(self, thinning: int) -> None:
        """For a cgroup or the whole host."""
        self.session.set_period(self._reading_opens, thinning)
        self.open_thinning = thinning
        self._cover_syscalls()

    def is_cluttered(self) -> bool:
        """Whether the tables have grown so far since they were new that `renew` is worth its cost."""
        sizes = (len(self.catalog.modules), self.attributor.modules.file_count, len(self.catalog.functions))
        if time.monotonic() < self._settled_at:  # the programs that are running fill them first
            self._settled_sizes = sizes
        limits = (2 * size + more for size, more in zip(self._settled_sizes, _CLUTTER, strict=True))
        return any(size > limit for size, limit in zip(sizes, limits, strict=True))

    def renew(self) -> None:
        """Let go of all binaries, functions and images. Running processes come anew, in a new `catalog`."""
        self.escalations.end_all()
        coverage = self.coverage
        self._new_tables()
        self.catalog.coverage.append(coverage)
        self.trace.catalog = self.catalog
        self._declare_kernel()

    def close(self) -> None:
        if self._digests:
            self._digests.close()
        self.session.close()
        self.target.close()

    def __enter__(self) -> LiveCollector:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _batches(self) -> Iterator[Events]:
        last = False
        while not last:
            self.session.wait(
                self.recording.interval, [] if self.target.pidfd is None else [self.target.pidfd]
            )
            last = self.stopping or self.target.has_ended()
            yield self.read(last)  # even if empty, so that a reader can do other work meanwhile

    def _new_tables(self) -> None:
        self.catalog = Catalog.new()
        self._settled_at, self._settled_sizes = time.monotonic() + _FILLING, (0, 0, 0)
        self.attributor: Attributor = Attributor(
            self.catalog, procfs.open_mapped, decodes=platform.machine() == "x86_64"
        )
        if self._digests:
            self.attributor.modules.is_ready = self._digests.is_ready
        self._snapshots = Snapshots(self.attributor, self.catalog)

    def _cover(self, **changes: object) -> None:
        self.catalog.coverage.append(replace(self.coverage, time=time.monotonic_ns(), **changes))

    def _cover_syscalls(self) -> None:
        """A call of which only some are recorded does not count."""
        partial = {*self._switched_off, *(OPENS if self.open_thinning > 1 else ())}
        self._cover(syscalls=tuple(name for name in self._calls if name not in partial))

    def _count_losses(self, records: NDArray, last: bool, now: int) -> NDArray:
        """The kernel reports a loss only ahead of the next record that fits. Returns one for the rest."""
        for row in np.flatnonzero(records["what"] == What.LOST).tolist():
            self._reported_lost += int(records["value"][row])
            records["value"][row] = news = max(self._reported_lost - self.lost, 0)
            self.lost += news
        unreported = self.session.lost() - self.lost if last or self.session.fullest > 0.5 else 0
        burst = np.zeros(int(unreported > 0), RECORD)
        burst[["what", "time", "value"]] = (What.LOST, now if last else now - _SETTLE, unreported)
        self.lost += max(unreported, 0)
        return burst

    def _warm_up(self) -> None:
        """Run every kernel before the rings start to fill, as a first run must compile them."""
        self._declare_kernel()
        self.attributor.forget_plain_memory(0)
        self.read()

    def _declare_kernel(self) -> None:
        kernel = procfs.declare_kernel(self.attributor.modules) if self.recording.kernel else []
        self.attributor.attribute(self.attributor.identify(parse_mappings(kernel)))

    def _open(self, scope: Scope) -> None:
        if not scope.from_exec:
            access.allow_many_files()
        try:
            self.session.open([events.side_band()], scope)
            period, kernel = self._open_sampler(scope)
            if self.recording.faults:
                self._faults = self.session.open([events.faults(self.recording.fault_thinning)], scope)
        except OSError as error:
            raise access.refusal(error, self.target.name, self.target.paranoid_needed) from error
        names = self._open_syscalls(scope)
        coverage = Coverage(
            time.monotonic_ns(), 0, period, self.recording.faults, kernel, names is None, names or ()
        )
        self.catalog.coverage.append(coverage)

    def _open_sampler(self, scope: Scope) -> tuple[int, bool]:
        """Take the first source that opens, with kernel samples if we may."""
        names = list(SOURCES) if self.recording.source == "auto" else [self.recording.source]
        for name in names:
            try:
                opened = self._open_source(name, scope)
            except HostError as error:
                if name == names[-1]:
                    raise
                self.passed_over.append(str(error))
            else:
                self.source = name
                return opened
        raise AssertionError

    def _open_source(self, name: str, scope: Scope) -> tuple[int, bool]:
        kernel = self.recording.kernel
        try:
            try:
                sampling = SOURCES[name](self.recording.rate, kernel)
                self.sampler = self.session.open(sampling.events, scope)
            except PermissionError:
                if not kernel:
                    raise
                sampling = SOURCES[name](self.recording.rate, kernel := False)
                self.sampler = self.session.open(sampling.events, scope)
                self.lacks.append("kernel samples")
        except OSError as error:
            raise access.refusal(
                error, f"{self.target.name} with {name}", self.target.paranoid_needed
            ) from error
        return sampling.period, kernel

    def _open_syscalls(self, scope: Scope) -> tuple[str, ...] | None:
        """The names of the calls that are on, or None if all are."""
        wanted = self.recording.syscalls
        if not wanted:
            return ()
        chosen = {"": events.all_syscalls()} if wanted is True else events.chosen_syscalls(wanted)
        with suppress(PermissionError):
            for name, group in chosen.items():
                self._calls[name] = self.session.open(group, scope)
            if wanted is not True:
                self._reading_opens = self.session.open(events.reading_opens(wanted), scope)
            if any(self._calls.values()):
                return None if wanted is True else tuple(chosen)
        self.lacks.append("syscalls")
        return ()
