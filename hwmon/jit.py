"""The one place that sets up numba. Decorate every compiled function with one of the four below.

numba's own cache misses edits to helpers in other files, fails when no folder is writable, and is pickle.
So a kernel is cached under a hash of its module and of every hwmon module that this imports, in a folder
that nobody else can write. Without such a folder it compiles uncached.
"""

import hashlib
import os
import re
import stat
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, cast

import numba
from numba.core import event
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.extending import register_jitable

THREADS: int = numba.config.NUMBA_NUM_THREADS  # the cores, or a worker's share of them

_PACKAGE_PARENT = Path(__file__).parent.parent
_IMPORT = re.compile(rb"^from (hwmon[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def kernel[Function: Callable](function: Function) -> Function:
    """Compile on first use. NUMBA_BOUNDSCHECK=1 turns on bounds checks, with a cache of its own."""
    return _compile(function)


def lean[Function: Callable](function: Function) -> Function:
    """A kernel that makes and returns no array. It skips all reference counting, and inlines its helpers."""
    return _compile(function, _nrt=False, forceinline=True)


def helper[Function: Callable](function: Function) -> Function:
    """A function that only kernels call. It compiles sooner, as Python needs no way into it."""
    return cast(Function, register_jitable(error_model="numpy", no_cfunc_wrapper=True)(function))


def inlined[Function: Callable](function: Function) -> Function:
    """A small helper of kernels. Inlining spares the reference counting of its array arguments."""
    return _compile(function, inline="always")


def _compile[Function: Callable](function: Function, **options: object) -> Function:
    compiled = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options)(function)
    if root := cache_root():
        before, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(root / source_hash(function.__module__))
        try:
            compiled._cache = _Cache(function)
        finally:
            numba.config.CACHE_DIR = before
    return cast(Function, compiled)


class _Cache(FunctionCache):
    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """numba's own first imports all its compiler, and scipy. Loaded code needs only the runtime."""
        rtsys.initialize(target_context)
        return self._load_overload(sig, target_context)


class _FirstCompilation(event.Listener):
    """Explains the wait to a person at a terminal."""

    told = False

    def on_start(self, _: event.Event) -> None:
        if not self.told and sys.stderr.isatty():
            print("hwmon: compiling its kernels, which only a first run waits for", file=sys.stderr)
        self.told = True

    def on_end(self, _: event.Event) -> None:
        pass


event.register("numba:compile", _FirstCompilation())


@cache
def cache_root() -> Path | None:
    """The first candidate folder that only the effective user can write."""
    candidates = [
        os.environ.get("HWMON_CACHE_DIR"),
        Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "hwmon"),  # noqa: PTH111
        Path(os.environ.get("TMPDIR", "/tmp"), f"hwmon-cache-{os.geteuid()}"),
    ]
    for candidate in candidates:
        if candidate and Path(candidate).is_absolute() and _claim(folder := Path(candidate).resolve()):
            return folder
    return None


def _claim(folder: Path) -> bool:
    try:
        if not all(_is_safe(place) for place in (folder, *folder.parents) if place.exists()):
            return False
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.lstat()
        if status.st_uid != os.geteuid() or status.st_mode & 0o022:
            return False
        folder.chmod(0o700)  # numba makes its own folders in here under the umask
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


def _is_safe(folder: Path) -> bool:
    """Whether no other user can swap what we keep below this folder."""
    status = folder.stat()
    open_to_others = status.st_mode & 0o022 and not status.st_mode & stat.S_ISVTX
    return status.st_uid in (0, os.geteuid()) and not open_to_others


@cache
def source_hash(module: str) -> str:
    reached, waiting = set(), [module]
    while waiting:
        if (name := waiting.pop()) not in reached:
            reached.add(name)
            waiting += _imports(name)
    digest = hashlib.sha256(f"{numba.__version__} {numba.config.BOUNDSCHECK}".encode())
    for name in sorted(reached):
        digest.update(_source(name))
    return digest.hexdigest()[:20]


@cache
def _imports(module: str) -> list[str]:
    found = []
    for package, names in _IMPORT.findall(_source(module)):
        found += [package, *(package + b"." + name for name in re.findall(rb"\w+", names))]
    return [name.decode() for name in found]


@cache
def _source(module: str) -> bytes:
    base = _PACKAGE_PARENT.joinpath(*module.split("."))
    files = (base.with_suffix(".py"), base / "__init__.py")
    return next((file.read_bytes() for file in files if file.is_file()), b"")
