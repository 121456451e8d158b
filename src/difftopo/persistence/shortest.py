"""The H1 diagram with the shortest cycle of each bar."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from difftopo._runtime.arguments import TensorLike, check_limit, number
from difftopo._runtime.jit import Array
from difftopo._runtime.operators import host_operator, with_derivatives
from difftopo._runtime.threads import map_chunks
from difftopo.diagram import Diagram
from difftopo.persistence.bars import Bars, as_rounded, new_bars, padded
from difftopo.persistence.clouds import Clouds, CloudsLike, as_clouds
from difftopo.persistence.covering import Skeleton, shortest_loops
from difftopo.persistence.cycles import Cycles, flag_sides, padded_cycles
from difftopo.persistence.distances import PRECOMPUTED, fill_lower_triangle
from difftopo.persistence.explicit.complex import SimplicialComplex
from difftopo.persistence.flag.graph import new_graph
from difftopo.persistence.metrics import edge_lengths, host_data, metric_order
from difftopo.persistence.rips import rips
from difftopo.persistence.simplices import describe_simplices, simplex_diagrams
from difftopo.persistence.simplicial import filtered_complex, listed_diagrams

_MOST_POINTS = 5000


def shortest_cycles(
    points: CloudsLike | None,
    simplices: Any = None,
    values: TensorLike | None = None,
    *,
    on_vertices: bool = False,
    metric: str = "minkowski",
    p: float | None = None,
    threshold: float | None = None,
    min_lifetime: float = 0,
) -> Diagram:
    """An H1 diagram in which each bar's `cycle` is as short as it can be.

    It has the least total length of all mod-2 cycles, in one piece or several, whose last edge to
    enter is the bar's birth edge and which are boundaries at the bar's death. Edges that enter
    together are taken in the order of their vertices.

    The minimum is exact. Its cost can grow exponentially with the number of rivals near the cycle:
    the bars that are born earlier and die later. The longest bar has none. A bar that takes over
    two million steps raises a `ValueError`, which gives the `min_lifetime` that leaves it out.

    Args:
        points: `(..., n, d)`, a list of clouds, or dense matrices, as for `rips`. They give each
            edge its length. Without `simplices` the filtration is their Rips filtration, on up to
            5,000 points. With `simplices`, None gives every edge a length of 1.
        simplices: Filter this complex instead, as `simplicial` does. Its vertices index `points`,
            which is then one cloud, or has the batch shape of `values`.
        values: As for `simplicial`.
        on_vertices: Take `simplices` and `values` as `lower_star` does.
        metric: As for `rips`.
        p: As for `rips`.
        threshold: Where the Rips filtration stops.
        min_lifetime: Leave out the bars that are no longer than this, and save their searches.

    Returns:
        The H1 bars, with their gradients. A cycle lists its birth edge first.

    Examples:
        >>> house = [[0, 0], [4, 0], [4, 4], [0, 4], [2, -1]]
        >>> h1 = shortest_cycles(house)
        >>> h1.numpy().round(2), h1.cycle(0).unique()
        (array([[4.  , 5.39]]), tensor([0, 1, 2, 3]))
    """
    order = metric_order(metric, p)
    min_lifetime = number(min_lifetime, "min_lifetime", minimum=0)
    clouds = None if points is None else as_clouds(points, matrices=order == PRECOMPUTED)
    if simplices is not None:
        if threshold is not None:
            raise TypeError("threshold is for Rips; with simplices, set the later values to inf")
        complex_, given = filtered_complex(simplices, values)
        lengths = _listed_lengths(complex_, given, clouds, order)
        h1 = listed_diagrams(
            complex_,
            given,
            1,
            True,
            on_vertices=on_vertices,
            lengths=lengths,
            min_lifetime=min_lifetime,
        )[1]
    elif clouds is None or values is not None or on_vertices:
        raise TypeError("give points alone for a Rips filtration, or else simplices too")
    else:
        limit = math.inf if threshold is None else number(threshold, "threshold", minimum=0)
        h1 = _of_rips(clouds, order, limit, min_lifetime)
    return _with_cycles(h1) if min_lifetime else h1


def _with_cycles(h1: Diagram) -> Diagram:
    """The bars that were searched. Their lifetimes here have been rounded, so cannot tell."""
    assert h1.cycle_edges is not None
    searched = h1.mask.new_zeros((*h1.batch_shape, h1.mask.shape[-1] + 1))
    return h1.where(searched.scatter(-1, h1.cycle_edges[..., 0] + 1, True)[..., 1:])


def _listed_lengths(
    complex_: SimplicialComplex, values: Tensor, clouds: Clouds | None, order: float
) -> Tensor:
    """`(batch, edges)`, for the batch of `values`."""
    offsets, batch_shape = complex_.offsets.tolist(), tuple(values.shape[:-1])
    edges = complex_.vertices[offsets[1] : offsets[min(2, len(offsets) - 1)], :2].reshape(-1, 2)
    shape = math.prod(batch_shape), len(edges)
    if clouds is None:
        return torch.ones(shape, device=values.device)
    if clouds.batch_shape not in ((), batch_shape):
        raise ValueError(
            f"points must be one cloud or have the batch shape {batch_shape} of values, "
            f"got the batch shape {clouds.batch_shape}"
        )
    if (fewest := min(clouds.sizes.tolist(), default=math.inf)) < complex_.vertex_bound:
        raise ValueError(
            f"points has {fewest} points, but simplices has the vertex {complex_.vertex_bound - 1}"
        )
    data = clouds.data.detach()
    ends = edges.to(data.device).expand(len(data), -1, -1)
    return edge_lengths(clouds._replace(data=data), ends, order).expand(shape)


def _of_rips(clouds: Clouds, order: float, threshold: float, min_lifetime: float) -> Diagram:
    remedy = "choose landmarks with farthest_points, or list a complex as simplices"
    check_limit("points", clouds.n, "points", most=_MOST_POINTS, remedy=remedy)
    chosen = _choose_cells(
        clouds.data.detach(), clouds.sizes, order, threshold, min_lifetime, 1, True, clouds.dtype
    )

    def differentiable(found: Tensor, cells: Tensor) -> Sequence[Tensor]:
        live = edge_lengths(clouds, cells[..., :2].flatten(1, 2), order)
        return with_derivatives(found, live.view_as(found)).unbind(-1)

    return simplex_diagrams(chosen, differentiable, clouds.batch_shape, 1, True, clouds.dtype)[1]


def _compute(
    data: Array,
    sizes: Array,
    order: float,
    threshold: float,
    min_lifetime: float,
    max_dim: int,
    cycles: bool,
    dtype: torch.dtype,
) -> list[Array]:
    data, threshold = host_data(data, sizes, order, dtype), as_rounded(threshold, dtype)

    def one(item: int, stop: Array) -> tuple[Bars, Cycles]:
        n = sizes[item]
        cloud = data[item, :n, :n] if order == PRECOMPUTED else data[item, :n]
        matrix = np.empty((n, n))
        fill_lower_triangle(np.ascontiguousarray(cloud), order, matrix, stop)
        return _flag_loops(matrix, item, threshold, min_lifetime, stop)

    def job(start: int, end: int, stop: Array) -> list[tuple[Bars, Cycles]]:
        return [one(item, stop) for item in range(start, end) if not stop[0]]

    chunks = map_chunks(job, len(data), seconds=1e-5 * float(np.square(sizes).sum()))
    items = [item for chunk in chunks for item in chunk]
    arrays = padded([bars for bars, _ in items], len(data), (2, 3), dtype)
    return [*arrays, padded_cycles([loops for _, loops in items], arrays[3][:, :, 0, :2])]


def _flag_loops(
    matrix: Array, item: int, threshold: float, min_lifetime: float, stop: Array
) -> tuple[Bars, Cycles]:
    """From distances below the diagonal. Pairing their ranks shows the bars of no length too."""
    high, low = np.nonzero(np.tril((matrix <= threshold) & (matrix < np.inf), -1))
    by_entry = matrix[high, low].argsort(kind="stable")
    high, low = high[by_entry], low[by_entry]
    ranks = np.full_like(matrix, np.inf)
    ranks[high, low] = ranks[low, high] = np.arange(len(high))
    np.fill_diagonal(ranks, 0)
    pairs = rips(ranks, metric="precomputed")[1]
    births, deaths = pairs.numpy().T
    births, dies = births.astype(np.int64), deaths < np.inf
    deaths = deaths[dies].astype(np.int64)

    count = max(births.max(initial=-1), deaths.max(initial=-1)) + 1
    edges = np.column_stack([low[:count], high[:count]])
    lengths, packed = matrix[high[:count], low[:count]], high[:count] << 32 | low[:count]
    bars = new_bars(len(births), item, 1, 3)
    bars.values[:, 0], bars.values[dies, 1] = lengths[births], lengths[deaths]
    bars.cells[:, 0, :2], bars.cells[:, 1] = edges[births], np.asarray(pairs.death_cell)

    fills, wanted = np.zeros(count, bool), np.arange(count) <= births.max(initial=-1)
    fills[deaths] = True
    apexes = np.zeros(count, np.int32)  # any edge may have one
    sides = flag_sides(new_graph(len(matrix), packed), packed, apexes, fills, wanted, stop)
    skeleton = Skeleton(edges, lengths, lengths, sides)
    return bars, shortest_loops(skeleton, births, bars.values[:, 1], min_lifetime, stop)


_choose_cells = host_operator(
    "shortest_cycles",
    "Tensor data, Tensor sizes, float order, float threshold, float min_lifetime, "
    "int max_dim, bool cycles, ScalarType dtype",
    compute=_compute,
    describe=describe_simplices,
)
