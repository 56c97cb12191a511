"""Follows one process's files and mappings through the syscalls in its Valgrind log."""

import copy
import mmap
import os
import re
from contextlib import suppress
from pathlib import Path

from hwmon.collectors.attribution.modules import Mapped
from hwmon.collectors.elf import Binary, open_regular
from hwmon.collectors.elf.file import PAGE_SIZE
from hwmon.collectors.readers.lackey import Call
from hwmon.collectors.records import PROT_EXEC, PROT_READ, PROT_WRITE
from hwmon.errors import InputError

Mappings = list[tuple[Mapped, int]]

_ANONYMOUS, _STACK, _HEAP, _UNKNOWN_FILE = b"//anon", b"[stack]", b"[heap]", b"unknown file"
_AT_FDCWD, _MAP_STACK, _READ_WRITE = -100 & 0xFFFF_FFFF, 0x20000, PROT_READ | PROT_WRITE
_STACK_BELOW, _STACK_ABOVE = 64 << 20, 8 << 20  # the first stack pointer
_LOADED = re.compile(rb" Reading syms from (.*)")
_BIAS = re.compile(rb" +svma 0x(\w+), avma 0x(\w+)")
_OWN_FD = re.compile(rb"/(?:proc/self|dev)/fd/(\d+)")


class Process:
    def __init__(self, pid: int, folder: bytes) -> None:
        self.pid, self._folder = pid, folder
        self._files: dict[int, bytes] = {}
        self._named: list[Mapped] = []  # all but anonymous memory, newest last
        self._loading, self._heap = b"", 0

    def forked(self, pid: int) -> Process:
        child = copy.copy(self)
        child.pid, child._files, child._named = pid, dict(self._files), list(self._named)
        return child

    def replace_program(self) -> None:
        self._named, self._heap = [], 0

    def loaded(self, remark: bytes) -> Mappings:
        """Valgrind itself maps the program and its loader. With -v -v it says where."""
        if found := _LOADED.match(remark):
            self._loading = b"" if b"/lackey-" in found[1] else found[1]
        elif (found := _BIAS.match(remark)) and self._loading:
            with suppress(OSError, InputError):
                binary = Binary(open_regular(os.fsdecode(self._loading)))
                return self._segments(binary, binary.link_address + int(found[2], 16) - int(found[1], 16))
        return []

    def first_stack(self, pointer: int) -> Mappings:
        return self._map(max(pointer - _STACK_BELOW, 0), _STACK_BELOW + _STACK_ABOVE, _READ_WRITE, _STACK)

    def follow(self, call: Call) -> Mappings:
        """The mappings that a finished call makes or changes."""
        result, (first, second, third, fourth, fifth, sixth) = call.result or 0, map(call.argument, range(6))
        if result < 0:
            return []
        if call.name in ("open", "openat", "openat2"):
            self._files[result] = self._resolve(call.path, _AT_FDCWD if call.name == "open" else first)
        elif call.name == "memfd_create":
            self._files[result] = b"/memfd:" + call.path
        elif call.name in ("dup", "dup2", "dup3"):
            self._files[result] = self._files.get(first, _UNKNOWN_FILE)
        elif call.name == "close":
            self._files.pop(first, None)
        elif call.name in ("chdir", "fchdir"):
            self._folder = self._resolve(call.path, _AT_FDCWD if call.path else first)
        elif call.name == "brk":
            self._heap = self._heap or result  # named even while empty, or another mapping is taken for it
            return self._map(self._heap, max(result - self._heap, 1), _READ_WRITE, _HEAP)
        elif call.name in ("mmap", "mmap2"):
            if fourth & mmap.MAP_ANONYMOUS:
                return self._map(result, second, third, _STACK if fourth & _MAP_STACK else _ANONYMOUS)
            offset = sixth * (PAGE_SIZE if call.name == "mmap2" else 1)
            return self._map(result, second, third, self._files.get(fifth, _UNKNOWN_FILE), offset)
        elif call.name == "munmap":
            self._map(first, second, 0, _ANONYMOUS)
        elif call.name in ("mprotect", "pkey_mprotect"):
            old = next((m for m in reversed(self._named) if m.start <= first < m.start + m.length), None)
            path, offset = (old.path, old.offset + first - old.start) if old else (_ANONYMOUS, 0)
            return self._map(first, second, third, path, offset)
        return []

    def _resolve(self, path: bytes, folder_fd: int) -> bytes:
        if own := _OWN_FD.fullmatch(path):
            return self._files.get(int(own[1]), _UNKNOWN_FILE)
        is_here = folder_fd & 0xFFFF_FFFF == _AT_FDCWD
        folder = self._folder if is_here else self._files.get(folder_fd, _UNKNOWN_FILE)
        return bytes(Path(os.fsdecode(folder), os.fsdecode(path)))

    def _segments(self, binary: Binary, base: int) -> Mappings:
        path, self._loading = self._loading, b""
        found = self._map(base, max(s.address + s.file_size for s in binary.segments), PROT_READ, path)
        for segment in binary.segments:
            protection = PROT_READ | PROT_WRITE * segment.writable | PROT_EXEC * segment.executable
            found += self._map(base + segment.address, segment.file_size, protection, path, segment.offset)
        return found

    def _map(self, start: int, length: int, protection: int, path: bytes, offset: int = 0) -> Mappings:
        start, end = start & -PAGE_SIZE, start + length + PAGE_SIZE - 1 & -PAGE_SIZE
        if not 0 <= start < end < 1 << 63:
            return []
        if path.startswith(b"/") and path != _ANONYMOUS and b"\0" not in path:
            path = os.path.realpath(path)  # as the kernel would name it
        mapped = Mapped(self.pid, start, end - start, max(offset, 0) & -PAGE_SIZE, path)
        self._named = [m for m in self._named if not (start <= m.start and m.start + m.length <= end)]
        if path != _ANONYMOUS or any(m.start < end and start < m.start + m.length for m in self._named):
            self._named.append(mapped)
        return [(mapped, protection & 7)]


def open_mapped(mapped: Mapped) -> int | None:
    with suppress(OSError, ValueError):
        return open_regular(os.fsdecode(mapped.path)) if mapped.path.startswith(b"/") else None
    return None
