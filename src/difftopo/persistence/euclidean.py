"""A shortcut for the commonest gradient: of Euclidean edge lengths, once, eagerly, on the CPU.

Gathering the edges in torch costs as much as finding them, for small clouds and for those of many
dimensions. This does nothing on the way forward and one pass on the way back. Whatever needs more,
such as a second derivative, falls back on the gather.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from difftopo._runtime.jit import Array, kernel
from difftopo._runtime.operators import is_transformed


def has_shortcut(points: Tensor) -> bool:
    plain = type(points) is Tensor and points.is_cpu
    return plain and not is_transformed() and forward_ad._current_level < 0


class EuclideanValues(torch.autograd.Function):
    """`apply(points, values, cells, gather)`: the `values` of padded bars, linked to the points.

    `gather(points)` gives the same values by torch operations.
    """

    @staticmethod
    def forward(
        ctx: Any, points: Tensor, values: Tensor, cells: Tensor, gather: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.save_for_backward(points, values, cells)
        ctx.gather = gather
        return values.clone()

    @staticmethod
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor, None, None, None]:
        points, values, cells = ctx.saved_tensors
        again = torch.is_grad_enabled()
        if again or not has_shortcut(slopes) or torch._C._functorch.is_legacy_batchedtensor(slopes):
            with torch.enable_grad():
                gathered = ctx.gather(points)
            return (
                torch.autograd.grad(gathered, points, slopes, create_graph=again)[0],
                None,
                None,
                None,
            )
        arrays = (x.contiguous().numpy(force=True) for x in (points, values, cells, slopes))
        return torch.from_numpy(_pull(*arrays)), None, None, None


@kernel
def _pull(points: Array, values: Array, cells: Array, slopes: Array) -> Array:
    gradient = np.zeros(points.shape, points.dtype)
    for item in range(len(points)):
        for bar in range(values.shape[1]):
            for end in range(2):
                u, v = cells[item, bar, end, 0], cells[item, bar, end, 1]
                if v < 0:
                    continue
                a, b, to_a, to_b = (
                    points[item, u],
                    points[item, v],
                    gradient[item, u],
                    gradient[item, v],
                )
                length, slope = values[item, bar, end], slopes[item, bar, end]
                for axis in range(len(a)):
                    pull = (a[axis] - b[axis]) / length * slope
                    to_a[axis] += pull
                    to_b[axis] -= pull
    return gradient
