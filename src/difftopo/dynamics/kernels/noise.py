"""Normal random numbers that are a function of a seed, a trajectory and a place in its sequence.

So threads share no state, and the backward pass draws the same numbers again, last first.
"""

import math
from typing import NamedTuple

import numpy as np

from difftopo._runtime.jit import Array, inlined, kernel, leaf

_LAYERS = 256
_TAIL = 3.6541528853610088  # where it must begin for that many layers to fill the curve


class Noise(NamedTuple):
    """The `sources` independent sequences of one row of a batch; `key` is a scrambled seed."""

    sources: int = 0
    key: int = 0
    row: int = 0

    def shifted(self, rows: int) -> "Noise":
        return Noise(self.sources, self.key, self.row + rows)


def _ziggurat() -> tuple[Array, Array]:
    """The widths and heights of layers of equal area under exp(−x²/2), from the bottom."""
    height = math.exp(-(_TAIL**2) / 2)
    area = _TAIL * height + math.sqrt(math.pi / 2) * math.erfc(_TAIL / math.sqrt(2))
    widths = [area / height, _TAIL]
    while len(widths) < _LAYERS:
        height += area / widths[-1]
        widths.append(math.sqrt(-2 * math.log(height)))
    edges = np.array([*widths, 0])
    return edges, np.exp(-(edges**2) / 2)


_WIDTHS, _HEIGHTS = _ziggurat()


@kernel
def shocks(noise: Noise, steps: int) -> Array:
    """All of a row's numbers, `(steps, sources)`."""
    drawn = np.empty((steps, noise.sources))
    for step in range(steps):
        draw(noise, step, 1.0, drawn[step])
    return drawn


@inlined
def draw(noise: Noise, step: int, scale: float, out: Array) -> None:
    """Write the numbers of one step, times `scale`, by Marsaglia and Tsang's ziggurat."""
    stream = _bits(np.uint64(noise.key), noise.row)
    for j in range(noise.sources):
        bits = _bits(stream, step * noise.sources + j)
        layer, x = _point(bits)
        out[j] = scale * (x if abs(x) < _WIDTHS[layer + 1] else _near_the_curve(bits))


@leaf
def _near_the_curve(bits: np.uint64) -> float:
    """Finish the one draw in seventy that does not land under the layer above its own."""
    while True:
        layer, x = _point(bits)
        if abs(x) < _WIDTHS[layer + 1]:
            return x
        while layer == 0:
            excess = -math.log(_uniform(_bits(bits, 1))) / _TAIL
            if excess * excess < -2 * math.log(_uniform(_bits(bits, 2))):
                return math.copysign(_TAIL + excess, x)
            bits = _bits(bits, 0)
        rise = _uniform(_bits(bits, 1)) * (_HEIGHTS[layer + 1] - _HEIGHTS[layer])
        if _HEIGHTS[layer] + rise < math.exp(-x * x / 2):
            return x
        bits = _bits(bits, 0)


@inlined
def _point(bits: np.uint64) -> tuple[int, float]:
    layer = int(np.int64(bits) & (_LAYERS - 1))
    return layer, (2 * _uniform(bits) - 1) * _WIDTHS[layer]


@inlined
def _uniform(bits: np.uint64) -> float:
    return (float(np.int64(bits >> np.uint64(12))) + 0.5) * 2.0**-52


@inlined
def _bits(seed: np.uint64, place: int) -> np.uint64:
    """An entry of the SplitMix64 sequence from this seed."""
    x = seed + np.uint64(place + 1) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
