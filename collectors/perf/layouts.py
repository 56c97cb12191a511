"""Tells the parser how each perf event's records are laid out, and what they mean."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hwmon.collectors import syscalls
from hwmon.collectors.perf import abi
from hwmon.collectors.records import What
from hwmon.collectors.schema import Abi, Access, call_code

LAYOUT = np.dtype(
    [
        ("sample_type", "i8"),
        ("read_format", "i8"),
        ("branch_type", "i8"),
        ("registers", "i8"),
        ("worth", "i8"),
        ("is_clock", "i8"),  # a sample's period is in nanoseconds
        ("has_trailer", "i8"),
        ("what", "i8"),
        ("access", "i8"),  # of a sample's address, where data_src gives no direction
        ("number_at", "i8"),
        ("user_only", "i8"),
        ("decodable", "i8"),
    ]
)


class Meaning(NamedTuple):
    what: What = What.SAMPLE
    access: Access = Access.NONE  # READ for a loads event, WRITE for a stores event
    worth: int = 0  # what a record stands for, where the event is no clock: nanoseconds, or page faults
    number_at: int = 8  # of a syscall, in its tracepoint's data. The arguments or the result follow
    user_only: bool = False  # drop kernel-mode samples, for a PMU that cannot


class Tables(NamedTuple):
    """What the parsing kernels take."""

    layouts: NDArray
    ids: NDArray[np.int64]  # sorted
    layout_of_id: NDArray[np.int64]
    kept: NDArray[np.int8]  # by call code: the arguments for address, value and flags
    abi: int
    sp_register: int
    ip_register: int


def is_clock(attr: abi.Attr) -> bool:
    return attr.type == abi.TYPE_SOFTWARE and attr.config in (abi.SW_CPU_CLOCK, abi.SW_TASK_CLOCK)


def period_of(attr: abi.Attr) -> int:
    """In events, or in nanoseconds for a clock and for an event that is sampled at a frequency."""
    return 10**9 // max(attr.sample_period, 1) if attr.freq else attr.sample_period


def _registers_of(attr: abi.Attr) -> int:
    """In user mode, the registers at the interrupt are the user's too."""
    if attr.sample_type & abi.SAMPLE_REGS_USER:
        return attr.sample_regs_user
    return attr.sample_regs_intr if attr.sample_type & abi.SAMPLE_REGS_INTR else 0


def is_decodable(attr: abi.Attr, machine: str) -> bool:
    """A precise event's registers, and those of any other PMU, may be from later than its ip."""
    plain = attr.type in (abi.TYPE_HARDWARE, abi.TYPE_SOFTWARE, abi.TYPE_CACHE, abi.TYPE_RAW)
    lacking = abi.X86_GENERAL_REGISTERS & ~_registers_of(attr)
    return machine == "x86_64" and plain and not attr.precise_ip and not lacking


class Layouts:
    def __init__(self, machine: str) -> None:
        self.machine = machine
        self._rows: dict[tuple, int] = {}
        self._layout_of_id: dict[int, int] = {}
        self._tables: Tables | None = None

    def add(self, attr: abi.Attr, ids: Iterable[int], meaning: Meaning) -> int:
        """Returns the number that the event's records get as their `layout`."""
        worth = period_of(attr) if is_clock(attr) else meaning.worth
        wide = (attr.sample_type, attr.read_format, attr.branch_sample_type, _registers_of(attr), worth)
        row = (
            *(value & (2**63 - 1) for value in wide),
            is_clock(attr),
            attr.sample_id_all,
            meaning.what,
            meaning.access,
            meaning.number_at,
            meaning.user_only,
            meaning.what == What.SAMPLE and is_decodable(attr, self.machine),
        )
        number = self._rows.setdefault(row, len(self._rows))
        self._layout_of_id.update(dict.fromkeys(ids, number))
        self._tables = None
        return number

    def remove(self, ids: Iterable[int]) -> None:
        for event_id in ids:
            del self._layout_of_id[event_id]
        self._tables = None

    @property
    def tables(self) -> Tables:
        if self._tables is None:
            ids = np.array(list(self._layout_of_id), np.uint64).view(np.int64)
            order = np.argsort(ids)
            layout_of_id = np.array(list(self._layout_of_id.values()), np.int64)[order]
            native = syscalls.ABI_OF_MACHINE.get(self.machine, Abi.UNKNOWN)
            pointers = abi.POINTER_REGISTERS.get(self.machine, (-1, -1))
            layouts = np.array(list(self._rows), LAYOUT)
            self._tables = Tables(layouts, ids[order], layout_of_id, _kept(native), int(native), *pointers)
        return self._tables


@cache
def _kept(native: Abi) -> NDArray[np.int8]:
    kept = np.full((call_code(Abi.UNKNOWN + 1, 0), 3), syscalls.NOT_KEPT, np.int8)
    for known in {native, syscalls.COMPAT_ABI.get(native, native)}:
        for name, number in syscalls.numbers(known).items():
            if name in syscalls.ARGUMENTS:
                kept[call_code(known, number)] = syscalls.ARGUMENTS[name]
    return kept
