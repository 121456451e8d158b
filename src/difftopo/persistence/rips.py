"""Vietoris-Rips persistence."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from difftopo._runtime.arguments import integer, number
from difftopo._runtime.jit import Array
from difftopo._runtime.operators import host_operator
from difftopo.diagram import Diagram
from difftopo.persistence.bars import as_diagram, describe_padded, padded
from difftopo.persistence.clouds import CloudsLike, as_clouds
from difftopo.persistence.distances import PRECOMPUTED
from difftopo.persistence.flag.dense import dense_bars
from difftopo.persistence.metrics import edge_lengths, host_data, metric_order

_MOST_POINTS = 30_000


def rips(
    points: CloudsLike,
    max_dim: int = 1,
    *,
    metric: str = "minkowski",
    p: float | None = None,
    threshold: float | None = None,
) -> tuple[Diagram, ...]:
    """The persistence diagrams of the Vietoris-Rips filtration, in dimensions 0 to `max_dim`.

    Vertices enter at 0, and any other simplex at the length of its longest edge. Coefficients are
    mod 2, and bars of zero length are left out. Each birth and death is the length of one edge and
    has that length's derivatives, of every order. Where lengths tie, vertex order picks the edge.

    Args:
        points: `(..., n, d)` coordinates, or a list of `(n, d)` clouds of any sizes. With
            `metric="precomputed"`, symmetric `(n, n)` matrices instead, where inf is "no edge".
        max_dim: The highest homology dimension.
        metric: "minkowski" (the p-norm), "euclidean", "manhattan", "chebyshev", "cosine"
            (1 minus the cosine of the angle) or "precomputed".
        p: The order of the norm, from 1 to inf. By default 2.
        threshold: Leave out longer edges. Classes still alive there never die.

    Returns:
        A `Diagram` for each dimension, with the batch shape, dtype and device of `points`. Its
        cells are simplices, as indices of points; the first two span the edge that sets the value.

    Example:
        >>> import difftopo as dt
        >>> points = torch.tensor([[0.0, 0], [3, 0], [3, 4], [0, 4]], requires_grad=True)
        >>> h0, h1 = dt.rips(points)
        >>> h1.numpy(), h1.birth_cell
        (array([[4., 5.]], dtype=float32), tensor([[0, 3]]))
        >>> h1.birth.sum().backward()
        >>> points.grad[3]
        tensor([0., 1.])
    """
    max_dim = integer(max_dim, "max_dim", minimum=0)
    if max_dim > 1:
        raise ValueError(f"max_dim must be 0 or 1, got {max_dim}")
    order = metric_order(metric, p)
    limit = math.inf if threshold is None else number(threshold, "threshold", minimum=0)
    data, sizes, batch_shape, dtype = as_clouds(points, matrices=order == PRECOMPUTED)
    if data.shape[1] > _MOST_POINTS:
        raise ValueError(
            f"points has {data.shape[1]:,} points in one cloud, above the limit of "
            f"{_MOST_POINTS:,}; choose landmarks with farthest_points"
        )

    chosen = _choose_cells(data.detach(), sizes, order, limit, max_dim, dtype)
    diagrams = []
    for dim in range(max_dim + 1):
        values, cells = chosen[2 * dim : 2 * dim + 2]
        birth, death = values.unbind(-1)
        birth_cell, death_cell = cells[:, :, 0, : dim + 1], cells[:, :, 1]
        if dim > 0:
            birth = edge_lengths(data, birth_cell[..., :2], birth, order)
        death = edge_lengths(data, death_cell[..., :2], death, order)
        diagrams.append(as_diagram(birth, death, birth_cell, death_cell, batch_shape, dtype))
    return tuple(diagrams)


def _compute(
    data: Array, sizes: Array, order: float, threshold: float, max_dim: int, dtype: torch.dtype
) -> list[Array]:
    data = host_data(data, sizes, order, dtype)
    tables = dense_bars(data, sizes, order, _as_rounded(threshold, dtype), max_dim)
    return padded(tables, len(data), range(2, max_dim + 3), dtype)


def _as_rounded(threshold: float, dtype: torch.dtype) -> float:
    """The longest length that does not exceed `threshold` once both are rounded to `dtype`."""
    if dtype == torch.float64 or threshold >= torch.finfo(dtype).max:
        return threshold
    rounded = torch.tensor(threshold, dtype=dtype)
    above = rounded.nextafter(torch.tensor(math.inf, dtype=dtype))
    return float(np.nextafter((rounded.item() + above.item()) / 2, 0))


def _describe(
    data: Tensor, sizes: Tensor, order: float, threshold: float, max_dim: int, dtype: Any
) -> list[Tensor]:
    return describe_padded(data, range(2, max_dim + 3))


_choose_cells = host_operator(
    "rips",
    "Tensor data, Tensor sizes, float order, float threshold, int max_dim, ScalarType dtype",
    compute=_compute,
    describe=_describe,
)
