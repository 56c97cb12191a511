"""Graphs as the arrays that the network takes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse import csr_array

from hwmon.collectors.graphs.graph import TRAITS, Flow, Graph, Link, Program, join

MOST_TOKENS = 4096  # of each side
DEGREES = 2 * len(Flow)
EDGE_WIDTH = 2 * len(Link) + TRAITS


class Static(NamedTuple):
    values: csr_array  # the known tokens, then the number of edges of each kind and direction
    adjacency: csr_array  # symmetric, with self-loops, and normalised as for a GCN


class Dynamic(NamedTuple):
    values: csr_array
    edges: NDArray[np.int64]  # each in both directions
    traits: NDArray[np.float32]  # kind and direction as one-hot columns, then the edge's own


class Encoded(NamedTuple):
    static: Static | None
    dynamic: Dynamic | None
    pairs: NDArray  # of a static and a dynamic node that stand for the same thing, in two rows


class Vocabulary:
    def __init__(self, tokens: Sequence[str]) -> None:
        self.tokens = list(tokens)
        self._places = {token: place for place, token in enumerate(tokens)}

    @classmethod
    def of(cls, graphs: Iterable[Graph | None]) -> Vocabulary:
        counts = Counter(token for graph in graphs if graph for token in graph.tokens)
        return cls(sorted(token for token, _ in counts.most_common(MOST_TOKENS)))

    def places(self, tokens: Sequence[str]) -> NDArray[np.intp]:
        """-1 for a token that is not known."""
        return np.array([self._places.get(token, -1) for token in tokens], np.intp)

    def values(self, graph: Graph) -> csr_array:
        places = self.places(graph.tokens)
        known = np.flatnonzero(places >= 0)
        shape = len(places), len(self.tokens)
        return graph.values @ csr_array((np.ones(len(known), np.float32), (known, places[known])), shape)


def encode(program: Program, static: Vocabulary, dynamic: Vocabulary) -> Encoded:
    code, run = program.static, program.dynamic
    return Encoded(
        _static(code, static) if code else None,
        _dynamic(run, dynamic) if run else None,
        join(code, run) if code and run else np.zeros((2, 0), np.int32),
    )


def _static(graph: Graph, vocabulary: Vocabulary) -> Static:
    size, (sources, targets) = len(graph.owners), graph.edges
    ends, loops = np.concatenate([sources, targets]), np.arange(size, dtype=np.int32)
    kinds = np.concatenate([graph.kinds, graph.kinds + len(Flow)])
    degrees = csr_array((np.ones(len(ends), np.float32), (ends, kinds)), (size, DEGREES)).log1p()
    rows, columns = np.concatenate([ends, loops]), np.concatenate([targets, sources, loops])
    scale = np.bincount(rows).astype(np.float32) ** -0.5
    return Static(
        sparse.hstack([vocabulary.values(graph), degrees], "csr"),
        csr_array((scale[rows] * scale[columns], (rows, columns)), (size, size)),
    )


def _dynamic(graph: Graph, vocabulary: Vocabulary) -> Dynamic:
    kinds = np.eye(2 * len(Link), dtype=np.float32)[np.concatenate([graph.kinds, graph.kinds + len(Link)])]
    return Dynamic(
        vocabulary.values(graph),
        np.hstack([graph.edges, graph.edges[::-1]]).astype(np.int64),
        np.hstack([kinds, np.vstack([graph.traits] * 2)]),
    )
