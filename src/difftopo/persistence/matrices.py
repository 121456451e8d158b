"""Check that a matrix is one of distances, up to rounding."""

import numpy as np

from difftopo._runtime.jit import Array, kernel
from difftopo.persistence.distances import TILE

# Five printed digits, or float32 distances by the matrix-product formula, err by less than this.
ROUNDING = 2e-3
# That formula leaves the root of its error on the diagonal, where nothing cancels it.
DIAGONAL_ROUNDING = 2e-2


def typical_length(lengths: Array) -> float:
    """The scale of rounding errors near zero. The largest length may only stand for "no edge"."""
    lengths = lengths[(lengths > 0) & (lengths < np.inf)]
    lengths = lengths[lengths < lengths.max(initial=0)]
    return float(np.quantile(lengths, 0.25)) if len(lengths) else 0.0


def check_matrices(matrices: Array, sizes: Array, eps: float) -> None:
    """Check float64 `(batch, n, n)` matrices, of which the first `sizes` rows are real."""
    tolerance = max(ROUNDING, 2 * eps)
    for item, (matrix, n) in enumerate(zip(matrices, sizes.tolist(), strict=True)):
        u, v = _first_fault(matrix, n, tolerance, 0.0, 0.0)
        if u >= 0:
            typical = typical_length(matrix[: n : 1 + n // 32, :n])
            diagonal = max(DIAGONAL_ROUNDING, np.sqrt(eps)) * typical
            u, v = _first_fault(matrix, n, tolerance, tolerance * typical, diagonal)
        if u >= 0:
            where = f" of batch item {item}" if len(matrices) > 1 else ""
            fault = _describe_fault(matrix[u, v], matrix[v, u], u, v, where)
            raise ValueError(f"points, as a precomputed distance matrix, {fault}")


def _describe_fault(a: float, b: float, u: int, v: int, where: str) -> str:
    if np.isnan(a) or np.isnan(b):
        return f"contains NaN between points {v} and {u}{where}; a missing edge is inf"
    if u == v:
        return (
            f"has {a:.6g} on its diagonal, at [{u}, {u}]{where}; use fill_diagonal_(0) if that is "
            "rounding, or else give vertex values as weights"
        )
    if min(a, b) < 0:
        return f"has the negative distance {min(a, b):.6g} between points {v} and {u}{where}"
    return (
        f"is not symmetric: [{v}, {u}]{where} is {b:.6g} and [{u}, {v}] is {a:.6g}; "
        "choose how to symmetrise it, as in torch.minimum(matrix, matrix.mT)"
    )


@kernel
def _first_fault(
    matrix: Array, n: int, tolerance: float, floor: float, diagonal: float
) -> tuple[int, int]:
    """The first entry that errs by more than `floor` plus its share `tolerance`, or -1s."""
    for u in range(n):
        if not abs(matrix[u, u]) <= diagonal:
            return u, u
    for top in range(0, n, TILE):
        for v in range(min(top + TILE, n)):
            for u in range(max(top, v + 1), min(top + TILE, n)):
                a, b = matrix[u, v], matrix[v, u]
                least = min(a, b)
                if least < -floor or not (a == b or abs(a - b) <= floor + tolerance * abs(least)):
                    return u, v
    return -1, -1
