"""Supervised level one: a classical classifier on the histogram of each function's last few samples."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from hwmon.classifiers.memory.counting import distance_bin
from hwmon.classifiers.memory.facets import DISTANCES, Channel
from hwmon.collectors.schema import ANONYMOUS_FUNCTION, Access, Events, Level, Region
from hwmon.errors import InputError
from hwmon.jit import kernel

SAMPLES = 8  # of a function, in one histogram
_BENIGN_QUANTILE = 0.998

FEATURES = [
    *(f"{verb} {region.name.lower()}" for region in Region for verb in ("reads", "writes")),
    *(f"distance bin {number}" for number in range(len(DISTANCES) + 1)),
    *(f"served by {level.name.lower()}" for level in Level),
    *(f"flagged for {channel.name.lower()}" for channel in list(Channel)[: Channel.LEARNED]),
    "no address",
    "moved stack",
    "anonymous code",
]
_DISTANCE, _LEVEL, _FLAGGED, _NO_ADDRESS = map(
    FEATURES.index, ("distance bin 0", "served by unknown", "flagged for foreign_code", "no address")
)
_WIDTH = len(FEATURES)
OPEN = np.dtype([("counts", "u1", (_WIDTH,)), ("samples", "u1"), ("last_address", "i8")])


class Learned:
    """Flags the histograms that score above nearly all benign ones did in training.

    No fixed cut would do: most functions of a malicious run are benign, and each algorithm has its own scale.
    """

    def __init__(self, arrays: Mapping[str, NDArray], name: str = "model") -> None:
        from hwmon.classifiers.classical import Classifier

        self.arrays, self._classifier = arrays, Classifier(arrays, name)
        if "cut" not in arrays or arrays["cut"].shape != (1,):
            raise InputError(f"{name}: its classifier is damaged")

    @classmethod
    def fit(cls, algorithm: str, features: NDArray, labels: NDArray, seed: int, **settings: int) -> Learned:
        from hwmon.classifiers import classical

        arrays = classical.fit(algorithm, features, labels, seed, balance=True, **settings)
        benign = classical.Classifier(arrays).probability(features[~labels])
        return cls(arrays | {"cut": np.array([np.quantile(benign, _BENIGN_QUANTILE)])})

    def flags(self, features: NDArray) -> NDArray[np.bool_]:
        return self._classifier.probability(features) > self.arrays["cut"][0]


@kernel
def histograms_of(
    events: Events, code_cells: NDArray[np.int32], findings: NDArray, open_ones: NDArray
) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """The rows at which a function's histogram filled, and those histograms. `open_ones` is by cell."""
    rows = np.empty(len(code_cells), np.int32)
    features = np.empty((len(code_cells), _WIDTH), np.float32)
    count = found = 0
    for row, cell in enumerate(code_cells):
        histogram = open_ones[cell]
        counts = histogram.counts
        while found < len(findings) and findings[found].row == row:
            if findings[found].channel < Channel.LEARNED:
                counts[_FLAGGED + findings[found].channel] += 1
            found += 1
        if cell == 0:
            continue
        region, address = events.region[row], np.int64(events.address[row])
        if events.access[row] == Access.NONE:
            counts[_NO_ADDRESS] += 1
        else:
            counts[2 * region + (events.access[row] == Access.WRITE)] += 1
            counts[_LEVEL + events.level[row]] += 1
            counts[_DISTANCE + distance_bin(address - histogram.last_address)] += 1
            histogram.last_address = address
        counts[_NO_ADDRESS + 1] += events.stack[row] > Region.STACK
        counts[_NO_ADDRESS + 2] += events.function[row] == ANONYMOUS_FUNCTION
        histogram.samples += 1
        if histogram.samples == SAMPLES:
            for column in range(_WIDTH):
                features[count, column], counts[column] = counts[column] / SAMPLES, 0
            rows[count], histogram.samples = row, 0
            count += 1
    return rows[:count], features[:count]
