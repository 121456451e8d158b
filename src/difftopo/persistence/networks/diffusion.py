"""The lazy diffusion distance."""

import math

import numpy as np
import torch
from torch import Tensor

from difftopo._runtime.jit import Array
from difftopo._runtime.operators import host_operator, is_tracked, is_transformed, with_derivatives
from difftopo._runtime.threads import map_chunks
from difftopo.persistence.flag.dense import fill_matrix

_RESOLUTION = 1e-14  # rows are probabilities, so nodes closer than this differ only by rounding


def diffusion_distances(weights: Tensor, hops: Tensor, steps: int | None) -> Tensor:
    """From symmetric float64 `(batch, n, n)` weights with a zero diagonal, and their hop counts."""
    n = weights.shape[-1]
    identity = torch.eye(n, dtype=weights.dtype, device=weights.device)
    degrees, connected = (hops == 1).sum(-1, keepdim=True), hops < math.inf
    weights = weights.where(degrees > 0, identity)
    lazy = (identity + weights / weights.sum(-1, keepdim=True)) / 2
    if steps is None:  # twice the diameter of the node's own component
        eccentricities = hops.where(connected, 0).amax(-1)
        times = 2 * eccentricities[:, None].where(connected, 0).amax(-1, keepdim=True).long()
        walks = _row_powers(lazy, times, 2 * n)
    else:
        walks = torch.linalg.matrix_power(lazy, steps)
    rows = walks / degrees.mT.clamp(min=1).to(walks.dtype).sqrt()

    (distances,) = _euclidean_matrix(rows.detach())
    apart = distances > _RESOLUTION
    if is_tracked(rows):
        # The product formula cancels too much to give the values, but is cheap to differentiate.
        # Long walks leave the rows of a component nearly equal, so first take off what they share.
        rows = rows - rows.detach().take_along_dim(connected.byte().argmax(-1, keepdim=True), 1)
        products = rows @ rows.mT
        squares = products.diagonal(dim1=-2, dim2=-1)
        squares = with_derivatives(
            distances.square(), squares[:, None] + squares[..., None] - 2 * products
        )
        distances = with_derivatives(distances, squares.where(apart, 1).sqrt())
    return distances.where(apart, 0).where(connected, math.inf)


def _row_powers(matrices: Tensor, exponents: Tensor, bound: int) -> Tensor:
    """Row i of each matrix to the power `exponents[:, i]`, by repeated squaring."""
    # Under a transform the exponents cannot be read, so every digit up to `bound` is tried.
    digits = 2 ** bound.bit_length() - 1 if is_transformed() else _digits_in_use(exponents)
    result = torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device).expand_as(
        matrices
    )
    for digit in range(digits.bit_length()):
        matrices = matrices @ matrices if digit > 0 else matrices
        if digits >> digit & 1:
            result = torch.where(exponents >> digit & 1 > 0, result @ matrices, result)
    return result


def _digits_in_use(exponents: Tensor) -> int:
    # The lowest digit is kept so that the result always depends on the matrices.
    return int(np.bitwise_or.reduce(exponents.numpy(force=True), axis=None)) or 1


def _compute(points: Array) -> list[Array]:
    batch, n, _ = points.shape
    matrices, births = np.empty((batch, n, n)), np.zeros(n)

    def job(start: int, end: int, stop: Array) -> None:
        for item in range(start, end):
            fill_matrix(points[item], births, 2.0, math.inf, matrices[item], stop)

    map_chunks(job, batch, seconds=2e-10 * n * points.size)
    return [matrices]


_euclidean_matrix = host_operator(
    "euclidean_matrix",
    "Tensor points",
    compute=_compute,
    describe=lambda points: [points.new_empty((*points.shape[:2], points.shape[1]))],
)
