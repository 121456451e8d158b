"""The way from the first trial to the best one."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise

import numpy as np

from difftopo._runtime.jit import Array
from difftopo.navigation.landscape import Landscape


def routes(
    landscape: Landscape, passable: Callable[[int, int], bool], *, retrace: bool
) -> Iterator[list[int]]:
    """A route to each trial that has one and did not fail, the best trial first.

    Args:
        landscape: After a search.
        passable: Tests the step between two trials. It is costly, so only steps in use are tested.
        retrace: Keep to the steps that the search took, and take no short cuts.
    """
    trials, points, passable = landscape.trials, landscape.points, cache(passable)
    failed = np.isinf(landscape.losses)
    barred: list[set[int]] = [set() for _ in trials]

    def neighbours(origin: int) -> Array:
        if retrace:
            open_to = np.array([trial.parent == origin for trial in trials])
        else:
            open_to = landscape.space.within_step(np.linalg.norm(points - points[origin], axis=1))
        open_to[list(barred[origin])] = False
        return open_to & landscape.reachable & (failed[origin] | ~failed)

    good = np.flatnonzero(landscape.reachable & ~failed)
    for end in sorted(good, key=lambda index: trials[index].rank):
        while route := _shortest(points, neighbours, int(end)):
            blocked = next((step for step in pairwise(route) if not passable(*step)), None)
            if blocked is None:
                yield route
                break
            barred[blocked[0]].add(blocked[1])


def _shortest(points: Array, neighbours: Callable[[int], Array], end: int) -> list[int]:
    """Dijkstra's algorithm from the first point; empty if there is no way."""
    lengths, previous = np.full(len(points), np.inf), np.zeros(len(points), int)
    lengths[0], current, done = 0, 0, np.zeros(len(points), bool)
    while current != end:
        done[current] = True
        through = lengths[current] + np.linalg.norm(points - points[current], axis=1)
        shorter = neighbours(current) & (through < lengths - 1e-12)
        lengths[shorter], previous[shorter] = through[shorter], current
        waiting = np.where(done, np.inf, lengths)
        current = int(waiting.argmin())
        if waiting[current] == np.inf:
            return []
    route = [end]
    while route[-1]:
        route.append(int(previous[route[-1]]))
    return route[::-1]
