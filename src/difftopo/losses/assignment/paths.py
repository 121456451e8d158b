"""Optimal matchings by shortest augmenting paths, with the diagonal as an exit for every bar.

Each bar has a price, at most its cost to the diagonal, and no two prices add to more than the
cost between their bars. A matching is optimal once every bar pays exactly for the move it makes.
`place` gets the bars of one side there and keeps those of the other, so two calls solve the whole.
Prices start at zero and move by no more than the total cost. So rounding errors are relative to
the answer, even where the bars are far longer than their differences.

With a maximum in place of the sum, and no prices, the same search gives the bottleneck matching.
"""

import math
from typing import NamedTuple

import numpy as np

from difftopo._runtime.jit import Array, kernel, leaf
from difftopo._runtime.threads import stopped
from difftopo.losses.assignment.costs import Metric, cost_of, diagonal_length, fill_costs, larger
from difftopo.losses.assignment.frontier import (
    FULL,
    Frontier,
    as_float,
    forget,
    least,
    nearest_ending,
    new_frontier,
    offer,
    settle,
)
from difftopo.losses.assignment.sites import BLOCK, Sites

DIAGONAL = -1


class Side(NamedTuple):
    """One diagram's share of a matching under way."""

    partner: Array  # (bars,): a rank in the other diagram, or `DIAGONAL`
    price: Array  # (sites,)
    exit_cost: Array  # (sites,): to the diagonal


@kernel
def new_side(sites: Sites, metric: Metric) -> Side:
    """With no partners, and prices of zero."""
    count = len(sites.birth)
    partner = np.empty(len(sites.site), np.int64)
    price, exit_cost = np.empty(count, np.float64), np.empty(count, np.float64)
    for rank in range(len(partner)):
        partner[rank] = DIAGONAL
    for k in range(count):
        height = diagonal_length(sites.birth[k], sites.death[k], metric.ground)
        price[k], exit_cost[k] = 0.0, cost_of(height, metric)
    return Side(partner, price, exit_cost)


@kernel
def place(
    rows: Sites,
    columns: Sites,
    mine: Side,
    theirs: Side,
    metric: Metric,
    minimax: bool,
    floor: float,
    stop: Array,
) -> float:
    """Find the best move for each bar of `rows` that has no partner, displacing others as needed.

    With `minimax`, a path is as long as its longest move, and moves up to `floor` are free.
    The floor rises to each path that was needed, and is returned.
    """
    frontier, blocks = new_frontier(len(columns.birth)), len(columns.birth) // BLOCK
    for site in range(len(columns.birth)):
        if columns.ranks[site, 0] < columns.ranks[site, 1]:
            _reopen(frontier, site, theirs.price[site])
            _mark_room(frontier, columns, theirs, site)
    forget(frontier)
    costs = np.empty(BLOCK, np.float64)
    bounds, corners = np.empty(blocks, np.float64), np.empty((2, blocks), np.float64)
    queue, settled = np.empty(len(rows.site), np.int64), np.empty(len(columns.birth), np.int64)
    row_level = np.empty(len(rows.birth), np.float64)
    column_level = np.empty(len(columns.birth), np.float64)
    for site in range(len(row_level)):
        row_level[site] = -1.0

    for root in range(len(rows.site)):
        if mine.partner[root] != DIAGONAL:
            continue
        queue[0], queued, scanned, closed = root, 1, 0, 0
        level = row_level[rows.site[root]] = floor
        best, last, end_block = math.inf, root, -1  # the shortest path so far, and its end
        while level < best:
            if stopped(stop):
                return floor
            if scanned == queued:
                nearest = least(frontier.nearest)
                level = as_float(nearest)
                if level < best:
                    site = settled[closed] = settle(frontier, nearest)
                    column_level[closed] = level
                    closed += 1
                    for rank in range(columns.ranks[site, 0], columns.ranks[site, 1]):
                        bar = theirs.partner[rank]
                        if row_level[rows.site[bar]] < 0:
                            queue[queued], row_level[rows.site[bar]] = bar, level
                            queued += 1
                continue

            bar = queue[scanned]
            site = rows.site[bar]
            scanned += 1
            offset = 0.0 if minimax else level - mine.price[site]
            leaving = larger(offset + mine.exit_cost[site], level)
            if leaving < best:
                best, last, end_block = leaving, bar, -1
            if best <= level:
                break
            birth, death = rows.birth[site], rows.death[site]
            _fill_bounds(bounds, corners, birth, death, columns.boxes, metric)
            for block in range(blocks):
                if larger(offset + bounds[block] - frontier.dearest[block], level) < best:
                    start = block * BLOCK
                    births, deaths = columns.birth[start:], columns.death[start:]
                    fill_costs(costs, birth, death, births, deaths, metric)
                    ending = offer(frontier, block, bar, costs, offset, level)
                    if ending < best:
                        best, end_block = ending, block

        if end_block >= 0:
            site = nearest_ending(frontier, end_block, best)
            free = columns.ranks[site, 0]
            while theirs.partner[free] != DIAGONAL:
                free += 1
            _augment(frontier, columns, mine, theirs, frontier.source[site], free)
            _mark_room(frontier, columns, theirs, site)
        else:
            _augment(frontier, columns, mine, theirs, last, DIAGONAL)
        for k in range(queued):
            site = rows.site[queue[k]]
            mine.price[site] += 0.0 if minimax else best - row_level[site]
            row_level[site] = -1.0
        for k in range(closed):
            theirs.price[settled[k]] -= 0.0 if minimax else best - column_level[k]
            _reopen(frontier, settled[k], theirs.price[settled[k]])
        forget(frontier)
        floor = best if minimax else 0.0
    return floor


@leaf
def _fill_bounds(
    bounds: Array, corners: Array, birth: float, death: float, boxes: Array, metric: Metric
) -> None:
    """The cost from a bar to the nearest point of each block's box."""
    if len(bounds) == 1:
        bounds[0] = 0.0
        return
    for axis in range(2):
        value, corner = death if axis else birth, corners[axis]
        low, high = boxes[2 * axis], boxes[2 * axis + 1]
        for block in range(len(bounds)):
            above = larger(value, low[block])
            corner[block] = above if above < high[block] else high[block]
    fill_costs(bounds, birth, death, corners[0], corners[1], metric)


@leaf
def _augment(
    frontier: Frontier, columns: Sites, mine: Side, theirs: Side, bar: int, target: int
) -> None:
    """Move `bar` to `target`, and pass each partner thus freed back along the path."""
    while True:
        freed, mine.partner[bar] = mine.partner[bar], target
        if target != DIAGONAL:
            theirs.partner[target] = bar
        if freed == DIAGONAL:
            return
        bar, target = frontier.source[columns.site[freed]], freed


@leaf
def _reopen(frontier: Frontier, site: int, price: float) -> None:
    frontier.price[site], frontier.dearest[site // BLOCK] = price, math.inf


@leaf
def _mark_room(frontier: Frontier, columns: Sites, theirs: Side, site: int) -> None:
    frontier.full[site] = FULL
    for rank in range(columns.ranks[site, 0], columns.ranks[site, 1]):
        if theirs.partner[rank] == DIAGONAL:
            frontier.full[site] = 0
            return
