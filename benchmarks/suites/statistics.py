"""Windows, symbols, entropies and other statistics of series."""

from collections.abc import Iterator

import bottleneck
import neurokit2
import numpy as np
import ordpy
import pandas as pd
import pyinform
from gudhi.point_cloud.timedelay import TimeDelayEmbedding
from gudhi.sklearn import CubicalPersistence
from scipy import fft, integrate, ndimage, signal, stats
from sklearn.preprocessing import KBinsDiscretizer
from statsmodels.tsa.stattools import acf

from benchmarks.checks import same_partition, within
from benchmarks.harness import Row
from difftopo import signals

rng = np.random.default_rng(0)
LONG, MANY = rng.normal(size=10**6), rng.normal(size=(64, 10_000))
MEDIUM = LONG[:100_000]
close, equal = within(1e-9), np.testing.assert_array_equal


def rows() -> Iterator[Row]:
    yield from window_rows()
    yield from linear_rows()
    yield from symbol_rows()
    yield from ordinal_rows()
    yield from information_rows()


def window_rows() -> Iterator[Row]:
    yield Row(
        "windows of 256, 10⁶ samples",
        lambda: signals.windows(LONG, 256, 128),
        {"NumPy": lambda: np.lib.stride_tricks.sliding_window_view(LONG, 256)[::128]},
        equal,
    )
    yield Row(
        "delay embedding in 3-D, 10⁶ samples",
        lambda: signals.delay_embedding(LONG, 3, 10),
        {"gudhi": lambda: TimeDelayEmbedding(3, 10)(LONG)},
        equal,
    )
    for name, x in {"10⁶ samples": LONG, "64 × 10,000": MANY}.items():
        yield Row(
            f"moving average of 101, {name}",
            lambda x=x: signals.moving_average(x, 101),
            {
                "scipy": lambda x=x: ndimage.uniform_filter1d(x, 101)[..., 50:-50],
                "Bottleneck": lambda x=x: bottleneck.move_mean(x, 101)[..., 100:],
            },
            close,
        )
    path, scales = LONG.cumsum(), np.geomspace(1, 100, 16)

    def excursions_by_gudhi() -> np.ndarray:
        bars = CubicalPersistence(0).fit_transform([-path])[0]
        lifetimes = np.sort(bars[:, 1] - bars[:, 0])[:-1]
        return len(lifetimes) - lifetimes.searchsorted(scales)

    yield Row(
        "excursions at 16 scales, 10⁶ samples",
        lambda: signals.excursion_counts(path, scales),
        {"gudhi": excursions_by_gudhi},
        equal,
    )


def linear_rows() -> Iterator[Row]:
    for x, lag in ((MEDIUM, 1000), (LONG[:2000], 100)):
        yield Row(
            f"autocorrelation to lag {lag:,}, {len(x):,} samples",
            lambda x=x, lag=lag: signals.autocorrelation(x, lag),
            {"statsmodels": lambda x=x, lag=lag: acf(x, nlags=lag)},
            close,
        )
    yield Row(
        "strongest correlation to lag 50, 32 × 10,000",
        lambda: signals.strongest_correlation(MANY[:32], 50).correlation,
        {
            "scipy": lambda: strongest_by_scipy(MANY[:32], 50),
            "NumPy": lambda: strongest_by_numpy(MANY[:32], 50),
        },
        close,
    )
    bands = [(4, 8), (8, 13), (13, 30)]

    def bands_by_scipy() -> np.ndarray:
        density = signal.welch(MANY, 200, nperseg=400)[1]
        parts = [density[:, 2 * low : 2 * high + 1] for low, high in bands]
        return np.transpose([integrate.trapezoid(part, dx=0.5) for part in parts])

    yield Row(
        "power in 3 bands, 64 × 10,000",
        lambda: signals.band_power(MANY, bands, rate=200, segment=400),
        {"scipy": bands_by_scipy},
        close,
    )
    yield Row(
        "order parameter, 64 × 10,000",
        lambda: signals.order_parameter(MANY).coherence,
        {"scipy": lambda: 1 - stats.circvar(MANY, axis=0)},
        close,
    )
    x, sizes = LONG[: 2**14], 8 << np.arange(11)
    yield Row(
        "Hurst exponent, 16,384 samples",
        lambda: signals.hurst_exponent(x, corrected=False),
        {"NeuroKit2": lambda: neurokit2.fractal_hurst(x, sizes, corrected=False)[0]},
        within(0.01),  # its standard deviations divide by n - 1
    )


def strongest_by_scipy(x: np.ndarray, lag: int) -> np.ndarray:
    size = fft.next_fast_len(x.shape[1] + lag, real=True)
    spectra, found = fft.rfft(stats.zscore(x, axis=1), size), np.empty((len(x), len(x)))
    for i, spectrum in enumerate(spectra):
        sums = fft.irfft(spectrum.conj() * spectra[i:], size)[:, np.arange(-lag, lag + 1)]
        found[i, i:] = found[i:, i] = sums[np.arange(len(sums)), abs(sums).argmax(1)]
    return found / x.shape[1]


def strongest_by_numpy(x: np.ndarray, lag: int) -> np.ndarray:
    scores, samples = stats.zscore(x, axis=1), x.shape[1]
    later = np.stack([scores[:, : samples - k] @ scores[:, k:].T for k in range(lag + 1)])
    sums = np.concatenate([later, later.mT])
    return np.take_along_axis(sums, abs(sums).argmax(0)[None], 0)[0] / samples


def symbol_rows() -> Iterator[Row]:
    counts = rng.poisson(3, size=(1000, 720)).astype(float)
    yield Row(
        "entropy, 1,000 × 720 counts",
        lambda: signals.entropy(counts),
        {"scipy": lambda: stats.entropy(counts, axis=1)},
        close,
    )
    yield Row(
        "histogram entropy, 10⁶ samples",
        lambda: signals.histogram_entropy(LONG),
        {"scipy": lambda: stats.entropy(np.histogram(LONG, 16)[0])},
        close,
    )
    cutter = KBinsDiscretizer(8, encode="ordinal", subsample=None, quantile_method="linear")
    yield Row(
        "8 quantile symbols, 10⁶ samples",
        lambda: signals.quantile_symbols(LONG, 8),
        {
            "NumPy": lambda: np.quantile(LONG, np.arange(1, 8) / 8).searchsorted(LONG),
            "pandas": lambda: pd.qcut(LONG, 8, labels=False),
            "scikit-learn": lambda: cutter.fit_transform(LONG[:, None])[:, 0],
        },
        equal,
    )
    symbols = rng.integers(120, size=10**6)
    yield Row(
        "symbol counts, 10⁶ symbols",
        lambda: signals.symbol_counts(symbols, 120),
        {"NumPy": lambda: np.bincount(symbols, minlength=120)},
        equal,
    )


def ordinal_rows() -> Iterator[Row]:
    x = LONG[:20_000]
    yield Row(
        "ordinal patterns of order 4, 20,000 samples",
        lambda: signals.ordinal_patterns(x, 4),
        {"ordpy": lambda: ordpy.ordinal_sequence(x, 4)},
        lambda ours, theirs: same_partition(ours, theirs @ 4 ** np.arange(4)),
    )
    yield Row(
        "ordinal probabilities of order 4, 20,000 samples",
        lambda: signals.ordinal_probabilities(x, 4),
        {"ordpy": lambda: ordpy.ordinal_distribution(x, 4)[1]},
        lambda ours, theirs: close(np.sort(ours), np.sort(theirs)),
    )
    yield Row(
        "forbidden patterns of order 6, 2,000 samples",
        lambda: signals.forbidden_patterns(x[:2000], 6),
        {"ordpy": lambda: ordpy.missing_patterns(x[:2000], 6, return_missing=False)},
        lambda ours, theirs: close(ours.double().mean(), theirs),
    )


def information_rows() -> Iterator[Row]:
    """Both sides are given symbols, in pyinform's own type."""

    def in_bits(ours, theirs) -> None:
        close(ours / np.log(2), theirs)

    x, y = rng.integers(4, size=(2, 10**6), dtype=np.int32)
    yield Row(
        "mutual information, 10⁶ symbols",
        lambda: signals.mutual_information(x, y),
        {"pyinform": lambda: pyinform.mutual_info(x, y)},
        in_bits,
    )
    yield Row(
        "transfer entropy with memory 2, 10⁶ symbols",
        lambda: signals.transfer_entropy(x, y, memory=2),
        {"pyinform": lambda: pyinform.transfer_entropy(x, y, 2)},
        in_bits,
    )
    many = x[:80_000].reshape(16, 5000)
    yield Row(
        "transfer entropy matrix, 16 × 5,000 symbols",
        lambda: signals.transfer_entropy_matrix(many),
        {"pyinform": lambda: [[pyinform.transfer_entropy(a, b, 1) for b in many] for a in many]},
        in_bits,
    )
