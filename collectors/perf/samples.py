"""Parses one PERF_RECORD_SAMPLE, in the order of the kernel's perf_output_sample."""

from typing import Any

import numpy as np

from hwmon.collectors.perf import abi
from hwmon.collectors.perf.layouts import Tables
from hwmon.collectors.perf.words import Bytes, count_bits, i64, u16, u32
from hwmon.collectors.records import What
from hwmon.collectors.schema import CALL_NUMBER_BITS, Abi, Access, Level
from hwmon.jit import helper

_HEAD = abi.SAMPLE_IDENTIFIER | abi.SAMPLE_IP | abi.SAMPLE_TID | abi.SAMPLE_TIME | abi.SAMPLE_ADDR
_IDS = abi.SAMPLE_ID | abi.SAMPLE_STREAM_ID | abi.SAMPLE_CPU
_WEIGHTS = abi.SAMPLE_WEIGHT | abi.SAMPLE_WEIGHT_STRUCT
_UNKNOWN_NUMBER = (1 << CALL_NUMBER_BITS) - 1
_LONGEST_SAMPLE = 1 << 36  # a minute or so, in nanoseconds
_TOO_MANY = 1 << 16  # a record is at most this long


@helper
def parse_sample(data: Bytes, start: int, end: int, layout: Any, tables: Tables, record: Any) -> bool:
    """Fill `record`. False if the record is too short for its layout."""
    kinds = layout.sample_type
    at = start + 8
    if at + 8 * count_bits(kinds & (_HEAD | _IDS | abi.SAMPLE_PERIOD)) > end:
        return False
    mode = u16(data, start + 4) & abi.MISC_MODE
    record.what = layout.what
    record.kernel = mode != abi.MODE_USER  # a virtual machine's code is none of the process that runs it
    record.value = layout.worth
    if kinds & abi.SAMPLE_IDENTIFIER:
        at += 8
    if kinds & abi.SAMPLE_IP:
        record.ip = i64(data, at)
        record.kernel |= record.ip < 0  # user-only events skid into the kernel
        record.user_ip = 0 if record.kernel else record.ip
        at += 8
    if kinds & abi.SAMPLE_TID:
        record.pid, record.tid = u32(data, at), u32(data, at + 4)
        at += 8
    if kinds & abi.SAMPLE_TIME:
        at += 8
    if kinds & abi.SAMPLE_ADDR:
        record.address = i64(data, at)
        at += 8
    at += 8 * count_bits(kinds & _IDS)
    if kinds & abi.SAMPLE_PERIOD:
        record.value = i64(data, at) if layout.is_clock else layout.worth
        at += 8
    if kinds & abi.SAMPLE_READ:
        at += _read_size(layout.read_format, _count(data, at, end))
    if kinds & abi.SAMPLE_CALLCHAIN:
        frames, at = at + 8, at + 8 + 8 * _count(data, at, end)
        if record.kernel and at <= end:
            record.user_ip = _first_user_frame(data, frames, at)
    raw = raw_end = 0
    if kinds & abi.SAMPLE_RAW:
        raw = at + 4
        at = raw_end = raw + (u32(data, at) if raw <= end else 0)
    if kinds & abi.SAMPLE_BRANCH_STACK:
        entry = 32 if layout.branch_type & abi.BRANCH_COUNTERS else 24
        at += entry * _count(data, at, end) + (16 if layout.branch_type & abi.BRANCH_HW_INDEX else 8)
    width = first = 0
    if kinds & abi.SAMPLE_REGS_USER:
        width, first = _count(data, at, end), at + 8
        at = first + (8 * count_bits(layout.registers) if width else 0)
    if kinds & abi.SAMPLE_STACK_USER:
        size = _count(data, at, end)
        at += size + (16 if size else 8)
    if kinds & _WEIGHTS:
        record.latency = min(u32(data, at), 0xFFFF) if at + 8 <= end else 0
        at += 8
    source = 0
    if kinds & abi.SAMPLE_DATA_SRC:
        source = i64(data, at) if at + 8 <= end else 0
        at += 8
    if kinds & abi.SAMPLE_REGS_INTR and not kinds & abi.SAMPLE_REGS_USER and not record.kernel:
        at += 8 if kinds & abi.SAMPLE_TRANSACTION else 0
        width, first = _count(data, at, end), at + 8
        at = first + (8 * count_bits(layout.registers) if width else 0)
    if at > end:
        return False
    record.value = min(max(record.value, 0), _LONGEST_SAMPLE)
    if mode > abi.MODE_USER:
        record.address = 0
    compat = width != 0 and _registers(data, first, width, layout, tables, record)
    if layout.user_only and record.kernel:
        record.what = What.NOTHING.value
    elif layout.what == What.SAMPLE:
        record.access = access_of(source, layout.access) if record.address else Access.NONE.value
        record.level = level_of(source)
    elif layout.what == What.FAULT:
        record.access = Access.UNDIRECTED.value if record.address else Access.NONE.value
    else:
        _syscall(data, raw, layout.number_at, raw_end, compat, tables, record)
    if record.access == Access.NONE:
        record.address = 0
    return True


@helper
def _count(data: Bytes, at: int, end: int) -> int:
    """A length field, cut down so that adding it cannot overflow. Too long if it is itself missing."""
    count = i64(data, at) if at + 8 <= end else _TOO_MANY
    return count if 0 <= count < _TOO_MANY else _TOO_MANY


@helper
def _first_user_frame(data: Bytes, frames: int, end: int) -> int:
    for at in range(frames, end - 8, 8):
        if i64(data, at) == abi.CONTEXT_USER:
            return i64(data, at + 8)
    return 0


@helper
def _read_size(read_format: int, members: int) -> int:
    times = count_bits(read_format & (abi.FORMAT_TIME_ENABLED | abi.FORMAT_TIME_RUNNING))
    member = 1 + count_bits(read_format & (abi.FORMAT_ID | abi.FORMAT_LOST))
    return 8 * (times + (1 + members * member if read_format & abi.FORMAT_GROUP else member))


@helper
def _register(data: Bytes, first: int, mask: int, bit: int) -> int:
    if bit < 0 or not mask >> bit & 1:
        return 0
    return i64(data, first + 8 * count_bits(mask & ((1 << bit) - 1)))


@helper
def _registers(data: Bytes, first: int, width: int, layout: Any, tables: Tables, record: Any) -> bool:
    """Take the user's pointers. Returns whether a syscall made here would use the 32-bit numbers."""
    mask = layout.registers
    record.sp = _register(data, first, mask, tables.sp_register)
    user_ip = _register(data, first, mask, tables.ip_register)
    if record.kernel or layout.what != What.SAMPLE:
        record.user_ip = user_ip or record.user_ip
    elif layout.decodable and width != abi.REGS_ABI_32 and user_ip == record.ip:
        record.at = first
    if layout.what == What.SYSCALL and tables.abi == Abi.X86_64 and mask >> abi.X86_CX & 1 and user_ip:
        # `syscall` leaves its return address in CX. `int 0x80` does not, in a 64-bit program either.
        return _register(data, first, mask, abi.X86_CX) != user_ip
    return width == abi.REGS_ABI_32


@helper
def _syscall(
    data: Bytes, raw: int, number_at: int, raw_end: int, compat: bool, tables: Tables, record: Any
) -> None:
    used = tables.abi
    word = 4 if used == Abi.I386 or used == Abi.ARM else 8
    if compat and (used == Abi.X86_64 or used == Abi.ARM64):
        used = Abi.I386.value if used == Abi.X86_64 else Abi.ARM.value
    first = raw + ((number_at + 3 + word) & -word)
    number = min(u32(data, raw + number_at), _UNKNOWN_NUMBER) if first <= raw_end else _UNKNOWN_NUMBER
    record.call = (used + 1) << CALL_NUMBER_BITS | number
    record.ip, record.kernel = record.user_ip, False
    if record.what == What.RETURN:
        result = _argument(data, first, raw_end, word, 0)
        record.value = result if word == 8 else np.int32(result)
        return
    record.address = _argument(data, first, raw_end, word, tables.kept[record.call, 0])
    record.value = _argument(data, first, raw_end, word, tables.kept[record.call, 1])
    record.flags = _argument(data, first, raw_end, word, tables.kept[record.call, 2])
    record.access = Access.UNDIRECTED.value if record.address else Access.NONE.value


@helper
def _argument(data: Bytes, first: int, end: int, word: int, index: int) -> int:
    at = first + word * index
    if index < 0 or at + word > end:
        return 0
    return i64(data, at) if word == 8 else u32(data, at)


@helper
def access_of(data_source: int, otherwise: int) -> int:
    """The direction in a perf_mem_data_src."""
    if data_source & 4:
        return Access.WRITE.value
    return Access.READ.value if data_source & 2 else otherwise


@helper
def level_of(data_source: int) -> int:
    """Where a perf_mem_data_src says that the access hit: by level number, else by the older bits."""
    bits, number = data_source >> 5, data_source >> 33 & 15
    if bits & 4 and not bits & 2:  # a miss, with no word on where it ended
        return Level.UNKNOWN.value
    if data_source >> 37 & 1 or bits & 0xF00:
        return Level.REMOTE.value
    if 1 <= number <= 5:  # 4 is L4, and 5 is L2's miss buffer
        return Level.L2.value if number == 5 else min(number, Level.L3.value)
    if number == 12 or bits & 0x18:  # a fill buffer counts as L1
        return Level.L1.value
    if number == 9 or number == 13 or number == 14 or bits & 0x80:  # CXL, RAM, persistent memory
        return Level.MEMORY.value
    if bits & 0x60:
        return Level.L2.value if bits & 0x20 else Level.L3.value
    return Level.UNKNOWN.value
