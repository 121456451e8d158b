"""Spectra, level crossings and texture scores."""

import contextlib
import io
from collections.abc import Iterator

import antropy
import matplotlib
import numpy as np
from scipy import signal
from sklearn.decomposition import PCA
from teaspoon.SP.tsa_tools import ZeDA

from benchmarks.checks import within
from benchmarks.harness import Row
from difftopo import signals, texture

with matplotlib.rc_context():  # importing it turns on LaTeX
    from teaspoon.SP import texture_analysis

rng = np.random.default_rng(0)
RECORDINGS = {
    "10⁶ samples": rng.normal(size=10**6),
    "500 × 4,097": rng.normal(size=(500, 4097)),
    "2,000 samples": rng.normal(size=2000),
}


def rows() -> Iterator[Row]:
    yield from spectrum_rows()
    yield from crossing_rows()
    yield from texture_rows()


def quietly(function, *arguments):
    with contextlib.redirect_stdout(io.StringIO()):
        return function(*arguments)


def spectrum_rows() -> Iterator[Row]:
    sections = signal.butter(4, (13, 30), "bandpass", fs=200, output="sos")
    for name, x in RECORDINGS.items():
        yield Row(
            f"Welch spectrum, {name}",
            lambda x=x: signals.power_spectrum(x).density,
            {"scipy": lambda x=x: signal.welch(x)[1]},
            within(1e-9),
        )
        yield Row(  # the ends are padded differently
            f"power in a band over time, {name}",
            lambda x=x: signals.instantaneous_power(x, ["beta"], rate=200)[..., 0, 500:-500],
            {"scipy": lambda x=x: envelope_by_scipy(sections, x)[..., 500:-500]},
            within(0.02),
        )
    x = RECORDINGS["500 × 4,097"]
    yield Row(
        "spectral entropy, 500 × 4,097",
        lambda: signals.entropy(signals.power_spectrum(x).density, normalize=True),
        {"antropy": lambda: antropy.spectral_entropy(x, 1, "welch", normalize=True)},
        within(1e-9),
    )
    for shape in [(100, 18, 500), (1, 64, 100_000)]:
        x = rng.normal(size=shape) * np.linspace(1, 2, shape[1])[:, None]
        yield Row(
            f"principal component, {' × '.join(f'{n:,}' for n in shape)}",
            lambda x=x: signals.principal_component(x),
            {"scikit-learn": lambda x=x: [PCA(1).fit_transform(item.T)[:, 0] for item in x]},
            within(1e-6),
        )


def envelope_by_scipy(sections: np.ndarray, x: np.ndarray) -> np.ndarray:
    return np.abs(signal.hilbert(signal.sosfiltfilt(sections, x))) ** 2 / 2


def crossing_rows() -> Iterator[Row]:
    for samples, method in [(5000, "gaps"), (5000, "area"), (200_000, "area")]:
        x = np.cos(10 * np.pi * np.arange(samples) / samples) + 0.02 * rng.normal(size=samples)
        yield Row(
            f"level crossings by {method}, {samples:,} samples",
            lambda x=x, method=method: signals.level_crossings(x, method=method).times,
            {"teaspoon": lambda x=x: quietly(ZeDA, x, 0, len(x) - 1)[1]},
            within(1e-6 if method == "gaps" else samples / 500),
        )


def struck(pixels: int, side: int, noise: float) -> np.ndarray:
    offsets = np.linspace(0, side, pixels) - np.arange(0.5, side)[:, None]
    profile = np.exp(-((offsets / 0.2) ** 2) / 2).sum(0)
    heights = noise * rng.normal(size=(pixels, pixels)) - np.outer(profile, profile)
    return (heights - heights.min()) / np.ptp(heights)


def texture_rows() -> Iterator[Row]:
    for pixels, side in [(200, 4), (1000, 10)]:
        given = (struck(pixels, side, 0), struck(pixels, side, 0.01), side**2)
        yield Row(
            f"published depth, {pixels}²",
            lambda given=given: texture.published_depth(*given),
            {"teaspoon": lambda given=given: quietly(texture_analysis.feature_depth, *given)},
            within(0.006),
        )
    for pixels, side in [(200, 4), (400, 7)]:
        given = (struck(pixels, side, 0), struck(pixels, side, 0.01), side**2)
        yield Row(  # teaspoon rounds its levels to two digits
            f"published roundness, {pixels}²",
            lambda given=given: texture.published_roundness(*given, width=2.5),
            {"teaspoon": lambda x=given: quietly(texture_analysis.feature_roundness, *x, 2.5)},
            within(5e-4),
        )
    for side in (10, 30):
        centres = np.indices((side, side)).reshape(2, -1).T + 0.05 * rng.normal(size=(side**2, 2))
        yield Row(
            f"published pattern shape, {side**2} centres",
            lambda centres=centres: texture.published_pattern_shape(centres),
            {"teaspoon": lambda centres=centres: texture_analysis.lattice_shape(centres)},
            within(1e-5),
        )
