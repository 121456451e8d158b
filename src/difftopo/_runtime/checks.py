"""Checks on tensor values that also hold under `vmap` and `torch.compile`."""

import numpy as np
import torch
from torch import Tensor

from difftopo._runtime.jit import Array
from difftopo._runtime.operators import host_operator, is_plain


def require(conditions: dict[str, Tensor]) -> Tensor:
    """Raise `ValueError(message)` for the first of `{message: condition}` that is false anywhere.

    The conditions share one shape, and the result is all true in that shape. Build the answer
    from it, or a compiler will drop the check as dead code.
    """
    tensors = list(conditions.values())
    if is_plain(*tensors) and all(x.numpy().all() for x in tensors):
        return tensors[0]
    stacked = torch.stack(tensors)
    held = stacked.flatten(1).all(1) if stacked.ndim > 1 else stacked
    (passed,) = _require(held[None], "\n".join(conditions))
    return passed[0].expand(stacked.shape[1:])


def _raise_first(held: Array, messages: str) -> list[Array]:
    for k, message in enumerate(messages.split("\n")):
        if not held[:, k].all():
            raise ValueError(message)
    return [np.ones(len(held), bool)]


_require = host_operator(
    "require",
    "Tensor held, str messages",
    compute=_raise_first,
    describe=lambda held, messages: [held.new_empty(held.shape[0])],
)
