"""Runs a command under Valgrind's lackey, and turns the logs into events with real mappings."""

import platform
import re
import shutil
import time
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hwmon.collectors.attribution.attributor import Attributor
from hwmon.collectors.live import Recording
from hwmon.collectors.perf.parser import parse_mappings
from hwmon.collectors.readers import lackey
from hwmon.collectors.readers.scanner import Rows, Scanner
from hwmon.collectors.records import RECORD, What
from hwmon.collectors.schema import NO_IMAGE, Catalog, Coverage, Events, Header, Kind, Trace
from hwmon.collectors.targets import Command, Target
from hwmon.collectors.valgrind.logs import Log, LogFolder
from hwmon.collectors.valgrind.process import Mappings, Process, open_mapped
from hwmon.errors import HostError, UsageError

_OPTIONS = (
    *("--tool=lackey", "--command-line-only=yes", "--vgdb=no", "--basic-counts=no", "-v", "-v"),
    *("--trace-mem=yes", "--trace-syscalls=yes", "--trace-sched=yes", "--trace-children=yes"),
)
_FORKED = re.compile(rb"fork\)?: process \d+ created child (\d+)")
_PID_BITS = 22


@dataclass
class _Task:
    """A pid, with its logs in order: a fork starts one, and so does each exec."""

    process: Process
    logs: deque[Log] = field(default_factory=deque)
    scanner: Scanner = field(init=False)
    calls: lackey.Calls = field(init=False)
    has_run: bool = False  # in this log
    is_new_program: bool = False

    def begin_log(self) -> None:
        self.scanner, self.calls = Scanner(lackey.GRAMMAR, "Valgrind's log", "lackey"), lackey.Calls()
        self.has_run = self.is_new_program = False


class ValgrindCollector:
    """Stands in for `LiveCollector`. Time counts events, as Valgrind gives none."""

    def __init__(self, target: Target, recording: Recording) -> None:
        if not isinstance(target, Command):
            raise UsageError(f"Valgrind cannot attach to {target.name}", "Give it a command: -- CMD...")
        if not (valgrind := shutil.which("valgrind")):
            raise HostError("the source 'valgrind' needs Valgrind", "Install it: apt-get install valgrind")
        self.target, self.recording = target, recording
        self.stopping, self.lost = False, 0
        self.lacks: list[str] = []
        self.passed_over: list[str] = []
        catalog = Catalog.new()
        catalog.coverage.append(Coverage(period=1, all_syscalls=bool(recording.syscalls)))
        self.attributor = Attributor(catalog, open_mapped, decodes=False)
        self._tasks: dict[int, _Task] = {}
        self._unclaimed: list[Log] = []
        self._time = 0
        self._start_folder = bytes(Path(target._options.get("cwd") or ".").absolute())
        self._folder = LogFolder()
        try:
            log_files = str(self._folder.path).replace("%", "%%") + "/%p"
            target._argv = [valgrind, *_OPTIONS, f"--log-file={log_files}", "--", *target._argv]
            target.attach(lambda scope: None)
        except BaseException:
            self.close()
            raise
        self.trace = Trace(
            target.name, Header("live", "valgrind", platform.machine()), catalog, self._batches()
        )

    def close(self) -> None:
        self._folder.close()
        for log in (*self._folder.new, *self._unclaimed, *(g for t in self._tasks.values() for g in t.logs)):
            log.terminate()  # or it would fill the disk with a log that nobody reads
            log.close()
        self.target.close()

    def __enter__(self) -> ValgrindCollector:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _batches(self) -> Iterator[Events]:
        """Until the command and all that it started have ended."""
        while not self.stopping:
            # A child may be about to open its log. Ask before looking, so that none slips between.
            ended = self.target.has_ended() and not any(map(self._folder.may_get_log_of, self._tasks))
            self._claim_logs()
            busy = False
            for task in list(self._tasks.values()):
                busy |= yield from self._advance(task)
            if ended and not busy and not self._unclaimed and not self._has_open_logs():
                break
            if not busy:
                time.sleep(self.recording.interval / 2)
        if not self.trace.catalog.images.keys() - {NO_IMAGE}:
            raise HostError(f"Valgrind could not run {self.target.name}")
        for pid in self._tasks:
            yield self._attribute([self._record(What.EXIT, pid, flags=1)])

    def _claim_logs(self) -> None:
        """A child's log waits until its parent's has told of the fork."""
        try:
            self._folder.look()
        except OSError as error:
            raise HostError(
                f"cannot read Valgrind's logs in {self._folder.path}: {error.strerror}"
            ) from error
        while self._folder.new:
            self._unclaimed.append(self._folder.new.popleft())
        waiting, self._unclaimed = self._unclaimed, []
        for log in waiting:
            if log.pid not in self._tasks and not self._has_open_logs():
                self._add_task(Process(log.pid, self._start_folder))
            (self._tasks[log.pid].logs if log.pid in self._tasks else self._unclaimed).append(log)

    def _has_open_logs(self) -> bool:
        return any(task.logs for task in self._tasks.values())

    def _add_task(self, process: Process) -> None:
        self._tasks[process.pid] = task = _Task(process)
        task.begin_log()

    def _advance(self, task: _Task) -> Generator[Events, None, bool]:
        """Read one piece of a log. Returns whether there was anything to do."""
        if not task.logs:
            return False
        log = task.logs[0]
        is_complete = len(task.logs) > 1 or not log.has_writer()
        piece = log.read()
        if not piece and not is_complete:
            return False
        for rows in task.scanner.feed(piece or b"\n"):
            if (events := self._attribute(self._records(task, rows))).size:
                yield events
        if not piece:
            self._claim_logs()  # it may have run another program just before it ended
            task.logs.popleft().close()
            task.begin_log()
            if not task.logs:
                del self._tasks[log.pid]
                if (events := self._attribute([self._record(What.EXIT, log.pid, flags=1)])).size:
                    yield events
        return True

    def _records(self, task: _Task, rows: Rows) -> list[NDArray]:
        pid = task.process.pid
        accesses = np.zeros(rows.size, RECORD)
        for column in ("ip", "address", "access"):
            accesses[column] = rows[column]
        # Valgrind numbers each process's threads from 1.
        accesses["pid"], accesses["tid"] = pid, pid + (np.maximum(rows["tid"] - 1, 0) << _PID_BITS)
        parts, start = [], 0
        for row, text in [*lackey.remarks(rows), (rows.size, b"")]:
            if row > start:
                if task.is_new_program and not task.has_run:  # a program's first access is to its stack
                    parts.append(self._mappings(task.process.first_stack(int(accesses["address"][start]))))
                task.has_run = True
                parts.append(accesses[start:row])
            start = row + 1
            if text:
                parts += self._remark(task, text, accesses[row : row + 1])
        return parts

    def _remark(self, task: _Task, text: bytes, place: NDArray) -> Iterator[NDArray]:
        process = task.process
        if not (task.has_run or task.is_new_program) and b"Reading syms" in text:
            task.is_new_program = True
            process.replace_program()
            yield self._record(What.EXEC, process.pid)
        if not task.has_run and (mappings := process.loaded(text)):
            yield self._mappings(mappings)
        for kind, call in task.calls.follow(text):
            if kind == Kind.RETURN and (mappings := process.follow(call)):
                yield self._mappings(mappings)
            if self.recording.syscalls:
                record = place.copy()
                record["what"], record["user_ip"] = kind, record["ip"]
                for column, value in lackey.kept_columns(kind, call).items():
                    record[column] = value
                yield record
        if (forked := _FORKED.search(text)) and (child := int(forked[1])) not in self._tasks:
            self._add_task(process.forked(child))
            yield self._record(What.FORK, child, value=process.pid)

    def _mappings(self, mappings: Mappings) -> NDArray:
        return self.attributor.identify(parse_mappings(mappings))

    def _record(self, what: What, pid: int, value: int = 0, flags: int = 0) -> NDArray:
        record = np.zeros(1, RECORD)
        record[["what", "pid", "tid", "value", "flags"]] = (what, pid, pid, value, flags)
        return record

    def _attribute(self, parts: list[NDArray]) -> Events:
        # As bytes: numpy would copy the records field by field, and lose their padding.
        records = np.concatenate([np.zeros(0, np.uint8), *(part.view(np.uint8) for part in parts)]).view(
            RECORD
        )
        records["time"] = self._time + np.arange(1, len(records) + 1)
        self._time += len(records)
        return self.attributor.attribute(records)
