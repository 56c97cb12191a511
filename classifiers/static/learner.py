"""Fits one set of columns, and judges rows that have them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from hwmon.classifiers import classical
from hwmon.classifiers.neural import Progress
from hwmon.classifiers.static import nearest, network
from hwmon.classifiers.static.encoding import Columns, Encoder, Recipe
from hwmon.classifiers.static.settings import BOOSTING, NEAREST, NETWORK, Settings
from hwmon.classifiers.verdict import Verdict
from hwmon.errors import InputError

REASONS = 3


class Description(msgspec.Struct):
    """What a model file says of a `Learned`, beside its arrays."""

    recipe: Recipe
    algorithms: Annotated[list[str], msgspec.Meta(min_length=1)]
    threshold: Annotated[float, msgspec.Meta(gt=0, lt=1)]


@dataclass
class Fitted:
    description: Description
    arrays: dict[str, NDArray]
    report: list[str]


def prefixed(prefix: str, arrays: Mapping[str, NDArray]) -> dict[str, NDArray]:
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def under(prefix: str, arrays: Mapping[str, NDArray]) -> dict[str, NDArray]:
    return {name[len(prefix) + 1 :]: array for name, array in arrays.items() if name.startswith(prefix + "/")}


def fit(
    columns: Columns,
    malicious: NDArray,
    groups: NDArray,
    settings: Settings,
    progress: Progress | None = None,
) -> Fitted:
    """Duplicates have equal numbers in `groups`, counted from 0."""
    algorithms = settings.algorithms(supervised=bool(malicious.any()))
    if algorithms == [NEAREST]:
        return _fit_nearest(columns, malicious, groups, settings)
    if not malicious.any():
        fix = f"Add --malicious inputs, or use --algorithm {NEAREST}."
        raise InputError(f"{algorithms[0]} needs both benign and malicious examples", fix)
    encoder = Encoder.fit(columns, malicious, settings)
    inputs, arrays, report = encoder.encode(columns), prefixed("scales", encoder.arrays), []
    for algorithm in algorithms:
        if algorithm == NETWORK:
            learned, history = network.fit(inputs, malicious, groups, settings, progress)
            report.append(
                f"the network trained for {history.epochs} epochs, and keeps epoch {history.best_epoch}"
            )
        else:
            values = settings.classical_values(algorithm, inputs.shape[1])
            learned = classical.fit(algorithm, inputs, malicious, settings.seed, **values)
        arrays |= prefixed(algorithm, learned)
    return Fitted(Description(encoder.recipe, algorithms, settings.threshold), arrays, report)


def _fit_nearest(columns: Columns, malicious: NDArray, groups: NDArray, settings: Settings) -> Fitted:
    distinct = np.flatnonzero(~malicious)[np.unique(groups[~malicious], return_index=True)[1]]
    if len(distinct) < nearest.FEWEST:
        raise InputError(f"learning from benign examples alone takes at least {nearest.FEWEST} that differ")
    kept = np.sort(np.random.default_rng(settings.seed).permutation(distinct)[: nearest.MOST])
    benign = Columns(
        columns.keys,
        columns.names,
        columns.numbers[kept],
        [[words[row] for row in kept] for words in columns.text],
    )
    encoder = Encoder.fit(benign, malicious[kept], settings)
    values = encoder.values(benign)
    learned = nearest.fit(encoder.scaled(values), values, settings.false_alarms)
    rate = max(settings.false_alarms, 1 / (len(kept) + 1))
    return Fitted(
        Description(encoder.recipe, [NEAREST], settings.threshold),
        prefixed("scales", encoder.arrays) | prefixed(NEAREST, learned),
        [f"it flags what is unlike its {len(kept):,} distinct examples; expect {rate:.1%} false alarms"],
    )


class Learned:
    def __init__(self, description: Description, arrays: Mapping[str, NDArray], name: str) -> None:
        """Raises ValueError, TypeError or LookupError if the arrays do not fit the description."""
        self.recipe, self._threshold = description.recipe, description.threshold
        self._encoder = Encoder(self.recipe, under("scales", arrays))
        self._nearest = None
        # Boosting's probabilities lie near 0 and 1: at full weight it would outvote any partner.
        self._weights = [0.5 if algorithm == BOOSTING else 1 for algorithm in description.algorithms]
        self._members: list[network.Network | classical.Classifier] = []
        for algorithm in description.algorithms:
            own = under(algorithm, arrays)
            if algorithm == NEAREST:
                self._nearest = nearest.NearestBenign(own)
            else:
                self._members.append(
                    network.Network(own) if algorithm == NETWORK else classical.Classifier(own, name)
                )
        if any(each and each.width != len(self._encoder.labels) for each in (self._nearest, *self._members)):
            raise ValueError("a classifier does not fit the columns")

    def judge(self, columns: Columns, explain: bool) -> list[tuple[Verdict, float, list[str]]]:
        """Each row's verdict, score and reasons."""
        alarm = Verdict.SUSPICIOUS if self._nearest else Verdict.MALICIOUS  # strange is not yet malicious
        results: list[tuple[Verdict, float, list[str]]] = []
        for rows in self._encoder.blocks(columns):
            values = self._encoder.values(columns[rows])
            scores, parts = self._scores(values, explain)
            reasons = self._reasons(values, parts) if explain else [[]] * len(scores)
            verdicts = [alarm if score > self._threshold else Verdict.BENIGN for score in scores.tolist()]
            results += zip(verdicts, scores.tolist(), reasons, strict=True)
        for row in np.flatnonzero(self._encoder.too_empty(columns)):
            results[row] = Verdict.UNDECIDED, 0.0, ["most of its values are missing"]
        return results

    def _scores(self, values: NDArray, explain: bool) -> tuple[NDArray, NDArray]:
        """Scores, and how far each feature speaks for its row's verdict."""
        inputs = self._encoder.scaled(values)
        if self._nearest:
            return self._nearest.judge(inputs, values)
        probabilities, credits = zip(
            *(member.judge(inputs, explain) for member in self._members), strict=True
        )
        scores, parts = np.average(probabilities, 0, self._weights), np.zeros(credits[0].shape)
        # As shares, since some count in log-odds and some do not.
        for own, weight in zip(credits, self._weights, strict=True):
            parts += weight * own / np.maximum(np.abs(own).sum(axis=1, keepdims=True), 1e-12)
        return scores, parts * np.where(scores > self._threshold, 1, -1)[:, None]

    def _reasons(self, values: NDArray, parts: NDArray) -> list[list[str]]:
        labels, typical = self._encoder.labels, list(map(_spelled, self._encoder.typical.tolist()))
        rows, columns = np.arange(len(parts)), []

        @cache
        def reason(place: int, value: float, counts: bool) -> str:
            return f"{labels[place]} = {_spelled(value)} (benign median {typical[place]})" if counts else ""

        for _ in range(REASONS):
            best = parts.argmax(axis=1)
            columns.append(
                map(
                    reason,
                    best.tolist(),
                    values[rows, best].tolist(),
                    (parts[rows, best] > 0).tolist(),
                    strict=True,
                )
            )
            parts[rows, best] = 0
        return [list(filter(None, reasons)) for reasons in zip(*columns, strict=True)]


def _spelled(value: float) -> str:
    if value != value:
        return "empty"
    return f"{value:.0f}" if 1000 <= abs(value) < 1e20 else f"{value:.4g}"
