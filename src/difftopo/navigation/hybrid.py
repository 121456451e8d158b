"""The default search: a smoothed slope through chaos, and exact gradients where motion is regular.

In chaos the exact gradient is huge and its direction is a coin toss, but the loss averaged over a
neighbourhood still slopes towards order. Each trial lies within one step of an earlier one.
"""

import numpy as np

from difftopo._runtime.jit import Array
from difftopo.navigation.landscape import Landscape
from difftopo.navigation.path import shortest_route

_POLISHING = 0.2  # the share of the budget that is kept for the neighbourhood of the best point
_LINE_SEARCH = np.array([1, 1 / 3, 1 / 9])
_TARGET_CANDIDATES = 32


class HybridSearch:
    """Descend until progress stalls, walk to unexplored ground, repeat; then polish the best."""

    def __init__(self, landscape: Landscape, step_length: float, seed: int) -> None:
        self._landscape, self._step = landscape, step_length
        self._random = np.random.default_rng(seed)
        self._reserve = int(_POLISHING * landscape.budget)

    def run(self, start: Array) -> Array:
        """Spend the budget, and give the trials that lead from `start` to the best one."""
        landscape = self._landscape
        self._descend(start)
        while landscape.remaining > self._reserve:
            self._descend(self._explore())
        self._polish()
        return shortest_route(landscape.points, int(landscape.losses.argmin()), self._step)

    def _descend(self, point: Array) -> None:
        """Go downhill until the way doubles back on itself, or an exact gradient gains no more."""
        landscape, visited = self._landscape, []
        while landscape.remaining > self._reserve:
            visited.append(point)
            slope = landscape.slope(point)
            if slope.regular:
                point, gained = self._search_line(point, slope.loss, slope.gradient, self._step)
                if gained < self._step:
                    return
            else:
                landscape.sample(self._around(point, self._step))
                point = _moved(point, -self._smoothed_gradient(point), self._step)
                if np.linalg.norm(np.array(visited) - point, axis=1).min() < 0.7 * self._step:
                    return

    def _explore(self) -> Array:
        """Walk towards the emptiest part of the box, and give the best point on the way."""
        landscape = self._landscape
        targets = self._random.random((_TARGET_CANDIDATES, landscape.points.shape[1]))
        distances = np.linalg.norm(targets[:, None] - landscape.points, axis=-1)
        target = distances.min(1).argmax()
        origin, count = distances[target].argmin(), int(distances[target].min() / self._step) + 1
        walk = np.linspace(landscape.points[origin], targets[target], count + 1)[1:]
        walk = walk[: landscape.remaining - self._reserve]
        return walk[landscape.sample(walk).argmin()]

    def _polish(self) -> None:
        landscape, reach = self._landscape, self._step
        while landscape.remaining:
            point = landscape.best
            slope, gained = landscape.slope(point), 0.0
            if slope.regular:
                _, gained = self._search_line(point, slope.loss, slope.gradient, reach)
            if gained:
                reach = min(3 * gained, self._step)
            elif landscape.sample(self._around(point, reach)).min() >= slope.loss:
                reach /= 3 if slope.regular else 1.5

    def _search_line(
        self, point: Array, loss: float, gradient: Array, reach: float
    ) -> tuple[Array, float]:
        """The best of a few points down the gradient, and the length of that step; 0 if none."""
        lengths = reach * _LINE_SEARCH
        trials = np.array([_moved(point, -gradient, length) for length in lengths])
        if (trials == point).all():
            return point, 0
        losses = self._landscape.sample(trials)
        best = losses.argmin()
        return (trials[best], lengths[best]) if losses[best] < loss else (point, 0)

    def _around(self, point: Array, radius: float) -> Array:
        """Opposite pairs of points, in a few random directions at right angles."""
        size = len(point)
        directions = np.linalg.qr(self._random.normal(size=(size, min(size, 2 + size // 3))))[0].T
        return np.clip(point + radius * np.vstack([directions, -directions]), 0, 1)

    def _smoothed_gradient(self, point: Array) -> Array:
        """The slope of a plane fitted to the trials nearby, with failures as the worst of them."""
        points, losses = self._landscape.points, self._landscape.losses
        finite = losses[np.isfinite(losses)]
        if len(finite) == 0:
            return np.zeros_like(point)
        heights = np.minimum(losses, finite.max() + finite.std()) - finite.min()
        offsets = (points - point) / self._step
        weights = np.exp(-(offsets**2).sum(1) / 16)[:, None]
        design = np.column_stack([np.ones(len(points)), offsets])
        return np.linalg.lstsq(weights * design, weights[:, 0] * heights, rcond=1e-2)[0][1:]


def _moved(point: Array, direction: Array, length: float) -> Array:
    """A step that slides along any wall of the cube that it is pressed against."""
    blocked = np.where(direction < 0, point <= 0, point >= 1)
    direction = np.where(blocked, 0, direction)
    if not direction.any():
        return point
    direction = direction / np.abs(direction).max()
    return np.clip(point + length * direction / np.linalg.norm(direction), 0, 1)
