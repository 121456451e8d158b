"""Losses that say how far a trajectory is from a wanted behaviour."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from difftopo._runtime.arguments import TensorLike, as_floats, integer, number, widened
from difftopo._runtime.checks import require
from difftopo.losses.summaries import max_persistence, persistent_entropy
from difftopo.persistence.landmarks import farthest_points
from difftopo.persistence.rips import rips

Objective = Callable[[Tensor], Tensor]

_FEWEST_SAMPLES = 12
_STILL = 1e-3  # motion this small, beside that of the whole trajectory, is a steady state
_CLOSED = 0.003  # gaps below this share of the orbit's radius count as closed
_GAP_SAMPLES = 48


def periodic(*, tail: float = 0.5, landmarks: int = 80) -> Objective:
    """A loss that is lowest on a simple closed orbit, and high in chaos and at rest.

    The tail of the trajectory is scaled to equal variance in each coordinate and radius 1, so units
    do not matter. Of the H1 Rips diagram of its farthest-point landmarks, let M be the longest
    lifetime and E the persistent entropy. The loss is

        E / 2 − M + 0.6 log(1 + gap / 0.003).

    The first two terms ask for one large loop. A narrow chaotic band and a slow spiral have that
    too; so the gap, from 0 to 1, measures how far the last third of the tail strays from the curve
    that the rest has drawn. A circle scores about −1.6, and a steady state about 3.5.

    Args:
        tail: The share of the samples, at the end, that is judged. It should cover at least three
            periods, with 15 or more samples in each.
        landmarks: How many points the diagram is taken from.

    Returns:
        A differentiable function from states `(..., times, d)`, with d ≥ 2, to losses `(...)`.

    Example:
        >>> angle = torch.linspace(0, 100, 1000)
        >>> circle = torch.stack([angle.cos(), angle.sin()], -1)
        >>> spiral = circle * torch.exp(-0.01 * angle)[:, None]
        >>> (periodic()(torch.stack([circle, spiral])) < 0).tolist()
        [True, False]
    """
    tail = number(tail, "tail", minimum=0, strict=True)
    if tail > 1:
        raise ValueError(f"tail must be at most 1, got {tail}")
    return _Periodic(tail, integer(landmarks, "landmarks", minimum=4))


@dataclass(frozen=True)
class _Periodic:
    tail: float
    landmarks: int

    def __call__(self, states: TensorLike) -> Tensor:
        given = as_floats(states, "states")
        if given.ndim < 2 or given.shape[-1] < 2:
            raise ValueError(
                f"states must have shape (..., times, d) with d >= 2, got {tuple(given.shape)}; "
                "signals.delay_embedding makes that of a single signal"
            )
        count = round(self.tail * given.shape[-2])
        if count < _FEWEST_SAMPLES:
            raise ValueError(
                f"the tail of states has {count} samples, and needs at least {_FEWEST_SAMPLES}; "
                "give more output times"
            )
        finite = require({"states contains NaN or infinite values": given.isfinite()})
        cloud = _standardised(widened(given).where(finite, 0), count)
        chosen = farthest_points(cloud, min(self.landmarks, count))
        _, loops = rips(cloud.take_along_dim(chosen[..., None], -2))
        shape = persistent_entropy(loops) / 2 - max_persistence(loops)
        return (shape + 0.6 * torch.log1p(_gap(cloud) / _CLOSED)).to(given.dtype)


def _standardised(states: Tensor, count: int) -> Tensor:
    """The last `count` states, of radius 1; but coordinates that have come to rest stay small."""
    size = states.detach().abs().amax(-2, keepdim=True)
    states = states / size.masked_fill(size == 0, 1)  # so that squares stay in range
    tail = states[..., -count:, :]
    rounding = 100 * torch.finfo(states.dtype).eps
    floor = _STILL**2 * states.var(-2, keepdim=True) + rounding**2
    cloud = (tail - tail.mean(-2, keepdim=True)) / (tail.var(-2, keepdim=True) + floor).sqrt()
    return cloud / cloud.var(-2, keepdim=True).sum(-1, keepdim=True).clamp(min=1).sqrt()


def _gap(cloud: Tensor) -> Tensor:
    """The distance of the last third from the earlier curve, as a share of that third's radius."""
    cut = 2 * cloud.shape[-2] // 3
    earlier, later = cloud[..., :cut, :], cloud[..., cut:, :]
    points = later[..., :: max(1, later.shape[-2] // _GAP_SAMPLES), :]
    nearest = torch.cdist(points.detach(), earlier.detach()).argmin(-1, keepdim=True)
    before, at, after = (
        earlier.take_along_dim(nearest.clamp(1, cut - 2) + shift, -2) for shift in (-1, 0, 1)
    )

    # Between samples the curve is a parabola; a chord would open gaps where sampling is coarse.
    velocity, bend = (after - before) / 2, (after + before) / 2 - at
    along = torch.zeros_like(at[..., :1])
    offset = points - at
    for _ in range(3):
        tangent = velocity + 2 * along * bend
        speed = tangent.square().sum(-1, keepdim=True) + 1e-12
        along = (along + (offset * tangent).sum(-1, keepdim=True) / speed).clamp(-1, 1)
        offset = points - at - along * (velocity + along * bend)

    distance = (offset.square().sum(-1).mean(-1) + _STILL**2).sqrt()
    radius = (later.var(-2).sum(-1) + 1e-12).sqrt()
    return distance / (distance + radius)
