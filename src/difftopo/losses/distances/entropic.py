"""The Wasserstein distance under a plan that entropy has smoothed."""

import math

import numpy as np
import torch
from torch import Tensor

from difftopo._runtime.arguments import number
from difftopo._runtime.jit import Array, kernel
from difftopo._runtime.operators import host_operator
from difftopo._runtime.threads import map_chunks
from difftopo.diagram import Diagram
from difftopo.losses.assignment.moves import endless_bars, move_length
from difftopo.losses.assignment.optimal import match_pairs
from difftopo.losses.distances.exact import checked_orders
from difftopo.losses.distances.norms import displacements, norm, powers
from difftopo.losses.distances.pairs import Pairs, broadcast, on_host
from difftopo.losses.distances.sinkhorn import entropic_plan, newton_step

_MOST_BARS = 2_000
_LARGEST_COST = 1e9  # in units of blur ** order; beyond it, rounding would rival the entropy
_HOPELESS_EXCESS = 1e4  # a move that costs this much more than a whole matching gets no mass


def entropic_wasserstein(
    a: Diagram, b: Diagram, order: float = 1, ground: float = math.inf, *, blur: float
) -> Tensor:
    """`wasserstein` with each bar spread over several partners, so that the gradient is smooth.

    The plan minimises its cost minus blur ** order times its entropy, where each diagram's
    diagonal holds a unit of mass for each finite bar of the other. The result is that plan's
    cost ** (1 / order), without the entropy. It lies above the exact distance, so is not 0 between
    equal diagrams, and falls to it with `blur`. Bars that never die are matched exactly. The first
    and second derivatives include the change of the plan.

    Args:
        a: With up to 2,000 finite bars in each diagram.
        b: Likewise. The two batch shapes broadcast to the shape of the result.
        order: At least 1, and finite.
        ground: The order of the norm that measures a move, from 1 to inf.
        blur: The length, in the units of the bars, below which moves are hardly told apart.

    Example:
        >>> a, b = Diagram.from_pairs([[0, 10]]), Diagram.from_pairs([[3, 14]])
        >>> [round(entropic_wasserstein(a, b, blur=blur).item(), 3) for blur in (1, 0.1)]
        [4.243, 4.0]
    """
    return entropic_wasserstein_of(broadcast(a, b), order, ground, blur=blur)


def entropic_wasserstein_of(
    pairs: Pairs, order: float = 1, ground: float = math.inf, *, blur: float
) -> Tensor:
    order, ground = checked_orders(order, ground)
    blur = number(blur, "blur", minimum=0, strict=True)
    if order == math.inf:
        raise ValueError("order must be finite; bottleneck is the distance of order inf")
    differentiated = pairs.differentiated()
    distances, blurs, plans = (
        x[0] for x in _plan(*pairs.operands(), order, ground, blur, differentiated)
    )
    if not differentiated:
        return pairs.result(distances)

    usable = distances.isfinite() & (distances > 0)
    unit = distances.where(usable, 1)
    costs = _live_costs(pairs, plans > 0, unit, order, ground)
    change = (costs.detach() - costs) * (unit / blurs).pow(order).where(usable, 0)[:, None, None]
    # At the solution these steps change no value, but each makes one more derivative exact.
    for _ in range(2):
        excess = plans * change.expm1()
        change = change + newton_step(plans, excess.sum(-1), excess.sum(-2), 0.0, torch)
    total = (plans * change.exp() * costs).sum((1, 2))
    return pairs.result(distances, total.where(usable, 1).pow(1 / order) * unit)


def _live_costs(pairs: Pairs, used: Tensor, unit: Tensor, order: float, ground: float) -> Tensor:
    """`(pairs, n + 1, m + 1)`, in float64 and with the diagonal first; 0 where a move is unused."""
    places = (torch.arange(-1, size - 1, device=used.device) for size in used.shape[1:])
    moves = torch.stack(torch.meshgrid(*places, indexing="ij"), -1).flatten(0, 1)
    pairs = pairs._replace(a=pairs.a.double(), b=pairs.b.double())
    gaps = displacements(pairs, moves.expand(used.shape[0], -1, -1)).unflatten(2, used.shape[1:])
    gaps = gaps.where(used, 0) / unit[:, None, None]
    return (
        powers(gaps, order).sum(0) if order == ground else powers(norm(gaps, ground, (0,)), order)
    )


def _compute(
    a: Array, b: Array, index: Array, order: float, ground: float, blur: float, with_plans: bool
) -> list[Array]:
    batch = index.shape[:2]
    a, b, index = on_host(a, b, index, most_bars=_MOST_BARS, remedy="wasserstein")
    distances, blurs = np.empty(len(index)), np.empty(len(index))
    plans = np.zeros((len(index), *_plan_shape(a.shape[1], b.shape[1], with_plans)))

    def job(start: int, end: int, stop: Array) -> None:
        for k in range(start, end):
            if stop[0]:
                return
            first, second = a[index[k, 0]], b[index[k, 1]]
            distances[k], blurs[k] = _transport(first, second, order, ground, blur, plans[k], stop)

    # Small problems are all Python, which one thread runs fastest and Ctrl-C can stop anyway.
    map_chunks(job, len(index), seconds=math.inf if a.shape[1] * b.shape[1] > 5000 else 0)
    return [x.reshape(*batch, *x.shape[1:]) for x in (distances, blurs, plans)]


def _transport(
    a: Array, b: Array, order: float, ground: float, blur: float, kept: Array, stop: Array
) -> tuple[float, float]:
    """The distance and the blur that was used. The plan goes in `kept`, unless that is empty."""
    endless = endless_bars(a), endless_bars(b)
    if len(endless[0]) != len(endless[1]):
        return math.inf, blur
    rows, columns = (np.flatnonzero((x[:, 0] < x[:, 1]) & (x[:, 1] < math.inf)) for x in (a, b))
    exact = np.zeros(1)
    one_pair, no_moves = np.zeros((1, 2), np.int64), np.empty((1, 0, 2), np.int64)
    match_pairs(a[None, rows], b[None, columns], one_pair, order, ground, exact, no_moves, stop)
    blur = max(blur, exact[0] / _LARGEST_COST ** (1 / order))

    rows, columns = np.append(-1, rows), np.append(-1, columns)
    lengths = _lengths(a, b, rows, columns, ground)
    if len(rows) > 1 and len(columns) > 1:
        supply, demand = np.ones(len(rows)), np.ones(len(columns))
        supply[0], demand[0] = len(columns) - 1, len(rows) - 1
        ceiling = blur * (2 * (exact[0] / blur) ** order + _HOPELESS_EXCESS) ** (1 / order)
        plan = entropic_plan((lengths.clip(max=ceiling) / blur) ** order, supply, demand, stop)
        plan[lengths > ceiling] = 0
    else:
        plan = np.ones_like(lengths)  # every bar goes to the diagonal
    if kept.size:
        kept[np.ix_(rows + 1, columns + 1)] = plan
        kept[endless[0] + 1, endless[1] + 1] = 1

    masses = np.append(plan[plan > 0], np.ones(len(endless[0])))
    lengths = np.append(lengths[plan > 0], abs(a[endless[0], 0] - b[endless[1], 0]))
    unit = lengths.max() or 1.0
    return unit * (masses @ (lengths / unit) ** order) ** (1 / order), blur


@kernel
def _lengths(a: Array, b: Array, rows: Array, columns: Array, ground: float) -> Array:
    lengths = np.empty((len(rows), len(columns)), np.float64)
    for i in range(len(rows)):
        for j in range(len(columns)):
            lengths[i, j] = move_length(a, b, rows[i], columns[j], ground)
    return lengths


def _plan_shape(n: int, m: int, with_plans: bool) -> tuple[int, int]:
    return (n + 1, m + 1) if with_plans else (0, 0)


def _describe(
    a: Tensor, b: Tensor, index: Tensor, order: float, ground: float, blur: float, with_plans: bool
) -> list[Tensor]:
    shapes = (), (), _plan_shape(a.shape[2], b.shape[2], with_plans)
    return [a.new_empty((*index.shape[:2], *shape), dtype=torch.float64) for shape in shapes]


_plan = host_operator(
    "entropic_plan",
    "Tensor a, Tensor b, Tensor index, float order, float ground, float blur, bool with_plans",
    compute=_compute,
    describe=_describe,
)
