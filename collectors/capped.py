"""Works on untrusted input in a child process, under caps on CPU time and memory.

The child is a fresh interpreter, not a fork: it inherits no threads, locks or open perf events. It serves one
file after another, and is replaced only when a file ends it. It bounds cost and contains crashes, but keeps
its parent's privileges.
"""

import atexit
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from hwmon.collectors.elf import open_regular
from hwmon.errors import HostError, HwmonError, InputError

# A child that waits, on a dead network mount say, uses no CPU time. A busy host must not trip this cap.
_WALL_SECONDS_PER_CPU_SECOND = 12
_START_SECONDS = 120
_CHILD = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as me; me.serve(int(sys.argv[1]))"


@dataclass(frozen=True)
class Caps:
    cpu_seconds: float = 10
    memory_bytes: int = 1 << 30  # imports and read-only file mappings do not count
    wall_seconds: float | None = None
    task: str = "parsing it"  # for messages


def parse_capped[Result](
    function: Callable[..., Result], path: Path, *arguments: Any, caps: Caps = Caps()
) -> Result:
    """Return `function(file, *arguments)`, where `file` is the regular file at `path`, open in binary mode.

    The function must be importable by name. Whatever it raises, and a breach of the caps, arrives as an
    `InputError` that starts with the path. Threads may call this at once: each gets a child of its own.
    """
    try:
        descriptor = open_regular(path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    try:
        result, cause = _call(descriptor, function, arguments, caps)
    finally:
        os.close(descriptor)
    if cause:
        raise InputError(f"{path}: {cause}")
    return result


def run_capped[Result](function: Callable[..., Result], *arguments: Any, caps: Caps) -> Result:
    """The same, for a function that opens its own files."""
    result, cause = _call(None, function, arguments, caps)
    if cause:
        raise InputError(cause)
    return result


def _call(descriptor: int | None, function: Callable, arguments: tuple, caps: Caps) -> tuple[Any, str]:
    child = _take_child()
    try:
        outcome = child.call(descriptor, function, arguments, caps)
    except BaseException:
        child.close()
        raise
    _idle.append(child)
    return outcome


def stop_children() -> None:
    """Free the memory of the children that wait for more work. Others start as they are needed."""
    while _idle:
        _idle.pop().close()


def is_child(pid: int) -> bool:
    child = _all.get(pid)
    return bool(child and child.process.returncode is None)


class _Child:
    def __init__(self) -> None:
        self.pipe, theirs = Pipe()
        with theirs:
            # -P keeps the working folder, which may be the one under scan, off the import path.
            command = [
                sys.executable,
                "-P",
                "-c",
                _CHILD,
                str(theirs.fileno()),
                *map(os.path.abspath, sys.path),
            ]
            self.process = subprocess.Popen(
                command,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            )
        _all[self.process.pid] = self

    def call(
        self, descriptor: int | None, function: Callable, arguments: tuple, caps: Caps
    ) -> tuple[Any, str]:
        """The result, or else the cause of failure."""
        try:
            self.pipe.send((function, arguments, caps, descriptor is not None))
            started = self.pipe.poll(_START_SECONDS) and self.pipe.recv()
        except EOFError, ConnectionError:
            started = False
        if not started:  # which is no fault of the file's
            raise HostError(f"could not start a Python process that imports {function.__module__}")
        wall_seconds = caps.wall_seconds or caps.cpu_seconds * _WALL_SECONDS_PER_CPU_SECOND
        try:
            if descriptor is not None:
                send_handle(self.pipe, descriptor, self.process.pid)
            if self.pipe.poll(wall_seconds):
                return self.pipe.recv()
        except EOFError, ConnectionError:
            status = self.process.wait()
            if status == -signal.SIGPROF:
                return None, f"{caps.task} takes more than the cap of {caps.cpu_seconds:g} s of CPU time"
            how = signal.strsignal(-status) if status < 0 else f"status {status}"
            return None, f"{caps.task} ended early: {how}"
        self.close()
        return None, f"{caps.task} did not end within {wall_seconds:g} s"

    def close(self) -> None:
        self.pipe.close()
        self.process.kill()
        self.process.wait()


_idle: list[_Child] = []
_all: WeakValueDictionary[int, _Child] = WeakValueDictionary()
os.register_at_fork(after_in_child=_idle.clear)
os.register_at_fork(after_in_child=_all.clear)


@atexit.register
def _stop_all() -> None:
    stop_children()
    for busy in list(_all.values()):  # with a background thread
        busy.process.kill()


def _take_child() -> _Child:
    while True:
        try:
            child = _idle.pop()
        except IndexError:
            return _Child()
        if child.process.poll() is None:
            return child
        child.close()


def serve(descriptor: int) -> None:
    """The child's loop. It ends when the parent closes the pipe or dies."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process, even inside C code
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    pipe = Connection(descriptor)
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    module, before_work = "", 0
    while True:
        function, arguments, caps, has_file = pipe.recv()
        pipe.send(True)
        if function.__module__ != module:  # what other work imported and kept does not count
            module, before_work = function.__module__, _data_bytes()
        limit = before_work + caps.memory_bytes
        file = recv_handle(pipe) if has_file else None
        resource.setrlimit(resource.RLIMIT_DATA, (limit if soft < 0 else min(limit, soft), hard))
        signal.setitimer(signal.ITIMER_PROF, caps.cpu_seconds)
        reply = _attempt(function, file, arguments, caps)
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
        pipe.send(reply)


def _attempt(function: Callable, descriptor: int | None, arguments: tuple, caps: Caps) -> tuple[Any, str]:
    try:
        if descriptor is None:
            return function(*arguments), ""
        with os.fdopen(descriptor, "rb") as file:
            return function(file, *arguments), ""
    except HwmonError as error:
        return None, str(error)
    except MemoryError:
        return None, f"{caps.task} takes more than the cap of {caps.memory_bytes >> 20} MiB of memory"
    except OSError as error:
        return None, error.strerror or repr(error)
    except Exception as error:  # parsers raise anything at all on hostile input
        return None, f"malformed: the parser gave up with {type(error).__name__}: {str(error)[:200]}"


def _data_bytes() -> int:
    """Private writable memory, which is what RLIMIT_DATA counts, plus the stack."""
    return int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
