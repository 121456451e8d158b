"""How good a forecast is: for how long it stays right, and whether it keeps to the attractor."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from difftopo._runtime.arguments import (
    Seed,
    TensorLike,
    broadcasts,
    choice,
    finite_number,
    integer,
    plain_seed,
    result_dtype,
    widened,
    without_autocast,
)
from difftopo._runtime.checks import require
from difftopo._runtime.operators import is_plain
from difftopo.assimilation.series import as_series
from difftopo.assimilation.wild import refuse_codes


class ForecastTime(NamedTuple):
    time: Tensor  # (...)
    censored: Tensor  # (...): the threshold was never crossed, so `time` is a lower bound


def forecast_time(
    forecast: TensorLike,
    truth: TensorLike,
    *,
    threshold: float = 0.05,
    step: float = 1.0,
    error: str = "pointwise",
) -> ForecastTime:
    """The time of the first sample whose relative squared error exceeds `threshold`.

    The first sample is at time `step`. A forecast that is NaN or infinite has failed there. The
    result has no gradient.

    Args:
        forecast: `(samples,)` or `(..., samples, channels)`.
        truth: Likewise, with NaN for gaps. The batch shapes broadcast.
        threshold: The largest error that is still right.
        step: The time between samples. Multiply it by the Lyapunov exponent for Lyapunov times.
        error: "pointwise" is |forecast - truth|² / |truth|² at each sample. "variance" divides by
            the variance of `truth` instead, which suits a series that passes near 0 or lies far
            from it. "cumulative" is teaspoon's: the sums of both squares so far, in the worst
            channel.

    Returns:
        `time` and `censored`, each `(...)`. If the threshold is never crossed, `time` is that of
        the last sample and `censored` is true.

    Examples:
        >>> forecast_time([1.0, 1.1, 2.0, 1.0], [1.0, 1.0, 1.0, 1.0], step=0.5)
        ForecastTime(time=tensor(1.5000, dtype=torch.float64), censored=tensor(False))
    """
    threshold, step = (
        finite_number(threshold, "threshold"),
        finite_number(step, "step", strict=True),
    )
    choice(error, "error", ("pointwise", "variance", "cumulative"))
    forecast, truth, dtype = _pair(forecast, truth, "forecast", "truth")
    if forecast.shape[-2] != truth.shape[-2]:
        raise ValueError(f"forecast has {forecast.shape[-2]} samples, but truth {truth.shape[-2]}")
    seen = ~truth.isnan()
    valid = require(
        {
            "truth contains infinite values; NaN marks a gap": ~truth.isinf().any(),
            "truth has a series that is all gaps": seen.flatten(-2).any(-1).all(),
        }
    )
    unit = truth.nan_to_num(0).abs().amax((-2, -1), keepdim=True)
    unit = unit.where(unit > 0, 1)
    misses, truth = ((forecast - truth) / unit).square().where(seen, 0), truth / unit
    if error == "variance":
        sizes = (truth - truth.nanmean(-2, keepdim=True)).square().nanmean(-2, keepdim=True)
    else:
        sizes = truth.square()
    sizes = sizes.where(seen, 0)
    if error == "cumulative":
        right = (misses.cumsum(-2) <= threshold * sizes.cumsum(-2)).all(-1)
    else:
        right = misses.sum(-1) <= threshold * sizes.sum(-1)
    lasted, samples = (
        (right & forecast.isfinite().all(-1) & valid).cumprod(-1).sum(-1),
        seen.shape[-2],
    )
    return ForecastTime((lasted + 1).clamp(max=samples).to(dtype) * step, lasted == samples)


def attractor_distance(
    run: TensorLike, reference: TensorLike, *, directions: int = 64, seed: Seed | None = 0
) -> Tensor:
    """How differently a long run and a reference are distributed, whatever their order in time.

    It is the sliced 1-Wasserstein distance between the two sets of samples, with each channel in
    standard deviations of `reference`: the mean gap between their quantiles, along random
    directions. No loss in this package trains on it. A run that is not finite scores inf. The
    result has no gradient.

    Args:
        run: `(samples,)` or `(..., samples, channels)`.
        reference: Likewise, of any length. The batch shapes broadcast to that of the result.
        directions: How many to project on.
        seed: Of the directions.

    Examples:
        >>> attractor_distance([0.5, 2.5], [-1.0, 1.0])
        tensor(1.5000, dtype=torch.float64)
    """
    count = integer(directions, "directions", minimum=1)
    generator = torch.Generator().manual_seed(plain_seed(seed))
    run, reference, dtype = _pair(run, reference, "run", "reference")
    valid = require({"reference contains NaN or infinite values": reference.isfinite().all()})
    scale, mean = torch.std_mean(reference, -2, correction=0, keepdim=True)
    axes = torch.randn(count, run.shape[-1], generator=generator, dtype=torch.float64, device="cpu")
    axes = (axes / axes.norm(dim=1, keepdim=True)).to(run)
    # Both quantile functions are constant between consecutive multiples of 1 / n and 1 / m.
    n, m = run.shape[-2], reference.shape[-2]
    cuts = torch.cat([m * torch.arange(n), n * torch.arange(m)]).sort().values.to(run.device)
    shares = cuts.diff(append=cuts.new_full((1,), n * m)).to(run.dtype) / (n * m)
    scale = scale.where(scale > 0, 1)
    with without_autocast(run.device):
        ours, theirs = (_sorted(axes @ ((x - mean) / scale).mT) for x in (run, reference))
    distance = ((ours[..., cuts // m] - theirs[..., cuts // n]).abs() * shares).sum(-1).mean(-1)
    return distance.where(distance.isfinite() & valid, math.inf).to(dtype)


def _sorted(values: Tensor) -> Tensor:
    """NumPy's sort is vectorised, and several times faster than torch's on the CPU."""
    if not is_plain(values):
        return values.sort().values
    values.numpy().sort()
    return values


def _pair(a: TensorLike, b: TensorLike, *names: str) -> tuple[Tensor, Tensor, torch.dtype]:
    first, second = as_series(a, names[0]).detach(), as_series(b, names[1]).detach()
    if (
        first.shape[-1] != second.shape[-1]
        or 0 in (first.shape[-2], second.shape[-2])
        or not broadcasts(first.shape[:-2], second.shape[:-2])
    ):
        raise ValueError(
            f"{names[0]} and {names[1]} must have samples, the same channels, and batch shapes "
            f"that broadcast; got {tuple(first.shape)} and {tuple(second.shape)}"
        )
    dtype = torch.promote_types(result_dtype(first), second.dtype)
    if is_plain(second):
        refuse_codes(widened(second).numpy(force=True), names[1])
    return widened(first.to(dtype)), widened(second.to(first.device, dtype)), dtype
