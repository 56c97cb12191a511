"""Identifies the file behind each executable mapping, by its content."""

import os
from collections.abc import Callable
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from hwmon.collectors.attribution.functions import FunctionTable, Symbols
from hwmon.collectors.attribution.spaces import MODULE
from hwmon.collectors.elf import Binary
from hwmon.collectors.elf.file import PAGE_SIZE, NotElf
from hwmon.collectors.records import KERNEL_PID
from hwmon.collectors.schema import ANONYMOUS_MODULE, Catalog, Module, Origin
from hwmon.collectors.x86.decoder import NO_CODE, AddressDecoder
from hwmon.errors import InputError


class Mapped(NamedTuple):
    """A mapping, as the kernel describes it."""

    pid: int
    start: int
    length: int
    offset: int
    path: bytes
    device: tuple[int, int] = (0, 0)
    inode: int = 0
    generation: int = 0
    build_id: str = ""
    time: int = 0
    shared: bool = False

    @property
    def name(self) -> str:
        return self.path.removesuffix(b" (deleted)").decode(errors="backslashreplace")

    @property
    def description(self) -> tuple:
        """The same for all mappings of one file."""
        return self.path, self.device, self.inode, self.generation, self.build_id


def same_build(recorded: str, actual: str) -> bool:
    """perf keeps 20 bytes of a build id, and older versions pad a shorter one. No id contradicts none."""
    return recorded.rstrip("0") in ("", actual[:40].rstrip("0"))


# Opens the very file that was mapped, or gives None.
Finder = Callable[[Mapped], int | None]


class ModuleTable:
    """Adds modules to a catalog, and keeps what attribution needs to know about each."""

    def __init__(self, catalog: Catalog, find: Finder) -> None:
        self.decoder = AddressDecoder()
        self.functions = FunctionTable(catalog)
        self.facts = np.zeros(64, MODULE)
        self.facts["code"] = NO_CODE
        # May put off the hashing of a binary. Until then its mappings count as those of an unreadable file.
        self.is_ready: Callable[[Binary], bool] = lambda binary: True
        self.not_elf: set[int] = set()  # files that could be read, and are no programs or libraries
        self._catalog, self._find = catalog, find
        self._met: set[int] = set()  # since the last `release`
        self._binaries: dict[int, Binary] = {}
        self._numbers: dict[Module, int] = {}
        self._by_status: dict[tuple, int] = {}
        self._by_description: dict[tuple, int] = {}

    @property
    def file_count(self) -> int:
        return len(self._by_description)

    def binary(self, module: int) -> Binary | None:
        return self._binaries.get(module)

    def identify(self, mapped: Mapped, found: set[tuple] | None = None) -> tuple[int, int]:
        """The module of an executable mapping, and its load address.

        `found` collects the files of one batch. All its mappings are past, so one look serves the later ones.
        """
        description, found = mapped.description, set() if found is None else found
        if description in found or self._is_still_open(mapped):
            found.add(description)
        elif mapped.pid != KERNEL_PID and (fd := self._find(mapped)) is not None:
            self._by_description[description] = self._from_file(fd, mapped)
            found.add(description)
        elif description not in self._by_description:
            module = Module(mapped.name, _origin(mapped), build_id=mapped.build_id)
            self._by_description[description] = self.add(module)
        number = self._by_description[description]
        self._met.add(number)
        if number not in self._binaries:
            return number, mapped.start - (0 if mapped.pid == KERNEL_PID else mapped.offset)
        for segment in self._binaries[number].segments:
            if (
                segment.executable
                and segment.offset & -PAGE_SIZE <= mapped.offset < segment.offset + segment.file_size
            ):
                return number, mapped.start - (mapped.offset - segment.offset + segment.address)
        return ANONYMOUS_MODULE, 0  # the module's data, made executable

    def declare(self, mapped: Mapped, module: Module, symbols: Symbols | None) -> None:
        """Say what a mapping holds, where no file does."""
        self._by_description[mapped.description] = self.add(module, symbols)

    def add(self, module: Module, symbols: Symbols | None = None) -> int:
        if (number := self._numbers.get(module)) is None:
            number = self._numbers[module] = len(self._catalog.modules)
            self._catalog.modules.append(module)
            if number >= len(self.facts):
                self.facts = np.resize(self.facts, 2 * number)
            self.facts[number] = (0, 0, 0, NO_CODE)
        elif number in self._binaries or not isinstance(symbols, Binary):
            return number
        if symbols:
            self.functions.symbols[number] = symbols
        if isinstance(symbols, Binary):
            self._binaries[number] = symbols
            file_end = max((s.address + s.file_size for s in symbols.segments), default=0)
            memory_end = max((s.address + s.memory_size for s in symbols.segments), default=0)
            in_order = sorted(symbols.segments, key=lambda segment: segment.address)
            leading = max(
                (s.address + s.memory_size for s in takewhile(lambda s: s.executable, in_order)), default=0
            )
            # Another mapping of a memfd can change the code under this one.
            code = NO_CODE if module.origin == Origin.MEMFD else self.decoder.add(symbols)
            self.facts[number] = (*(-(-end & -PAGE_SIZE) for end in (file_end, memory_end, leading)), code)
        return number

    def release(self, mapped_now: set[int]) -> None:
        """Close the binaries that nothing has mapped since the call before.

        An open file keeps its disk space after it is deleted, and keeps its file system from being unmounted.
        """
        idle, self._met = self._binaries.keys() - mapped_now - self._met, set()
        for number in idle:
            self.decoder.remove(int(self.facts[number]["code"]))
            self.facts[number]["code"] = NO_CODE
            for binary in (self._binaries.pop(number), self.functions.symbols.pop(number)):
                assert isinstance(binary, Binary)
                binary.close()
        for table in (self._by_status, self._by_description) if idle else ():
            for key in [key for key, number in table.items() if number in idle]:
                del table[key]

    def _is_still_open(self, mapped: Mapped) -> bool:
        """While we hold a file, its inode number goes to no other."""
        if not (binary := self._binaries.get(self._by_description.get(mapped.description, 0))):
            return False
        now, then = os.fstat(binary.fd), binary.status
        is_mapped = (now.st_dev, now.st_ino) == (os.makedev(*mapped.device), mapped.inode)
        return is_mapped and (now.st_size, now.st_ctime_ns) == (then.st_size, then.st_ctime_ns)

    def _from_file(self, fd: int, mapped: Mapped) -> int:
        status = os.fstat(fd)
        key = (mapped.name, mapped.build_id, status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)
        if key in self._by_status:
            os.close(fd)
            return self._by_status[key]
        is_other = False
        try:
            binary = Binary(fd)
        except InputError as error:
            binary, is_other = None, isinstance(error, NotElf)
        if binary and not self.is_ready(binary):
            return self.add(Module(mapped.name, _origin(mapped), build_id=mapped.build_id))
        if binary and binary.digest and same_build(mapped.build_id, binary.build_id):
            number = self.add(Module(mapped.name, _origin(mapped), binary.digest, binary.build_id), binary)
            if self._binaries[number].changed():  # the same content as before, in a file written since
                self.decoder.remove(int(self.facts[number]["code"]))
                self._binaries[number] = binary
                if _origin(mapped) != Origin.MEMFD:
                    self.facts[number]["code"] = self.decoder.add(binary)
        else:
            number = self.add(Module(mapped.name, _origin(mapped), build_id=mapped.build_id))
            if is_other and _origin(mapped) == Origin.FILE:
                self.not_elf.add(number)
        self._by_status[key] = number
        return number


def _origin(mapped: Mapped) -> Origin:
    if mapped.pid == KERNEL_PID:
        return Origin.KERNEL
    if mapped.path.startswith(b"/memfd:"):
        return Origin.MEMFD
    return Origin.VDSO if mapped.path.startswith(b"[") else Origin.FILE
