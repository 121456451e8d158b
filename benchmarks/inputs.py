"""Point clouds that several suites share."""

import numpy as np
from scipy.integrate import solve_ivp


def lorenz(samples: int) -> np.ndarray:
    """Points on the chaotic Lorenz attractor, 0.02 time units apart."""

    def flow(t, y):
        return [10 * (y[1] - y[0]), y[0] * (28 - y[2]) - y[1], y[0] * y[1] - 8 / 3 * y[2]]

    times = 20 + 0.02 * np.arange(samples)
    return solve_ivp(flow, (0, times[-1]), [1, 1, 1], t_eval=times, rtol=1e-7).y.T.copy()


def noisy_circle(size: int, rng: np.random.Generator) -> np.ndarray:
    angles = rng.uniform(0, 2 * np.pi, size)
    return np.column_stack([np.cos(angles), np.sin(angles)]) + rng.normal(0, 0.05, (size, 2))
