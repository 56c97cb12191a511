"""Opens a file, a pipe or standard input as one stream of bytes, whatever compression it has."""

import io
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any, BinaryIO, NamedTuple

from hwmon.collectors.inputs import is_junk
from hwmon.errors import InputError

HEAD_BYTES = 1 << 16
MAX_LAYERS = 2  # a .gz in a .zip
MAX_XZ_MEMORY = 256 << 20  # `xz -9` needs 65 MiB
_PIECE_BYTES = 1 << 18


class Opened(NamedTuple):
    name: str
    head: bytes  # the first HEAD_BYTES of the stream
    stream: BinaryIO  # at its start. Only a plain file can seek


def open_stream(path: Path, cleanup: ExitStack) -> Opened:
    """`-` is standard input. Memory stays bounded however far the content expands."""
    name = "standard input" if str(path) == "-" else str(path)
    try:
        stream = sys.stdin.buffer if str(path) == "-" else cleanup.enter_context(path.open("rb"))
        if stream.isatty():
            raise InputError(f"{name}: a terminal, not a trace", "Name a file, or pipe one in.")
        return unpacked(stream, name)
    except IsADirectoryError as error:
        raise InputError(f"{name}: a folder, not a trace", "Name a file in it.") from error
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}") from error


def unpacked(stream: BinaryIO, name: str) -> Opened:
    for _ in range(MAX_LAYERS + 1):
        head, stream = peek(stream)
        if not (kind := compression_of(head)):
            return Opened(name, head, stream)
        stream = without(kind, stream, name)
    raise InputError(f"{name}: compressed more than {MAX_LAYERS} times over", "Unpack it first.")


def compression_of(head: bytes) -> str | None:
    return next((kind for kind, (magic, _) in _UNPACKERS.items() if re.match(magic, head)), None)


def without(compression: str, stream: BinaryIO, name: str) -> BinaryIO:
    return as_stream(_unpack(compression, stream, name))


def ahead[Item](items: Iterator[Item]) -> Iterator[Item]:
    """Make the next items in a second thread while this one is used. None ends them."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as thread:
        coming = [thread.submit(next, items, None) for _ in range(3)]
        while (item := coming.pop(0).result()) is not None:
            coming.append(thread.submit(next, items, None))
            yield item


def as_stream(pieces: Iterator[bytes]) -> BinaryIO:
    return io.BufferedReader(_Joined(pieces))


class _Joined(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._rest = filter(None, pieces), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._pieces, b""))
        size = min(len(buffer), len(rest))
        buffer[:size], self._rest = rest[:size], rest[size:]
        return size


def _pieces(stream: IO[bytes] | io.BufferedIOBase) -> Iterator[bytes]:
    return iter(partial(stream.read, _PIECE_BYTES), b"")


def peek(stream: BinaryIO) -> tuple[bytes, BinaryIO]:
    """The head of a stream, and a stream that still starts with it."""
    at_start = stream.seekable() and stream.tell() == 0
    head = stream.read(HEAD_BYTES)
    if not at_start:
        return head, as_stream(chain([head], _pieces(stream)))
    stream.seek(0)
    return head, stream


def _unpack(kind: str, stream: BinaryIO, name: str) -> Iterator[bytes]:
    try:
        yield from _UNPACKERS[kind][1](stream)
    except InputError:
        raise
    except Exception as error:  # each library has errors of its own
        is_cut = isinstance(error, EOFError) or re.search("Truncated|not a zip file", str(error))
        cause = "the file is cut short" if is_cut else error
        raise InputError(f"{name}: cannot unpack its {kind} data: {cause}") from error


def _gzip(stream: BinaryIO) -> Iterator[bytes]:
    import gzip

    return _pieces(gzip.open(stream))


def _bzip2(stream: BinaryIO) -> Iterator[bytes]:
    import bz2

    return _pieces(bz2.open(stream))


def _zstd(stream: BinaryIO) -> Iterator[bytes]:
    import pyarrow as pa

    return _pieces(pa.CompressedInputStream(stream, "zstd"))


def _xz(stream: BinaryIO) -> Iterator[bytes]:
    """lzma.open takes no memory limit, and a header can ask for 4 GiB."""
    import lzma

    data = stream.read(_PIECE_BYTES)
    while data:
        decoder = lzma.LZMADecompressor(memlimit=MAX_XZ_MEMORY)
        yield decoder.decompress(data, _PIECE_BYTES)
        while not decoder.eof:
            if decoder.needs_input and not stream.peek(1):  # type: ignore[attr-defined]
                raise EOFError
            yield decoder.decompress(stream.read(_PIECE_BYTES * decoder.needs_input), _PIECE_BYTES)
        data = (decoder.unused_data + stream.read(8)).lstrip(b"\0")


def _zip(stream: BinaryIO) -> Iterator[bytes]:
    import zipfile

    with ExitStack() as cleanup:
        if not stream.seekable():  # the list of members comes last
            copy = cleanup.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, copy)
            stream = copy
        archive = cleanup.enter_context(zipfile.ZipFile(stream))
        members = [
            member
            for member in archive.infolist()
            if not member.is_dir() and not any(map(is_junk, member.filename.split("/")))
        ]
        # DynamoRIO splits one trace into chunk.0000, chunk.0001, ...
        if len(members) > 1 and not all(re.fullmatch(r"chunk\.\d+", member.filename) for member in members):
            raise ValueError(f"it holds {len(members)} files, where one is expected")
        for member in sorted(members, key=lambda member: (len(member.filename), member.filename)):
            if member.flag_bits & 1:
                raise ValueError("it has a password")
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError("only stored and deflated members are read")  # zipfile bounds no others
            with archive.open(member) as file:
                yield from _pieces(file)


_UNPACKERS: dict[str, tuple[bytes, Callable[[BinaryIO], Iterator[bytes]]]] = {
    "gzip": (rb"\x1f\x8b", _gzip),
    "zstd": (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", _zstd),
    "xz": (rb"\xfd7zXZ\0", _xz),
    "bzip2": (rb"BZh[1-9](1AY&SY|\x17rE8P)", _bzip2),
    "zip": (rb"PK(\x03\x04|\x05\x06)", _zip),
}
