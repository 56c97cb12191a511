"""The one form that static and dynamic graphs share."""

from collections.abc import Collection
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import compress

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

NO_ADDRESS = -1
HASH_BITS = 8
TRAITS = 3 + HASH_BITS  # of a dynamic edge: count, order, interval, and the argument hash


class Flow(IntEnum):
    """The edges of a static graph. Model files store weights in this order."""

    CONDITIONAL = 0
    UNCONDITIONAL = 1
    FALL_THROUGH = 2
    CALL = 3
    DATA = 4  # a block reads a register, or a fixed address, that another wrote
    CONTAINS = 5  # from a function to its blocks


class Link(IntEnum):
    """The edges of a dynamic graph."""

    NEXT_CALL = 0
    MAKES = 1  # from the function that holds a call's site
    USES = 2  # to a resource
    NEXT_FUNCTION = 3  # in a thread's samples


@dataclass(slots=True)
class Graph:
    """The first nodes have names. Every other node is part of one of those: a block of its function."""

    names: list[str]
    addresses: NDArray[np.int64]  # of named nodes that are the executable's functions, from its load address
    owners: NDArray[np.int32]  # each node's named node
    tokens: list[str]  # what the columns of `values` stand for, such as "op:mov"
    values: csr_array  # by node
    edges: NDArray[np.int32]  # sources and targets, in two rows
    kinds: NDArray[np.uint8]  # of the edges
    traits: NDArray[np.float32]  # of the edges, one row each
    partial: bool = False  # a limit left something out

    def having(self, token: str) -> NDArray[np.bool_]:
        """Which nodes have a value for the token."""
        if token not in self.tokens:
            return np.zeros(len(self.owners), bool)
        return self.values[:, [self.tokens.index(token)]].toarray()[:, 0] > 0

    def with_calls(self, calls: Collection[str]) -> Graph:
        """A dynamic graph without the nodes of any other call."""
        kept = ~self.having("call") | [name.removesuffix("()") in calls for name in self.names]
        whole = kept[self.edges].all(axis=0)
        return Graph(
            list(compress(self.names, kept)),
            self.addresses[kept],
            np.arange(kept.sum(), dtype=np.int32),
            self.tokens,
            self.values[kept],
            (np.cumsum(kept, dtype=np.int32) - 1)[self.edges[:, whole]],
            self.kinds[whole],
            self.traits[whole],
            self.partial,
        )


@dataclass(slots=True)
class Program:
    """An executable, a run, or both."""

    static: Graph | None = None
    dynamic: Graph | None = None
    source: str = ""  # of the run: a kind of sampler, "strace" or "sandbox"
    calls: frozenset[str] | None = None  # the only ones that were recorded; None if all were
    lossy: bool = False  # too much of the run was lost to call it benign
    caveats: list[str] = field(default_factory=list)


def join(static: Graph, dynamic: Graph) -> NDArray[np.int32]:
    """Pairs of a static and a dynamic node, in two rows: a function by address, an import by name."""
    places = {
        name if address == NO_ADDRESS else address: node
        for node, (name, address) in enumerate(zip(static.names, static.addresses.tolist(), strict=True))
    }
    pairs = [
        (places[key], node)
        for node, (name, address) in enumerate(zip(dynamic.names, dynamic.addresses.tolist(), strict=True))
        if (key := name.removesuffix("()") if address == NO_ADDRESS else address) in places
    ]
    return np.array(pairs, np.int32).reshape(-1, 2).T
