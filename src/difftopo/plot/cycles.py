"""Representative cycles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from difftopo._runtime.arguments import TensorLike, as_floats, widened
from difftopo.diagram import Diagram, check_diagram
from difftopo.plot.axes import axes_or_new

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def cycle(
    points: TensorLike,
    diagram: Diagram,
    bars: int | Sequence[int] | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Draw the representative cycles of H1 bars over the points.

    Args:
        points: `(n, 2)` or `(n, 3)` positions. They need not be those that gave the diagram: any
            projection or layout will do.
        diagram: An H1 diagram without batch axes, computed with `cycles=True`.
        bars: Positions along the diagram's bar axis. By default the longest bar, if there is one.
        ax: Where to draw; 3-D axes for 3-D points.

    Example:
        >>> import difftopo as dt
        >>> points = [[0, 0], [3, 0], [3, 4], [0, 4]]
        >>> h0, h1 = dt.rips(points, cycles=True)
        >>> dt.plot.cycle(points, h1).lines[0].get_label()
        '4 to 5'
    """
    check_diagram(diagram, "diagram")
    if diagram.cycle_edges is None or diagram.batch_shape:
        raise ValueError("diagram must be one H1 diagram, not a batch, of a call with cycles=True")
    positions = widened(as_floats(points, "points")).numpy(force=True)
    if positions.ndim != 2 or positions.shape[1] not in (2, 3):
        raise ValueError(f"points must have shape (n, 2) or (n, 3), got {positions.shape}")
    if (diagram.cycle_edges[:, 1:] >= len(positions)).any():
        raise ValueError(f"points has only {len(positions)} rows, fewer than the cycles visit")
    if bars is None:
        bars = [int(diagram.lifetime.argmax())] if diagram.count else []

    spatial = positions.shape[1] == 3
    ax = axes_or_new(ax, projection="3d" if spatial else None)
    if spatial != (ax.name == "3d"):
        raise ValueError("ax must be 3-D exactly when points is; pass projection='3d' to make one")
    ax.scatter(*positions.T, color="0.6", marker=".", linewidths=0)
    for bar in np.atleast_1d(bars).tolist():
        segments = positions[diagram.cycle(bar).numpy(force=True)].astype(float)
        broken = np.pad(segments, [(0, 0), (0, 1), (0, 0)], constant_values=np.nan)
        label = f"{diagram.birth[bar].item():.3g} to {diagram.death[bar].item():.3g}"
        ax.plot(*np.concatenate(broken).T, label=label)
    ax.set_aspect("equal")
    if ax.lines:
        ax.legend(frameon=False)
    return ax
