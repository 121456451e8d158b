"""Two searches without derivatives, which walk towards the best of points drawn in a rectangle."""

import math

import numpy as np

from difftopo._runtime.jit import Array
from difftopo.navigation.landscape import Landscape

_DRAWS = 8  # for each step
_GROWN = 0.7  # the share of the budget after which the global rectangle is the whole box
_MEMORY = 5  # steps, over which the local sampler judges how straight it has walked


def global_sampler(landscape: Landscape, start: Array, random: np.random.Generator) -> None:
    """Draw from a rectangle that grows from the start to the whole box; walk to the best so far."""
    space, point = landscape.space, start
    landscape.sample(start)
    while True:
        # Drawing stops in time to finish the walk.
        steps_needed = math.dist(point, _best_drawn(landscape, 0)) / space.step_length + 2
        if landscape.remaining > steps_needed + _DRAWS:
            grown = min(1, (len(landscape.trials) + _DRAWS) / (_GROWN * landscape.budget))
            for _ in range(_DRAWS):
                landscape.sample(start + grown * (random.random(len(start)) - start))
        point = _walk(landscape, point, _best_drawn(landscape, 0))


def local_sampler(landscape: Landscape, start: Array, random: np.random.Generator) -> None:
    """Draw around the current point, closely while the walk is straight; walk to the best drawn."""
    step, point = landscape.space.step_length, start
    headings: list[Array] = []
    landscape.sample(start)
    while True:
        straightness = np.linalg.norm(np.mean(headings[-_MEMORY:], 0)) if headings else 0.5
        reach, first = step * (0.3 + 1.7 * (1 - straightness)), len(landscape.trials)
        for _ in range(_DRAWS):
            landscape.sample(point + random.uniform(-reach, reach, len(point)))
        drew_any = len(landscape.trials) > first
        moved = _walk(landscape, point, _best_drawn(landscape, first) if drew_any else point)
        headings.append((moved - point) / (math.dist(moved, point) or 1))
        point = moved


def _best_drawn(landscape: Landscape, first: int) -> Array:
    """The best trial from number `first` on, whether or not a route leads there yet."""
    return min(reversed(landscape.trials[first:]), key=lambda x: (not x.met, x.loss)).point


def _walk(landscape: Landscape, point: Array, target: Array) -> Array:
    """Take one step, unless it ends on a bad point."""
    end = landscape.space.towards(point, target)
    landscape.sample(end)
    return end if landscape.reachable[landscape.find(end)] else point
