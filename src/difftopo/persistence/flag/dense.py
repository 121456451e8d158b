"""Rips persistence of a batch of clouds or matrices, each through one full distance matrix."""

import numpy as np

from difftopo._runtime.jit import Array, kernel, leaf
from difftopo._runtime.threads import map_chunks, stopped
from difftopo.persistence.bars import Bars, joined, new_bars
from difftopo.persistence.distances import TILE, fill_lower_triangle
from difftopo.persistence.flag.components import component_bars
from difftopo.persistence.flag.loops import loop_bars
from difftopo.persistence.flag.neighbourhood import empty_lune_edges


def dense_bars(data: Array, sizes: Array, p: float, threshold: float, max_dim: int) -> list[Bars]:
    """The bars of `(batch, n, d)` points or `(batch, n, n)` matrices."""

    def job(start: int, end: int, stop: Array) -> Bars:
        n = int(sizes[start:end].max(initial=0))
        # NumPy asks for huge pages and numba does not, which matters at this size.
        matrix, table = np.empty(n * n), np.empty(n * (n - 1) // 2 * (max_dim > 0), np.int32)
        return _chunk_bars(data, sizes, start, end, p, threshold, max_dim, matrix, table, stop)

    pairs = float((sizes * sizes).sum()) / 2
    return map_chunks(job, len(data), seconds=pairs * (5e-8 + 1e-9 * data.shape[2]))


@kernel
def _chunk_bars(
    data: Array,
    sizes: Array,
    start: int,
    end: int,
    p: float,
    threshold: float,
    max_dim: int,
    space: Array,
    table: Array,
    stop: Array,
) -> Bars:
    width = max_dim + 2
    tables = [new_bars(0, 0, 0, width)]
    for item in range(start, end):
        n = sizes[item]
        matrix = space[: n * n].reshape(n, n)
        fill_lower_triangle(data[item], p, matrix, stop)
        _mirror(matrix, threshold)
        lengths, edges = empty_lune_edges(matrix, stop)
        if stopped(stop):
            break
        h0, closing = component_bars(np.zeros(n), lengths, edges, item, width)
        tables.append(h0)
        if max_dim > 0:
            for i in range(len(closing)):
                closing[i] = edges[closing[i]]
            tables.append(loop_bars(matrix, closing, table[: n * (n - 1) // 2], item, width, stop))
    return joined(tables)


@leaf
def _mirror(matrix: Array, threshold: float) -> None:
    """Drop the edges above `threshold`, and copy the lower triangle to the upper, in tiles."""
    n = len(matrix)
    for top in range(0, n, TILE):
        for v in range(min(top + TILE, n)):
            for u in range(max(top, v), min(top + TILE, n)):
                matrix[u, v] = matrix[v, u] = matrix[u, v] if matrix[u, v] <= threshold else np.inf
