"""hwmon's own trace format: an Arrow IPC stream, with the catalog's new entries beside each batch."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from types import TracebackType
from typing import BinaryIO

import msgspec
import numpy as np
import pyarrow as pa

from hwmon.collectors.arrowlimits import messages
from hwmon.collectors.schema import (
    CALL_NUMBER_BITS,
    COLUMN_TYPES,
    NO_CALL,
    Abi,
    Access,
    Catalog,
    Events,
    Header,
    Kind,
    Level,
    Region,
    Trace,
    new_events,
)
from hwmon.collectors.streams import ahead, as_stream
from hwmon.errors import InputError
from hwmon.files import open_draft, publish

VERSION = 1
BATCH_ROWS = 1 << 16
_FEWEST_ROWS, _MOST_JOINED = 1 << 13, 1024
_READ_ALONE = 64  # batches, before a second thread unpacks them
MAX_CATALOG_ENTRIES, MAX_CATALOG_BYTES = 1 << 22, 512 << 20
_VERSION_KEY, _HEADER_KEY, _CATALOG_KEY, _END_KEY = b"hwmon.trace", b"header", b"catalog", b"end"
_DAMAGE = (pa.ArrowException, OSError, ValueError, KeyError, MemoryError, RecursionError)
_SCHEMA = pa.schema(
    [pa.field(name, pa.from_numpy_dtype(dtype), nullable=False) for name, dtype in COLUMN_TYPES.items()]
)


class TraceWriter:
    """Appends batches, each flushed whole, so that a killed recording keeps what it had written."""

    def __init__(self, path: Path, header: Header, catalog: Catalog) -> None:
        self._path, self._catalog = path, catalog
        first = Catalog.new()
        self._modules, self._functions = len(first.modules), len(first.functions)
        self._last_image = self._coverage = 0
        self._file = open_draft(path)
        self._published = False
        header = msgspec.structs.replace(header, format="hwmon")
        metadata = {_VERSION_KEY: str(VERSION), _HEADER_KEY: msgspec.json.encode(header)}
        options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
        self._stream = pa.ipc.new_stream(self._file, _SCHEMA.with_metadata(metadata), options=options)

    def write(self, events: Events) -> None:
        for start in range(0, events.size, BATCH_ROWS):
            self._append(events.select(slice(start, start + BATCH_ROWS)), {})

    def close(self, notes: list[str] | None = None) -> None:
        with self._file:
            self._append(new_events(0), {_END_KEY: msgspec.json.encode(notes or [])})
            self._stream.close()

    def __enter__(self) -> TraceWriter:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, where: TracebackType | None) -> None:
        if error is None and not self._file.closed:
            self.close()
            return
        with suppress(OSError):  # on a full disk, closing fails as writing did
            self._file.close()
        if not self._published:
            Path(self._file.name).unlink()

    def _append(self, events: Events, metadata: dict[bytes, bytes]) -> None:
        # pa.array would import pandas.
        arrays = [
            pa.Array.from_buffers(column.type, events.size, [None, pa.py_buffer(values)])
            for column, values in zip(_SCHEMA, events.frozen(), strict=True)
        ]
        metadata[_CATALOG_KEY] = msgspec.json.encode(self._news())
        try:
            self._stream.write_batch(pa.RecordBatch.from_arrays(arrays, schema=_SCHEMA), metadata)
            self._file.flush()
        except OSError as error:
            raise InputError(f"{self._path}: cannot write: {error.strerror or error}") from error
        if not self._published:  # an older file of this name stays until there is something to replace it
            publish(self._file, self._path)
            self._published = True

    def _news(self) -> Catalog:
        catalog = self._catalog
        images = list(takewhile(lambda number: number > self._last_image, reversed(catalog.images)))
        news = Catalog(
            catalog.modules[self._modules :],
            catalog.functions[self._functions :],
            {number: catalog.images[number] for number in reversed(images)},
            catalog.coverage[self._coverage :],
        )
        self._modules, self._functions = len(catalog.modules), len(catalog.functions)
        self._last_image, self._coverage = max(images, default=self._last_image), len(catalog.coverage)
        return news


def write_trace(path: Path, trace: Trace) -> None:
    with TraceWriter(path, trace.header, trace.catalog) as writer:
        for events in trace:
            writer.write(events)
        writer.close(trace.notes)


def read(stream: BinaryIO, name: str, binary: Path | None = None) -> Trace:
    try:
        checked = as_stream(messages(stream, name))
        reader = pa.ipc.open_stream(checked, options=pa.ipc.IpcReadOptions(use_threads=False))
    except _DAMAGE as error:
        raise InputError(f"{name}: cut short or damaged in its header, so it holds no events") from error
    metadata = reader.schema.metadata or {}
    version = metadata.get(_VERSION_KEY, b"")
    if not version.isdigit() or len(version) > 9:
        raise InputError(f"{name}: an Arrow stream, but not a hwmon trace")
    if int(version) > VERSION:
        message = f"{name}: trace format {int(version)} is newer than this hwmon reads ({VERSION})"
        raise InputError(message, "Upgrade hwmon.")
    try:
        if not reader.schema.equals(_SCHEMA):
            raise msgspec.DecodeError("unexpected columns")
        header = msgspec.json.decode(metadata.get(_HEADER_KEY, b""), type=Header)
    except _DAMAGE as error:
        raise InputError(f"{name}: damaged header: {error}") from error
    trace = Trace(name, header, Catalog.new(), ())
    trace.batches = _batches(reader, stream, trace)
    return trace


def _batches(reader: pa.RecordBatchStreamReader, stream: BinaryIO, trace: Trace) -> Iterator[Events]:
    """A recording has twenty small batches a second, and a batch costs as much as thousands of events."""
    count = 0
    for group in _grouped(_stored(reader, stream, trace), _FEWEST_ROWS if stream.seekable() else 1):
        first, count = count + 1, count + len(group)
        events = _columns(pa.concat_batches(group) if group[1:] else group[0])
        try:
            _check(events, trace.catalog)
        except ValueError as error:
            place = f"batch {count}" if first == count else f"one of batches {first} to {count}"
            raise InputError(f"{trace.name}: damaged in {place}: {error}") from error
        yield events


def _grouped(batches: Iterator[pa.RecordBatch], fewest: int) -> Iterator[list[pa.RecordBatch]]:
    """What came before any damage is given first."""
    group, rows = [], 0
    try:
        for batch in batches:
            group.append(batch)
            if (rows := rows + len(batch)) >= fewest or len(group) == _MOST_JOINED:
                yield group
                group, rows = [], 0
    except InputError:
        yield from [group] * bool(group)
        raise
    yield from [group] * bool(group)


def _stored(reader: pa.RecordBatchStreamReader, stream: BinaryIO, trace: Trace) -> Iterator[pa.RecordBatch]:
    count = entries = text = 0
    # A generator stops at the first damage, so that the stream stays there.
    unpacked: Iterator = (each for each in iter(reader.read_next_batch_with_custom_metadata, None))
    while True:
        try:
            if count == _READ_ALONE and stream.seekable():
                unpacked = ahead(unpacked)
            batch, metadata = next(unpacked)
            batch.validate()
            news = (metadata or {})[_CATALOG_KEY]
            # Count before decoding: three bytes of JSON can become a hundred in memory.
            entries, text = entries + news.count(b"{") + news.count(b"[") - 1, text + len(news) - 2
            if entries > MAX_CATALOG_ENTRIES or text > MAX_CATALOG_BYTES:
                raise InputError(
                    f"{trace.name}: its catalog is past the limit of {MAX_CATALOG_ENTRIES:,} names"
                )
            _extend(trace.catalog, msgspec.json.decode(news, type=Catalog))
            if _END_KEY in metadata:
                trace.notes += msgspec.json.decode(metadata[_END_KEY], type=list[str])
                return
        except (StopIteration, *_DAMAGE) as error:
            if stream.read(1):
                raise InputError(f"{trace.name}: damaged in batch {count + 1}: {error}") from error
            if not count:
                raise InputError(f"{trace.name}: cut short before its first whole batch") from error
            trace.notes.append(f"cut short: read its {count} whole batches")
            return
        count += 1
        yield batch


def _columns(batch: pa.RecordBatch) -> Events:
    if not len(batch):
        return new_events(0).frozen()
    pairs = zip(batch.columns, COLUMN_TYPES.values(), strict=True)
    return Events(*(np.frombuffer(array.buffers()[1], dtype, len(batch)) for array, dtype in pairs)).frozen()


def _extend(catalog: Catalog, news: Catalog) -> None:
    catalog.modules += news.modules
    catalog.functions += news.functions
    catalog.images.update(news.images)
    catalog.coverage += news.coverage
    owners = [entry.module for entries in (news.functions, news.images.values()) for entry in entries]
    if not all(0 <= module < len(catalog.modules) for module in owners):
        raise ValueError("its catalog names a module that it lacks")
    if not all(0 <= function.start < 1 << 63 for function in news.functions):
        raise ValueError("a function starts out of range")
    numbers = [*news.images, *(n for image in news.images.values() for n in (image.parent, abs(image.pid)))]
    amounts = [image.time for image in news.images.values()]
    amounts += [amount for entry in news.coverage for amount in (entry.time, entry.period, entry.image)]
    if not all(0 <= n < 1 << 32 for n in numbers) or not all(0 <= amount < 1 << 63 for amount in amounts):
        raise ValueError("a number in its catalog is out of range")


def _check(events: Events, catalog: Catalog) -> None:
    """Kernels index arrays with these columns, unchecked."""
    limits = {
        "kind": len(Kind),
        "access": len(Access),
        "region": len(Region),
        "stack": len(Region),
        "level": len(Level),
        "function": len(catalog.functions),
        "target": len(catalog.modules),
    }
    for column, limit in limits.items():
        if getattr(events, column).max(initial=0) >= limit:
            raise ValueError(f"column '{column}' is out of range")
    abis = np.bitwise_or.reduce((events.call != NO_CALL) << (events.call >> CALL_NUMBER_BITS))  # as bits
    if int(abis) & ~sum(2 << abi for abi in Abi):
        raise ValueError("column 'call' is out of range")
    later = events.image[1:]
    if not catalog.images.keys() >= {*events.image[:1].tolist(), *later[later != events.image[:-1]].tolist()}:
        raise ValueError("column 'image' is out of range")
