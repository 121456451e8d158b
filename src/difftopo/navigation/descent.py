"""Gradient descent with exact gradients throughout."""

import math

import numpy as np
import torch

from difftopo._runtime.jit import Array
from difftopo.navigation.landscape import Landscape


def descend(landscape: Landscape, start: Array, step_length: float) -> Array:
    """Spend the budget on Adam with clipped gradients, and give the trials that did not fail.

    The rate begins at a fifth of the longest step, and falls tenfold.
    """
    position = torch.tensor(start)
    optimiser = torch.optim.Adam([position], lr=step_length / 5)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.1 ** (1 / landscape.budget))
    last_good = position.clone()
    while landscape.remaining:
        loss, gradient, _ = landscape.slope(position.numpy().copy())
        if loss == math.inf:
            if len(landscape.losses) == 1:
                break
            position.lerp_(last_good, 0.5)
            continue
        last_good = position.clone()
        gradient = np.nan_to_num(gradient).clip(-1e100, 1e100)  # chaos can make it overflow
        position.grad = torch.tensor(gradient / max(1.0, math.hypot(*gradient)))
        optimiser.step()
        schedule.step()
        move = position.clamp(0, 1) - last_good
        shortening = step_length / max(step_length, move.norm().item())
        position.copy_((last_good + shortening * move).clamp(0, 1))
    return np.flatnonzero(np.isfinite(landscape.losses))
