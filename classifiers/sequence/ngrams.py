"""The baseline: a forest over which n-grams occur or, from benign data alone, an n-gram language model."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from hwmon.classifiers.sequence.corpus import Corpus, Lesson
from hwmon.classifiers.sequence.settings import Settings

BITS = 16  # per call in a key; the latest call is lowest
MASK = (1 << BITS) - 1
FEATURES = 256  # n-grams of two calls or more that the forest may use
TREES = 200


def keys_of(corpus: Corpus, order: int) -> NDArray[np.int64]:
    """Orders by calls: the n-gram that ends at each call, or 0 where its window began too recently."""
    keys = np.zeros((order, len(corpus.calls)), np.int64)
    keys[0] = corpus.calls
    keys[0] += 1
    for row in range(1, order):
        keys[row, 1:] = (keys[row - 1, :-1] << BITS | keys[0, 1:]) * (keys[row - 1, :-1] != 0)
        keys[row, corpus.bounds[:-1]] = 0
    return keys


def _find(table: NDArray, keys: NDArray) -> NDArray[np.intp]:
    """Each key's place in a sorted table, or -1."""
    places = np.searchsorted(table, keys)
    return np.where(table.take(places, mode="clip") == keys, places, -1)


def fit_language(corpus: Corpus, settings: Settings) -> dict[str, NDArray]:
    keys = keys_of(corpus, settings.order)
    uses = np.repeat(np.bincount(corpus.members), corpus.lengths)
    grams, which = np.unique(keys, return_inverse=True)
    counts = np.bincount(which.ravel(), np.tile(uses, settings.order))
    return {"grams": grams[grams > 0], "counts": counts[grams > 0], "order": np.array([settings.order])}


class Language:
    """Witten-Bell smoothing: a context leaves more to shorter ones, the more different calls followed it."""

    def __init__(self, arrays: Mapping[str, NDArray], size: int) -> None:
        self.grams, self.order, self.size = arrays["grams"], min(int(arrays["order"][0]), 4), size
        self.contexts, which, kinds = np.unique(self.grams >> BITS, return_inverse=True, return_counts=True)
        # The appended entries answer for what was not found.
        self.counts = np.append(arrays["counts"], 0)
        self.kinds = np.append(kinds, 1)
        self.totals = np.append(np.bincount(which, arrays["counts"]), 0)

    def surprise(self, corpus: Corpus) -> NDArray:
        """Each call's negative log-probability."""
        longest, which = np.unique(keys_of(corpus, self.order).max(axis=0), return_inverse=True)
        chance = np.full(len(longest), 1 / self.size)
        for row in range(self.order):
            keys = longest & ((1 << min(BITS * (row + 1), 63)) - 1)
            context = _find(self.contexts, keys >> BITS)
            seen, kinds = self.counts[_find(self.grams, keys)], self.kinds[context]
            blended = (seen + kinds * chance) / (self.totals[context] + kinds)
            chance = np.where(keys >> BITS * row != 0, blended, chance)
        return -np.log(chance)[which]


def fit_forest(lesson: Lesson, settings: Settings) -> dict[str, NDArray]:
    from hwmon.classifiers import classical

    corpus, malicious = lesson.corpus, lesson.malicious
    keys = keys_of(corpus, settings.order)
    grams, which = np.unique(keys, return_inverse=True)
    chosen = (grams > 0) & (grams <= MASK)
    columns = which.reshape(keys.shape)
    telling = _association(corpus, columns, malicious)
    # A longer n-gram must tell clearly more than its parts, and more than chance, or it only dilutes them.
    parts = np.zeros(len(grams))
    for shorter, longer in pairwise(columns):
        best = np.maximum(telling, parts)[shorter]
        parts[longer[1:]] = np.maximum(best[:-1], best[1:])
    useful = np.flatnonzero((grams > MASK) & (telling > 2 * parts) & (telling > np.log(len(grams))))
    chosen[useful[np.argsort(-telling[useful], kind="stable")[:FEATURES]]] = True
    features = corpus.presence(_find(grams[chosen], keys), int(chosen.sum()))
    forest = classical.fit("extra-trees", features, malicious, settings.seed, lesson.weights, trees=TREES)
    return forest | {"grams": grams[chosen], "order": np.array([settings.order])}


def _association(corpus: Corpus, columns: NDArray, malicious: NDArray) -> NDArray:
    """For each n-gram, chi-squared between holding it and being malicious."""
    from scipy.sparse import csr_array

    by_window = csr_array(
        (np.ones(columns.size, bool), columns.T.ravel(), corpus.bounds * len(columns)),
    )
    by_example = csr_array((np.ones(len(corpus.members), bool), corpus.members, corpus.firsts))
    held = by_example @ by_window
    share = np.ones(len(corpus)) @ held / len(corpus)
    spread = share * (1 - share) * malicious.var() * len(corpus)
    return ((malicious - malicious.mean()) @ held) ** 2 / (spread + 1e-9)


class Forest:
    def __init__(self, arrays: Mapping[str, NDArray], size: int) -> None:
        from hwmon.classifiers.classical import Classifier

        self.grams, self.order, self.size = arrays["grams"], min(int(arrays["order"][0]), 4), size
        self.classifier = Classifier(arrays)

    def judge(self, corpus: Corpus, explain: bool) -> tuple[NDArray, NDArray | None]:
        """Each example's probability of being malicious, and examples by names: each call's push on it."""
        features = corpus.presence(_find(self.grams, keys_of(corpus, self.order)), len(self.grams))
        probability, parts = self.classifier.judge(features, explain)
        if not explain:
            return probability, None
        calls = self.grams[:, None] >> BITS * np.arange(self.order) & MASK
        pushes = parts * features / np.count_nonzero(calls, axis=1)
        credit = np.zeros((self.size + 1, len(corpus)))
        for column in calls.T:
            np.add.at(credit, column, pushes.T)
        return probability, credit[1:].T
