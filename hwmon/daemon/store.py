"""The state folder: its lock, version and quota, and the thread that writes to it."""

import fcntl
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

from hwmon.errors import HostError, HwmonError, InputError
from hwmon.files import atomic_write

VERSION = 1
KEPT_GENERATIONS = 8
_BASELINE_FILE = re.compile(r"([0-9a-f]{12})\.(\d+)\.model")


class InUseError(HostError):
    """Another process holds the state folder."""


class Store:
    """Every file appears whole or not at all, so the folder is sound whenever the process is killed."""

    def __init__(self, folder: Path, quota: float = float("inf")) -> None:
        self.folder, self.quota = folder, quota
        self.baselines, self.bundles = folder / "baselines", folder / "bundles"
        self.error = ""  # of the last write
        self.used = 0  # bytes
        self._jobs: list[Future] = []
        try:
            self._lock = self._claim()
        except OSError as error:
            fix = "Run as root, or name another with --state-dir."
            raise HostError(f"{folder}: cannot keep state here: {error.strerror}", fix) from error
        self._writer = ThreadPoolExecutor(1, "state writer")

    def close(self) -> None:
        self._writer.shutdown()
        os.close(self._lock)

    @property
    def backlog(self) -> int:
        self._jobs = [job for job in self._jobs if not job.done()]
        return len(self._jobs)

    def later(self, write: Callable[[], object]) -> Future[bool]:
        """Write on the store's own thread, in order, so that a slow disk never holds up sampling."""
        job = self._writer.submit(self._attempt, write)
        self._jobs = [*(each for each in self._jobs if not each.done()), job]
        return job

    def flush(self, seconds: float) -> None:
        """Wait for the writes so far. Any thread may call it."""
        jobs = self._jobs[-1:]
        if wait(jobs, seconds).not_done:
            raise HostError(f"{self.folder}: the disk has not finished writing after {seconds:.0f} s")

    def file_of(self, identity: str, generation: int) -> Path:
        return self.baselines / f"{identity}.{generation}.model"

    def generations(self, identity: str = "*") -> dict[str, list[int]]:
        """Those on disk, by baseline, oldest first."""
        found = defaultdict(list)
        for file in self.baselines.glob(f"{identity}.*.model"):
            if parts := _BASELINE_FILE.fullmatch(file.name):
                found[parts[1]].append(int(parts[2]))
        return {name: sorted(numbers) for name, numbers in found.items()}

    def delete(self, identity: str, after: int = 0) -> None:
        for generation in self.generations(identity).get(identity, ()):
            if generation > after:
                self.file_of(identity, generation).unlink()

    def trim(self) -> None:
        """Hold the quota: drop all bundles but the last, then earlier generations, then that bundle."""
        earlier = []
        for identity, numbers in self.generations().items():
            for generation in numbers[:-KEPT_GENERATIONS]:
                self.file_of(identity, generation).unlink()
            earlier += [self.file_of(identity, number) for number in numbers[-KEPT_GENERATIONS:-1]]
        bundles = sorted(self.bundles.iterdir())
        used = _size(self.folder)
        for path in (*bundles[:-1], *sorted(earlier, key=lambda file: file.stat().st_mtime), *bundles[-1:]):
            if used <= self.quota:
                break
            used -= _size(path)
            remove(path)
        self.used = used

    def _attempt(self, write: Callable[[], object]) -> bool:
        try:
            write()
        except Exception as error:  # the disk may recover, and sampling must go on
            cause = error if isinstance(error, HwmonError) else getattr(error, "strerror", "") or repr(error)
            self.error = f"cannot write to {self.folder}: {cause}"
            return False
        if write != self.trim:
            self.error = ""
        return True

    def _claim(self) -> int:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = self.folder.stat()
        # Whoever can write here can make any program look normal.
        if status.st_uid != os.geteuid() or status.st_mode & 0o002:
            fix = "Name a folder of the daemon's own with --state-dir."
            raise HostError(f"{self.folder}: other users can change this state folder", fix)
        lock = os.open(self.folder / "lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                holder = os.pread(lock, 16, 0).decode(errors="replace").strip() or "unknown"
                fix = "Stop it, or name another folder with --state-dir."
                raise InUseError(f"{self.folder}: another hwmon (pid {holder}) is using it", fix) from None
            with suppress(OSError):  # a full disk
                os.pwrite(lock, f"{os.getpid():<15}\n".encode(), 0)
            self._prepare()
        except BaseException:
            os.close(lock)
            raise
        return lock

    def _prepare(self) -> None:
        marker = self.folder / "version"
        if not marker.exists():
            with atomic_write(marker) as file:
                file.write(f"{VERSION}\n".encode())
        elif not (text := marker.read_bytes()[:16].strip()).isdigit():
            raise InputError(f"{marker}: not a version number, so this is not a hwmon state folder")
        elif int(text) > VERSION:
            message = f"{self.folder}: state format {int(text)} is newer than this hwmon reads ({VERSION})"
            raise InputError(message, "Upgrade hwmon.")
        for folder in (self.baselines, self.bundles):
            folder.mkdir(mode=0o700, exist_ok=True)
            folder.chmod(0o700)
            for draft in folder.glob(".hwmon-*"):
                remove(draft)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        # Half a bundle must not look like one.
        shutil.rmtree(path.rename(path.with_name(f".hwmon-old-{path.name[-64:]}")))
    else:
        path.unlink(missing_ok=True)


def _size(path: Path) -> int:
    total = 0
    for file in (path, *path.rglob("*")):
        with suppress(OSError):  # alerts are rotated meanwhile
            total += file.lstat().st_blocks * 512
    return total
