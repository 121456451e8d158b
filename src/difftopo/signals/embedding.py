"""Rebuild a state space from one observed channel."""

import torch
from torch import Tensor

from difftopo._runtime.arguments import TensorLike, as_floats, integer
from difftopo._runtime.checks import require


def delay_embedding(x: TensorLike, dimension: int, delay: int = 1, *, stride: int = 1) -> Tensor:
    """The delay vectors (x[i], x[i + delay], ..., x[i + (dimension - 1) delay]).

    Args:
        x: `(..., samples)`, with time last.
        dimension: The length of each vector.
        delay: The samples between its coordinates.
        stride: The samples between one vector and the next.

    Returns:
        `(..., vectors, dimension)`: a new tensor, differentiable in `x`.

    Example:
        >>> delay_embedding([0, 1, 2, 3, 4, 5], dimension=3, delay=2)
        tensor([[0., 2., 4.],
                [1., 3., 5.]], dtype=torch.float64)
    """
    signal = as_floats(x, "x")
    dimension = integer(dimension, "dimension", minimum=1)
    delay, stride = integer(delay, "delay", minimum=1), integer(stride, "stride", minimum=1)
    span = (dimension - 1) * delay + 1
    if signal.ndim == 0 or signal.shape[-1] < span:
        raise ValueError(
            f"x has shape {tuple(signal.shape)}, but dimension {dimension} with delay {delay} "
            f"needs at least {span} samples along the last axis"
        )
    valid = require({"x contains NaN or infinite values": signal.isfinite().all()})
    starts = signal.shape[-1] - span + 1
    columns = [signal[..., k * delay : k * delay + starts : stride] for k in range(dimension)]
    return torch.stack(columns, -1) * valid
