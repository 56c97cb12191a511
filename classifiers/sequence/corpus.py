"""Call sequences as every algorithm sees them: each example is a set of overlapping windows.

Windows cover every call, and equal ones are kept once, so a loop costs the same however long it runs.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from hwmon.errors import InputError

WINDOW = 256
OVERLAP = 16
UNKNOWN = 0
MAX_NAMES = 20_000


class Calls(Protocol):
    @property
    def names(self) -> Sequence[str]: ...

    @property
    def stretches(self) -> Sequence[NDArray[np.int32]]:
        """Unbroken runs of one thread's calls, as indices into `names`."""

    @property
    def partial(self) -> bool:
        """Whether the program made calls that were not recorded."""


def grown_vocabulary(known: Sequence[str], examples: Iterable[Calls]) -> list[str]:
    """`known`, then the other names in use. The first entry stands for every unknown call."""
    used: dict[int, tuple[Sequence[str], NDArray[np.bool_]]] = {}
    for example in examples:
        if id(example.names) not in used:
            used[id(example.names)] = example.names, np.zeros(len(example.names), bool)
        for stretch in example.stretches:
            used[id(example.names)][1][stretch] = True
    fresh = {
        names[code].casefold(): names[code]
        for names, seen in used.values()
        for code in seen.nonzero()[0].tolist()
    }
    added = sorted(fresh.keys() - {name.casefold() for name in known})
    if len(known) + len(added) > MAX_NAMES:
        message = f"the inputs name more than {MAX_NAMES:,} different calls"
        raise InputError(message, "For a table of features, use --detector static.")
    return [*(known or [""]), *(fresh[key] for key in added)]


def translations(examples: Iterable[Calls], vocabulary: Sequence[str]) -> Iterator[NDArray[np.uint16]]:
    """For each example, the vocabulary's number for each of its names."""
    numbers = {name.casefold(): number for number, name in enumerate(vocabulary)}
    done = {}  # examples that were read together share their names
    for example in examples:
        if (key := id(example.names)) not in done:
            done[key] = np.array([numbers.get(name.casefold(), UNKNOWN) for name in example.names], np.uint16)
        yield done[key]


def first_calls(stretches: Sequence[NDArray]) -> list[NDArray]:
    """One stretch, with each call only where it first occurs."""
    calls = np.concatenate(stretches)
    return [calls[np.sort(np.unique(calls, return_index=True)[1])]]


Bag = tuple[bytes, ...]  # one example's distinct windows, each as 16-bit numbers


def bag_of(stretches: Iterable[NDArray[np.uint16]]) -> Bag:
    windows: dict[bytes, None] = {}
    for stretch in stretches:
        data = stretch.tobytes()
        last = max(len(stretch) - WINDOW, 0)
        for start in (*range(0, last, WINDOW - OVERLAP), last):
            windows[data[2 * start : 2 * (start + WINDOW)]] = None
    return tuple(filter(None, windows))


@dataclass
class Corpus:
    calls: NDArray[np.uint16]  # the distinct windows, end to end
    bounds: NDArray[np.int64]  # where each window starts, then the end
    members: NDArray[np.int64]  # each example's windows, end to end
    firsts: NDArray[np.int64]  # where each example's members start, then the end

    @classmethod
    def of(cls, bags: Sequence[Bag]) -> Corpus:
        """No bag may be empty."""
        numbers: dict[bytes, int] = {}
        members = [numbers.setdefault(window, len(numbers)) for bag in bags for window in bag]
        return cls(
            np.frombuffer(b"".join(numbers), np.uint16),
            np.cumsum([0, *map(len, numbers)]) // 2,
            np.array(members, np.int64),
            np.cumsum([0, *map(len, bags)]),
        )

    def __len__(self) -> int:
        return len(self.firsts) - 1

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.bounds)

    @cached_property
    def owners(self) -> NDArray[np.int64]:
        """The example that each of `members` belongs to."""
        return np.repeat(np.arange(len(self)), np.diff(self.firsts))

    def windows_of(self, example: int) -> NDArray[np.int64]:
        return self.members[self.firsts[example] : self.firsts[example + 1]]

    def bags(self) -> list[Bag]:
        windows = [self.calls[start:end].tobytes() for start, end in pairwise(self.bounds)]
        return [tuple(windows[each] for each in self.windows_of(example)) for example in range(len(self))]

    def padded(self, windows: NDArray) -> NDArray[np.uint16]:
        """A row for each window. What follows its end has no meaning."""
        places = self.bounds[windows, None] + np.arange(self.lengths[windows].max())
        return self.calls.take(places, mode="clip")

    def presence(self, columns: NDArray, width: int) -> NDArray[np.bool_]:
        """Examples by columns: which occur. `columns` has one per call, or rows of such; -1 marks none."""
        held = np.zeros((len(self.lengths), -(-(width + 1) // 64) * 64), bool)
        held[np.repeat(np.arange(len(self.lengths)), self.lengths), columns] = True
        words = np.packbits(held, axis=1).view(np.uint64)
        merged = np.bitwise_or.reduceat(words[self.members], self.firsts[:-1])
        return np.unpackbits(merged.view(np.uint8), axis=1, count=width).view(bool)


@dataclass
class Lesson:
    """Distinct examples to learn from."""

    corpus: Corpus
    malicious: NDArray[np.bool_]
    weights: NDArray[np.float64]
    copies: NDArray[np.int64]
