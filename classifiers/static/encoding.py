"""Turns named columns of numbers and text into the inputs of a classifier. Fitted on training rows only."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
from numpy.typing import NDArray

from hwmon.classifiers.static import derived
from hwmon.classifiers.static.settings import Settings

MAX_WORDS = 32  # of a text column; the rarer ones count as none of these
_KNOTS = 1024
_SAMPLE = 50_000  # rows that set the scales
_LARGEST = 1e30
_FARTHEST = 1e4  # standard deviations


@dataclass
class Columns:
    """Rows of features. Columns are matched by `keys` and shown by `names`; those of text come last."""

    keys: list[str]
    names: list[str]
    numbers: NDArray
    text: list[Sequence[str]]

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: slice) -> Columns:
        return Columns(self.keys, self.names, self.numbers[rows], [words[rows] for words in self.text])


class Recipe(msgspec.Struct):
    keys: list[str]
    names: list[str]
    derived: list[str]
    gaps: list[int]  # columns that training rows left empty: whether they are is an input too
    words: list[list[str]]  # for each text column
    ranked: bool


class Encoder:
    """A rank is a value's place among the training rows. Header fields span ten orders of magnitude, so
    on a linear scale nearly all values coincide, both for a network and for extra trees' random cuts.
    """

    def __init__(self, recipe: Recipe, arrays: Mapping[str, NDArray]) -> None:
        """Raises ValueError or LookupError if the two do not fit together."""
        self.recipe = recipe
        self.numeric = len(recipe.keys) - len(recipe.words)
        self.labels = [
            *recipe.names[: self.numeric],
            *recipe.derived,
            *(f"{recipe.names[column]} is empty" for column in recipe.gaps),
            *(
                f"{name} is '{word[:40]}'"
                for name, words in zip(recipe.names[self.numeric :], recipe.words, strict=True)
                for word in words
            ),
        ]
        self.arrays = {name: arrays[name] for name in ("knots", "levels", "ends", "typical", "middle")}
        self.typical, self._middle = (
            arrays["typical"],
            arrays["middle"],
        )  # medians: of benign rows, and of all
        self._scales = list(
            zip(*(np.split(arrays[name], arrays["ends"])[:-1] for name in ("knots", "levels")), strict=True)
        )
        if not (
            self.typical.shape == self._middle.shape == (len(self.labels),) == (len(self._scales),)
            and all(
                knots.size and knots.shape == levels.shape == (knots.size,) for knots, levels in self._scales
            )
            and all(np.isfinite(array).all() for array in self.arrays.values())
            and set(recipe.derived) <= set(derived.derivable(recipe.keys[: self.numeric]))
            and all(0 <= column < self.numeric for column in recipe.gaps)
        ):
            raise ValueError("the scales do not fit the columns")

    @classmethod
    def fit(cls, columns: Columns, malicious: NDArray, settings: Settings) -> Encoder:
        """Each column of `columns` must hold a value somewhere."""
        numeric = columns.keys[: columns.numbers.shape[1]]
        recipe = Recipe(
            columns.keys,
            columns.names,
            derived.derivable(numeric) if settings.derive else [],
            np.flatnonzero(np.isnan(columns.numbers.min(axis=0))).tolist(),
            [[word for word, _ in Counter(sorted(words)).most_common(MAX_WORDS)] for words in columns.text],
            settings.scaling == "rank",
        )
        sample = slice(None, None, 1 + len(columns) // _SAMPLE)
        benign, scales, typical, middle = ~malicious[sample], [], [], []
        for values in _values(recipe, columns[sample]):
            present = ~np.isnan(values)
            known = np.sort(values[present]) if present.any() else np.zeros(1)
            scales.append(_ranks(known) if recipe.ranked else _deviations(known))
            middle.append(known[len(known) // 2])
            usual = np.sort(values[present & benign])
            typical.append(usual[len(usual) // 2] if len(usual) else middle[-1])
        knots, levels = zip(*scales, strict=True)
        arrays = {
            "knots": np.concatenate(knots),
            "levels": np.concatenate(levels),
            "ends": np.cumsum(list(map(len, knots))),
            "typical": np.array(typical),
            "middle": np.array(middle),
        }
        return cls(recipe, arrays)

    def values(self, columns: Columns) -> NDArray:
        """Rows by `labels`, before scaling."""
        return np.array(list(_values(self.recipe, columns))).T

    def scaled(self, values: NDArray) -> NDArray[np.float32]:
        result = np.empty(values.shape[::-1], np.float32)
        for place, (column, (knots, levels)) in enumerate(zip(values.T, self._scales, strict=True)):
            result[place] = np.interp(np.where(np.isnan(column), self._middle[place], column), knots, levels)
        return np.ascontiguousarray(result.T)

    def encode(self, columns: Columns) -> NDArray[np.float32]:
        inputs = np.empty((len(columns), len(self.labels)), np.float32)
        for rows in self.blocks(columns):
            inputs[rows] = self.scaled(self.values(columns[rows]))
        return inputs

    def blocks(self, columns: Columns) -> list[slice]:
        """Runs of rows whose working copies stay small."""
        step = max((1 << 21) // len(self.labels), 1)
        return [slice(start, start + step) for start in range(0, len(columns), step)]

    def too_empty(self, columns: Columns) -> NDArray:
        """Rows that lack every value, or most of those that all training rows had."""
        empty = np.isnan(columns.numbers)
        always = np.delete(empty, self.recipe.gaps, axis=1)
        wordless = [[not word for word in words] for words in columns.text]
        return (2 * always.sum(axis=1) > always.shape[1]) | np.vstack([empty.T, *wordless]).all(axis=0)


def _values(recipe: Recipe, columns: Columns) -> Iterator[NDArray]:
    numbers = columns.numbers
    for column in numbers.T:
        yield column.astype(float).clip(-_LARGEST, _LARGEST)
    for name in recipe.derived:
        yield derived.derive(name, recipe.keys, numbers).clip(-_LARGEST, _LARGEST)
    for gap in recipe.gaps:
        yield np.isnan(numbers[:, gap]).astype(float)
    for text, words in zip(columns.text, recipe.words, strict=True):
        places = {word: place for place, word in enumerate(words)}
        codes = np.array([places.get(word, -1) for word in text])
        yield from ((codes == place).astype(float) for place in range(len(words)))


def _ranks(known: NDArray) -> tuple[NDArray, NDArray]:
    """Mid-ranks, from -2 to 2 so as to suit a network."""
    knots = np.unique(known[np.linspace(0, len(known) - 1, min(len(known), _KNOTS)).round().astype(int)])
    below, up_to = np.searchsorted(known, knots), np.searchsorted(known, knots, "right")
    return knots, 2 * (below + up_to) / len(known) - 2


def _deviations(known: NDArray) -> tuple[NDArray, NDArray]:
    levels = np.array([-_FARTHEST, _FARTHEST])
    return known.mean() + levels * (known.std() or max(abs(known[0]), 1)), levels
