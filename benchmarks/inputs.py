"""Point clouds that several suites share."""

from pathlib import Path

import numpy as np
from scipy.integrate import solve_ivp
from scipy.spatial.distance import squareform


def lorenz(samples: int) -> np.ndarray:
    """Points on the chaotic Lorenz attractor, 0.02 time units apart."""

    def flow(t, y):
        return [10 * (y[1] - y[0]), y[0] * (28 - y[2]) - y[1], y[0] * y[1] - 8 / 3 * y[2]]

    times = 20 + 0.02 * np.arange(samples)
    return solve_ivp(flow, (0, times[-1]), [1, 1, 1], t_eval=times, rtol=1e-7).y.T.copy()


def noisy_circle(size: int, rng: np.random.Generator) -> np.ndarray:
    angles = rng.uniform(0, 2 * np.pi, size)
    return np.column_stack([np.cos(angles), np.sin(angles)]) + rng.normal(0, 0.05, (size, 2))


def lower_distance_matrix(path: Path) -> np.ndarray:
    """A matrix from Ripser's text format: its strict lower triangle, row by row."""
    values = np.array(path.read_text().replace(",", " ").split(), float)
    matrix = np.zeros_like(squareform(values))
    matrix[np.tril_indices(len(matrix), -1)] = values
    return matrix + matrix.T
