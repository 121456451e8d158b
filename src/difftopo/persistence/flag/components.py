"""H0 of a filtered graph, by Kruskal's algorithm and the elder rule."""

import numpy as np

from difftopo._runtime.jit import Array, kernel
from difftopo.persistence.bars import Bars, new_bars
from difftopo.persistence.flag.edges import unpack
from difftopo.persistence.structures.union_find import find_root


@kernel
def component_bars(
    births: Array, lengths: Array, edges: Array, item: int, width: int
) -> tuple[Bars, Array]:
    """H0 in order of death, and the positions in `edges` of those that close a loop instead.

    `births` holds the value of each vertex; `lengths` and `edges` are in order of entry.
    """
    n = len(births)
    bars = new_bars(n, item, 0, width)
    parent = np.arange(n)
    closing, loops, row = np.empty(len(edges), np.int64), 0, 0
    for position in range(len(edges)):
        u, v = unpack(edges[position])
        elder, younger = find_root(parent, u), find_root(parent, v)
        if elder == younger:
            closing[loops] = position
            loops += 1
            continue
        if (births[younger], younger) < (births[elder], elder):
            elder, younger = younger, elder
        parent[younger] = elder
        bars.values[row, 0], bars.values[row, 1] = births[younger], lengths[position]
        bars.cells[row, 0, 0], bars.cells[row, 1, 0], bars.cells[row, 1, 1] = younger, v, u
        row += 1
    for vertex in range(n):
        if parent[vertex] == vertex:
            bars.values[row, 0], bars.cells[row, 0, 0] = births[vertex], vertex
            row += 1
    return bars, closing[:loops]
