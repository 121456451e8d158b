"""The shortest cycle of each H1 bar, as a shortest path in a covering graph.

A cycle whose last edge gives birth to a bar is a boundary at that bar's death unless it also goes
round a rival: an older bar that dies later. So each edge is marked with the bars that it crosses,
and the search keeps track of the rivals that it has crossed an odd number of times.
"""

import heapq
import math
from collections import defaultdict
from functools import reduce
from operator import xor
from typing import NamedTuple

import numpy as np

from difftopo._runtime.jit import Array
from difftopo.persistence.cycles import Boundaries, Cycles, reduced_sides

MOST_STEPS = 2_000_000  # in one search, besides one each way along every edge

Crossed = frozenset[int]  # bars, each named by the rank of its birth edge
State = tuple[int, int, Crossed]  # where the walk is, where its piece must end, and its odd rivals

_NONE: Crossed = frozenset()
_BETWEEN_PIECES = -1


class Skeleton(NamedTuple):
    """Edges and triangles, each in order of entry."""

    edges: Array  # (edges, 2) vertices
    entries: Array
    lengths: Array
    sides: Array  # (triangles, 3) ranks


def shortest_loops(
    skeleton: Skeleton, births: Array, deaths: Array, min_lifetime: float, stop: Array
) -> Cycles:
    """Given each bar's birth rank and death value. Those within `min_lifetime` get no edges."""
    edges, entries = skeleton.edges, skeleton.entries
    found = {frozenset(ends): edges[:0] for ends in edges[births].tolist()}
    lifetimes = deaths - entries[births]
    # Longest first, so that a refusal can name a `min_lifetime` that is known to work.
    wanted = (-lifetimes).argsort(kind="stable")[: (lifetimes > min_lifetime).sum()]
    if len(wanted):
        death_of = dict(zip(births[wanted].tolist(), deaths[wanted].tolist(), strict=True))
        cover = _Cover(skeleton, death_of, stop)
        for birth in death_of:
            found[frozenset(edges[birth].tolist())] = edges[cover.shortest(birth)]
    return found


class _Cover:
    def __init__(self, skeleton: Skeleton, death_of: dict[int, float], stop: Array) -> None:
        count = max(death_of) + 1
        self.death_of, self.stop, self.steps = death_of, stop, 0
        self.ends, self.lengths, self.entries = (
            x[:count].tolist() for x in (skeleton.edges, skeleton.lengths, skeleton.entries)
        )
        self.neighbours: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for rank, (u, v) in enumerate(self.ends):
            self.neighbours[u].append((rank, v))
            self.neighbours[v].append((rank, u))
        self.crossed: list[Crossed] = []
        self.crossing: dict[int, list[int]] = defaultdict(list)
        self._mark(reduced_sides(skeleton.sides, len(skeleton.edges), stop))

    def _mark(self, boundaries: Boundaries) -> None:
        """The cocycles dual to the reduced boundaries: each of those crosses its own bar alone."""
        pivots, (starts, rows) = boundaries
        columns = np.flatnonzero((pivots >= 0) & (pivots < len(self.ends)))
        column_of = dict(zip(pivots[columns].tolist(), columns.tolist(), strict=True))
        for rank, entry in enumerate(self.entries):
            odd = {rank} if rank in self.death_of else set()
            if (column := column_of.get(rank)) is not None and not self.stop[0]:
                for row in rows[starts[column] + 1 : starts[column + 1]].tolist():
                    odd ^= self.crossed[row]
            living = frozenset(bar for bar in odd if self.death_of[bar] > entry) or _NONE
            self.crossed.append(living)
            for bar in living:
                self.crossing[bar].append(rank)

    def shortest(self, birth: int) -> list[int]:
        """The ranks on the bar's cycle. A rival is heeded only once a search has gone round it."""
        start, home = self.ends[birth]
        near, radius = self._distances(home, start, birth)
        self.steps, heeded = -2 * len(self.ends), _NONE
        while True:
            ranks = self._search(birth, heeded, near, radius)
            odd = reduce(xor, (self.crossed[rank] for rank in ranks), _NONE)
            rivals = [bar for bar in odd if self.death_of[bar] > self.death_of[birth]]
            if not rivals:
                return ranks
            heeded |= {max(rivals, key=self.death_of.__getitem__)}

    def _search(
        self, birth: int, heeded: Crossed, near: dict[int, float], radius: float
    ) -> list[int]:
        """By A*, with `_distances` as the estimate. It takes further pieces where those help."""
        start, home = self.ends[birth]
        first = start, home, self.crossed[birth] & heeded
        best: dict[State, tuple[float, State | None, int]] = {first: (0.0, None, birth)}
        heap = [(radius, 0.0, first)]  # of equal estimates, the one that has come furthest is first
        while not self.stop[0]:
            _, behind, state = heapq.heappop(heap)
            (at, _, odd), length = state, -behind
            if length > best[state][0]:
                continue
            if at == _BETWEEN_PIECES and not odd:
                return self._ranks_to(state, best)
            moves = self._moves(state, birth)
            self.steps += len(moves)
            if self.steps > MOST_STEPS:
                raise self._refusal(birth)
            for rank, to, end in moves:
                total = length + self.lengths[rank]
                if to == end:
                    to = end = _BETWEEN_PIECES
                reached = to, end, odd ^ flips if (flips := self.crossed[rank] & heeded) else odd
                if reached not in best or total < best[reached][0]:
                    best[reached] = total, state, rank
                    ahead = near.get(to, radius) if end == home else 0.0
                    heapq.heappush(heap, (total + ahead, -total, reached))
        return []

    def _refusal(self, birth: int) -> ValueError:
        start, end = self.entries[birth], self.death_of[birth]
        return ValueError(
            f"the bar from {start:.6g} to {end:.6g} has so many older and longer bars around it "
            f"that its search passed the limit of {MOST_STEPS:,} steps; "
            f"min_lifetime={1.01 * (end - start):.3g} gives the cycles of the longer bars"
        )

    def _moves(self, state: State, birth: int) -> list[tuple[int, int, int]]:
        """Each edge to take next, the vertex that it leads to, and where that piece must end."""
        at, goal, odd = state
        if at == _BETWEEN_PIECES:  # some further piece must cross any rival that is still odd
            ranks = (rank for rank in self.crossing[max(odd)] if rank < birth)
            return [(rank, self.ends[rank][0], self.ends[rank][1]) for rank in ranks]
        return [(rank, to, goal) for rank, to in self.neighbours[at] if rank < birth]

    def _distances(self, source: int, target: int, birth: int) -> tuple[dict[int, float], float]:
        """Along edges before `birth`: to all that is nearer than `target`, and to `target`."""
        settled: dict[int, float] = {}
        seen, heap = {source: 0.0}, [(0.0, source)]
        while not self.stop[0]:
            length, at = heapq.heappop(heap)
            if at == target:
                return settled, length
            if at in settled:
                continue
            settled[at] = length
            for rank, to in self.neighbours[at]:
                if rank >= birth:
                    break
                if (total := length + self.lengths[rank]) < seen.get(to, math.inf):
                    seen[to] = total
                    heapq.heappush(heap, (total, to))
        return settled, 0.0

    @staticmethod
    def _ranks_to(
        state: State | None, best: dict[State, tuple[float, State | None, int]]
    ) -> list[int]:
        """In the order walked. An edge of no length may have been walked twice, which cancels."""
        odd: dict[int, bool] = {}
        while state is not None:
            _, state, rank = best[state]
            odd[rank] = not odd.get(rank)
        return [rank for rank in reversed(odd) if odd[rank]]
