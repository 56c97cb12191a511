"""Turns perf's records into raw records in time order, for the live rings and for files alike."""

import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hwmon.collectors.attribution.modules import Mapped
from hwmon.collectors.perf import abi
from hwmon.collectors.perf.abi import RecordType
from hwmon.collectors.perf.layouts import Layouts, Meaning, Tables
from hwmon.collectors.perf.samples import parse_sample
from hwmon.collectors.perf.sideband import MMAP2_NAME, MMAP_NAME, parse_side_band
from hwmon.collectors.perf.words import Bytes, count_bits, i64, u16, u32
from hwmon.collectors.records import KERNEL_PID, MAP_SHARED, RECORD, What
from hwmon.collectors.schema import Access
from hwmon.jit import helper, lean

_BEFORE_TIME = abi.SAMPLE_IDENTIFIER | abi.SAMPLE_IP | abi.SAMPLE_TID
_AFTER_ID = abi.SAMPLE_STREAM_ID | abi.SAMPLE_CPU
_AFTER_TIME = abi.SAMPLE_ID | _AFTER_ID | abi.SAMPLE_IDENTIFIER
_NEWEST, _LAST_ROUND, _SETTLED, _RELEASED = range(4)
_PATH_MAX = 4096
_MMAP2_OFFSET, _MMAP2_INODE = 32, 48
_MOST_PROBES = 8
_ROOMY = 20 << 20  # malloc reuses blocks of up to 32 MiB; larger ones cost a page fault for each page
END_OF_TIME = 2**63 - 1


class MalformedRecord(ValueError):
    """A record's size does not fit its content. The reader of a file adds the place."""


class Parsed:
    """Raw records, with the bytes that their names and registers still lie in."""

    def __init__(self, records: NDArray, data: Bytes, layouts: NDArray) -> None:
        self.records, self._data, self._layouts = records, data, layouts

    def split(self, size: int) -> list[Parsed]:
        starts = range(0, len(self.records), size)
        return [Parsed(self.records[start : start + size], self._data, self._layouts) for start in starts]

    def registers(self, records: NDArray) -> tuple[NDArray[np.int64], NDArray[np.uint64]]:
        """The rows of the samples whose address is yet to be decoded, and their general registers."""
        rows = np.empty(len(records), np.int64)
        registers = np.empty((len(records), abi.X86_GENERAL_REGISTERS.bit_count()), np.uint64)
        count = _gather_registers(self._data, records, self._layouts, rows, registers)
        return rows[:count], registers[:count]

    def first_alike(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """For each mapping in `rows`, the place there of the first one of the same part of its file."""
        firsts = np.empty(len(rows), np.int64)
        _find_alike(self._data, self.records, rows, np.full(2 * len(rows), -1, np.int64), firsts)
        return firsts

    def mapped(self, row: int) -> Mapped:
        record = self.records[row]
        at = int(record["at"])
        kind, misc, size, pid, _, start, length, offset = struct.unpack_from("<IHHiiQQQ", self._data.data, at)
        name_at = MMAP_NAME if kind == RecordType.MMAP else MMAP2_NAME
        path = self._data[at + name_at : at + min(size, name_at + _PATH_MAX)].tobytes().partition(b"\0")[0]
        mapped = Mapped(pid, start, length, offset, path, time=int(record["time"]))
        if kind == RecordType.MMAP:
            return mapped
        if misc & abi.MISC_MMAP_BUILD_ID:
            id_size, build_id = struct.unpack_from("<B3x20s", self._data.data, at + MMAP_NAME)
            return mapped._replace(build_id=build_id[:id_size].hex())
        major, minor, inode, generation = struct.unpack_from("<IIQQ", self._data.data, at + MMAP_NAME)
        return mapped._replace(device=(major, minor), inode=inode, generation=generation)


class Parser:
    """Holds records back until no older one can arrive: rings are per CPU, with no order between them."""

    def __init__(self, layouts: Layouts) -> None:
        self.layouts = layouts
        self.held_bytes = self.held_records = self._filled = 0
        self._times = np.zeros(4, np.int64)
        self._data, self._index = np.empty(0, np.uint8), np.empty((0, 3), np.int64)

    @property
    def newest(self) -> int:
        return int(self._times[_NEWEST])

    @property
    def settled(self) -> int:
        """The time up to which a file is complete, by its FINISHED_ROUND records."""
        return int(self._times[_SETTLED])

    def push(self, data: Bytes) -> None:
        """Take whole records of the kernel's. Unknown types are passed over."""
        if rest := len(data) - self.take(data):
            raise MalformedRecord(f"a record of impossible size or type, {rest} bytes before the end")

    def take(self, data: Bytes, layout: int = -1) -> int:
        """Take records up to the first that is cut, impossible or the perf tool's own. Returns their bytes.

        With a `layout`, they are all of that one, whatever their ids.
        """
        if len(self._index) < self.held_records + len(data) // 16:
            self._index = _enlarged(self._index[: self.held_records], self.held_records + len(data) // 8)
        if len(self._data) < self._filled + len(data):
            self._move(len(data))
        index = self._index[self.held_records :]
        count, stop = _index(data, self.layouts.tables, layout, self._filled, self._times, index)
        self._data[self._filled : self._filled + stop] = data[:stop]
        self._filled += stop
        self.held_bytes += stop
        self.held_records += count
        return stop

    def median_time(self) -> int:
        """A horizon that releases half of what is held, or more."""
        times = np.append(self._index[: self.held_records, 1], 0)
        return int(np.partition(times, len(times) // 2)[len(times) // 2])

    def release(self, horizon: int = END_OF_TIME) -> Parsed:
        """Parse the records up to `horizon`. One that comes too late gets the time of the one before."""
        data, index, tables = self._data, self._index[: self.held_records], self.layouts.tables
        times = np.ascontiguousarray(index[:, 1])
        order = np.argsort(times, kind="stable")
        ready = int(np.count_nonzero(times <= horizon))
        records = np.zeros(ready, RECORD)
        good, size = _parse(data, index, order, tables, records, self._times)
        if good < ready:
            raise MalformedRecord(f"the record at time {records[good]['time']} is too short for its fields")
        self.held_records -= ready
        self.held_bytes -= size
        index[: self.held_records] = index.take(order[ready:], axis=0)
        return Parsed(records, data, tables.layouts)

    def _move(self, more: int) -> None:
        """Take the held records to a new buffer. The old one stays as it is, for what was parsed from it."""
        needed = self.held_bytes + more
        old, self._data = self._data, np.empty(needed + max(needed // 4, min(4 * needed, _ROOMY)), np.uint8)
        self._filled = self.held_bytes = _copy(old, self._index[: self.held_records], self._data)


def _enlarged(used: NDArray, more: int) -> NDArray:
    larger = np.empty((len(used) + more, *used.shape[1:]), used.dtype)
    larger[: len(used)] = used
    return larger


@lean
def _index(
    data: Bytes, tables: Tables, layout: int, base: int, times: NDArray, index: NDArray
) -> tuple[int, int]:
    """Offset, time and layout of each record. One with no time of its own takes that of the one before."""
    layouts, ids, layout_of_id = tables.layouts, tables.ids, tables.layout_of_id
    count = at = 0
    time = newest = times[_NEWEST]
    while at + 8 <= len(data):
        kind, size = u32(data, at), u16(data, at + 6)
        if size < 8 or at + size > len(data):
            break
        if kind == RecordType.FINISHED_ROUND:  # perf has been through all rings once more
            times[_SETTLED], times[_LAST_ROUND] = times[_LAST_ROUND], newest
        elif kind >= RecordType.ATTR:
            break
        elif size >= 16 and len(layouts):
            which = max(layout, 0)
            if layout < 0 and len(layouts) > 1:
                id_at = _id_offset(layouts[0].sample_type, kind, size)
                if 8 <= id_at <= size - 8:
                    which = _look_up(ids, layout_of_id, i64(data, at + id_at))
            kinds = layouts[which].sample_type
            if kind == RecordType.SAMPLE:
                time_at = 8 + 8 * count_bits(kinds & _BEFORE_TIME)
            else:
                time_at = (size - 8 - 8 * count_bits(kinds & _AFTER_TIME)) * layouts[which].has_trailer
            if kinds & abi.SAMPLE_TIME and 8 <= time_at <= size - 8:
                time = max(i64(data, at + time_at), 0)
                newest = max(newest, time)
            index[count, 0], index[count, 1], index[count, 2] = base + at, time, which
            count += 1
        at += size
    times[_NEWEST] = newest
    return count, at


@helper
def _id_offset(kinds: int, kind: int, size: int) -> int:
    """perf keeps the id at one place for all events of a recording, so any sample_type locates it."""
    if kinds & abi.SAMPLE_IDENTIFIER:
        return 8 if kind == RecordType.SAMPLE else size - 8
    if not kinds & abi.SAMPLE_ID:
        return 0
    if kind == RecordType.SAMPLE:
        return 8 + 8 * count_bits(kinds & (_BEFORE_TIME | abi.SAMPLE_TIME | abi.SAMPLE_ADDR))
    return size - 8 - 8 * count_bits(kinds & _AFTER_ID)


@helper
def _look_up(ids: NDArray, layout_of_id: NDArray, wanted: int) -> int:
    """The records that perf makes up have the id 0, and the first event's layout."""
    low, count = 0, len(ids)
    while count > 1:
        half = count >> 1
        low += half * (ids[low + half] <= wanted)
        count -= half
    return layout_of_id[low] if count and ids[low] == wanted else 0


@lean
def _parse(
    data: Bytes, index: NDArray, order: NDArray, tables: Tables, records: NDArray, times: NDArray
) -> tuple[int, int]:
    """Returns how many records were whole, and their bytes."""
    layouts, total = tables.layouts, 0
    for row in range(len(records)):
        record, entry = records[row], order[row]
        at, record.time, record.layout = index[entry, 0], index[entry, 1], index[entry, 2]
        record.at, record.what = -1, What.NOTHING.value
        kind, end = u32(data, at), at + u16(data, at + 6)
        if kind == RecordType.SAMPLE:
            whole = parse_sample(data, at, end, layouts[record.layout], tables, record)
        else:
            whole = parse_side_band(data, at, end, layouts[record.layout], record)
        if not whole:
            return row, total
        total += end - at
        record.time = times[_RELEASED] = max(record.time, times[_RELEASED])
    return len(records), total


@lean
def _copy(data: Bytes, index: NDArray, to: Bytes) -> int:
    """Copy the indexed records end to end, and point the index there. Returns their bytes."""
    total = 0
    for row in range(len(index)):
        at, size = index[row, 0], u16(data, index[row, 0] + 6)
        source, copy = data[at : at + size], to[total : total + size]
        for byte in range(size):
            copy[byte] = source[byte]
        index[row, 0] = total
        total += size
    return total


@lean
def _gather_registers(
    data: Bytes, records: NDArray, layouts: NDArray, rows: NDArray, registers: NDArray
) -> int:
    count = 0
    for row in range(len(records)):
        record = records[row]
        if record.what == What.SAMPLE and record.at >= 0 and record.access == Access.NONE:
            # The general registers are the first ten, and eight more after some segment registers.
            upper = record.at + 8 * count_bits(layouts[record.layout].registers & 0xFFFF)
            for column in range(10):
                registers[count, column] = i64(data, record.at + 8 * column)
            for column in range(8):
                registers[count, 10 + column] = i64(data, upper + 8 * column)
            rows[count] = row
            count += 1
    return count


@lean
def _find_alike(data: Bytes, records: NDArray, rows: NDArray, buckets: NDArray, firsts: NDArray) -> None:
    for place in range(len(rows)):
        record = records[rows[place]]
        firsts[place] = place
        if u32(data, record.at) != RecordType.MMAP2 or record.pid == KERNEL_PID:
            continue
        bucket = ((record.file ^ i64(data, record.at + _MMAP2_INODE)) >> 1 & END_OF_TIME) % len(buckets)
        for _ in range(_MOST_PROBES):
            if buckets[bucket] < 0:
                buckets[bucket] = place
            if buckets[bucket] == place or _is_alike(data, record, records[rows[buckets[bucket]]]):
                firsts[place] = buckets[bucket]
                break
            bucket = (bucket + 1) % len(buckets)


@helper
def _is_alike(data: Bytes, one: Any, other: Any) -> bool:
    """By their bytes from the offset to the end of the name, since anyone can make two hashes collide."""
    size = u16(data, one.at + 6)
    if size != u16(data, other.at + 6) or u16(data, one.at + 4) != u16(data, other.at + 4):
        return False
    for at in range(_MMAP2_OFFSET, size):
        if data[one.at + at] != data[other.at + at]:
            return False
        if at >= MMAP2_NAME and data[one.at + at] == 0:
            break
    return (one.address >> 32 == 0) == (other.address >> 32 == 0)  # a 32-bit program has another vDSO


def parse_mappings(mappings: list[tuple[Mapped, int]]) -> Parsed:
    """Records for mappings (with their PROT_* bits) that were learned some other way than from perf."""
    layouts = Layouts("")
    layouts.add(abi.Attr(), (), Meaning())
    parser = Parser(layouts)
    packed = bytearray()
    for mapped, protection in mappings:
        path = mapped.path[:_PATH_MAX] + b"\0"
        fields = (
            mapped.pid,
            mapped.pid,
            mapped.start,
            mapped.length,
            mapped.offset,
            *mapped.device,
            mapped.inode,
        )
        header = (RecordType.MMAP2, abi.MISC_MMAP_DATA, MMAP2_NAME + len(path))
        packed += struct.pack("<IHHiiQQQIIQ8xII", *header, *fields, protection, MAP_SHARED * mapped.shared)
        packed += path
    parser.push(np.frombuffer(packed, np.uint8))
    parsed = parser.release()
    parsed.records["time"] = [mapped.time for mapped, _ in mappings]
    return parsed
