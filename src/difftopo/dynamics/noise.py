"""Random numbers that depend only on the seed and on a trajectory's place in its batch."""

from dataclasses import dataclass

import numpy as np

from difftopo._runtime.jit import Array

_STRIDE = 0x9E3779B97F4A7C15F39CC0605CEDC835  # the period over the golden ratio, as NumPy jumps


@dataclass(frozen=True)
class Noise:
    """`count` independent sources for each row, of which the first is row `offset` of a batch."""

    count: int = 0
    seed: int = 0
    offset: int = 0

    def shocks(self, row: int, steps: int) -> Array:
        """Standard normal numbers, `(steps, count)`."""
        if self.count == 0:
            return np.empty((steps, 0))
        bits = np.random.PCG64DXSM(self.seed).advance((self.offset + row) * _STRIDE)
        return np.random.Generator(bits).standard_normal((steps, self.count))
