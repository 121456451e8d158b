"""Fourier and matrix products, each written once for tensors and arrays alike.

Where no derivative is wanted on the CPU they run in scipy and NumPy. torch plans each FFT anew,
and has no product that uses symmetry; either can double the time.
"""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from difftopo._runtime.arguments import without_autocast
from difftopo._runtime.jit import Array
from difftopo._runtime.operators import is_plain
from difftopo.signals.series import windows

_CACHED = 2**16  # samples
_COMPLEX = {4: np.complex64, 8: np.complex128}
_MOST_HELD, _FEWEST_ROWS = 2**19, 4  # lagged products at a time


def quadrature(series: Tensor) -> Tensor:
    """The Hilbert transform, by two real FFTs, which is half the work of two complex ones."""
    if series.numel() == 0:  # which torch's FFT refuses
        return series
    fft, options, (values,) = fourier(series)
    return as_tensor(_quarter_turned(values, fft, options))


def plain_analytic(series: Tensor) -> Tensor | None:
    """`series` plus i times its `quadrature`; None unless it `is_plain` and its squares add up."""
    fft, options, (values,) = fourier(series)
    if fft is torch.fft or not np.vdot(values, values) < np.inf:
        return None
    found = np.empty(values.shape, _COMPLEX[values.itemsize])
    blocks = [(values, found)]
    if values.size > _CACHED:
        rows, parts = (x.reshape(-1, values.shape[-1]) for x in (values, found))
        step = max(1, _CACHED // rows.shape[1])
        blocks = [(rows[k : k + step], parts[k : k + step]) for k in range(0, len(rows), step)]
    for block, part in blocks:
        part.real, part.imag = block, _quarter_turned(block, fft, options)
    return torch.from_numpy(found)


def correlation_sums(first: Tensor, second: Tensor, least_lag: int, max_lag: int) -> Tensor:
    """sum(first[t] second[t + lag]) for each lag from `least_lag`, which is 0 or `-max_lag`."""
    if first.numel() == 0 or second.numel() == 0:
        return (first * second)[..., :1].repeat_interleave(max_lag - least_lag + 1, -1)
    size = smooth_size(first.shape[-1] + max_lag)  # padded, so that no lag asked for wraps round
    fft, options, values = fourier(first) if second is first else fourier(first, second)
    spectrum = fft.rfft(values[0], size, **options)
    other = spectrum if second is first else fft.rfft(values[1], size, **options)
    sums = fft.irfft(spectrum.conj() * other, size, **options)
    join = torch.cat if fft is torch.fft else np.concatenate
    return as_tensor(join([sums[..., size + least_lag :], sums[..., : max_lag + 1]], -1))


def lagged_products(series: Tensor, lag: int) -> Tensor:
    """sum(series[i, t] series[j, t + lag]) for all i and j; exactly symmetric at lag 0."""
    values: Any = series.numpy(force=True) if is_plain(series) else series
    with without_autocast(series.device):
        sums = values[..., : series.shape[-1] - lag] @ values[..., lag:].mT
    if lag == 0 and isinstance(sums, Tensor):
        return (sums + sums.mT) / 2
    return as_tensor(sums)


def upper_lagged_products(series: Tensor, max_lag: int) -> Iterator[Tensor]:
    """`lagged_products` at all lags from `-max_lag` on, a few rows at a time.

    Each is `(..., rows, columns, lags)`, with the columns from its first row on. The series are cut
    into short pieces, so that all lags take one matrix product for each of a few frequencies.
    """
    n, samples = series.shape[-2:]
    size = smooth_size(min(4 * max_lag + 1, samples) + 2 * max_lag)
    step = size - 2 * max_lag
    padded = pad(series, (max_lag, -samples % step + max_lag))
    pieces = windows(padded, size, step)
    wide, narrow = (
        torch.fft.rfft(x, size).movedim(-1, -3).contiguous()
        for x in (pieces, pieces[..., max_lag : max_lag + step])
    )
    rows = max(_FEWEST_ROWS, _MOST_HELD // (size * series.shape[:-1].numel()))
    for start in range(0, n, rows):
        spectra = narrow[..., start : start + rows, :].conj() @ wide[..., start:, :].mT
        yield torch.fft.irfft(spectra.movedim(-3, -1), size)[..., : 2 * max_lag + 1]


def _quarter_turned(values: Any, fft: ModuleType, options: dict[str, int]) -> Any:
    spectrum = fft.rfft(values, **options)
    spectrum *= -1j
    spectrum[..., 0] = 0
    if values.shape[-1] % 2 == 0:
        spectrum[..., -1] = 0
    return fft.irfft(spectrum, values.shape[-1], **options)


def fourier(*tensors: Tensor) -> tuple[ModuleType, dict[str, int], list[Any]]:
    """The FFT module to use for these tensors, its options, and the values to give it."""
    if not is_plain(*tensors):
        return torch.fft, {}, list(tensors)
    import scipy.fft

    return scipy.fft, {"workers": torch.get_num_threads()}, [x.numpy(force=True) for x in tensors]


def as_tensor(values: Tensor | Array) -> Tensor:
    """What came of the values that `fourier` gave."""
    return values if isinstance(values, Tensor) else torch.from_numpy(values)


def smooth_size(least: int) -> int:
    """A length with small factors only, a little above `least`."""
    odd_parts = (1, 3, 5, 9, 15, 25, 27, 45, 75, 125)
    return min(odd << (-(-least // odd) - 1).bit_length() for odd in odd_parts)
