"""How steps are chosen, and how a trajectory can fail; the same on the compiled and torch paths."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from difftopo._runtime.jit import Array

# A component's error is measured against its own recent size, so that units do not matter. That
# size shrinks by at most this factor a step, which carries it across changes of sign.
FADING = 0.8
NEGLIGIBLE = 1e-290  # an error that is about to underflow
ROUNDING = 64  # units in the last place: this much of a number is taken to be noise
_FEWEST_STEPS = 32  # or a system at rest could step over a pulse of forcing


class SimulationError(RuntimeError):
    """A trajectory could not be followed to the end, or its gradient is not finite."""


class Outcome(IntEnum):
    """How the integration of one trajectory ended."""

    FINISHED = 0
    DIVERGED = 1
    OUT_OF_STEPS = 2


@dataclass(frozen=True)
class Stepping:
    """The options of `simulate` that govern the integration."""

    rtol: float
    atol: float
    step: float | None
    max_step: float | None
    max_steps: int
    raises: bool

    @property
    def method(self) -> str:
        """The key of the tableau."""
        return "adaptive" if self.step is None else "fixed"

    def longest_step(self, times: Array) -> float:
        span = abs(times[-1] - times[0])
        return min(span, self.max_step or span / _FEWEST_STEPS)

    def grid(self, times: Array) -> Array:
        """The ends of the fixed steps, among which are all the output times."""
        gaps = np.diff(times)
        counts = np.ceil(np.abs(gaps) / self.step - 1e-3).clip(min=1)  # times may be float32's
        if counts.sum() > self.max_steps:
            raise ValueError(
                f"step={self.step} would take {counts.sum():,.0f} steps, "
                f"more than max_steps={self.max_steps:,}"
            )
        repeats = counts.astype(np.int64)
        interval = np.repeat(np.arange(len(gaps)), repeats)
        within = np.arange(len(interval)) - (np.cumsum(repeats) - repeats)[interval]
        return np.append(times[interval] + within * (gaps / counts)[interval], times[-1])

    def failure(self, outcome: int, time: float, row: int, batch: tuple[int, ...]) -> Exception:
        """The error that describes a failed trajectory."""
        which = "the trajectory"
        if batch:
            index = np.unravel_index(row % np.prod(batch), batch)
            which += f" at batch index {tuple(map(int, index))}"
        if outcome == Outcome.OUT_OF_STEPS:
            return SimulationError(
                f"{which} needs more than its budget of max_steps={self.max_steps:,} steps, and "
                f"stopped at t = {time:.6g}: the system may be stiff, noisy or discontinuous there"
            )
        hint = "" if self.step is None else f", or step={self.step} is too long"
        return SimulationError(
            f"{which} failed at t = {time:.6g}: it blows up or f is not finite there{hint}"
        )
