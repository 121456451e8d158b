"""The optimal matching of each of many pairs of diagrams."""

import math

import numpy as np

from difftopo._runtime.jit import Array, kernel, leaf
from difftopo._runtime.threads import stopped
from difftopo.losses.assignment.aligned import align, can_align
from difftopo.losses.assignment.costs import Metric
from difftopo.losses.assignment.moves import endless_bars, in_units, longest_move, total_length
from difftopo.losses.assignment.paths import DIAGONAL, Side, new_side, place
from difftopo.losses.assignment.sites import Sites, arrange

_SAFE_COST = 1e-200  # beside a cost this large, those that underflow are below rounding
_AS_GOOD_AS_INFINITE = 1e14  # an order whose distance is the bottleneck's, up to rounding


@kernel
def match_pairs(
    a: Array,
    b: Array,
    pairs: Array,
    order: float,
    ground: float,
    distances: Array,
    kept: Array,
    stop: Array,
) -> None:
    """Match `a[i]` with `b[j]` for each row (i, j) of `pairs`.

    Args:
        a: `(items, n, 2)` sublevel bars, in which padding has zero length.
        b: `(items, m, 2)`.
        distances: `(pairs,)`, to fill in.
        kept: `(pairs, rows, 2)`, to fill in: with no move, with the longest, or with all of them.
    """
    moves = np.empty((a.shape[1] + b.shape[1] + 1, 2), np.int64)
    for k in range(len(pairs)):
        first, second = a[pairs[k, 0]], b[pairs[k, 1]]
        _match_finite(first, second, order, ground, moves, stop)
        if stopped(stop):
            return
        _match_endless(endless_bars(first), endless_bars(second), len(first), moves)
        row, longest = longest_move(first, second, moves, ground)
        distances[k] = total_length(first, second, moves, order, ground, longest)
        for to in range(kept.shape[1]):
            source = to if kept.shape[1] > 1 else row
            kept[k, to, 0], kept[k, to, 1] = moves[source, 0], moves[source, 1]


@kernel
def _match_finite(
    a: Array, b: Array, order: float, ground: float, moves: Array, stop: Array
) -> None:
    rows, columns = arrange(a), arrange(b)
    if order < _AS_GOOD_AS_INFINITE:
        # In units of the longest bar no useful cost overflows, and usually none underflows.
        metric = in_units(max(_longest_bar(rows), _longest_bar(columns)), order, ground)
        longest = _solve(a, b, rows, columns, metric, moves, stop)
        if longest == 0 or (longest * metric.scale) ** max(order, 2.0) > _SAFE_COST:
            return
    # In units of the bottleneck distance, the total cost lies between 1 and the number of bars.
    longest = _solve(a, b, rows, columns, Metric(math.inf, ground, 1.0), moves, stop)
    if order < _AS_GOOD_AS_INFINITE and longest > 0:
        _solve(a, b, rows, columns, in_units(longest, order, ground), moves, stop)


@kernel
def _solve(
    a: Array, b: Array, rows: Sites, columns: Sites, metric: Metric, moves: Array, stop: Array
) -> float:
    """Fill in the moves of the finite bars, and return the length of the longest."""
    minimax = metric.order == math.inf
    metric = Metric(1.0 if minimax else metric.order, metric.ground, metric.scale)
    mine, theirs = new_side(rows, metric), new_side(columns, metric)
    if not minimax and can_align(rows, columns):
        align(rows, columns, mine, theirs, metric, stop)
    else:
        floor = place(rows, columns, mine, theirs, metric, minimax, 0.0, stop)
        place(columns, rows, theirs, mine, metric, minimax, floor, stop)
    _write_moves(rows.place, columns.place, mine, theirs, len(a), moves)
    return longest_move(a, b, moves, metric.ground)[1]


@leaf
def _longest_bar(sites: Sites) -> float:
    return sites.death[sites.site[0]] - sites.birth[sites.site[0]] if len(sites.site) else 0.0


@leaf
def _write_moves(
    rows: Array, columns: Array, mine: Side, theirs: Side, n: int, moves: Array
) -> None:
    for k in range(len(moves)):
        moves[k, 0] = moves[k, 1] = DIAGONAL
    for rank in range(len(rows)):
        moves[rows[rank], 0] = rows[rank]
        if mine.partner[rank] != DIAGONAL:
            moves[rows[rank], 1] = columns[mine.partner[rank]]
    for rank in range(len(columns)):
        if theirs.partner[rank] == DIAGONAL:
            moves[n + columns[rank], 1] = columns[rank]


@leaf
def _match_endless(rows: Array, columns: Array, n: int, moves: Array) -> None:
    """Any that are left over go to the diagonal, which makes the distance infinite."""
    for k in range(len(rows)):
        moves[rows[k], 0], moves[rows[k], 1] = rows[k], columns[k] if k < len(columns) else DIAGONAL
    for k in range(len(rows), len(columns)):
        moves[n + columns[k], 1] = columns[k]
