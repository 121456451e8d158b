"""A representative cycle for each H1 bar."""

from collections.abc import Sequence

import numpy as np

from difftopo._runtime.jit import Array, kernel
from difftopo.persistence.bars import Bars
from difftopo.persistence.flag.edges import unpack
from difftopo.persistence.flag.graph import Graph, new_graph, rank_of
from difftopo.persistence.reduction import Columns, reduce_columns

Cycles = dict[frozenset[int], Array]  # from the ends of a birth edge to (edges, 2) vertices


def loop_cycles(graph: Graph, edges: Array, triangles: Array, births: Array, stop: Array) -> Cycles:
    """The cycles born at the edges `births`, `(bars, 2)` vertices. Each starts with that edge.

    `triangles`, `(m, 3)` vertices in order of entry, must hold every one that fills a loop. A bar's
    cycle is then the reduced boundary of the triangle that ends it. If it never ends, any cycle
    through its birth edge and earlier ones will do, and this takes one with the fewest edges.
    """
    boundaries = Columns(
        np.arange(0, triangles.size + 1, 3), _ranks_around(graph, triangles).ravel()
    )
    pivots, (starts, rows) = reduce_columns(boundaries, len(edges), stop)
    owners = np.full(len(edges) + 1, -1)
    owners[pivots] = np.arange(len(pivots))
    search = np.full((3, len(graph.starts)), -1)
    cycles = {}
    for ends, rank in zip(births.tolist(), _ranks_around(graph, births)[:, 0], strict=True):
        if stop[0]:
            break
        if (owner := owners[rank]) >= 0:
            packed = edges[rows[starts[owner] : starts[owner + 1]]]
        else:
            packed = edges[_shortest_cycle(graph, edges, rank, search)]
        cycles[frozenset(ends)] = np.column_stack([packed & 0xFFFFFFFF, packed >> 32])
    return cycles


def flag_cycles(graph: Graph, edges: Array, apexes: Array, bars: Bars, stop: Array) -> Cycles:
    """`loop_cycles` for a flag complex, given each edge's apex and all bars, however short."""
    loops = bars.dim == 1
    deaths = np.ascontiguousarray(bars.cells[loops & (bars.values[:, 1] < np.inf), 1, :3])
    deaths = deaths[_ranks_around(graph, deaths)[:, 0].argsort(kind="stable")]
    # Each of these fills just its own edge's loop, so they can all come first.
    fillers = np.column_stack([edges >> 32, edges & 0xFFFFFFFF, apexes])[apexes >= 0]
    births = np.ascontiguousarray(
        bars.cells[loops & (bars.values[:, 0] < bars.values[:, 1]), 0, :2]
    )
    return loop_cycles(graph, edges, np.concatenate([fillers, deaths]), births, stop)


def listed_cycles(edges: Array, triangles: Array, births: Array, stop: Array) -> Cycles:
    """`loop_cycles` where the edges, like its triangles, are rows of vertices in order."""
    edges, triangles, births = (
        np.ascontiguousarray(rows).reshape(len(rows), corners)
        for rows, corners in ((edges, 2), (triangles, 3), (births, 2))
    )
    packed = edges.max(1) << 32 | edges.min(1)
    return loop_cycles(
        new_graph(int(edges.max(initial=0)) + 1, packed), packed, triangles, births, stop
    )


def padded_cycles(cycles: Sequence[Cycles], birth_cells: Array) -> Array:
    """`(batch, edges, 3)` rows of a bar and two vertices, given the `(batch, bars, 2)` births."""
    items = [
        [found[frozenset(ends)] for ends in births.tolist() if ends[0] >= 0]
        for found, births in zip(cycles, birth_cells, strict=True)
    ]
    longest = max((sum(map(len, item)) for item in items), default=0)
    result = np.full((len(items), longest, 3), -1, np.int64)
    for rows, item in zip(result, items, strict=True):
        if item:
            bars = np.repeat(np.arange(len(item)), list(map(len, item)))
            rows[: len(bars)] = np.column_stack([bars, np.concatenate(item)])
    return result


@kernel
def _ranks_around(graph: Graph, polygons: Array) -> Array:
    """The rank of the edge from each vertex of a row to the next, all the way round."""
    count, corners = polygons.shape
    ranks = np.empty((count, corners), np.int64)
    for row in range(count):
        for k in range(corners):
            ranks[row, k] = rank_of(graph, polygons[row, k], polygons[row, (k + 1) % corners])
    return ranks


@kernel
def _shortest_cycle(graph: Graph, edges: Array, birth: int, search: Array) -> Array:
    """The ranks along it, by breadth-first search. `search` is scratch that calls may share."""
    seen, arrival, queue = search[0], search[1], search[2]
    source, target = unpack(edges[birth])
    seen[source], queue[0] = birth, source
    head, tail = 0, 1
    while seen[target] != birth:
        for i in range(graph.starts[queue[head]], graph.starts[queue[head] + 1]):
            v, rank = graph.entries[i, 0], graph.entries[i, 1]
            if rank < birth and seen[v] != birth:
                seen[v], arrival[v], queue[tail] = birth, rank, v
                tail += 1
        head += 1
    queue[0], size = birth, 1
    while target != source:
        queue[size] = arrival[target]
        u, v = unpack(edges[arrival[target]])
        target, size = u + v - target, size + 1
    return queue[:size]
