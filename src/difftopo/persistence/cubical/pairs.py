"""Bars as pairs of pixels, and their way into padded arrays."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from difftopo._runtime.jit import Array, kernel
from difftopo._runtime.threads import map_chunks

NEVER = -1  # in place of the pixel at which a class dies


class Pairs(NamedTuple):
    """The bars of one dimension for consecutive items of a batch."""

    counts: Array  # (items,): how many rows each has
    pixels: Array  # (rows, 2, ndim): the coordinates of births and deaths; any rows left are spare


def no_pairs(items: int, ndim: int) -> Pairs:
    return Pairs(np.zeros(items, np.int64), np.empty((0, 2, ndim), np.int32))


def padded_pairs(
    parts: Sequence[Sequence[Pairs]], fields: Array, never: float, as_places: bool
) -> list[Array]:
    """Join the parts of a batch, each of which holds the pairs of every dimension.

    Returns:
        First the `(batch, ends)` values: for each dimension its births and then its deaths. If
        `as_places`, their positions in the flattened field instead, where one past the last pixel
        stands for padding and two past it for `never`. Then, in the same order, each
        `(batch, bars, ndim)` of coordinates.
    """
    batch, shape = len(fields), fields.shape[1:]
    flat = fields.reshape(batch, math.prod(shape))
    firsts = [0, *accumulate(len(part[0].counts) for part in parts)]
    dims = zip(*parts, strict=True)
    longest = [max(pairs.counts.max(initial=0) for pairs in dim) for dim in dims]
    widths = [width for width in longest for _ in ("birth", "death")]
    columns = [0, *accumulate(widths)]
    ends = np.empty((batch, columns[-1]), np.int64 if as_places else fields.dtype)
    blanks = (flat.shape[1], flat.shape[1] + 1) if as_places else (0.0, never)
    cells = [np.empty((batch, width, len(shape)), np.int64) for width in widths]

    def job(start: int, end: int, stop: Array) -> None:
        for part, first in zip(parts[start:end], firsts[start:end], strict=True):
            values, rows = None if as_places else flat[first:], ends[first:]
            for k, cell in enumerate(cells):
                counts, pixels = part[k // 2]
                _pad(counts, pixels, k % 2, shape, values, blanks, rows, columns[k], cell[first:])

    map_chunks(job, len(parts), seconds=1e-8 * ends.size)
    return [ends, *cells]


@kernel
def _pad(
    counts: Array,
    pixels: Array,
    end: int,
    shape: tuple[int, ...],
    values: Array | None,
    blanks: tuple[float, float],
    ends: Array,
    column: int,
    cells: Array,
) -> None:
    """Write the births (`end` 0) or deaths (1) of one part and dimension, from `column` on."""
    ndim, first, width = len(shape), 0, cells.shape[1]
    sources, targets = pixels.reshape(-1), cells.reshape(-1)
    padding, never = blanks
    for item in range(len(counts)):
        source, cell = sources[(2 * first + end) * ndim :], targets[item * width * ndim :]
        row, count = ends[item, column:], counts[item]
        for bar in range(count):
            place = 0
            for axis in range(ndim):
                cell[bar * ndim + axis] = coordinate = source[2 * bar * ndim + axis]
                place = place * shape[axis] + coordinate
            if place < 0:
                row[bar] = never
            else:
                row[bar] = place if values is None else values[item, place]
        for i in range(count, width):
            row[np.uint64(i)] = padding
        for i in range(count * ndim, width * ndim):
            cell[np.uint64(i)] = -1
        first += count
