"""Bounded reads from an ELF file that anyone may have written, and may still be changing.

Only what the kernel needs to run a file must be sound. Any other table that is damaged or past a limit
counts as absent.
"""

import errno
import os
import stat
import struct
import weakref
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hwmon.collectors.elf import layout
from hwmon.errors import InputError

MAX_TABLE_BYTES = 64 << 20
MAX_PROGRAM_HEADERS = 1170  # the kernel takes 64 KiB of them
MAX_SECTIONS = 4096
MAX_DYNAMIC_BYTES = MAX_NOTE_BYTES = 16 << 10
MAX_NOTE_SEGMENTS = 16
MAX_NAME_BYTES = 4096
MAX_ADDRESS = 1 << 56
PAGE_SIZE = 4096


class Segment(NamedTuple):
    offset: int
    address: int  # from the load address
    file_size: int
    memory_size: int
    executable: bool
    writable: bool


class Section(NamedTuple):
    name: str
    type: int
    executable: bool
    address: int  # from the load address
    offset: int
    size: int
    link: int


def open_regular(path: str | Path, follow_symlinks: bool = True) -> int:
    """Open a regular file for reading, or raise OSError. A FIFO or device is never opened."""
    handle = os.open(path, os.O_PATH | (0 if follow_symlinks else os.O_NOFOLLOW))
    try:
        if not stat.S_ISREG(os.fstat(handle).st_mode):
            raise OSError(errno.EINVAL, "Not a regular file", str(path))
        # O_NONBLOCK: otherwise whoever holds a lease on the file can stall us for 45 s.
        return os.open(f"/proc/self/fd/{handle}", os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        os.close(handle)


class NotElf(InputError):
    """Another kind of file, and not a damaged ELF file."""


class ElfFile:
    """The headers of an executable or library. Owns `fd`, also when it refuses the file."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._release = weakref.finalize(self, os.close, fd)
        self.status = os.fstat(fd)
        self._read_headers()

    def close(self) -> None:
        self.fd = -1  # the number may go to another file
        self._release()

    def _refusal(self, cause: str, kind: type[InputError] = InputError) -> InputError:
        name = Path(f"/proc/self/fd/{self.fd}").readlink()
        self.close()
        return kind(f"{name}: {cause}")

    def _read_headers(self) -> None:
        ident = self.read_at(0, 6)
        if len(ident) < 6 or ident[:4] != layout.MAGIC or not {*ident[4:]} <= {1, 2}:
            raise self._refusal("not an ELF file: its first bytes are not an ELF signature", NotElf)
        self.layout = layout.layout_for(4 * ident[4], " <>"[ident[5]])
        headers = self.table(0, self.layout.header.itemsize, self.layout.header)
        if not len(headers):
            raise self._refusal("the file ends inside its ELF header")
        self.header = dict(zip(headers.dtype.names or (), headers[0].item(), strict=True))
        number = self.header["machine"]
        self.machine = layout.MACHINES.get((number, self.layout.word), f"machine {number}")

        count, record = self.header["phnum"], self.layout.program_header
        if count > MAX_PROGRAM_HEADERS:
            raise self._refusal(f"it has {count} program headers; the limit is {MAX_PROGRAM_HEADERS}")
        self.program_headers = self.table(self.header["phoff"], count * record.itemsize, record)
        if len(self.program_headers) < count or (count and self.header["phentsize"] != record.itemsize):
            raise self._refusal(f"the program headers at byte {self.header['phoff']} are cut or malformed")
        loads = self.headers_of(layout.PT_LOAD)
        if not loads:
            raise self._refusal("it has no loadable segment, so it is neither a program nor a library")
        self.link_address = min(load[1] for load in loads) & -PAGE_SIZE
        self.segments = [
            Segment(at, start - self.link_address, stored, size, bool(f & layout.PF_X), bool(f & layout.PF_W))
            for at, start, stored, size, f in loads
        ]
        if any(max(s.address + s.memory_size, s.offset + s.file_size) > MAX_ADDRESS for s in self.segments):
            raise self._refusal("a loadable segment lies outside any address space")

    def headers_of(self, kind: int) -> list[tuple[int, int, int, int, int]]:
        """Offset, linked address, file size, memory size and flags of the program headers of one type."""
        chosen = self.program_headers[self.program_headers["type"] == kind]
        return chosen[["offset", "vaddr", "filesz", "memsz", "flags"]].tolist()

    def read_at(self, offset: int, size: int) -> bytes:
        """Bytes at a file offset; fewer where the file ends, and none once it is unreadable."""
        size = min(size, self.status.st_size - offset)
        try:
            return os.pread(self.fd, size, offset) if size > 0 and offset >= 0 else b""
        except OSError:
            return b""

    def read(self, address: int, size: int) -> bytes:
        """Bytes at an offset from the load address, up to the end of their segment's part in the file."""
        for segment in reversed(self.segments):  # a later segment is mapped over an earlier one
            if 0 <= (inside := address - segment.address) < segment.file_size:
                return self.read_at(segment.offset + inside, min(size, segment.file_size - inside))
        return b""

    def table(self, offset: int, size: int, record: np.dtype) -> NDArray:
        data = self.read_at(offset, size) if size <= MAX_TABLE_BYTES else b""
        return np.frombuffer(data, record, len(data) // record.itemsize)

    def text_at(self, offset: int, limit: int = MAX_NAME_BYTES) -> str:
        return self.read_at(offset, limit).partition(b"\0")[0].decode(errors="replace")

    def relative(self, addresses: NDArray) -> NDArray[np.int64]:
        """Linked addresses as offsets from the load address."""
        return (addresses.astype(np.uint64) - np.uint64(self.link_address)).view(np.int64)

    def sections(self) -> list[Section]:
        count, record = self.header["shnum"], self.layout.section
        if count > MAX_SECTIONS or self.header["shentsize"] != record.itemsize:
            return []
        table = self.table(self.header["shoff"], count * record.itemsize, record)
        names = table["offset"][self.header["shstrndx"] :][:1].tolist()
        rows = table[["name", "type", "flags", "addr", "offset", "size", "link"]].tolist()
        return [
            Section(
                self.text_at(names[0] + name, 64) if names else "",
                kind,
                bool(flags & layout.SHF_EXECINSTR),
                address - self.link_address,
                *place,
            )
            for name, kind, flags, address, *place in rows
        ]

    def dynamic_values(self, tag: int) -> list[int]:
        """As the loader sees them: from the last PT_DYNAMIC, by address, up to the first DT_NULL."""
        record = self.layout.dynamic
        for _, address, *_ in self.headers_of(layout.PT_DYNAMIC)[-1:]:
            data = self.read(address - self.link_address, MAX_DYNAMIC_BYTES)
            entries = np.frombuffer(data, record, len(data) // record.itemsize)
            entries = entries[np.logical_and.accumulate(entries["tag"] != layout.DT_NULL)]
            return entries["value"][entries["tag"] == tag].tolist()
        return []

    @cached_property
    def build_id(self) -> str:
        for offset, _, size, *_ in self.headers_of(layout.PT_NOTE)[:MAX_NOTE_SEGMENTS]:
            notes, at = self.read_at(offset, min(size, MAX_NOTE_BYTES)), 0
            while at + 12 <= len(notes):
                name_size, size, kind = struct.unpack_from(self.layout.order + "III", notes, at)
                start = at + 12 + (name_size + 3 & -4)
                if kind == layout.NT_GNU_BUILD_ID and notes[at + 12 : start] == b"GNU\0":
                    return notes[start : start + min(size, 64)].hex()
                at = start + (size + 3 & -4)
        return ""
