"""The persistence of a stack of fields, from the critical cells of one discrete gradient.

Pixels are taken as vertices. When they stand for top cells instead, that complex is the dual of
this one turned upside down: its k-cells are the cells of dimension `ndim - k` here, and each enters
with its earliest corner rather than its latest. So both constructions share every step.
"""

from functools import partial

import numpy as np

from difftopo._runtime.jit import Array
from difftopo.persistence.cubical.gradient import critical_cells, entry_order, star_shapes
from difftopo.persistence.cubical.grid import Layout, as_pairs, grid_of, walled
from difftopo.persistence.cubical.merges import merge_basins
from difftopo.persistence.cubical.pairs import NEVER, Pairs
from difftopo.persistence.cubical.stars import star_tables
from difftopo.persistence.cubical.tunnels import pair_tunnels


def field_pairs(
    fields: Array, sign: float, layout: Layout, top_cells: bool, max_dim: int, stop: Array
) -> list[Pairs]:
    """The bars of the sublevel sets of `sign * fields`, up to `max_dim` or the number of axes."""
    ndim = len(layout.pixels)
    values, grid = walled(fields, layout, sign), grid_of(layout, len(fields))
    stars, upright = star_tables(ndim), -1 if top_cells else 1
    shapes = star_shapes(values, grid, stars, upside_down=top_cells)
    cells = [critical_cells(shapes, kind) for kind in stars.critical[::upright]]
    to_components, to_voids = (stars.down, stars.up)[::upright]
    merge = partial(merge_basins, values, grid, shapes)

    # By dimension: the bars that die, and the vertices at which the others are born.
    bars, lasting = [np.empty((0, 2), np.int32)] * (ndim + 1), [np.empty(0, np.int32)] * (ndim + 1)
    edges = entry_order(cells[1], values)
    bars[0], loops, lasting[0] = merge(to_components, cells[0], cells[1], edges, direction=1)
    if ndim == 1:
        lasting[1] = cells[1][loops, 0]
    elif ndim == 2 and max_dim > 0:
        bars[1], loops, lasting[2] = merge(to_voids, cells[2], cells[1], loops, direction=-1)
        lasting[1] = cells[1][loops, 0]
    elif max_dim > 0 and not stop[0]:
        squares = entry_order(cells[2], values)
        bars[2], caps, lasting[3] = merge(to_voids, cells[3], cells[2], squares, direction=-1)
        bars[1], lasting[1], lasting[2] = pair_tunnels(
            grid, shapes, stars, cells[1][loops], cells[2][caps], upright, stop
        )
    return [
        as_pairs(_with_lasting(bars[dim], lasting[dim]), values, layout)
        for dim in range(min(max_dim, ndim) + 1)
    ]


def _with_lasting(bars: Array, births: Array) -> Array:
    if len(births) == 0:
        return bars
    joined = np.empty((len(bars) + len(births), 2), np.int32)
    joined[: len(bars)], joined[len(bars) :, 0], joined[len(bars) :, 1] = bars, births, NEVER
    return joined
