"""Means of series, for when no derivative is wanted: one call in place of a dozen of torch's."""

import math

import numpy as np

from difftopo._runtime.jit import Array, kernel, leaf


def centred_rows(
    rows: Array, *, scores: bool = False, linear: bool = False
) -> tuple[Array, Array, bool]:
    """The results of `centred`, and whether the rows were finite.

    With `scores` the departures are `standardized`, and with `linear` they are `without_slope`.
    """
    departures, units = np.empty_like(rows), np.empty(len(rows), rows.dtype)
    return departures, units, _centre(rows, scores, linear, departures, units)


@kernel
def _centre(rows: Array, scores: bool, linear: bool, departures: Array, units: Array) -> bool:
    n, sound = rows.shape[1], True
    for item in range(len(rows)):
        x, y = rows[item], departures[item]
        half = x[0] / 2
        for t in range(n):
            y[t] = x[t] / 2 - half
        unit = _largest(y) or 1.0
        for t in range(n):
            y[t] /= unit
        mean, units[item] = _sum(y, False) / n, 2 * unit
        for t in range(n):
            y[t] -= mean
        sound &= math.isfinite(mean)
        if linear:
            middle, slope = (n - 1) / 2, 0.0
            for t in range(n // 2):
                slope += (y[np.uint64(n - 1 - t)] - y[t]) * (middle - t)
            slope /= (n * n - 1.0) * n / 12
            for t in range(n):
                y[t] -= slope * (t - middle)
        if scores:
            factor = 1 / math.sqrt(_sum(y, True) / n or 1.0)
            for t in range(n):
                y[t] *= factor
    return sound


@leaf
def _largest(x: Array) -> float:
    """In four chains, as in `_sum`, so that no step waits for the one before."""
    a = b = c = d = 0.0
    for t in range(0, len(x) - 3, 4):
        a, b = max(a, abs(x[np.uint64(t)])), max(b, abs(x[np.uint64(t + 1)]))
        c, d = max(c, abs(x[np.uint64(t + 2)])), max(d, abs(x[np.uint64(t + 3)]))
    for t in range(len(x) & -4, len(x)):
        a = max(a, abs(x[t]))
    return max(a, b, c, d)


@leaf
def _sum(x: Array, squared: bool) -> float:
    a = b = c = d = 0.0
    for t in range(0, len(x) - 3, 4):
        p, q, r, s = x[np.uint64(t)], x[np.uint64(t + 1)], x[np.uint64(t + 2)], x[np.uint64(t + 3)]
        if squared:
            p, q, r, s = p * p, q * q, r * r, s * s
        a, b, c, d = a + p, b + q, c + r, d + s
    for t in range(len(x) & -4, len(x)):
        a += x[t] * x[t] if squared else x[t]
    return a + b + c + d


@kernel
def fill_running_means(rows: Array, size: int, means: Array) -> None:
    """As `running_mean`: the end of one block, and then the start of the next."""
    share, count = 1 / size, means.shape[1]
    ends, starts = np.empty(size, np.float64), np.zeros(size, np.float64)
    for item in range(len(rows)):
        for first in range(0, count, size):
            x, y = rows[item, first:], means[item, first : first + size]
            end = start = 0.0
            for t in range(size - 1, len(y) - 1, -1):  # only in the last block
                end += x[t] * share
            for t in range(1, len(y)):  # both sums at once, so that neither waits for the other
                back = np.uint64(len(y) - t)
                end += x[back] * share
                start += x[np.uint64(size + t - 1)] * share
                ends[back], starts[np.uint64(t)] = end, start
            ends[0] = end + x[0] * share
            for t in range(len(y)):
                y[t] = ends[t] + starts[t]


@kernel
def fill_mean_ranges(rows: Array, sizes: Array, least: float, found: Array) -> None:
    """The mean rescaled range of the windows of each size whose squares add up to `least`."""
    for item in range(len(rows)):
        for k, size in enumerate(sizes):
            total, count = 0.0, 0
            for first in range(0, rows.shape[1] - size + 1, size):
                x = rows[item, first : first + size]
                mean = path = low = high = squares = 0.0
                for t in range(size):
                    mean += x[t] - x[0]  # a flat window then gives exact zeros
                mean /= size
                for t in range(size):
                    step = x[t] - x[0] - mean
                    path, squares = path + step, squares + step * step
                    low, high = min(low, path), max(high, path)
                if squares >= least:
                    total, count = total + (high - low) / math.sqrt(squares / size), count + 1
            found[item, k] = total / max(count, 1)
