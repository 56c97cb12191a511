"""The log files that Valgrind writes, one for each process, read while they grow."""

import mmap
import os
import signal
import tempfile
import threading
from collections import deque
from contextlib import suppress
from pathlib import Path

from hwmon.collectors import linux

_PIECE_BYTES = 1 << 20
_LOOK_EVERY = 0.002  # seconds


class Log:
    """It has no name left on disk, and gives back the space of what has been read."""

    def __init__(self, path: Path, pid: int, folder: Path) -> None:
        self.pid, self._freed = pid, 0
        self._file = path.open("r+b", buffering=0)
        path.unlink()
        self._pidfd = _open_process(pid, folder)

    def has_writer(self) -> bool:
        return self._pidfd is not None and not linux.has_ended(self._pidfd)

    def read(self) -> bytes:
        piece = self._file.read(_PIECE_BYTES)
        if done := self._file.tell() - self._freed & -_PIECE_BYTES:
            with suppress(OSError), mmap.mmap(self._file.fileno(), done, offset=self._freed) as part:
                part.madvise(mmap.MADV_REMOVE)
            self._freed += done
        return piece

    def terminate(self) -> None:
        if self._pidfd is not None:
            with suppress(ProcessLookupError):
                linux.pidfd_send_signal(self._pidfd, signal.SIGTERM)

    def close(self) -> None:
        self._file.close()
        if self._pidfd is not None:
            os.close(self._pidfd)
            self._pidfd = None


def _open_process(pid: int, folder: Path) -> int | None:
    """None if it has ended. Its command line shows that the pid has not gone to another process."""
    try:
        pidfd = linux.pidfd_open(pid)
    except OSError:
        return None
    with suppress(OSError):
        line = Path(f"/proc/{pid}/cmdline").read_bytes()
        if not line or os.fsencode(folder.name) in line:  # empty in the middle of an exec
            return pidfd
    os.close(pidfd)
    return None


class LogFolder:
    """After an exec, Valgrind opens the same name again and empties it. So each file is taken away at once.

    One shared pipe would not do: lackey's lines carry no pid.
    """

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="hwmon-valgrind-", ignore_cleanup_errors=True)
        self.path = Path(self._folder.name)
        self.new: deque[Log] = deque()
        self._closing, self._lock = threading.Event(), threading.Lock()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def look(self) -> None:
        with self._lock:
            for path in self.path.iterdir():
                if path.name.isdigit():
                    self.new.append(Log(path.rename(self.path / "taken"), int(path.name), self.path))

    def may_get_log_of(self, pid: int) -> bool:
        if (pidfd := _open_process(pid, self.path)) is None:
            return False
        running = not linux.has_ended(pidfd)
        os.close(pidfd)
        return running

    def _watch(self) -> None:
        while not self._closing.wait(_LOOK_EVERY):
            with suppress(OSError):  # the reader looks too, and reports it
                self.look()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self._folder.cleanup()
