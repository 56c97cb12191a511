"""Parses the records that come beside the samples: mappings, tasks and losses."""

from typing import Any

import numpy as np

from hwmon.collectors.perf import abi
from hwmon.collectors.perf.abi import RecordType
from hwmon.collectors.perf.words import Bytes, count_bits, i64, u16, u32
from hwmon.collectors.records import MAP_SHARED, PROT_EXEC, PROT_READ, Backing, What
from hwmon.jit import helper

MMAP_NAME, MMAP2_NAME = 40, 72
_FROM_CPU = abi.SAMPLE_CPU | abi.SAMPLE_IDENTIFIER
_TRAILER = abi.SAMPLE_TID | abi.SAMPLE_TIME | abi.SAMPLE_ID | abi.SAMPLE_STREAM_ID | _FROM_CPU
_MAX_LOST = 1 << 40  # so that sums cannot overflow

_SPECIAL_NAMES = {
    b"//anon": Backing.ANONYMOUS,
    b"[anon": Backing.ANONYMOUS,
    b"/dev/zero": Backing.ANONYMOUS,
    b"/SYSV": Backing.ANONYMOUS,
    b"/anon_hugepage": Backing.ANONYMOUS,
    b"[stack": Backing.STACK,
    b"[heap]": Backing.HEAP,
    b"[vvar": Backing.KERNEL_DATA,
}
# .NET, Erlang, libffi, QEMU and Julia write generated code through one view of a memfd, and run it through
# another. That is anonymous memory. No loader shares its mappings, so such a name hides no program.
_CODE_BUFFERS = (b"doublemapper", b"vmem", b"libffi", b"tcg-jit", b"julia-codegen")
_NAMES = _SPECIAL_NAMES | {b"/memfd:%s (deleted)" % name: Backing.ANONYMOUS for name in _CODE_BUFFERS}
_PREFIXES = np.array(list(_NAMES), "S32").view(np.uint8).reshape(-1, 32)
_BACKINGS = np.array(list(_NAMES.values()), np.uint8)
_PRIVATE_PREFIXES = len(_SPECIAL_NAMES)


@helper
def parse_side_band(data: Bytes, at: int, end: int, layout: Any, record: Any) -> bool:
    """Fill `record`, from at least 16 bytes. False if they are too few for its type."""
    kind, misc = u32(data, at), u16(data, at + 4)
    if kind == RecordType.LOST:
        if at + 24 > end:
            return False
        record.what, record.value = What.LOST.value, i64(data, at + 16) & (_MAX_LOST - 1)
    elif kind == RecordType.LOST_SAMPLES and not misc & abi.MISC_LOST_TO_FILTER:
        record.what, record.value = What.LOST.value, i64(data, at + 8) & (_MAX_LOST - 1)
        record.flags = record.time == 0
    elif kind == RecordType.FORK or kind == RecordType.EXIT:
        if at + 32 > end:
            return False
        record.what = What.FORK.value if kind == RecordType.FORK else What.EXIT.value
        record.pid, record.value, record.tid = u32(data, at + 8), u32(data, at + 12), u32(data, at + 16)
        # perf makes up a fork for each task that was already running. The parent's program is not its own.
        if kind == RecordType.FORK and (misc & abi.MISC_FORK_EXEC or i64(data, at + 24) == 0):
            record.value = record.pid
    elif kind == RecordType.COMM and misc & abi.MISC_COMM_EXEC:
        record.what, record.pid, record.tid = What.EXEC.value, u32(data, at + 8), u32(data, at + 12)
    elif kind == RecordType.MMAP or kind == RecordType.MMAP2:
        name = at + (MMAP_NAME if kind == RecordType.MMAP else MMAP2_NAME)
        if name > end:
            return False
        record.what, record.at = What.MAP.value, at
        record.pid, record.tid = u32(data, at + 8), u32(data, at + 12)
        record.address, record.value = i64(data, at + 16), i64(data, at + 24)
        if kind == RecordType.MMAP2:
            record.flags = u32(data, at + 64)
        else:
            record.flags = PROT_READ
        # Before Linux 3.16, and in some of perf's own records, only `misc` tells code from data.
        if (kind == RecordType.MMAP or record.flags == 0) and not misc & abi.MISC_MMAP_DATA:
            record.flags = PROT_READ | PROT_EXEC
        is_shared = kind == RecordType.MMAP2 and u32(data, at + 68) & MAP_SHARED != 0
        _name_mapping(data, name, end, is_shared, record)
    elif kind == RecordType.SWITCH or kind == RecordType.SWITCH_CPU_WIDE or kind == RecordType.ITRACE_START:
        kinds = layout.sample_type * layout.has_trailer
        trailer = end - 8 * count_bits(kinds & _TRAILER)
        if (
            kinds & abi.SAMPLE_TID
            and kinds & abi.SAMPLE_CPU
            and trailer > at
            and not misc & abi.MISC_SWITCH_OUT
        ):
            record.what, record.pid, record.tid = What.RUNS.value, u32(data, trailer), u32(data, trailer + 4)
            record.value = u32(data, end - 8 * count_bits(kinds & _FROM_CPU))
    return True


@helper
def _name_mapping(data: Bytes, name: int, end: int, is_shared: bool, record: Any) -> None:
    length = 0
    while name + length < end and data[name + length]:
        record.file = (record.file ^ data[name + length]) * 0x100000001B3
        length += 1
    record.backing = Backing.FILE.value if length else Backing.ANONYMOUS.value
    for special in range(len(_PREFIXES) if is_shared else _PRIVATE_PREFIXES):
        same = 0
        while same < length and _PREFIXES[special, same] == data[name + same]:
            same += 1
        if _PREFIXES[special, same] == 0:
            record.backing = _BACKINGS[special]
