"""Ordinal patterns as numbers, and their counts.

A window's number is the sum over i of (dimension - 1 - i)! times the count of later samples below
sample i. That needs no sort, and each comparison runs along many windows at once.
"""

import math
from collections.abc import Callable

import numpy as np

from difftopo._runtime.arguments import check_finite
from difftopo._runtime.jit import Array, kernel, leaf
from difftopo._runtime.threads import map_chunks
from difftopo.signals.embedding import vector_count
from difftopo.signals.kernels.counts import entropies_of

_BLOCK = 1024  # windows numbered at a time, so that their numbers stay in the first cache


def pattern_codes(rows: Array, dimension: int, delay: int, stride: int) -> Array:
    """`(batch, windows)` from `(batch, samples)`."""
    codes = np.empty((len(rows), vector_count(rows.shape[1], dimension, delay, stride)), np.int64)
    _on_threads(_fill_codes, rows, dimension, delay, stride, codes)
    return codes


def pattern_counts(rows: Array, dimension: int, delay: int, stride: int) -> Array:
    """`(batch, dimension!)`."""
    counts = np.zeros((len(rows), math.factorial(dimension)), np.int64)
    _on_threads(_fill_counts, rows, dimension, delay, stride, counts)
    return counts


def pattern_entropies(
    rows: Array, dimension: int, delay: int, stride: int, normalize: bool = False
) -> Array:
    """`(batch,)`, as `permutation_entropy` gives."""
    possible = math.factorial(dimension)
    if possible <= 8 * rows.shape[1]:
        counts = pattern_counts(rows, dimension, delay, stride)
    else:  # most patterns cannot occur, so count only those that do
        codes = pattern_codes(rows, dimension, delay, stride)
        codes.sort()
        counts = _run_lengths(codes)
    return entropies_of(counts, possible if normalize else 1, rows.dtype)


def _on_threads(
    fill: Callable[..., bool], rows: Array, dimension: int, delay: int, stride: int, out: Array
) -> None:
    def job(start: int, end: int, stop: Array) -> bool:
        return fill(rows[start:end], dimension, delay, stride, out[start:end])

    if not all(map_chunks(job, len(rows), seconds=rows.size * dimension**2 * 2e-10)):
        check_finite(rows, "x")


@leaf
def _is_finite(series: Array) -> bool:
    finite = True
    for t in range(len(series)):
        finite &= abs(series[t]) < np.inf
    return finite


@leaf
def _number(series: Array, dimension: int, delay: int, stride: int, codes: Array) -> None:
    """Write the numbers of the first `len(codes)` windows."""
    for t in range(len(codes)):
        codes[t] = 0
    weight = 1
    for i in range(dimension - 2, -1, -1):
        weight *= dimension - 1 - i
        earlier = series[i * delay :]
        for j in range(i + 1, dimension):
            later = series[j * delay :]
            if stride == 1:  # only this form is vectorised
                for t in range(len(codes)):
                    codes[t] += weight * (later[t] < earlier[t])
            else:
                for t in range(len(codes)):
                    at = np.uint64(t * stride)
                    codes[t] += weight * (later[at] < earlier[at])


@kernel
def _fill_codes(rows: Array, dimension: int, delay: int, stride: int, codes: Array) -> bool:
    for item in range(len(rows)):
        if not _is_finite(rows[item]):
            return False
        for start in range(0, codes.shape[1], _BLOCK):
            block = codes[item, start : start + _BLOCK]
            _number(rows[item, start * stride :], dimension, delay, stride, block)
    return True


@kernel
def _fill_counts(rows: Array, dimension: int, delay: int, stride: int, counts: Array) -> bool:
    total = (rows.shape[1] - (dimension - 1) * delay - 1) // stride + 1
    codes = np.empty(_BLOCK, np.int64)
    for item in range(len(rows)):
        series, tally = rows[item], counts[item]
        if not _is_finite(series):
            return False
        for start in range(0, total, _BLOCK):
            block = codes[: min(_BLOCK, total - start)]
            _number(series[start * stride :], dimension, delay, stride, block)
            for t in range(len(block)):
                tally[np.uint64(block[t])] += 1
    return True


@kernel
def _run_lengths(codes: Array) -> Array:
    lengths = np.zeros(codes.shape, np.int64)
    for item in range(len(codes)):
        run = 0
        for t in range(codes.shape[1]):
            run += t > 0 and codes[item, t] != codes[item, t - 1]
            lengths[item, run] += 1
    return lengths
