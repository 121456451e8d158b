"""The Hurst exponent: how long a series remembers."""

import math

import numpy as np
import torch
from torch import Tensor

from difftopo._runtime.arguments import TensorLike, integer, result_dtype, widened
from difftopo._runtime.operators import is_plain
from difftopo.signals.kernels.moments import fill_mean_ranges
from difftopo.signals.series import as_series, centred, finite, host_rows, in_blocks


def hurst_exponent(x: TensorLike, *, shortest: int = 8, corrected: bool = True) -> Tensor:
    """The slope of the log of the mean rescaled range against the log of the window's length.

    The rescaled range R/S of a window is the range of the running sum of its departures from its
    mean, over their standard deviation. Lengths double from `shortest` up to half the series, and
    windows do not overlap. Flat windows are left out; a constant series gives 0.5.

    Args:
        x: `(..., samples)`, a noise. For a path such as a price, pass its increments.
        shortest: The samples in the shortest window.
        corrected: Take the slope relative to that of Gaussian white noise in the same windows, by
            the formula of Anis and Lloyd, so that white noise gives 0.5. Without this it gives
            about 0.56 on 4,000 samples.

    Returns:
        `(...)`, differentiable in `x`: above 0.5 if the series persists, below if it alternates.

    Examples:
        >>> noise = torch.randn(8192, generator=torch.Generator().manual_seed(0))
        >>> hurst_exponent(torch.stack([noise, noise.cumsum(0)])).round(decimals=1)
        tensor([0.5000, 1.0000])
    """
    shortest = integer(shortest, "shortest", minimum=4)
    series = finite(as_series(x, samples=4 * shortest, purpose="a slope over two window lengths"))
    sizes = [shortest << k for k in range((series.shape[-1] // (2 * shortest)).bit_length())]
    expected = [white_range(size) if corrected else math.sqrt(size) for size in sizes]

    def exponents(block: Tensor) -> Tensor:
        values, _ = centred(widened(block))
        return 0.5 + _slope(_mean_ranges(values, sizes) / values.new_tensor(expected))

    return in_blocks(exponents, series).to(result_dtype(series))


def _mean_ranges(values: Tensor, sizes: list[int]) -> Tensor:
    """`(..., sizes)`: over the windows of each size that are not flat; 0 if all are."""
    least = torch.finfo(values.dtype).tiny ** 0.5  # sum of squares
    if not is_plain(values):
        return torch.stack([_mean_range(values, size, least) for size in sizes], -1)
    rows = host_rows(values)
    found = np.empty((len(rows), len(sizes)), rows.dtype)
    fill_mean_ranges(rows, np.array(sizes), least, found)
    return torch.from_numpy(found.reshape(*values.shape[:-1], len(sizes)))


def _mean_range(values: Tensor, size: int, least: float) -> Tensor:
    count = values.shape[-1] // size
    windows = values[..., : count * size].unflatten(-1, (count, size))
    windows = windows - windows[..., :1].detach()  # a flat window then gives exact zeros
    windows = windows - windows.mean(-1, keepdim=True)
    sums = windows.cumsum(-1)
    squares = windows.square().sum(-1)
    flat = squares < least
    ranges = (sums.amax(-1) - sums.amin(-1)) * (squares.masked_fill(flat, 1) / size).rsqrt()
    return ranges.masked_fill(flat, 0).sum(-1) / (~flat).sum(-1).clamp(min=1)


def _slope(ratios: Tensor) -> Tensor:
    """Of the logarithms of the positive ratios against those of lengths that double."""
    used = (ratios > 0).to(ratios.dtype)
    steps = torch.arange(ratios.shape[-1], dtype=ratios.dtype, device=ratios.device)
    middle = (steps * used).sum(-1, keepdim=True) / used.sum(-1, keepdim=True).clamp(min=1)
    steps = (steps - middle) * used
    return (steps * (ratios + (1 - used)).log2()).sum(-1) / steps.square().sum(-1).clamp(min=0.5)


def white_range(size: int) -> float:
    """The expected rescaled range of `size` independent Gaussian samples."""
    gammas = math.exp(math.lgamma((size - 1) / 2) - math.lgamma(size / 2)) / math.sqrt(math.pi)
    # The sum of √((size - k) / k) over k, by Euler and Maclaurin; off by 3e-4 at a size of 4.
    total = math.pi * size / 2 - 1.4603545 * (size**0.5) - 0.1039431 / size**0.5
    return gammas * (total - 0.0095 / size**1.5)
