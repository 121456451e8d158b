"""The shape of every vertex's star, and the critical cells that those shapes hold."""

import numpy as np
from numba.np.unsafe.ndarray import to_fixed_tuple

from difftopo._runtime.jit import Array, inlined, kernel
from difftopo.persistence.cubical.grid import Grid
from difftopo.persistence.cubical.stars import GROUP, Stars
from difftopo.persistence.structures.bitsets import lowest_bit
from difftopo.persistence.structures.sorting import sort_by_key

_BLOCK = 1024  # vertices compared at a time, so that the answers stay in the nearest cache


@kernel
def star_shapes(values: Array, grid: Grid, stars: Stars, upside_down: bool, shapes: Array) -> None:
    """Write the shape of each star over the `(vertices,)` zeros of `shapes`.

    A vertex lies below another if it enters earlier, by value and then by position; or later, if
    `upside_down`.
    """
    steps = np.empty((len(grid.steps), GROUP), np.int64)
    for group in range(len(stars.groups)):
        for seam in range(len(steps)):
            for k in range(GROUP):
                steps[seam, k] = grid.steps[seam, stars.groups[group, k]]
        table = stars.tables[stars.starts[group] :]
        _look_up(values, steps, grid.seams, upside_down, table, shapes)


@kernel
def _look_up(
    values: Array, steps: Array, seams: Array, upside_down: bool, table: Array, shapes: Array
) -> None:
    answers, start = np.empty(_BLOCK, np.uint64), 0
    while start < len(values):
        end, seam = min(start + _BLOCK, len(values)), 0
        if len(seams):
            seam, limit, end = seams[start], end, start + 1
            while end < limit and seams[end] == seam:
                end += 1
        first, last = start, end
        for step in steps[seam]:
            # Only walls have neighbours beyond the array, and they keep their empty stars.
            first, last = max(first, -step), min(last, len(values) - step)
        if first < last:
            block = shapes[first:last]
            _compare(values, first, steps[seam], upside_down, block, answers)
            for i in range(len(block)):
                block[i] = table[answers[i]]
        start = end


@inlined
def _compare(
    values: Array, first: int, steps: Array, upside_down: bool, shapes: Array, answers: Array
) -> None:
    """For a run of vertices: the shape so far, which neighbours lie below, and if it is no wall."""
    offsets, flipped = to_fixed_tuple(steps, GROUP), 0  # a tuple lets the loop below vectorise
    for k in range(GROUP):
        flipped |= ((offsets[k] > 0) != upside_down) << k + 1
    for i in range(len(shapes)):
        bits = int(values[np.uint64(first + i)] < np.inf)
        for k in range(GROUP):
            # Asking always from the side of the lower position settles ties.
            behind = values[np.uint64(first + min(offsets[k], 0) + i)]
            ahead = values[np.uint64(first + max(offsets[k], 0) + i)]
            bits |= (behind <= ahead) << k + 1
        answers[i] = shapes[i] << GROUP + 1 | bits ^ flipped


@kernel
def critical_cells(shapes: Array, stars: Stars, dim: int) -> Array:
    """`(cells, 2)`: the owner and the direction of each critical cell of one dimension."""
    masks, (first, last, most) = stars.critical[dim], stars.owners[dim]
    owns, owners = np.zeros((len(shapes) // 64 + 1) * 64, np.uint8), np.uint64(0)
    for i in range(len(shapes)):
        owns[i] = np.uint16(shapes[i] - first) <= np.uint16(last - first)
    eights, packed = owns.view(np.uint64), np.empty(len(owns) // 8, np.uint8)
    for i in range(len(eights)):  # these products gather, and sum, eight flags in their top byte
        packed[i] = eights[i] * np.uint64(0x0102040810204080) >> np.uint64(56)
        owners += eights[i] * np.uint64(0x0101010101010101) >> np.uint64(56)
    cells, count = np.empty((np.int64(owners) * most, 2), np.uint32), np.uint64(0)
    for word, left in enumerate(packed.view(np.int64)):
        while left:
            vertex = np.uint32(64 * word + lowest_bit(int(left)))
            left &= left - 1
            mask = masks[shapes[vertex]]
            while mask:
                cells[count, 0], cells[count, 1] = vertex, lowest_bit(mask)
                count += np.uint64(1)
                mask &= mask - 1
    return cells[:count]


@kernel
def entry_order(cells: Array, values: Array) -> Array:
    """The rows of `cells` in the order in which their owners enter."""
    keys, order = np.empty(len(cells), np.float64), np.empty(len(cells), np.int64)
    for row in range(len(cells)):
        keys[row], order[row] = values[cells[row, 0]], row
    sort_by_key(keys, order)
    return order
