"""Check that a matrix is one of distances, up to rounding."""

import numpy as np

from difftopo._runtime.jit import Array, kernel
from difftopo.persistence.distances import TILE

# Five printed digits, or float32 distances by the matrix-product formula, err by less than this.
ROUNDING = 2e-3


def check_matrices(matrices: Array, sizes: Array, eps: float) -> None:
    """Check float64 `(batch, n, n)` matrices, of which the first `sizes` rows are real."""
    item, u, v = _first_fault(matrices, sizes, max(ROUNDING, 2 * eps))
    if item < 0:
        return
    a, b = matrices[item, u, v], matrices[item, v, u]
    where = f" of batch item {item}" if len(matrices) > 1 else ""
    if np.isnan(a) or np.isnan(b):
        fault = f"contains NaN between points {v} and {u}{where}; a missing edge is inf"
    elif u == v:
        fault = f"has {a:.6g} at [{u}, {u}]{where}, but its diagonal must be zero (see weights)"
    elif min(a, b) < 0:
        fault = f"has the negative distance {min(a, b):.6g} between points {v} and {u}{where}"
    else:
        fault = (
            f"is not symmetric: [{v}, {u}]{where} is {b:.6g} and [{u}, {v}] is {a:.6g}; "
            "choose how to symmetrise it, as in torch.minimum(matrix, matrix.mT)"
        )
    raise ValueError(f"points, as a precomputed distance matrix, {fault}")


@kernel
def _first_fault(matrices: Array, sizes: Array, tolerance: float) -> tuple[int, int, int]:
    """The item and entry of the first fault, or -1s."""
    for item in range(len(matrices)):
        matrix, n = matrices[item], sizes[item]
        for top in range(0, n, TILE):
            for v in range(min(top + TILE, n)):
                for u in range(max(top, v), min(top + TILE, n)):
                    a, b = matrix[u, v], (0.0 if u == v else matrix[v, u])
                    if a == b and a >= 0:
                        continue
                    error = max(abs(a - b), -a, -b) if a != b else -a
                    if np.isfinite(a - b) and error <= tolerance * min(a, b):
                        continue
                    if not (np.isfinite(a - b) and _is_negligible(error, tolerance, matrix[u, :n])):
                        return item, u, v
    return -1, -1, -1


@kernel
def _is_negligible(error: float, tolerance: float, row: Array) -> bool:
    """Whether `error` is rounding beside most lengths of the row; a few may be huge sentinels."""
    large = small = 0
    for length in row:
        large += np.isfinite(length) and error <= tolerance * length
        small += error < length and error > tolerance * length
    return large > 0 and 4 * large >= small
