"""Well-known flows, as plain torch functions of one state."""

import torch
from torch import Tensor


def lorenz(
    t: Tensor,
    state: Tensor,
    sigma: Tensor | float = 10.0,
    rho: Tensor | float = 28.0,
    beta: Tensor | float = 8 / 3,
) -> Tensor:
    """Lorenz's convection model: x' = σ(y − x), y' = x(ρ − z) − y, z' = xy − βz.

    `state` and the result have shape `(3,)`. The defaults are chaotic.

    >>> lorenz(torch.tensor(0.0), torch.tensor([1.0, 2.0, 3.0]))
    tensor([10., 23., -6.])
    """
    x, y, z = state.unbind(-1)
    return torch.stack([sigma * (y - x), x * (rho - z) - y, x * y - beta * z], -1)


def rossler(
    t: Tensor,
    state: Tensor,
    a: Tensor | float = 0.2,
    b: Tensor | float = 0.2,
    c: Tensor | float = 5.7,
) -> Tensor:
    """Rössler's folded band: x' = −y − z, y' = x + ay, z' = b + z(x − c).

    `state` and the result have shape `(3,)`. The defaults are chaotic.

    >>> rossler(torch.tensor(0.0), torch.tensor([1.0, 2.0, 0.0]))
    tensor([-2.0000,  1.4000,  0.2000])
    """
    x, y, z = state.unbind(-1)
    return torch.stack([-y - z, x + a * y, b + z * (x - c)], -1)
