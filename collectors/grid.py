"""Splits a delimited text file into a header and a grid of cells, however a spreadsheet saved it."""

import csv
import io
import statistics
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, count, islice, pairwise
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from hwmon.collectors import cells
from hwmon.collectors.streams import unpacked
from hwmon.errors import InputError

MAX_CELLS = 500_000_000
MAX_LINE = 1 << 26
_SAMPLE = 60  # rows that decide the separator and the header
_SEPARATORS = "\t;|,"  # on a tie the earlier wins, since commas may be decimal


@dataclass
class Grid:
    name: str
    header: list[str]  # empty if there is none
    codes: NDArray[np.int32]  # rows by columns, into `words`
    words: list[str]  # the distinct cells, stripped; the first is ""
    lengths: NDArray[np.int64]  # the cells that each row had before padding
    lines: NDArray[np.int64]


def read_grid(stream: BinaryIO, name: str, label: str | None = None) -> Grid:
    """`label` is a further name that marks a row as the header."""
    csv.field_size_limit(MAX_LINE)
    lines = _lines(unpacked(stream, name).stream, name)
    head: list[str] = []
    filled = 0
    while filled < _SAMPLE and (line := next(lines, "")):
        head.append(line)
        filled += bool(line.strip(_SEPARATORS + ' \r\n"'))
    rows = _rows(chain(head, lines), _separator(head), name)
    sample = list(islice(rows, _SAMPLE))
    if not sample:
        raise InputError(f"{name}: the file is empty")
    start, has_header = _find_start([[cell.strip() for cell in row] for _, row in sample], label)
    header = sample[start][1] if has_header else []
    return _encode(name, header, chain(sample[start + has_header :], rows))


def _lines(stream: BinaryIO, name: str) -> Iterator[str]:
    text = io.TextIOWrapper(stream, "utf-8-sig", errors="replace", newline="")
    for place, line in enumerate(iter(lambda: text.readline(MAX_LINE), ""), 1):
        if "\0" in line:
            raise InputError(f"{name}: line {place}: not UTF-8 text", "Save the table as CSV in UTF-8.")
        if len(line) == MAX_LINE:
            raise InputError(f"{name}: line {place}: longer than {MAX_LINE >> 20} MiB")
        yield line


def _separator(head: list[str]) -> str:
    lines = [line[:4096] for line in head if line.strip() and not line.startswith("#")]

    def evenness(separator: str) -> int:
        rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        widths = Counter(len(row) for row in rows if len(row) > 1)
        return widths.total() + max(widths.values(), default=0)

    best = max(_SEPARATORS, key=evenness)
    return " " if evenness(best) < len(lines) / 2 < evenness(" ") else best


def _rows(lines: Iterable[str], separator: str, name: str) -> Iterator[tuple[int, list[str]]]:
    # The last line is ours: it comes back as a row of its own unless a quote was left open.
    reader = csv.reader(chain(lines, ["\0"]), delimiter=separator, skipinitialspace=True)
    place = 1
    try:
        for row in reader:
            if row == ["\0"]:
                return
            if row and row[-1].endswith("\0"):
                raise InputError(f"{name}: line {place}: a quote is never closed")
            if any(map(str.strip, row)) and not (row[0].startswith("# ") and not any(row[1:])):
                yield place, row
            place = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{name}: line {place}: {error}") from error


def _find_start(sample: list[list[str]], label: str | None) -> tuple[int, bool]:
    """The first row below any titles, and whether it is a header."""
    rows = [[cell for cell in row if cell] for row in sample]
    usual_width = statistics.median_high(map(len, rows))
    label_names = set(cells.LABEL_NAMES) - cells.BENIGN_WORDS - cells.MALICIOUS_WORDS
    if label and not label.isdigit():
        label_names.add(cells.column_key(label))
    start = None
    for index, row in enumerate(rows):
        keys = set(map(cells.column_key, row))
        wide = 2 * len(row) > usual_width
        if len(row) >= min(2, usual_width) and keys & label_names:
            return index, True
        below = {cell for other in rows[index + 1 :] if other != row for cell in other}
        novel = sum(cell not in below and cells.number(cell) is None for cell in row)
        data = any(cells.DIGEST.fullmatch(cell) for cell in row[:3] + row[-3:])
        numeric = sum(cells.number(cell) is not None for cell in row)
        if not data and wide and (_counts_up(row) or (not numeric and 2 * novel > len(row))):
            if start is None or len(row) > len(rows[start]):
                start = index
            if len(row) >= min(usual_width, 3):  # a title may have two cells
                break
        elif not data and len(row) > 1 and start is None and len(keys.intersection(cells.ID_NAMES)) and wide:
            start = index
        elif data or wide or not novel:
            return (index, False) if start is None else (start, True)
    return (0, False) if start is None else (start, True)


def _counts_up(row: list[str]) -> bool:
    """Whether the cells are 0, 1, 2 and so on, as pandas names columns, beside a few names."""
    values = [int(cell) for cell in row if cell.isdecimal() and len(cell) < 10]
    steady = all(after == before + 1 for before, after in pairwise(values))
    return len(values) >= max(4, len(row) - 4) and values[0] <= 1 and steady


def _encode(name: str, header: list[str], rows: Iterable[tuple[int, list[str]]]) -> Grid:
    known: defaultdict[str, int] = defaultdict(count(1).__next__, {"": 0})
    flat, lengths, lines = array("i"), [], []
    width = len(header)
    for line, row in rows:
        if row == header:  # files joined end to end
            continue
        flat.fromlist(list(map(known.__getitem__, row)))
        lengths.append(len(row))
        lines.append(line)
        width = max(width, len(row))
        if width * len(lines) > MAX_CELLS:
            raise InputError(f"{name}: line {line}: more than {MAX_CELLS:,} cells", "Split the table.")
    if not lines:
        raise InputError(f"{name}: the table has a header but no rows")
    codes = np.frombuffer(flat, np.int32)
    stripped: defaultdict[str, int] = defaultdict(count().__next__)
    merged = np.array([stripped[word.strip()] for word in known], np.int32)
    if len(stripped) < len(known):
        codes = merged[codes]
    if len(codes) < width * len(lines):
        padded = np.zeros((len(lines), width), np.int32)
        padded[np.arange(width) < np.array(lengths)[:, None]] = codes
        codes = padded.ravel()
    names = [cell.strip() for cell in header]
    return Grid(name, names, codes.reshape(-1, width), list(stripped), np.array(lengths), np.array(lines))
