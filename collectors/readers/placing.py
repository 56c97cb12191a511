"""Finds where a program was loaded, from the addresses of the instructions that a trace saw."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hwmon.collectors.elf import Binary, open_regular
from hwmon.collectors.elf.file import PAGE_SIZE
from hwmon.errors import InputError

_ET_EXEC = 2
_PROBES, _MISSES_ALLOWED, _PROBES_TO_BE_SURE = 48, 0.1, 8
_MAX_TRIES = 1 << 17


class Program(NamedTuple):
    path: Path
    binary: Binary

    @classmethod
    def open(cls, path: Path) -> Program:
        try:
            return cls(path.resolve(), Binary(open_regular(path)))
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from error

    @property
    def size(self) -> int:
        return max(segment.address + segment.memory_size for segment in self.binary.segments)


class Placement(NamedTuple):
    base: int
    confirmed: bool  # the file's instructions access memory at the places where the trace's do


def place(program: Program, ranges: list[NDArray[np.int64]], written: NDArray[np.int64]) -> Placement | None:
    """`ranges` holds the sorted instruction addresses of each run of code, likeliest first."""
    binary = program.binary
    code = [segment for segment in binary.segments if segment.executable]
    if not code:
        return None
    first, end = min(s.address for s in code), max(s.address + s.memory_size for s in code)
    accesses_memory = _instruction_test(binary)
    fallback, tries = None, 0
    for ips in ranges:
        probes = ips[:: -(-len(ips) // _PROBES)].tolist()
        # Every page-aligned load address that puts the whole run inside the file's code, highest first.
        bases = range(int(ips[0]) - first & -PAGE_SIZE, max(int(ips[-1]) - end, -1), -PAGE_SIZE)
        is_fixed = binary.header["type"] == _ET_EXEC
        if is_fixed:
            bases = range(binary.link_address, binary.link_address + (binary.link_address in bases))
        for base in bases[: _MAX_TRIES - tries]:
            tries += 1
            fits = is_fixed or _writes_fit(program, base, written)
            if (fits or len(probes) >= _PROBES_TO_BE_SURE) and _agrees(accesses_memory, probes, base):
                return Placement(base, True)
            if fits and not fallback:
                fallback = Placement(base, False)
    # With nothing else to go by, the lowest code is the program's, and its lowest page the file's.
    if not fallback and ranges and binary.header["type"] != _ET_EXEC:
        base = int(ranges[0][0]) - first & -PAGE_SIZE
        if base >= 0 and ranges[0][-1] < base + end:
            return Placement(base, False)
    return fallback


def _agrees(accesses_memory: Callable[[int], bool], probes: list[int], base: int) -> bool:
    misses = 0
    for ip in probes:
        misses += not accesses_memory(ip - base)
        if misses > _MISSES_ALLOWED * len(probes):
            return False
    return True


def _writes_fit(program: Program, base: int, written: NDArray[np.int64]) -> bool:
    """Whether the trace writes to the file's writable segments, and to none of its other pages."""
    data = min((s.address for s in program.binary.segments if s.writable), default=0) & -PAGE_SIZE
    below, first, last = written.searchsorted([base, base + data, base + program.size])
    return bool(below == first < last)


def _instruction_test(binary: Binary) -> Callable[[int], bool]:
    if binary.machine == "aarch64":  # the loads and stores are one class of encodings
        return lambda at: at % 4 == 0 and int.from_bytes(binary.read(at, 4), "little") >> 25 & 5 == 4
    if binary.machine not in ("x86_64", "i686"):
        return lambda at: False
    from iced_x86 import Decoder, InstructionInfoFactory

    factory, bits = InstructionInfoFactory(), 8 * binary.layout.word

    def accesses_memory(at: int) -> bool:
        code = binary.read(at, 15)
        # Padding of zeros decodes as `add [rax], al`.
        return any(code[:2]) and bool(factory.info(Decoder(bits, code).decode()).used_memory())

    return accesses_memory
