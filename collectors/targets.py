"""What a live recording watches: a command, a process, a cgroup or the whole host."""

import os
import subprocess
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hwmon.collectors import linux, procfs
from hwmon.collectors.perf import access
from hwmon.collectors.perf.session import Scope
from hwmon.errors import HostError, UsageError


class Target:
    """The whole host. Subclasses narrow it."""

    name = "the whole host"
    paranoid_needed = access.WHOLE_HOST
    status = 0  # as a shell would give it
    pidfd: int | None = None  # readable once the target has ended

    def attach(self, open_events: Callable[[Scope], None]) -> None:
        open_events(Scope())

    def has_ended(self) -> bool:
        return self.pidfd is not None and linux.has_ended(self.pidfd)

    def close(self) -> None:
        if self.pidfd is not None:
            os.close(self.pidfd)
            self.pidfd = None


class Cgroup(Target):
    def __init__(self, folder: Path) -> None:
        try:
            (folder / "cgroup.controllers").stat()  # `exists` would take a closed folder for none
        except FileNotFoundError, NotADirectoryError:
            cause = "not a cgroup v2 folder" if folder.exists() else "no such folder"
            raise UsageError(f"{folder}: {cause}", "`findmnt -t cgroup2` shows where those are.") from None
        self.name, self.folder = f"cgroup {folder}", folder
        self._inode = folder.stat().st_ino

    def is_gone(self) -> bool:
        """A new cgroup of the same name is not watched."""
        try:
            return self.folder.stat().st_ino != self._inode
        except OSError:
            return True

    def attach(self, open_events: Callable[[Scope], None]) -> None:
        fd = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            open_events(Scope([fd], is_cgroup=True))
        finally:
            os.close(fd)


class Process(Target):
    """A running process, with its threads and the children that it starts from now on."""

    paranoid_needed = access.OWN_PROGRAMS

    def __init__(self, pid: int) -> None:
        self.name, self.pid = f"process {pid}", pid
        try:
            self.pidfd = linux.pidfd_open(pid)
        except OSError as error:
            raise UsageError(f"there is no process {pid}") from error

    def attach(self, open_events: Callable[[Scope], None]) -> None:
        open_events(Scope(procfs.threads(self.pid)))


class Command(Target):
    """A program that we start, with all that it starts. Options are those of `subprocess.Popen`."""

    paranoid_needed = access.OWN_PROGRAMS

    def __init__(self, argv: Sequence[str | os.PathLike[str]], **options: Any) -> None:
        self.name, self._argv, self._options = str(argv[0]), argv, options
        self.process: subprocess.Popen | None = None

    def attach(self, open_events: Callable[[Scope], None]) -> None:
        # The command inherits the events of the thread that starts it. That thread starts nothing else.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(self._start, open_events).result()

    def _start(self, open_events: Callable[[Scope], None]) -> None:
        open_events(Scope([threading.get_native_id()], from_exec=True))
        try:
            self.process = subprocess.Popen(self._argv, **{"close_fds": False, **self._options})
        except OSError as error:
            missing = isinstance(error, FileNotFoundError)
            raise HostError(f"{self.name}: {'command not found' if missing else error.strerror}") from error
        self.pidfd = linux.pidfd_open(self.process.pid)

    def close(self) -> None:
        super().close()
        if self.process:
            self.process.terminate()  # does nothing once it has ended, as it has unless hwmon failed
            code = self.process.wait()
            self.status = code if code >= 0 else 128 - code
