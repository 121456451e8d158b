"""Five ways to read a delay from one series. Each gives 0 if it finds none up to `limit`.

The series are finite, not constant, and in float64.
"""

import math
from collections.abc import Callable, Iterator
from statistics import NormalDist, median_high

import numpy as np

from difftopo._runtime.jit import Array, kernel
from difftopo.persistence.cubical.pairs import NEVER
from difftopo.persistence.cubical.signals import signal_pairs
from difftopo.signals.kernels.information import quantiles, shared_information
from difftopo.signals.kernels.patterns import pattern_entropies

_MOST_LAGS = 1000  # a longer search skips lags, so that its cost stays linear in the samples
_MEDIAN_SIZE = NormalDist().inv_cdf(0.75)  # of Gaussian noise, in standard deviations


def by_autocorrelation(series: Array, limit: int, decay: int) -> int:
    """`decay` is the first lag at which the autocorrelation is below 1/e."""
    return decay


def by_mutual_information(series: Array, limit: int, decay: int) -> int:
    """The first local minimum, with Sturges's number of equally filled bins."""
    bins = round(math.log2(len(series)) + 1)
    symbols = quantiles(series[None], bins)[None]
    best, least = 0, math.inf
    for lag in _lags(limit):
        shared = shared_information(symbols, symbols, bins, lag, 0, False).item()
        if shared >= least:
            return best
        best, least = lag, shared
    return 0


def by_permutation_entropy(series: Array, limit: int, decay: int) -> int:
    """The first peak of the normalised entropy of order 3 that has risen through 0.9.

    The level falls in steps of 0.05 until there is one. A series whose entropy is never below 0.9
    looks like noise at every lag, and so needs a delay of only 1.
    """
    lags, curve = list(_lags(limit)), []
    for lag in lags:
        curve.append(pattern_entropies(series[None], 3, lag, 1, True)[0])
        if len(curve) > 2 and curve[-2] > max(0.9, curve[-1]) and min(curve[:-2]) < 0.9:
            return lags[len(curve) - 2]
    heights = np.array(curve)
    if heights.min() >= 0.9:
        return 1
    for level in np.arange(17, 0, -1) / 20:
        risen = np.minimum.accumulate(heights[:-1]) < level
        if (peaks := risen & (heights[:-1] > level) & (heights[1:] < heights[:-1])).any():
            return lags[peaks.argmax()]
    return 0


def by_sublevel_time(series: Array, limit: int, decay: int) -> int:
    """A quarter of the period between the troughs that outlive noise."""
    troughs, lifetimes = _bars(series, 1.0)
    if len(troughs) < 3:
        return 0
    cutoff = _cutoff_from_bars(lifetimes[np.isfinite(lifetimes)], len(series))
    # That takes the median bar for noise. Where most bars are signal, it is as tall as they are.
    smooth = cutoff > np.ptp(series) / 2 and len(series) > 6 * len(troughs)
    if smooth or (lifetimes > cutoff).sum() < 3:
        cutoff = _cutoff_from_roughness(series)
    if (lifetimes > cutoff).sum() < 3:
        return int(0 < decay <= 2)  # all is as fast as noise; or else there are too few cycles
    times = np.sort(_middles(series, troughs[lifetimes > cutoff], cutoff / 2))
    gaps = np.maximum(np.diff(times), 1)
    return max(1, round(1 / (4 * float(np.quantile(1 / gaps, 0.75)))))


def by_sublevel_frequency(series: Array, limit: int, decay: int) -> int:
    """Half the period of the highest frequency whose spectral peak stands out; 1 if none does."""
    magnitudes = np.abs(np.fft.rfft(series - series.mean()))
    peaks, lifetimes = _bars(magnitudes, -1.0)
    lifetimes = np.minimum(lifetimes, np.ptp(magnitudes))
    middle = np.median(lifetimes)
    scatter = np.median(abs(lifetimes - middle)) / _MEDIAN_SIZE
    # Among many peaks of noise some pass five deviations, but none their Rayleigh law's tail.
    floor = np.median(magnitudes) * math.sqrt(math.log2(100 * len(magnitudes)))
    noise = max(middle + 5 * scatter, floor) if len(peaks) > 2 else floor
    outstanding = peaks[lifetimes > max(noise, 1e-6 * magnitudes.max())]
    return round(len(series) / (2 * outstanding.max())) if outstanding.any() else 1


def by_consensus(series: Array, limit: int, decay: int) -> int:
    """The median of three methods that fail on different signals."""
    voters = (by_autocorrelation, by_mutual_information, by_sublevel_time)
    votes = [vote for voter in voters if 0 < (vote := voter(series, limit, decay)) <= limit]
    return median_high(votes) if len(votes) == 3 else votes[0] if votes else 0


METHODS: dict[str, Callable[[Array, int, int], int]] = {
    "consensus": by_consensus,
    "autocorrelation": by_autocorrelation,
    "mutual_information": by_mutual_information,
    "permutation_entropy": by_permutation_entropy,
    "sublevel_time": by_sublevel_time,
    "sublevel_frequency": by_sublevel_frequency,
}


def _lags(limit: int) -> Iterator[int]:
    """Up to one past `limit`, which shows whether a curve turns there."""
    step = math.ceil(limit / _MOST_LAGS)
    return iter(range(1, limit + step + 1, step))


def _bars(series: Array, sign: float) -> tuple[Array, Array]:
    """Where each component of the sublevel sets of `sign * series` is born, and its lifetime."""
    counts, pixels = signal_pairs(series[None], sign)
    births, deaths = pixels[: counts[0], :, 0].T
    return births, np.where(deaths == NEVER, np.inf, abs(series[deaths] - series[births]))


def _cutoff_from_bars(lifetimes: Array, samples: int) -> float:
    """Measure the noise by the median lifetime, allowing for the signal's slope, which hides some.

    The constants are those of teaspoon's `SLSP_tools.cutoff`.
    """
    middle = float(np.median(lifetimes))
    cutoff = _longest_noise_bar(0.680 * middle, samples)
    slope = 2 * lifetimes[lifetimes > cutoff].sum() / samples
    return cutoff * math.exp(0.844 * (slope / (middle + slope)) ** 0.809)


def _cutoff_from_roughness(series: Array) -> float:
    """Measure the noise by fourth differences, which hardly see a well sampled signal."""
    deviation = float(np.median(abs(np.diff(series, 4)))) / _MEDIAN_SIZE / math.sqrt(70)
    return _longest_noise_bar(deviation, len(series))


def _longest_noise_bar(deviation: float, samples: int) -> float:
    """The lifetime that Gaussian noise passes once in a thousand series."""
    return 2 * deviation * NormalDist().inv_cdf((1 - math.sqrt(0.001)) ** (1 / samples))


@kernel
def _middles(series: Array, troughs: Array, depth: float) -> Array:
    """The centre of the water in each trough filled to `depth`; noise moves its lowest sample."""
    middles = np.empty(len(troughs))
    for k, trough in enumerate(troughs):
        level, moment, mass = series[trough] + depth, 0.0, 0.0
        for step in (-1, 1):
            t = trough + (step > 0)
            while 0 <= t < len(series) and series[t] < level + depth:
                water = max(0.0, level - series[t])
                moment, mass, t = moment + water * (t - trough), mass + water, t + step
        middles[k] = trough + (moment / mass if mass > 0 else 0.0)
    return middles
