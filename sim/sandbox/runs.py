"""Runs one job from the snapshot, within its limits, and turns what comes back into a trace."""

import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import msgspec

from hwmon import jit
from hwmon.collectors import linux
from hwmon.collectors.attribution.modules import Mapped
from hwmon.collectors.perf import datafile
from hwmon.collectors.schema import NO_IMAGE, Catalog, Events, Kind, Trace
from hwmon.collectors.tracefile import write_trace
from hwmon.errors import InputError, UsageError
from hwmon.sim.sandbox import guest, snapshot, tree
from hwmon.sim.sandbox.machine import Ended, Hardware, Machine, may_use_kvm, started
from hwmon.sim.sandbox.payload import Payload
from hwmon.sim.sandbox.tools import Tools

STOPPED = 124  # as timeout(1) has it
MIN_MEMORY, MAX_MEMORY, MAX_RATE = 256, 1 << 16, 10_000
_OWN_MEMORY = 64  # MiB of the guest's file system that perf and busybox take
_START_SECONDS, _GRACE_SECONDS = 300, 30


@dataclass(frozen=True)
class Settings:
    seconds: float = 60  # of the host's clock, from the program's start
    memory: int = 512  # MiB, as the next two
    max_output: float = 8
    max_trace: float = 1024  # of perf's stream
    rate: int = 1000
    syscalls: bool = True
    kvm: bool = True  # where it works

    def __post_init__(self) -> None:
        if not MIN_MEMORY <= self.memory <= MAX_MEMORY:
            raise UsageError(f"the guest's memory lies from {MIN_MEMORY} to {MAX_MEMORY:,} MiB")
        if not 1 <= self.rate <= MAX_RATE:
            raise UsageError(f"a guest's rate lies from 1 to {MAX_RATE:,} Hz")
        if not all(0 < limit < 1e9 for limit in (self.seconds, self.max_output, self.max_trace)):
            raise UsageError("the limits on time, output and trace lie above 0 and below a billion")

    @property
    def room(self) -> int:
        """Bytes for a job's files. The guest's file system may take half its memory."""
        return self.memory * 7 // 16 - _OWN_MEMORY << 20


@dataclass
class Outcome:
    status: int = STOPPED  # the command's, as a shell gives it
    ending: str = ""  # why the run ended, unless the command simply returned
    stdout: bytearray = field(default_factory=bytearray)
    stderr: bytearray = field(default_factory=bytearray)
    source: str = ""
    booted: bool = False  # there was no snapshot yet
    start_seconds: float = 0  # until the command started
    notes: list[str] = field(default_factory=list)


def run(payload: Payload, output: Path, tools: Tools, settings: Settings) -> Outcome:
    outcome = Outcome()
    with tempfile.TemporaryFile() as spool, ExitStack() as stack:
        root = jit.cache_root() or stack.enter_context(tempfile.TemporaryDirectory())
        (folder := Path(root, "snapshots")).mkdir(0o700, exist_ok=True)
        job = _Job(tree.pack(payload.tree), settings, folder, spool, outcome)
        if settings.kvm and may_use_kvm():
            try:
                job.run(Hardware(tools, settings.memory, kvm=True))
            except Ended as error:
                outcome.notes.append(f"emulating, as KVM does not work: {error}")
        if not outcome.source:
            job.run(Hardware(tools, settings.memory, kvm=False))
        spool.seek(0)
        _decode(spool, {**payload.code, guest.BUSYBOX: tools.busybox.read_bytes()}, output, outcome)
    return outcome


@dataclass
class _Job:
    archive: bytes
    settings: Settings
    folder: Path
    spool: BinaryIO
    outcome: Outcome

    def run(self, hardware: Hardware) -> None:
        """Raises Ended only while the command has not started, so that it never runs twice."""
        self._began = time.monotonic()
        init = guest.script(self.settings.rate, self.settings.syscalls)
        path = self.folder / snapshot.name_for(hardware, init)
        with suppress(FileNotFoundError, Ended):
            return self._resume(hardware, path)
        self.outcome.booted = True
        snapshot.take(hardware, init, path)
        return self._resume(hardware, path)

    def _resume(self, hardware: Hardware, path: Path) -> None:
        outcome = self.outcome
        self.spool.seek(0)
        self.spool.truncate()
        with path.open("rb", buffering=0) as file:
            os.utime(file.fileno())  # the least recently used go first
            before = self.spool.write(snapshot.read_preamble(file))
            with started(hardware, state=file.fileno()) as machine:
                # What is under way when the limit is reached, perf's ring at most, still fits.
                most = int(self.settings.max_trace * 2**20) + (16 << 20)
                machine.sinks = {
                    "perf": lambda data: self.spool.write(data[: max(most - self.spool.tell(), 0)]),
                    "stdout": lambda data: outcome.stdout.extend(data[: self._output_room()]),
                    "stderr": lambda data: outcome.stderr.extend(data[: self._output_room()]),
                }
                machine.send(self.archive)
                if not machine.wait(lambda: machine.said("started") is not None, _START_SECONDS):
                    raise machine.failure(f"the guest did not resume in {_START_SECONDS} s")
                outcome.source = "sandbox" if hardware.kvm else "emulated"
                outcome.start_seconds = time.monotonic() - self._began
                try:
                    self._watch(machine, lambda: machine.has_delivered("done", before))
                except Ended as error:
                    outcome.ending = f"{outcome.ending or 'the run broke off'}: {error}"

    def _output_room(self) -> int:
        return int(self.settings.max_output * 2**20) - len(self.outcome.stdout) - len(self.outcome.stderr)

    def _watch(self, machine: Machine, is_done: Callable[[], bool]) -> None:
        settings, outcome, received = self.settings, self.outcome, machine.received

        def excess() -> str:
            if received["stdout"] + received["stderr"] > settings.max_output * 2**20:
                return f"stopped: its output passed {settings.max_output:g} MiB (--max-output)"
            if received["perf"] > settings.max_trace * 2**20:
                return f"stopped: its recording passed {settings.max_trace:g} MiB (--max-trace)"
            return f"stopped: hwmon got {caught[0].name}" if caught else ""

        with _catching_signals() as caught:
            in_time = machine.wait(lambda: is_done() or excess(), settings.seconds)
        late = "" if in_time else f"stopped: it was still running after {settings.seconds:g} s (--seconds)"
        outcome.ending = excess() or late
        if outcome.ending:
            machine.send(b"stop\n")
            if not machine.wait(is_done, _GRACE_SECONDS):
                outcome.ending += ", and the guest no longer answers"
            return
        outcome.status = min((machine.said("done") or [STOPPED])[0], 255)
        if 0 < (number := outcome.status - 128) < signal.SIGRTMIN - 2:
            cause = f"{signal.Signals(number).name} ({signal.strsignal(number)})"
            hint = "; the guest may have run out of --memory" if number == signal.SIGKILL else ""
            outcome.ending = f"the program ended with status {outcome.status}: {cause}{hint}"


@contextmanager
def _catching_signals() -> Iterator[list[signal.Signals]]:
    caught: list[signal.Signals] = []
    in_main_thread = threading.current_thread() is threading.main_thread()
    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM) if in_main_thread else ():
            before = signal.signal(number, lambda got, _: caught.append(signal.Signals(got)))
            stack.callback(signal.signal, number, before)
        yield caught


def _decode(stream: BinaryIO, sent: dict[Path, bytes], output: Path, outcome: Outcome) -> None:
    with ExitStack() as stack:
        copies: dict[Path, BinaryIO] = {}

        def find(mapped: Mapped) -> int | None:
            """The guest's paths are only ever keys, so they cannot make the host open anything."""
            if (path := Path(os.fsdecode(mapped.path))) not in sent:
                return None
            if path not in copies:
                copies[path] = stack.enter_context(linux.sealed_file(sent[path]))
            return os.dup(copies[path].fileno())

        trace = datafile.read(stream, "the guest's recording", find=find, source=outcome.source)
        batches = _from_the_command_on(trace)
        if (first := next(batches, None)) is None:
            said = outcome.stderr[:500].decode(errors="replace").strip()
            cause = "; ".join(filter(None, (outcome.ending, said, *trace.notes)))
            raise InputError(f"nothing was recorded of the program: {cause or 'it did not start'}")
        trace.notes += [outcome.ending] * bool(outcome.ending)
        write_trace(output, replace(trace, batches=chain([first], batches)))
        outcome.notes += [note for note in trace.notes if note != outcome.ending]


def _from_the_command_on(trace: Trace) -> Iterator[Events]:
    """Damage ends the trace, and keeps what came before it."""
    first = NO_IMAGE
    try:
        for events in trace:
            if first := first or _drop_waiting_shell(trace.catalog):
                yield events.select((events.image >= first) | (events.kind == Kind.LOST))
    except InputError as error:
        trace.notes.append(str(error))


def _drop_waiting_shell(catalog: Catalog) -> int:
    """Returns the command's image, once it has begun."""
    images = catalog.images
    others = (
        n
        for n, each in images.items()
        if each.module and catalog.modules[each.module].path != str(guest.BUSYBOX)
    )
    if first := next(others, NO_IMAGE):
        for number in [each for each in images if NO_IMAGE < each < first]:
            del images[number]
        images[first] = msgspec.structs.replace(images[first], parent=NO_IMAGE)
    return first
