"""Walks the records of a perf.data stream, in bounded memory, and yields them parsed and in time order."""

import struct
from collections.abc import Iterator
from compression import zstd
from typing import Any

import numpy as np

from hwmon.collectors.perf.abi import RecordType
from hwmon.collectors.perf.fileheader import MAX_SECTION_BYTES, Facts, Feature
from hwmon.collectors.perf.layouts import Layouts
from hwmon.collectors.perf.parser import MalformedRecord, Parsed, Parser
from hwmon.collectors.perf.words import Bytes

READ_BYTES = 1 << 19
BATCH_RECORDS = 1 << 15
# What may wait for older records. Past either, the older half goes out without waiting.
MAX_HELD_BYTES, MAX_HELD_RECORDS = 192 << 20, 1 << 21
_HEADER = struct.Struct("<I2xH")
_LAST_TYPE = 255  # perf has reached 85 or so
_CHATTER = b"[ perf r"  # perf's closing words, where standard error went into the same pipe
_AFTER_PREAMBLE = (RecordType.AUXTRACE, RecordType.COMPRESSED, RecordType.COMPRESSED2)


class _Cut(Exception):
    """The stream ends inside a record."""


class Cursor:
    """Reads a stream up to the byte `end`, and lets us look at what comes next."""

    def __init__(self, stream: Any, position: int, end: int | None) -> None:
        self.position, self.end = position, end
        # Take what a pipe has, without waiting for more.
        self._read_into = getattr(stream, "readinto1", stream.readinto)
        self._buffer = np.empty(READ_BYTES, np.uint8)
        self._waiting = self._buffer[:0]

    def peek(self, size: int) -> Bytes:
        """At least `size` bytes, unless the stream ends first. The next call may overwrite them."""
        if (filled := len(self._waiting)) < size:
            if len(self._buffer) < size:
                self._buffer = np.empty(size, np.uint8)
            self._buffer[:filled] = self._waiting
            room = self._buffer[: None if self.end is None else self.end - self.position]
            while filled < min(size, len(room)) and (count := self._read_into(room[filled:].data)):
                filled += count
            self._waiting = self._buffer[:filled]
        return self._waiting

    def need(self, size: int) -> Bytes:
        if len(data := self.peek(size)) < size:
            raise _Cut
        return data

    def skip(self, size: int) -> None:
        while size:
            step = min(size, len(self.need(1)))
            self._waiting, self.position, size = self._waiting[step:], self.position + step, size - step


class FileRecords:
    """Raises MalformedRecord or struct.error, with the cursor at the place."""

    def __init__(self, cursor: Cursor, facts: Facts) -> None:
        self.cursor, self._facts = cursor, facts
        self.is_cut = False
        self._frame: zstd.ZstdDecompressor | None = None
        self._unpacked = b""  # the start of a record whose rest is in the next compressed piece
        self._release_at, self._released = BATCH_RECORDS, 0

    def read_preamble(self) -> None:
        """Read the perf tool's own records, up to the first that the kernel wrote."""
        try:
            while (header := self._next_header()) and header[0] >= RecordType.ATTR:
                if header[0] in _AFTER_PREAMBLE:
                    return
                self._tool_record(*header)
        except _Cut:
            self.is_cut = True

    def parse(self, layouts: Layouts) -> Iterator[Parsed]:
        self._parser, self._spe = Parser(layouts), None
        if self._facts.has_spe:
            from hwmon.collectors.perf.spe import SpeReader

            self._spe = SpeReader(self._parser)
        try:
            for _ in self._feed():
                if (horizon := self._horizon()) is not None:
                    yield from self._batches(self._parser.release(horizon))
                    self._released = horizon
                    self._release_at = max(BATCH_RECORDS, self._parser.held_records * 3 // 2)
        except _Cut:
            self.is_cut = True
        self.is_cut |= bool(self._unpacked) or self.cursor.position < (self.cursor.end or 0)
        yield from self._batches(self._parser.release())

    def _horizon(self) -> int | None:
        parser = self._parser
        if parser.held_bytes > MAX_HELD_BYTES or parser.held_records > MAX_HELD_RECORDS:
            return parser.median_time()
        # perf empties SPE's buffers much later than the rings, so its rounds say nothing about them.
        is_due = parser.held_records >= self._release_at and parser.settled > self._released and not self._spe
        return parser.settled if is_due else None

    def _batches(self, parsed: Parsed) -> list[Parsed]:
        if self._spe:
            self._spe.name_threads(parsed.records)
        return parsed.split(BATCH_RECORDS)

    def _feed(self) -> Iterator[None]:
        """Give the parser all records. Yields after each piece, so that little piles up."""
        cursor = self.cursor
        while header := self._next_header():
            kind, size = header
            if kind < RecordType.ATTR or kind == RecordType.FINISHED_ROUND:
                cursor.skip(self._parser.take(cursor.need(size)))
                yield
            elif kind == RecordType.ATTR:
                raise MalformedRecord("an event is described after the recording has begun")
            elif kind == RecordType.AUXTRACE:
                yield from self._aux_data(size)
            elif kind in _AFTER_PREAMBLE:
                yield from self._decompress(kind, size)
            else:
                self._tool_record(kind, size)

    def _next_header(self) -> tuple[int, int] | None:
        if not len(self.cursor.peek(1)) or (data := self.cursor.need(8)[:8].tobytes()) == _CHATTER:
            return None
        return _checked_header(data)

    def _tool_record(self, kind: int, size: int) -> None:
        record = self.cursor.need(size)[:size].tobytes()
        self._facts.add_record(kind, record)
        if kind == RecordType.TRACING_DATA:
            (length,) = struct.unpack_from("<I", record, 8)
            if length > MAX_SECTION_BYTES:
                raise MalformedRecord(f"{length:,} bytes of tracing data; the limit is {MAX_SECTION_BYTES:,}")
            size += length
            self._facts.add_feature(Feature.TRACING_DATA, self.cursor.need(size)[:size].tobytes())
        self.cursor.skip(size)

    def _aux_data(self, size: int) -> Iterator[None]:
        cursor = self.cursor
        left, owner, cpu = struct.unpack_from("<Q20xii", cursor.need(size)[:size].data, 8)
        cursor.skip(size)
        while self._spe and left:
            packets = cursor.need(min(left, READ_BYTES // 16))[: min(left, READ_BYTES // 4)]
            # With no whole record in so many bytes, they hold none.
            taken = self._spe.take(packets, cpu, owner, self._facts.counter) or len(packets)
            cursor.skip(taken)
            left -= taken
            yield
        cursor.skip(left)

    def _decompress(self, kind: int, size: int) -> Iterator[None]:
        """The pieces form one zstd stream, which is cut with no regard for the records in it."""
        piece = self.cursor.need(size)[8:size].tobytes()
        if kind == RecordType.COMPRESSED2:
            piece = piece[8 : 8 + struct.unpack_from("<Q", piece)[0]]
        while piece or (self._frame and not self._frame.needs_input):
            frame = self._frame = self._frame or zstd.ZstdDecompressor()
            try:
                unpacked, piece = frame.decompress(piece, READ_BYTES), b""
            except zstd.ZstdError as error:
                raise MalformedRecord(f"compressed data: {error}") from error
            if frame.eof:
                self._frame, piece = None, frame.unused_data
            data = np.frombuffer(bytearray(self._unpacked) + unpacked, np.uint8)
            while len(data := data[self._parser.take(data) :]) >= 8:
                if (passed := _checked_header(data[:8].tobytes())[1]) > len(data):
                    break
                data = data[passed:]
            self._unpacked = data.tobytes()
            yield
        self.cursor.skip(size)


def _checked_header(data: bytes) -> tuple[int, int]:
    kind, size = _HEADER.unpack(data)
    if size < 8 or kind > _LAST_TYPE:
        raise MalformedRecord(f"a record of type {kind} and {size} bytes")
    return kind, size
