"""Raw records: what a sampler reports before attribution. Every reader of raw events fills this array."""

from enum import IntEnum

import numpy as np

PROT_READ, PROT_WRITE, PROT_EXEC = 1, 2, 4
MAP_SHARED = 1
KERNEL_PID = -1  # owns the kernel's mappings


class What(IntEnum):
    """The first five equal the `Kind` of event that they become."""

    SAMPLE = 0
    FAULT = 1
    SYSCALL = 2
    RETURN = 3
    MAP = 4
    FORK = 5  # of a process or a thread; value: the parent's pid
    EXIT = 6  # of a thread
    LOST = 7  # value: how many; flags: 1 if that is perf's closing total for an event
    EXEC = 8
    NOTHING = 9
    RUNS = 10  # a thread was switched in; value: the CPU


class Backing(IntEnum):
    """What a mapping's name says about it."""

    FILE = 0
    ANONYMOUS = 1
    STACK = 2
    HEAP = 3
    KERNEL_DATA = 4  # [vvar]


# Addresses are signed here, since numba turns a mix of signed and unsigned into floats.
RECORD = np.dtype(
    [
        ("time", "i8"),
        ("ip", "i8"),
        ("address", "i8"),
        ("value", "i8"),
        ("user_ip", "i8"),  # 0 if unknown
        ("sp", "i8"),  # 0 if unknown
        ("at", "i8"),  # where in the parsed bytes a mapping's record or a sample's registers lie; else -1
        ("file", "i8"),  # of a mapping: a hash of its name
        ("base", "i8"),  # of a mapping with a module: that module's load address
        ("pid", "i4"),
        ("tid", "i4"),
        ("flags", "u4"),
        ("module", "i4"),  # of an executable mapping, once identified
        ("shift", "i4"),  # from ip to the accessing instruction
        ("latency", "u2"),
        ("call", "u2"),
        ("layout", "u2"),
        ("what", "u1"),
        ("kernel", "u1"),  # ip is a kernel address
        ("access", "u1"),
        ("level", "u1"),
        ("backing", "u1"),
    ],
    align=True,
)
