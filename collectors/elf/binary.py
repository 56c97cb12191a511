"""One executable or library, with its functions."""

import hashlib
import os
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from hwmon.collectors import linux
from hwmon.collectors.elf import layout
from hwmon.collectors.elf.file import MAX_ADDRESS, MAX_NAME_BYTES, ElfFile, open_regular
from hwmon.collectors.elf.golang import read_go_functions
from hwmon.collectors.elf.symbols import Names, read_symbols
from hwmon.collectors.elf.unwind import unwind_ranges
from hwmon.errors import InputError

DEBUG_FOLDER = Path("/usr/lib/debug/.build-id")
MAX_HASHED_BYTES = 2 << 30
MAX_HOLE_BYTES = 64 << 20  # in a file that is mostly holes
_CHUNK_BYTES = 1 << 18


class _Functions(NamedTuple):
    starts: NDArray[np.int64]
    names: Names
    stubs: dict[int, str]  # the linker's own sections, by start


class Binary(ElfFile):
    """Raises InputError for a file that is no ELF program or library. Nothing raises after that."""

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        with linux.sealed_file(data) as file:
            return cls(os.dup(file.fileno()))

    @cached_property
    def digest(self) -> str:
        """SHA-256 of the content; empty if the file is past the limits or has changed since it was opened."""
        size, stored = self.status.st_size, self.status.st_blocks * 512
        if size > min(MAX_HASHED_BYTES, MAX_HOLE_BYTES + 16 * stored):
            return ""
        digest = hashlib.sha256()
        for offset in range(0, size, _CHUNK_BYTES):
            chunk = self.read_at(offset, _CHUNK_BYTES)
            if len(chunk) < min(_CHUNK_BYTES, size - offset):
                return ""
            digest.update(chunk)
        return "" if self.changed() else digest.hexdigest()

    def changed(self) -> bool:
        """Whether the file was written to, or closed, since it was opened. Deleting it changes nothing."""
        try:
            now = os.fstat(self.fd)
        except OSError:
            return True
        return (now.st_size, now.st_mtime_ns) != (self.status.st_size, self.status.st_mtime_ns)

    @cached_property
    def has_text_relocations(self) -> bool:
        flagged = any(flags & layout.DF_TEXTREL for flags in self.dynamic_values(layout.DT_FLAGS))
        return flagged or bool(self.dynamic_values(layout.DT_TEXTREL))

    @property
    def needed(self) -> list[str]:
        """The libraries that it asks the loader for."""
        return [
            self.read(table - self.link_address + name, MAX_NAME_BYTES)
            .partition(b"\0")[0]
            .decode(errors="replace")
            for table in self.dynamic_values(layout.DT_STRTAB)[-1:]
            for name in self.dynamic_values(layout.DT_NEEDED)
        ]

    @property
    def function_starts(self) -> NDArray[np.int64]:
        """Sorted offsets from the load address, from 0 on. A function runs up to the next start.

        Whatever lies between functions, padding included, has a start of its own. Separate debug files add
        none, so that a file has the same functions on every machine.
        """
        return self._functions.starts

    def function_name(self, index: int) -> str:
        starts, names, stubs = self._functions
        start = int(starts[index])
        name = names.at(self, start) or stubs.get(start)
        if not name and self._debug_symbols:
            file, names = self._debug_symbols
            name = names.at(file, start)
        return name or f"sub_{start:x}"

    def close(self) -> None:
        super().close()
        if debug := self.__dict__.get("_debug_symbols"):
            debug[0].close()

    @cached_property
    def _functions(self) -> _Functions:
        sections = self.sections()
        stripped = all(section.type != layout.SHT_SYMTAB for section in sections)
        names, sizes = (read_go_functions(self, sections) if stripped else None) or read_symbols(
            self, sections
        )
        code = [(s.address, s.address + s.memory_size) for s in self.segments if s.executable]
        parts = [s for s in sections if s.executable and s.address >= 0 and s.address + s.size <= MAX_ADDRESS]
        ranges = unwind_ranges(self, sections)
        ranges = ranges[ranges[:, 0] < ranges[:, 1]]
        # Unwind entries decide, symbols divide what they leave, and the entry point what is left then.
        symbols = np.column_stack([names.starts, names.starts + sizes])
        entry = self.relative(np.array([self.header["entry"]], np.uint64))
        bounds = np.concatenate(
            [
                ranges.ravel(),
                _outside(symbols.ravel(), ranges),
                _outside(entry, np.concatenate([ranges, symbols])),
                np.array([(s.address, s.address + s.size) for s in parts], np.int64).ravel(),
            ]
        )
        segments = np.array(code, np.int64).reshape(-1, 2)
        starts = np.concatenate([[0], segments.ravel(), bounds[_is_inside(bounds, segments)]])
        starts.sort()
        starts = starts[np.diff(starts, prepend=-1) > 0]
        starts.flags.writeable = False
        return _Functions(starts, names, {s.address: s.name for s in parts if s.name.startswith(".plt")})

    @cached_property
    def _debug_symbols(self) -> tuple[ElfFile, Names] | None:
        try:
            file = ElfFile(open_regular(DEBUG_FOLDER / self.build_id[:2] / f"{self.build_id[2:]}.debug"))
        except OSError, InputError:
            return None
        return file, read_symbols(file, file.sections())[0]


def _outside(points: NDArray[np.int64], ranges: NDArray[np.int64]) -> NDArray[np.int64]:
    return points[~_is_inside(points, ranges)]


def _is_inside(points: NDArray[np.int64], ranges: NDArray[np.int64]) -> NDArray[np.bool_]:
    begun, ended = (np.sort(edges).searchsorted(points, "right") for edges in ranges.T)
    return begun > ended
