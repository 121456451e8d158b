"""Excursions: how often a path falls and rises by ε, and whether that is the law of a diffusion."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from difftopo._runtime.arguments import TensorLike, as_floats, finite_number, result_dtype, widened
from difftopo._runtime.checks import require
from difftopo.losses.summaries import finite_lifetimes
from difftopo.persistence.level_sets import superlevel
from difftopo.signals.martingale import driving_steps
from difftopo.signals.series import as_series, centred, finite

# Sampling clips each end of a Brownian excursion by −ζ(½)/√(2π) typical steps, on average.
_CLIPPED = 2 * 0.5825971579390107
_SCALES, _FEWEST_SCALES = 16, 12
_WIDEST, _NARROWEST = 8, 4  # the largest ε, in typical steps, of a long series and of the shortest
_RAREST = 10  # the excursions that a diffusion is expected to make at the largest ε
_LAGS, _BLOCK = 4, 64

SLOPES, RATIOS, CORRELATION, EVENNESS = (-2.5, -1.5), (2 / 3, 1.5), 0.15, 0.7


class Excursions(NamedTuple):
    """The result of `excursion_test`.

    Attributes:
        diffusive: `(...)`: whether the series follows the law; false if undecided.
        decided: `(...)`: whether it is long enough to tell.
        slope: `(...)`: of ln N against ln ε, corrected for sampling. A diffusion has −2, and a
            series with too few excursions to fit has NaN.
        ratio: `(...)`: the geometric mean of `ratios`, weighted by the counts. A diffusion has 1.
        correlation: `(...)`: the strongest autocorrelation of the steps, at lags 1 to 4.
        scales: `(..., 16)`: each ε, in the units of the series.
        counts: `(..., 16)`: N(ε), once drift is taken out and the volatility evened.
        ratios: `(..., 16)`: K(ε), which is N(ε) over `expected`.
        expected: `(..., 16)`: the count of a sampled diffusion of the same quadratic variation.
        evenness: `(...)`: the root of the mean |product| of neighbouring steps over their mean
            square, in the median block of 64. A diffusion has √(2/π), about 0.8, and a path that
            moves by jumps has less.
    """

    diffusive: Tensor
    decided: Tensor
    slope: Tensor
    ratio: Tensor
    correlation: Tensor
    scales: Tensor
    counts: Tensor
    ratios: Tensor
    expected: Tensor
    evenness: Tensor

    @property
    def verdict(self) -> Any:
        """One of "diffusive", "not diffusive" and "undecided"; for a batch, nested lists."""
        words = np.array(["undecided", "not diffusive", "diffusive"])
        return words[(self.decided.long() + self.diffusive).numpy(force=True)].tolist()


def quadratic_variation(x: TensorLike) -> Tensor:
    """The sum of the squared steps of `(..., samples)`; `(...)`, differentiable.

    Examples:
        >>> quadratic_variation([0, 3, 1])
        tensor(13., dtype=torch.float64)
    """
    series = finite(as_series(x))
    return widened(series).diff().square().sum(-1).to(result_dtype(series))


def excursion_counts(x: TensorLike, scales: TensorLike, *, softness: float = 0) -> Tensor:
    """N(ε): how often the series falls by at least ε, and then rises by at least ε.

    That is the number of finite superlevel bars of length L ≥ ε, so one barcode serves every ε.
    The exact count has no gradient. The smooth one is the sum of sigmoid(ln(L / ε) / softness),
    and is differentiable in `x` and `scales`.

    Args:
        x: `(..., samples)`.
        scales: The positive ε: `(k,)`, or `(..., k)` for each series to have its own.
        softness: The width of each step, as a share of ε; 0 for the exact count.

    Returns:
        `(..., k)`, in the floating dtype of `x`.

    Examples:
        >>> excursion_counts([0, 3, 1, 4, 2, 2.5, -1, 5], [0.5, 1, 3, 6])
        tensor([3., 2., 1., 0.], dtype=torch.float64)
    """
    series, softness = finite(as_series(x)), finite_number(softness, "softness")
    sizes = as_floats(scales, "scales").to(widened(series))
    if sizes.ndim == 0 or sizes.shape[:-1] not in ((), series.shape[:-1]):
        raise ValueError(
            f"scales must have shape (k,), or the batch axes {tuple(series.shape[:-1])} of x and "
            f"then k, got {tuple(sizes.shape)}"
        )
    sizes = sizes * require({"scales must be positive and finite": sizes.isfinite() & (sizes > 0)})
    lifetimes = finite_lifetimes(superlevel(widened(series), 1)[0])
    if softness == 0:
        return _at_least(lifetimes, sizes).to(result_dtype(series))
    present = lifetimes > 0
    logs = lifetimes.where(present, 1).log().where(present, -math.inf) / softness
    counts = (logs[..., None, :] - sizes.log()[..., None] / softness).sigmoid().sum(-1)
    return counts.to(result_dtype(series))


def excursion_test(x: TensorLike, *, observation_noise: bool = False) -> Excursions:
    """Test whether a series is a sampled diffusion: a path dx = f dt + g dW.

    A diffusion of quadratic variation Q makes about Q / 2ε² excursions of size ε. The test counts
    them at 16 scales of up to 8 typical steps, and asks that the slope lie in [−2.5, −1.5], the
    ratio to the law in [2/3, 1.5], the correlation of the steps within ±0.15, and their evenness
    be at least 0.7. Beforehand it takes out any slow drift and evens out the volatility, which
    leaves a diffusion a diffusion.

    Neither the units nor the sampling interval matter. Fewer than 535 samples are undecided. "Not
    diffusive" does not mean deterministic: white noise and smooth random paths fail too.

    Args:
        x: `(..., samples)`, evenly spaced in time.
        observation_noise: Allow for white noise on top of the path, by filtering it out. Rough
            paths, such as fractional Brownian motion with H < ½, may then pass as well.

    Returns:
        The verdict and its evidence. Nothing has a gradient; see `excursion_counts`.

    Examples:
        >>> noise = torch.randn(2000, generator=torch.Generator().manual_seed(0))
        >>> excursion_test(torch.stack([noise.cumsum(0), noise])).verdict
        ['diffusive', 'not diffusive']
    """
    series = finite(as_series(x, samples=2, purpose="a step").detach())
    path, unit = centred(widened(series))
    steps = path.diff()
    typical = steps.square().mean(-1, keepdim=True).sqrt()
    steps = driving_steps(steps, observation_noise)

    count = steps.shape[-1]
    widest = min(_WIDEST, math.sqrt(count / (2 * _RAREST)) - _CLIPPED)
    scales = torch.logspace(0, 1, _SCALES, max(widest, _NARROWEST), dtype=torch.float64).to(steps)
    (bars,) = superlevel(pad(steps, (1, 0)).cumsum(-1), 1)
    counts = _at_least(finite_lifetimes(bars), scales)
    expected = (count / 2 / (scales + _CLIPPED).square()).expand_as(counts)
    slope, ratio = _fit((scales + _CLIPPED).log(), counts / expected, counts)
    correlation, evenness = _strongest_correlation(steps), _evenness(steps, path.diff() != 0)

    decided = torch.full_like(slope, widest >= _NARROWEST, dtype=torch.bool)
    diffusive = decided & (counts[..., _FEWEST_SCALES - 1] > 0) & (correlation.abs() <= CORRELATION)
    for value, (low, high) in ((slope, SLOPES), (ratio, RATIOS), (evenness, (EVENNESS, math.inf))):
        diffusive = diffusive & (low <= value) & (value <= high)
    scales, ratios = scales * typical * unit, counts / expected
    slope, ratio, correlation, scales, ratios, expected, evenness = (
        value.to(result_dtype(series))
        for value in (slope, ratio, correlation, scales, ratios, expected, evenness)
    )
    return Excursions(
        diffusive, decided, slope, ratio, correlation, scales, counts, ratios, expected, evenness
    )


def _at_least(lifetimes: Tensor, scales: Tensor) -> Tensor:
    """How many of `(..., bars)` reach each of `(..., k)`, without a table of bars by scales."""
    ordered, order = scales.detach().sort(descending=True)
    missed = torch.searchsorted(-ordered, -lifetimes.detach().contiguous())
    tally = missed.new_zeros(*missed.shape[:-1], scales.shape[-1] + 1)
    counts = tally.scatter_add(-1, missed, torch.ones_like(missed)).cumsum(-1)[..., :-1]
    return counts.gather(-1, order.argsort().expand_as(counts))


def _fit(logs: Tensor, ratios: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """The slope of ln N and the mean K. A count's logarithm has a variance of about 1 / N."""
    weights = counts.to(logs) / counts.sum(-1, keepdim=True).clamp(min=1)
    excess = ratios.to(logs).where(counts > 0, 1).log()
    offsets = logs - (weights * logs).sum(-1, keepdim=True)
    slope = (weights * offsets * excess).sum(-1) / (weights * offsets.square()).sum(-1) - 2
    ratio = (weights * excess).sum(-1).exp()
    return slope.where(counts[..., 1] > 0, math.nan), ratio.where(counts[..., 0] > 0, 0)


def _strongest_correlation(steps: Tensor) -> Tensor:
    """Noise on a smooth path can cancel the correlation at one lag, but not at several."""
    sums = [(steps[..., k:] * steps[..., :-k]).sum(-1) for k in range(1, _LAGS + 1)]
    correlations = torch.stack(sums, -1) / steps.shape[-1]
    return correlations.gather(-1, correlations.abs().argmax(-1, keepdim=True))[..., 0]


def _evenness(steps: Tensor, moved: Tensor) -> Tensor:
    """Jumps in every block lower the median; a few outliers do not.

    Neighbouring steps share their volatility, so its swings leave the ratio nearly as it is. A
    repeated sample, as when a market is shut, is no step.
    """

    def means(values: Tensor, counted: Tensor) -> Tensor:
        blocks = torch.stack([values * counted, counted]).unfold(-1, size, _BLOCK)
        return torch.div(*blocks.sum(-1))

    size = min(_BLOCK, steps.shape[-1])
    products = means((steps * steps.roll(1, -1)).abs(), moved & moved.roll(1, -1))
    return (products / means(steps.square(), moved)).sqrt().nan_to_num().median(-1).values
