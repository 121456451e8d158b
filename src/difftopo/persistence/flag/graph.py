"""A filtered graph as neighbour lists. The rank of an edge is its place in the order of entry."""

from typing import NamedTuple

import numpy as np

from difftopo._runtime.jit import Array, kernel, leaf
from difftopo.persistence.flag.edges import unpack

ABSENT = 2**31 - 1  # the rank of an edge that never enters


class Graph(NamedTuple):
    starts: Array  # (n + 1,)
    entries: Array  # (2 edges, 2): a neighbour and the edge's rank; each vertex's by neighbour


@kernel
def new_graph(n: int, edges: Array) -> Graph:
    """The graph of packed edges, given in order of entry."""
    starts = np.zeros(n + 1, np.int64)
    for edge in edges:
        u, v = unpack(edge)
        starts[u + 1] += 1
        starts[v + 1] += 1
    for u in range(n):
        starts[u + 1] += starts[u]

    by_rank, filled = np.empty((2 * len(edges), 2), np.int32), np.zeros(n, np.int64)
    for rank in range(len(edges)):
        u, v = unpack(edges[rank])
        _append(by_rank, starts, filled, u, v, rank)
        _append(by_rank, starts, filled, v, u, rank)
    # Reading the lists in turn, and writing each entry to its other end, sorts them by neighbour.
    entries, filled = np.empty((2 * len(edges), 2), np.int32), np.zeros(n, np.int64)
    for u in range(n):
        for i in range(starts[u], starts[u + 1]):
            _append(entries, starts, filled, by_rank[i, 0], u, by_rank[i, 1])
    return Graph(starts, entries)


@leaf
def _append(entries: Array, starts: Array, filled: Array, u: int, v: int, rank: int) -> None:
    at = starts[u] + filled[u]
    entries[at, 0], entries[at, 1] = v, rank
    filled[u] += 1


@leaf
def degree(graph: Graph, u: int) -> int:
    return graph.starts[u + 1] - graph.starts[u]


@leaf
def rank_of(graph: Graph, u: int, v: int) -> int:
    """The rank of uv, or `ABSENT`. The vertex u must have some neighbour."""
    at, size = graph.starts[u], degree(graph, u)
    while size > 1:
        half = size >> 1
        at += half * (graph.entries[at + half, 0] <= v)
        size -= half
    return graph.entries[at, 1] if graph.entries[at, 0] == v else ABSENT
