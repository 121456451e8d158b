"""Gradient descent with exact gradients throughout."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from difftopo._runtime.jit import Array
from difftopo.navigation.landscape import Landscape, Method

OptimiserClass = Callable[..., torch.optim.Optimizer]


def gradient_descent(optimiser: OptimiserClass = torch.optim.Adam, **options: Any) -> Method:
    """A `method` for `navigate`: any torch optimiser, on exact gradients clipped to norm 1.

    It suits regular motion; in chaos it wanders. Each parameter's range counts as 1, and a move
    that is longer than a step, or meets a forbidden region, is cut short or turned aside.

    Args:
        optimiser: Called as `optimiser([position], **options)`.
        options: `lr` is a fifth of the step length by default. It falls tenfold over the budget.

    Example:
        >>> import difftopo as dt
        >>> path = dt.navigate(
        ...     lambda t, y, k: -k * y, [1], [0, 1], lambda states: (states[-1] - 0.5) ** 2,
        ...     start={"k": 1}, bounds={"k": (0, 3)}, budget=30,
        ...     method=gradient_descent(torch.optim.SGD, lr=0.2),
        ... )
        >>> round(path.best["k"], 2)
        0.69
    """
    if not callable(optimiser):
        raise TypeError(f"optimiser must be a class such as torch.optim.SGD, got {optimiser!r}")
    return partial(_descend, optimiser, options)


@torch.inference_mode(False)
def _descend(
    make_optimiser: OptimiserClass,
    options: dict[str, Any],
    landscape: Landscape,
    start: Array,
    random: np.random.Generator,
) -> None:
    space, position, last_good = landscape.space, torch.tensor(start, requires_grad=True), start
    optimiser = make_optimiser([position], **{"lr": space.step_length / 5, **options})
    first_rate = optimiser.param_groups[0]["lr"]

    def evaluate() -> float:
        nonlocal last_good
        point = space.towards(last_good, np.nan_to_num(position.detach().numpy()))
        while (slope := landscape.slope(point)).loss == math.inf:
            if not landscape.has_result:  # a failed start has no slope to follow
                point = landscape.approach(random.random(len(start)))
            else:
                point = space.towards(last_good, (last_good + point) / 2)
        if slope.gradient is None:
            raise ValueError(
                "method is gradient descent, but the loss has no gradient; a black box, or an "
                "objective that leaves torch, needs 'hybrid', 'global' or 'local'"
            )
        last_good = point
        gradient = np.nan_to_num(slope.gradient).clip(-1e100, 1e100)  # chaos can make it overflow
        position.detach().copy_(torch.tensor(point))
        position.grad = torch.tensor(gradient / max(1.0, math.hypot(*gradient)))
        return slope.loss

    while True:
        optimiser.step(evaluate)
        spent = len(landscape.trials) / landscape.budget
        optimiser.param_groups[0]["lr"] = first_rate * 0.1**spent
