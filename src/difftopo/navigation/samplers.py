"""Two searches without derivatives, which walk towards the best of points drawn in a rectangle."""

import itertools
import math

import numpy as np

from difftopo._runtime.jit import Array
from difftopo.navigation.landscape import Landscape

_DRAWS = 8  # for each step
_GROWN = 0.7  # the share of the budget after which the global rectangle is the whole box
_MEMORY = 5  # steps, over which the local sampler judges how straight it has walked


def global_sampler(landscape: Landscape, start: Array, random: np.random.Generator) -> None:
    """Draw from a rectangle that grows from the start to the whole box; walk to the best so far."""
    point = target = start
    rounds = _GROWN * landscape.budget / (_DRAWS + 1)
    landscape.sample(start)
    for count in itertools.count(1):
        steps_needed = math.dist(point, target) / landscape.space.step_length + 2
        if landscape.remaining > steps_needed + _DRAWS:  # else there is only time to walk
            for corner in random.random((_DRAWS, len(start))):
                landscape.sample(start + min(1, count / rounds) * (corner - start))
        target = _best_drawn(landscape, 0)
        point = _walk(landscape, point, target, random)


def local_sampler(landscape: Landscape, start: Array, random: np.random.Generator) -> None:
    """Draw around the current point, closely while the walk is straight; walk to the best drawn."""
    step, point = landscape.space.step_length, start
    headings: list[Array] = []
    landscape.sample(start)
    while True:
        straightness = np.linalg.norm(np.mean(headings[-_MEMORY:], 0)) if headings else 0.5
        reach, first = step * (2 - 1.2 * straightness), len(landscape.trials)
        for _ in range(_DRAWS):
            landscape.sample(point + random.uniform(-reach, reach, len(point)))
        drew_any = len(landscape.trials) > first
        target = _best_drawn(landscape, first) if drew_any else point
        moved = _walk(landscape, point, target, random)
        headings.append((moved - point) / (math.dist(moved, point) or 1))
        point = moved


def _best_drawn(landscape: Landscape, first: int) -> Array:
    """The best trial from number `first` on, whether or not a route leads there yet."""
    return min(reversed(landscape.trials[first:]), key=lambda x: (not x.met, x.loss)).point


def _walk(landscape: Landscape, point: Array, target: Array, random: np.random.Generator) -> Array:
    """Take one step. If it ends on a bad point, try one at random; if that does too, stay."""
    for aim in (target, random.random(len(point))):
        end = landscape.space.towards(point, aim)
        landscape.sample(end)
        if landscape.reachable[landscape.find(end)]:
            return end
    return point
