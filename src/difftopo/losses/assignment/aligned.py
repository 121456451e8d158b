"""Optimal matchings between diagrams whose bars are all born together, as in H0 of a cloud.

The bars then lie on a line, where augmenting paths grow very long. But the cost is convex along
that line, so some optimal matching keeps their order, and it is found as an edit distance is.
"""

import numpy as np

from difftopo._runtime.jit import Array, kernel, leaf
from difftopo._runtime.threads import stopped
from difftopo.losses.assignment.costs import Metric, fill_costs
from difftopo.losses.assignment.paths import Side
from difftopo.losses.assignment.sites import Sites

_MOST_CELLS = 1 << 30  # of the table of choices, at a byte each
_DROP_ROW, _DROP_COLUMN = 1, 2


@leaf
def can_align(rows: Sites, columns: Sites) -> bool:
    """Whether `align` applies, and is worth it: many equal bars make the general search cheap."""
    cells = len(rows.site) * len(columns.site)
    worthwhile = 0 < cells <= min(_MOST_CELLS, 256 * len(rows.birth) * len(columns.birth))
    return worthwhile and _born_together(rows) and _born_together(columns)


@leaf
def _born_together(sites: Sites) -> bool:
    together = True
    for k in range(len(sites.birth)):
        together &= sites.birth[k] == sites.birth[0]
    return together


@kernel
def align(
    rows: Sites, columns: Sites, mine: Side, theirs: Side, metric: Metric, stop: Array
) -> None:
    """Fill in the partners of both sides."""
    n, m = len(rows.site), len(columns.site)
    table = np.empty((5, m + 1), np.float64)
    births, deaths, exits, costs, totals = table[0], table[1], table[2], table[3][:m], table[4]
    choices = np.empty((n, m), np.uint8)
    # totals[j] is the cost of the bars from i and from j on. Adding up from the shortest keeps
    # their share from being rounded away before they are matched.
    totals[m] = 0.0
    for j in range(m - 1, -1, -1):
        site = columns.site[j]
        births[j], deaths[j] = columns.birth[site], columns.death[site]
        exits[j] = theirs.exit_cost[site]
        totals[j] = totals[j + 1] + exits[j]
    for i in range(n - 1, -1, -1):
        if stopped(stop):
            return
        site = rows.site[i]
        fill_costs(costs, rows.birth[site], rows.death[site], births, deaths, metric)
        _add_row(totals, choices[i], costs, exits, mine.exit_cost[site])

    i = j = 0
    while i < n and j < m:
        if choices[i, j] & _DROP_COLUMN:
            j += 1
        elif choices[i, j] & _DROP_ROW:
            i += 1
        else:
            mine.partner[i], theirs.partner[j] = j, i
            i, j = i + 1, j + 1


@leaf
def _add_row(totals: Array, choices: Array, costs: Array, exits: Array, exit_cost: float) -> None:
    for j in range(len(costs)):
        paired, dropped = totals[j + 1] + costs[j], totals[j] + exit_cost
        choices[j] = _DROP_ROW * (dropped < paired)
        costs[j] = dropped if dropped < paired else paired
    total = totals[-1] = totals[-1] + exit_cost
    for j in range(len(costs) - 1, -1, -1):
        dropped = total + exits[j]
        choices[j] |= _DROP_COLUMN * (dropped < costs[j])
        total = totals[j] = dropped if dropped < costs[j] else costs[j]
