"""H0 of a filtered graph, by Kruskal's algorithm and the elder rule."""

import numpy as np

from difftopo._runtime.jit import Array, kernel
from difftopo.persistence.bars import Bars, new_bars
from difftopo.persistence.flag.edges import unpack
from difftopo.persistence.structures.union_find import find_root


@kernel
def component_bars(
    births: Array, lengths: Array, edges: Array, threshold: float, item: int, width: int
) -> tuple[Bars, Array]:
    """H0 in order of death, and for each edge whether it closes a loop instead.

    `births` holds the value of each vertex; those above `threshold` never enter. `lengths` and
    `edges` are in order of entry.
    """
    n = len(births)
    bars = new_bars(n, item, 0, width)
    parent, closes, row = np.arange(n), np.empty(len(edges), np.bool_), 0
    for rank in range(len(edges)):
        u, v = unpack(edges[rank])
        elder, younger = find_root(parent, u), find_root(parent, v)
        closes[rank] = elder == younger
        if closes[rank]:
            continue
        if (births[younger], younger) < (births[elder], elder):
            elder, younger = younger, elder
        parent[younger] = elder
        bars.values[row, 0], bars.values[row, 1] = births[younger], lengths[rank]
        bars.cells[row, 0, 0], bars.cells[row, 1, 0], bars.cells[row, 1, 1] = younger, v, u
        row += 1
    for vertex in range(n):
        if parent[vertex] == vertex:
            bars.values[row, 0] = births[vertex] if births[vertex] <= threshold else np.inf
            bars.cells[row, 0, 0] = vertex
            row += 1
    return bars, closes
