"""What /proc says about the running system: mappings, the files behind them, and the kernel's symbols."""

import hashlib
import os
import platform
import re
import time
from array import array
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hwmon.collectors.attribution.modules import Mapped, ModuleTable
from hwmon.collectors.elf import Binary, open_regular
from hwmon.collectors.records import KERNEL_PID, PROT_EXEC, PROT_READ, PROT_WRITE
from hwmon.collectors.schema import Module, Origin
from hwmon.errors import HostError

_MAPS_LINE = re.compile(rb"^(\w+)-(\w+) (.)(.)(.)(.) (\w+) (\w+):(\w+) (\d+) *(.*)$", re.MULTILINE)
_TEXT_SYMBOL = re.compile(rb"^(\w+) [tTwW] (\S+)$", re.MULTILINE)  # a loadable module's have a fourth column
_LOADED_MODULE = re.compile(rb"^(\S+) (\d+) .* 0x(\w+)", re.MULTILINE)
_TICKS = os.sysconf("SC_CLK_TCK")


def wall_clock_offset() -> int:
    return time.time_ns() - time.monotonic_ns()


def is_same_process(pid: int, since: int) -> bool:
    """Whether `pid` still names the process that held it at `since`, in CLOCK_MONOTONIC nanoseconds."""
    try:
        ticks = int(stat_fields(pid)[19])
    except OSError, IndexError:
        return False
    asleep = -time.monotonic_ns() + time.clock_gettime_ns(time.CLOCK_BOOTTIME)
    return since > 0 and ticks * 10**9 // _TICKS <= since + asleep


def stat_fields(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat from the third on. The name before them can hold anything."""
    return read_small(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def read_small(path: str) -> bytes:
    """The first 16 KiB of a file in /proc, at a third of the cost of a file object."""
    fd = os.open(path, os.O_RDONLY)
    try:
        return os.read(fd, 1 << 14)
    finally:
        os.close(fd)


def threads(pid: int) -> list[int]:
    return [int(task.name) for task in Path(f"/proc/{pid}/task").iterdir()]


def check_pid_namespace() -> None:
    """perf numbers processes as our own pid namespace does, so /proc must do the same."""
    with suppress(OSError):
        if Path("/proc/self").readlink().name == str(os.getpid()):
            return
    raise HostError(
        "/proc belongs to another pid namespace", "Mount this one's, as `unshare --mount-proc` does."
    )


def mappings(pid: int, now: int) -> list[tuple[Mapped, int]]:
    """A process's mappings with their PROT_* bits, its executable's first. Empty if it is gone."""
    try:
        text = Path(f"/proc/{pid}/maps").read_bytes()
        executable = bytes(Path(f"/proc/{pid}/exe").readlink()).replace(b"\n", b"\\012")
    except OSError:
        return []
    found = []
    for start, end, read, write, run, sharing, offset, major, minor, inode, path in _MAPS_LINE.findall(text):
        first, device = int(start, 16), (int(major, 16), int(minor, 16))
        where = (first, int(end, 16) - first, int(offset, 16))
        mapped = Mapped(pid, *where, path, device, int(inode), time=now, shared=sharing == b"s")
        found.append(
            (mapped, PROT_READ * (read == b"r") | PROT_WRITE * (write == b"w") | PROT_EXEC * (run == b"x"))
        )
    return sorted(found, key=lambda entry: entry[0].path != executable)


def open_mapped(mapped: Mapped) -> int | None:
    """Open the file that a live process mapped, and no other: its owner can put anything at its path."""
    if mapped.path == b"[vdso]":
        return os.dup(vdso.fd) if mapped.start >> 32 and (vdso := _own_vdso()) else None
    process, path = f"/proc/{mapped.pid}", os.fsdecode(mapped.path)
    candidates = (
        (f"{process}/map_files/{mapped.start:x}-{mapped.start + mapped.length:x}", True),  # for root only
        (f"{process}/root{path}", False),
        (f"{process}/exe", True),
        (path, False),  # the process has ended
    )
    for candidate, follow_symlinks in candidates if path.startswith("/") else ():
        try:
            fd = open_regular(candidate, follow_symlinks)
        except OSError:
            continue
        if _is_same_file(os.fstat(fd), mapped):
            return fd
        os.close(fd)
    return None


def _is_same_file(status: os.stat_result, mapped: Mapped) -> bool:
    device = (os.major(status.st_dev), os.minor(status.st_dev))
    # overlayfs and btrfs give stat a made-up device, with major number 0, that mappings do not show.
    same_device = device == mapped.device or (device[0] == 0 and not mapped.path.startswith(b"/memfd:"))
    # Inode numbers are reused at once. Either time alone misleads: unlink sets one, and a user the other.
    written_since = min(status.st_mtime_ns, status.st_ctime_ns) > mapped.time + wall_clock_offset()
    return status.st_ino == mapped.inode and same_device and not written_since


@cache
def _own_vdso() -> Binary | None:
    for mapped, _ in mappings(os.getpid(), 0):
        if mapped.path == b"[vdso]":
            with suppress(OSError), Path("/proc/self/mem").open("rb", buffering=0) as memory:
                return Binary.from_bytes(os.pread(memory.fileno(), mapped.length, mapped.start))
    return None


class KernelSymbols:
    """The core kernel's functions. They are read when a sample first falls in it."""

    def __init__(self, start: int) -> None:
        self._start = start

    @property
    def function_starts(self) -> NDArray[np.int64]:
        return self._table[0]

    def function_name(self, index: int) -> str:
        _, spans, names = self._table
        return names[slice(*spans[index])].decode(errors="backslashreplace")

    @cached_property
    def _table(self) -> tuple[NDArray[np.int64], NDArray[np.int32], bytes]:
        addresses, lengths, names = array("Q", [self._start]), array("i", [5]), bytearray(b"_text")
        with Path("/proc/kallsyms").open("rb") as file:
            while lines := file.readlines(1 << 16):  # all at once would leave the heap 30 MB larger
                found = [pair for pair in _TEXT_SYMBOL.findall(b"".join(lines)) if pair[1][:6] != b"__pfx_"]
                addresses.extend([max(int(address, 16), self._start) for address, _ in found])
                lengths.extend([len(name) for _, name in found])
                names += b"".join(name for _, name in found)
        offsets = (np.array(addresses, np.uint64) - np.uint64(self._start)).astype(np.int64)
        starts, chosen = np.unique(offsets, return_index=True)
        ends = np.cumsum(lengths, dtype=np.int32)
        return starts, np.column_stack([ends - np.array(lengths, np.int32), ends])[chosen], bytes(names)


_kernel_symbols = cache(KernelSymbols)


def declare_kernel(modules: ModuleTable) -> list[tuple[Mapped, int]]:
    """The mappings of the kernel and its loaded modules. Empty where their addresses are hidden from us."""
    try:
        with Path("/proc/kallsyms").open("rb") as file:
            start = next((int(line.split()[0], 16) for line in file if line.endswith(b" _stext\n")), 0)
    except OSError:
        return []
    if not start:
        return []
    identity = f"{platform.release()} {platform.version()}".encode()
    # No kernel's text is this long, and its modules lie further away or are mapped over it below.
    core = Mapped(KERNEL_PID, start, 128 << 20, 0, b"[kernel.kallsyms]")
    module = Module(core.name, Origin.KERNEL, hashlib.sha256(identity).hexdigest())
    modules.declare(core, module, _kernel_symbols(start))
    found = [core]
    with suppress(OSError):
        for name, size, address in _LOADED_MODULE.findall(Path("/proc/modules").read_bytes()):
            found.append(Mapped(KERNEL_PID, int(address, 16), int(size), 0, b"[%s]" % name))
    return [(mapped, PROT_READ | PROT_EXEC) for mapped in found if mapped.start]
