"""What every collector yields: a header, a growing catalog of names, and columnar batches of events.

Events are already attributed, so a trace needs none of the recorded binaries. The numbers in the enums
are stored in trace and model files: add members, never renumber them.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple, get_args

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray


class Kind(IntEnum):
    SAMPLE = 0  # value: nanoseconds of CPU time that it stands for, or 0 where a source has no clock
    FAULT = 1  # address: what faulted; value: how many faults it stands for, or 0 if all are recorded
    SYSCALL = 2  # ip: the call site; address, value and flags: chosen arguments (see collectors/syscalls.py)
    RETURN = 3  # value: the result of the thread's last syscall
    MAP = 4  # address: start; value: length; flags: PROT_* bits
    START = 5  # the first event of an image
    EXIT = 6  # the last event of an image: the process ended, or ran another program
    LOST = 7  # value: records lost, by any image; its own image is NO_IMAGE


class Access(IntEnum):
    NONE = 0  # no data address
    READ = 1
    WRITE = 2  # read-modify-write too
    UNDIRECTED = 3  # an address without a direction, as a page fault gives


class Region(IntEnum):
    UNKNOWN = 0
    STACK = 1
    HEAP = 2
    ANONYMOUS = 3
    OWN_DATA = 4  # data of the module that holds the function
    OTHER_DATA = 5
    CODE = 6  # a module's executable mapping, even after mprotect made it something else
    FILE = 7
    KERNEL = 8
    GENERATED = 9  # anonymous memory that is executable


class Level(IntEnum):
    """Where a hardware sampler says that an access was served."""

    UNKNOWN = 0
    L1 = 1
    L2 = 2
    L3 = 3
    MEMORY = 4
    REMOTE = 5


class Abi(IntEnum):
    """Whose numbers a syscall uses."""

    X86_64 = 0
    I386 = 1
    ARM64 = 2
    ARM = 3
    RISCV64 = 4
    UNKNOWN = 7


class Origin(IntEnum):
    """Where a module's code comes from."""

    UNKNOWN = 0
    FILE = 1
    ANONYMOUS = 2
    MEMFD = 3
    VDSO = 4
    KERNEL = 5
    INFERRED = 6  # a range of a trace that lacks mappings


class Module(msgspec.Struct, frozen=True, omit_defaults=True):
    path: str
    origin: Origin = Origin.UNKNOWN
    digest: str = ""  # SHA-256 of the content; empty where that could not be read
    build_id: str = ""  # for people only: anyone can forge it

    @property
    def identity(self) -> str:
        return self.digest or self.path

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


class Function(msgspec.Struct, frozen=True, array_like=True):
    module: int
    start: int  # offset from the module's load address
    name: str


class Image(msgspec.Struct, frozen=True, omit_defaults=True):
    """One program as one process ran it: from fork or exec to exec or exit."""

    pid: int
    module: int  # the executable
    time: int = 0
    parent: int = 0  # the image that forked this one or that it replaced
    forked: bool = False  # a copy of its parent, with no exec
    attached: bool = False  # it was already running when the trace began


class Coverage(msgspec.Struct, frozen=True, omit_defaults=True):
    """What was recorded from `time` on: for all images, or in addition for the one named."""

    time: int = 0
    image: int = 0
    period: int = 0  # between samples: nanoseconds for timers, events for hardware, 1 for full traces
    faults: bool = False
    kernel: bool = False  # kernel-mode samples
    all_syscalls: bool = False
    syscalls: tuple[str, ...] = ()  # those that were on, unless all were


class Header(msgspec.Struct, frozen=True):
    format: str  # of the file: "hwmon", "perf.data", ...
    source: str  # kind of sampler: "timer", "pebs", "ibs", "simulated", ... A profile belongs to one
    machine: str = ""  # as uname gives it
    wall_clock_offset: int = 0  # add to an event's time for nanoseconds since 1970; 0 if unknown


# Rows that every catalog starts with. The function of the same number stands for all code of that module.
NO_MODULE, ANONYMOUS_MODULE, KERNEL_MODULE = 0, 1, 2
NO_FUNCTION, ANONYMOUS_FUNCTION, KERNEL_FUNCTION = 0, 1, 2
NO_IMAGE = 0
_FIRST_MODULES = (
    Module("[unknown]"),
    Module("[anonymous]", Origin.ANONYMOUS),
    Module("[kernel]", Origin.KERNEL),
)


class Catalog(msgspec.Struct, omit_defaults=True):
    """The things that events refer to by number. A source adds entries before the batch that needs them.

    Images are numbered upwards and never reused. A reader that runs for months may delete ended ones.
    """

    modules: list[Module] = []
    functions: list[Function] = []
    images: dict[int, Image] = {}
    coverage: list[Coverage] = []

    @classmethod
    def new(cls) -> Catalog:
        functions = [Function(index, 0, module.path) for index, module in enumerate(_FIRST_MODULES)]
        return cls(list(_FIRST_MODULES), functions, {NO_IMAGE: Image(0, NO_MODULE)})


class Events(NamedTuple):
    """A batch of events in time order, as equally long columns. Kernels take it as it is."""

    time: NDArray[np.uint64]  # nanoseconds
    kind: NDArray[np.uint8]
    image: NDArray[np.uint32]
    tid: NDArray[np.uint32]
    ip: NDArray[np.uint64]  # as sampled
    function: NDArray[np.uint32]  # holds the accessing instruction, or else ip
    site: NDArray[np.uint32]  # offset of that instruction from its module's load address
    stack: NDArray[np.uint8]  # Region of the user stack pointer
    access: NDArray[np.uint8]
    address: NDArray[np.uint64]
    region: NDArray[np.uint8]  # of address
    target: NDArray[np.uint32]  # the module that address lies in
    offset: NDArray[np.uint32]  # of address from that module's load address
    latency: NDArray[np.uint16]  # cycles, from hardware samplers
    level: NDArray[np.uint8]
    call: NDArray[np.uint16]  # see `call_code`; on a kernel-mode sample, the syscall that it interrupted
    flags: NDArray[np.uint32]
    value: NDArray[np.int64]

    @property
    def size(self) -> int:
        return len(self.time)

    def select(self, rows: slice | NDArray) -> Events:
        return Events._make(column[rows] for column in self)

    def frozen(self) -> Events:
        """Read-only contiguous columns, as trace files give them, so that a kernel compiles once."""
        columns = [np.ascontiguousarray(column).view() for column in self]
        for column in columns:
            column.flags.writeable = False
        return Events._make(columns)


COLUMN_TYPES = {name: np.dtype(*get_args(column)) for name, column in Events.__annotations__.items()}


def new_events(size: int, **columns: ArrayLike) -> Events:
    """A batch with the given columns or constants, and zeros elsewhere."""
    events = Events(*(np.zeros(size, dtype) for dtype in COLUMN_TYPES.values()))
    for name, values in columns.items():
        getattr(events, name)[:] = values
    return events


def concatenate(batches: Sequence[Events]) -> Events:
    return Events(*map(np.concatenate, zip(*batches, strict=True))) if batches else new_events(0)


MOST_FAULTS_PER_EVENT = 1 << 16  # a larger value counts as this
NO_CALL = 0
CALL_NUMBER_BITS = 12


def call_code(abi: int, number: int) -> int:
    """Pack a syscall into the `call` column."""
    return (abi + 1) << CALL_NUMBER_BITS | number


def split_call(code: int) -> tuple[Abi, int]:
    return Abi((code >> CALL_NUMBER_BITS) - 1), code & ((1 << CALL_NUMBER_BITS) - 1)


@dataclass
class Trace:
    """A stream of events from any source. It can be read once, and its catalog grows as it is read."""

    name: str
    header: Header
    catalog: Catalog
    batches: Iterable[Events]
    notes: list[str] = field(default_factory=list)  # caveats for the user, complete once all is read
    files: ExitStack = field(default_factory=ExitStack, compare=False, repr=False)

    def __iter__(self) -> Iterator[Events]:
        return iter(self.batches)

    def close(self) -> None:
        """Reading it to the end does this too."""
        self.files.close()
