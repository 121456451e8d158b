"""The rest of a polar form once its angles are known, for when no derivative is wanted."""

import math

import numpy as np

from difftopo._runtime.jit import Array, kernel


@kernel
def complete_polar(
    real: Array, imaginary: Array, units: Array, least: float, rate: float, polar: Array
) -> None:
    """Each row of `polar` has room for amplitudes, then the phases, then room for frequencies.

    The phases are those of the middle of `real` and `imaginary`. Below `least`, a square is 0.
    """
    kept = (polar.shape[1] + 1) // 3
    margin = (real.shape[1] - kept) // 2
    for item in range(len(polar)):
        x, y, unit = real[item, margin:], imaginary[item, margin:], units[item]
        amplitude, phase, frequency = polar[item], polar[item, kept:], polar[item, 2 * kept :]
        for t in range(kept):
            square = x[t] * x[t] + y[t] * y[t]
            amplitude[t] = 0 if square < least else math.sqrt(square) * unit
            phase[t] = 0 if square < least else phase[t]
        later = phase[1:]
        for t in range(kept - 1):
            turn = later[t] - phase[t]
            frequency[t] = (turn - np.rint(turn / math.tau) * math.tau) * rate
