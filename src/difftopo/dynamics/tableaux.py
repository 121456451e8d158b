"""Runge–Kutta methods as tables of coefficients."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from difftopo._runtime.jit import Array


class Tableau(NamedTuple):
    """A method whose last stage is the new state, and so the next step's first.

    Attributes:
        nodes: Stage i is at time `t + h * nodes[i]`.
        weights: Its state is `y + h * weights[i] @ slopes`, plus `h * diagonal` times its own
            slope unless it is the first.
        error: `h * error @ slopes` estimates the error of the step.
        order: That estimate is proportional to this power of h.
        dense: The state at `t + θh` is `y + h * [θ, θ², θ³, θ⁴] @ dense @ slopes`.
    """

    nodes: Array
    weights: Array
    error: Array
    dense: Array
    order: int
    diagonal: float


def take_stages(
    tableau: Tableau, f: Callable[[Any, Any], Any], t: Any, h: Any, state: Any, slope: Any
) -> tuple[Any, list[Any]]:
    """The new state and all the slopes of an explicit step, in tensors or in graph nodes."""
    slopes = [slope]
    for node, weights in zip(tableau.nodes[1:].tolist(), tableau.weights[1:], strict=True):
        new = state + combine(weights, slopes) * h
        slopes.append(f(t + h * node, new))
    return new, slopes


def combine(weights: Array, slopes: Sequence[Any]) -> Any:
    """A weighted sum of slopes, without the terms whose weight is zero."""
    terms = [k * weight for weight, k in zip(weights.tolist(), slopes, strict=False) if weight]
    return sum(terms[1:], terms[0]) if terms else slopes[0] * 0


def _tableau(
    nodes: Sequence[float],
    rows: Sequence[Sequence[float]],
    order: int,
    error: Sequence[float] | Array | float = 0,
    quartic: Sequence[float] | float = 0,
    diagonal: float = 0.0,
) -> Tableau:
    """Dense output is the cubic through both ends and their slopes, plus θ²(1−θ)² `quartic`."""
    count = len(nodes)
    weights = np.array([[*row, *[0] * (count - len(row))] for row in ([], *rows)], float)
    first, last, step = np.eye(count)[0], np.eye(count)[-1], weights[-1]
    cubic = np.array([first, 3 * step - 2 * first - last, first + last - 2 * step, 0 * step])
    dense = cubic + np.outer([0, 1, -2, 1], quartic)
    return Tableau(np.array(nodes, float), weights, np.zeros(count) + error, dense, order, diagonal)


RK4 = _tableau(
    nodes=[0, 1 / 2, 1 / 2, 1, 1],
    rows=[[1 / 2], [0, 1 / 2], [0, 0, 1], [1 / 6, 1 / 3, 1 / 3, 1 / 6]],
    order=5,
)

# Dormand and Prince's pair of orders 5 and 4, with Shampine's interpolant of order 4.
DORMAND_PRINCE = _tableau(
    nodes=[0, 1 / 5, 3 / 10, 4 / 5, 8 / 9, 1, 1],
    rows=[
        [1 / 5],
        [3 / 40, 9 / 40],
        [44 / 45, -56 / 15, 32 / 9],
        [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729],
        [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656],
        [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84],
    ],
    order=5,
    error=[71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40],
    quartic=[
        -12715105075 / 11282082432,
        0,
        87487479700 / 32700410799,
        -10690763975 / 1880347072,
        701980252875 / 199316789632,
        -1453857185 / 822651844,
        69997945 / 29380423,
    ],
)

# Kennedy and Carpenter's ESDIRK of orders 4 and 3, from their pair ARK4(3)6L[2]SA. It is L-stable,
# and its stages are of order 2, which keeps stiff components accurate. It has no dense output.
_STIFF_STEP = [82889 / 524892, 0, 15625 / 83664, 69875 / 102672, -2260 / 8211]
_STIFF_EMBEDDED = [
    *(4586570599 / 29645900160, 0, 178811875 / 945068544),
    *(814220225 / 1159782912, -3700637 / 11593932, 61727 / 225920),
]
KENNEDY_CARPENTER = _tableau(
    nodes=[0, 1 / 2, 83 / 250, 31 / 50, 17 / 20, 1],
    rows=[
        [1 / 4],
        [8611 / 62500, -1743 / 31250],
        [5012029 / 34652500, -654441 / 2922500, 174375 / 388108],
        [
            *(15267082809 / 155376265600, -71443401 / 120774400),
            *(730878875 / 902184768, 2285395 / 8070912),
        ],
        _STIFF_STEP,
    ],
    order=4,
    error=np.subtract([*_STIFF_STEP, 1 / 4], _STIFF_EMBEDDED),
    diagonal=1 / 4,
)

TABLEAUX = {"fixed": RK4, "adaptive": DORMAND_PRINCE, "stiff": KENNEDY_CARPENTER}
