"""Bars as pairs of pixels, and their way into the padded arrays that torch gathers with."""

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


def padded_pairs(parts: Sequence[Sequence[Pairs]], shape: tuple[int, ...]) -> list[Array]:
    """Join the parts of a batch, each of which holds the pairs of every dimension.

    Returns:
        First `(batch, ends)` positions in the flattened field: for each dimension its births and
        then its deaths. One past the last pixel stands for padding, and two past it for a death
        that never comes. Then, in the same order, the `(batch, bars, ndim)` coordinates.
    """
    firsts = [0, *accumulate(len(part[0].counts) for part in parts)]
    widths = [
        int(np.concatenate([pairs.counts for pairs in dimension]).max(initial=0))
        for dimension in zip(*parts, strict=True)
        for _ in ("birth", "death")
    ]
    columns = [0, *accumulate(widths)]
    places = np.empty((firsts[-1], columns[-1]), np.int64)
    cells = [np.empty((firsts[-1], width, len(shape)), np.int64) for width in widths]

    def job(start: int, end: int, stop: Array) -> None:
        for part, first in zip(parts[start:end], firsts[start:end], strict=True):
            for k, out in enumerate(cells):
                counts, pixels = part[k // 2]
                _pad(
                    counts,
                    pixels,
                    k % 2,
                    shape,
                    math.prod(shape),
                    places[first:],
                    columns[k],
                    out[first:],
                )

    map_chunks(job, len(parts), seconds=2e-9 * places.size)
    return [places, *cells]


@kernel
def _pad(
    counts: Array,
    pixels: Array,
    end: int,
    shape: tuple[int, ...],
    size: int,
    places: Array,
    column: int,
    cells: Array,
) -> None:
    ndim, first = len(shape), 0
    for item in range(len(counts)):
        source = pixels[first : first + counts[item]].reshape(-1)
        place, cell = places[item, column : column + cells.shape[1]], cells[item].reshape(-1)
        for bar in range(counts[item]):
            flat = 0
            for axis in range(ndim):
                coordinate = source[(2 * bar + end) * ndim + axis]
                cell[bar * ndim + axis] = coordinate
                flat = flat * shape[axis] + coordinate
            place[bar] = flat if flat >= 0 else size + 1
        for bar in range(counts[item], len(place)):
            place[bar] = size
            for axis in range(ndim):
                cell[bar * ndim + axis] = -1
        first += counts[item]
