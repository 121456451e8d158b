"""Persistence of a flag filtration in every dimension, from its edges in order.

Nearly all simplices are paired off as their youngest edge arrives, without ever being listed. Each
critical simplex that is left either starts a bar or ends one, as the class of its boundary tells.
"""

import numpy as np

from difftopo._runtime.jit import Array, kernel, leaf
from difftopo._runtime.threads import stopped
from difftopo.persistence.bars import Bars, joined, new_bars
from difftopo.persistence.flag.classes import (
    ZERO,
    enlarged,
    has_room,
    kill_youngest,
    new_classes,
    new_generator,
)
from difftopo.persistence.flag.edges import unpack
from difftopo.persistence.flag.flow import (
    NEEDS_ROOM,
    boundary_class,
    enlarged_flow,
    flow_has_room,
    new_flow,
    record,
)
from difftopo.persistence.flag.graph import Graph
from difftopo.persistence.flag.lunes import Lunes, enter, leave, new_lunes
from difftopo.persistence.flag.matching import CELLS, NODES, Matching, apex_of, match, new_matching
from difftopo.persistence.structures.arrays import with_room


@kernel
def higher_bars(
    graph: Graph, lengths: Array, edges: Array, closes: Array, max_dim: int, item: int, stop: Array
) -> tuple[Bars, Array]:
    """The bars from H1 to `max_dim`, and the apex of each edge, which is -1 if its lune is empty.

    `closes` says of each edge whether its ends were connected already.
    """
    width = max_dim + 2
    lunes = new_lunes(graph)
    matching = new_matching(width, lunes.adjacency.shape[1])
    flow, classes = new_flow(width), new_classes(len(graph.starts))
    nodes = np.empty(len(edges), np.int64)
    alive = np.zeros(width + 1, np.int64)  # by the size of the simplices; alive[0] is their total
    bars, rows, rank = new_bars(len(graph.starts), item, max_dim, width), 0, 0

    while not stopped(stop):
        first_node, rank = _match_until_critical(lunes, matching, edges, rank, nodes, alive, stop)
        if rank == len(edges):
            break
        if _overflowed(matching):
            matching = _enlarged_matching(matching, first_node)
            continue
        for size in range(2, width):
            if alive[size] == 0:
                flow.settled[size] = rank - 1
        for size in range(2, width + 1):
            for cell in matching.cells[: matching.counts[CELLS]]:
                if cell[0] != size or (size == 2 and not closes[rank]):
                    continue
                simplex, boundary = cell[1 : size + 1], NEEDS_ROOM
                while (
                    boundary == NEEDS_ROOM
                    or not flow_has_room(flow)
                    or not has_room(classes, alive[0])
                ):
                    if stopped(stop):
                        return bars, nodes
                    if not flow_has_room(flow):
                        flow = enlarged_flow(flow)
                    if not has_room(classes, alive[0]):
                        classes = enlarged(classes)
                    boundary = (
                        ZERO
                        if alive[size - 1] == 0
                        else boundary_class(
                            simplex, flow, graph, nodes, matching.tree, classes, alive[0], stop
                        )
                    )
                if boundary != ZERO:
                    _write_end(bars, kill_youngest(classes, boundary), 1, lengths[rank], simplex)
                    alive[size - 1] -= 1
                    alive[0] -= 1
                elif size < width:
                    if rows == len(bars.dim):
                        bars = joined([bars, new_bars(rows, item, max_dim, width)])
                    record(flow, graph, simplex, new_generator(classes, rows))
                    bars.dim[rows] = size - 1
                    _write_end(bars, rows, 0, lengths[rank], simplex)
                    alive[size] += 1
                    alive[0] += 1
                    rows += 1
        u, v = unpack(edges[rank])
        leave(lunes, u, v)
        rank += 1

    for edge in range(0 if stopped(stop) else rank):
        nodes[edge] = apex_of(matching.tree, nodes[edge], nodes[:0])
    return Bars(bars.item[:rows], bars.dim[:rows], bars.values[:rows], bars.cells[:rows]), nodes


@leaf
def _match_until_critical(
    lunes: Lunes,
    matching: Matching,
    edges: Array,
    first: int,
    nodes: Array,
    alive: Array,
    stop: Array,
) -> tuple[int, int]:
    """Insert edges up to one that leaves critical simplices or needs room.

    Returns the size of the tree before that edge, and its rank.
    """
    width, counts, size = len(matching.prefix), matching.counts, 2
    for rank in range(first, len(edges)):
        if stopped(stop):
            break
        matching.prefix[1], matching.prefix[0] = u, v = unpack(edges[rank])
        first_node = counts[NODES]
        # The largest simplices can only end bars, so they are not sought while none is open.
        for largest in range(width - (alive[width - 1] == 0), width + 1):
            counts[NODES], counts[CELLS] = first_node, 0
            words = enter(lunes, u, v, rank, matching.sets[size, 0])
            nodes[rank] = match(lunes, matching, size, largest, words, stop)
            if counts[CELLS] == 0:
                break
        if counts[CELLS] > 0 or _overflowed(matching):
            return first_node, rank
        leave(lunes, u, v)
    return 0, len(edges)


@leaf
def _overflowed(matching: Matching) -> bool:
    counts = matching.counts
    return counts[NODES] > len(matching.tree) or counts[CELLS] > len(matching.cells)


@kernel
def _enlarged_matching(matching: Matching, nodes: int) -> Matching:
    """A copy with room for what overflowed, taken back to its first `nodes` nodes."""
    tree, cells, counts, prefix, sets = matching
    tree = with_room(tree.reshape(-1), 3 * counts[NODES]).reshape(-1, 3)
    cells = with_room(cells.reshape(-1), cells.shape[1] * counts[CELLS]).reshape(-1, cells.shape[1])
    counts[NODES] = nodes
    return Matching(tree, cells, counts, prefix, sets)


@leaf
def _write_end(bars: Bars, row: int, end: int, value: float, simplex: Array) -> None:
    bars.values[row, end] = value
    for k in range(len(simplex)):
        bars.cells[row, end, k] = simplex[k]
