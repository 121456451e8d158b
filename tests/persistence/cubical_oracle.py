"""gudhi's answer for a signal, an image or a volume."""

import gudhi
import numpy as np

from tests.oracles import tree_bars


def cubical_bars(field, *, construction="top_cells", periodic=False, max_dim=None):
    """The sublevel bars of each dimension. Those born at inf lie in the mask, and are left out."""
    field = np.asarray(field, dtype=float)
    periodic = np.broadcast_to(periodic, field.ndim).tolist()
    # gudhi cannot glue a cell to itself; repeating a pixel along its circle changes no homology.
    for axis in np.flatnonzero(periodic):
        field = field.repeat(3 if field.shape[axis] == 1 else 1, axis)
    cells = {"top_dimensional_cells" if construction == "top_cells" else "vertices": field}
    if any(periodic):
        grid = gudhi.PeriodicCubicalComplex(**cells, periodic_dimensions=periodic)
    else:
        grid = gudhi.CubicalComplex(**cells)
    found = tree_bars(grid, field.ndim - 1 if max_dim is None else max_dim)
    return [[bar for bar in bars if bar[0] < np.inf] for bars in found]
