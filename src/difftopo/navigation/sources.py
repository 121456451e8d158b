"""What turns parameters into a trajectory: a simulator, a black box, or a table."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral

import numpy as np
import torch
from torch import Tensor

from difftopo._runtime.arguments import TensorLike, as_floats, check_finite, widened
from difftopo._runtime.jit import Array
from difftopo.dynamics.equations import Delayed, Stochastic
from difftopo.dynamics.lyapunov import lyapunov_exponent
from difftopo.dynamics.problem import Field
from difftopo.dynamics.simulation import Simulator
from difftopo.dynamics.stepping import SimulationError

# From the moving parameters, and the last state of the previous step, to states `(times, d)`.
Source = Callable[[dict[str, Tensor], Tensor | None], Tensor]

_LONG_RUN = 25  # spans of t


def failed(states: Tensor) -> bool:
    """Whether a trajectory has NaN, or is so near overflow that its distances would."""
    values = widened(states)
    return not (values.abs() < 1e-4 * torch.finfo(values.dtype).max).all()


def _farthest(states: Tensor, centre: Tensor) -> Tensor:
    """`(1, d)`: for each coordinate, its value farthest from `centre`."""
    return states.gather(0, (states - centre).abs().argmax(0, keepdim=True))


class Simulation:
    """A simulator with its initial state, times and fixed parameters. A failure gives NaN."""

    def __init__(
        self,
        f: Field | Simulator,
        y0: TensorLike,
        t: TensorLike,
        fixed: Mapping[str, TensorLike],
        *,
        continuation: bool,
        seed: int,
    ) -> None:
        given = f if isinstance(f, Simulator) else Simulator(f)
        if continuation and isinstance(given.equation, Delayed):
            raise ValueError("continuation needs a last state, but a delay equation has a history")
        self._simulator = given.with_options(on_failure="nan")
        if isinstance(given.equation, Stochastic) and not isinstance(given.equation.seed, Integral):
            # With the same noise in every trial, differences are due to the parameters.
            self._simulator = self._simulator.with_options(seed=seed)
        steps = 2 * _LONG_RUN * given.stepping.max_steps
        self._patient = self._simulator.with_options(max_steps=steps)
        self._y0, self._t = as_floats(y0, "y0").detach(), as_floats(t, "t").detach()
        self._fixed, self.continuation = fixed, continuation
        self._extremes: Tensor | None = None
        if self._y0.ndim != 1:
            raise ValueError(f"y0 must be one state of shape (d,), got {tuple(self._y0.shape)}")
        if self._t.numel() < 2:
            raise ValueError("t must hold at least two times")
        for name, value in fixed.items():
            ndim = as_floats(value, f"params[{name!r}]").ndim
            if ndim != self._simulator.param_ndim.get(name, 0):
                raise ValueError(
                    f"params[{name!r}] must be a single value; for a vector or matrix, pass "
                    "Simulator(f, param_ndim=...) as f"
                )

    def __call__(self, moving: dict[str, Tensor], last: Tensor | None) -> Tensor:
        y0 = last if self.continuation and last is not None else self._y0
        return self._simulator(y0, self._t, params={**self._fixed, **moving})

    @property
    def long_duration(self) -> float:
        """How long the run is that checks an answer."""
        return _LONG_RUN * (self._t[-1] - self._t[0]).item()

    def on_first_scale(self, states: Tensor) -> Tensor:
        """Under continuation, begin a trial with the extremes of the first one.

        Otherwise motion that has all but died out would be its own scale, and pass for an orbit.
        """
        if not self.continuation or failed(states):
            return states
        if self._extremes is None:
            self._extremes = _farthest(states.detach(), states[-1].detach())
        return torch.cat([self._extremes, states[1:]])

    def late_states(self, moving: Mapping[str, float], y0: Tensor) -> Tensor:
        """Like a trial from `y0`, with every sample but the first put off by the long duration.

        The first holds each coordinate's farthest early value, as the scale to judge rest by.
        """
        times = self._t.double()
        # The stretch slides the samples along, in case they were in step with a cycle.
        stretch = 1 if self._simulator.stepping.kind == "discrete" else 1 + 2 / len(times)
        later = times[0] + self.long_duration + stretch * (times[1:] - times[0])
        states = self._patient(y0, torch.cat([times, later]), params={**self._fixed, **moving})
        early, late = self.on_first_scale(states[: len(times)]), states[len(times) :]
        return torch.cat([_farthest(early, late[-1]), late])

    @property
    def noisy(self) -> bool:
        return isinstance(self._simulator.equation, Stochastic)

    def check(self, bounds: Mapping[str, tuple[float, float]]) -> None:
        """Refuse at once a bound that the simulator would refuse, such as a delay of 0."""
        if isinstance(self._simulator.equation, Delayed):
            lows = {name: low for name, (low, _) in bounds.items()}
            self._simulator(self._y0, self._t[:1], params={**self._fixed, **lows})

    def exponent(self, moving: Mapping[str, float], y0: Tensor) -> float | None:
        """The largest Lyapunov exponent of the long run, if this kind of simulator has one."""
        params = {**self._fixed, **moving}
        try:
            found = lyapunov_exponent(self._patient, y0, self.long_duration, params=params)
        except (NotImplementedError, ValueError):
            return None
        return None if found.isnan() else found.item()


@dataclass(frozen=True)
class BlackBox:
    """Any function from plain numbers to a trajectory. A numerical error in it gives NaN."""

    measure: Callable[..., TensorLike]

    def __call__(self, moving: dict[str, Tensor], last: Tensor | None) -> Tensor:
        try:
            measured = self.measure(**{name: value.item() for name, value in moving.items()})
        except (ArithmeticError, SimulationError):
            return torch.full((1, 1), torch.nan)
        states = as_floats(measured, "the result of measure").detach()
        if states.ndim not in (1, 2):
            raise ValueError(f"measure must give (times,) or (times, d), got {tuple(states.shape)}")
        return states if states.ndim == 2 else states[:, None]


class Table:
    """Measurements that were taken beforehand, for `navigate_black_box`.

    A search tries only the table's own rows, so every point of its route has been measured.

    Args:
        parameters: For each name, its value in each row, `(rows,)`. They need not form a grid.
        measurements: `(rows, times)` or `(rows, times, d)`; NaN in a row that failed.

    Example:
        >>> table = Table({"gain": [1, 2]}, [[0, 1, 0], [0, 2, 0]])
        >>> table(gain=2)
        tensor([0., 2., 0.], dtype=torch.float64)
    """

    def __init__(self, parameters: Mapping[str, TensorLike], measurements: TensorLike) -> None:
        self.measurements = as_floats(measurements, "measurements").detach()
        shape = tuple(self.measurements.shape)
        if len(shape) not in (2, 3) or 0 in shape:
            raise ValueError(f"measurements must be (rows, times) or (rows, times, d), got {shape}")
        if not isinstance(parameters, Mapping) or not parameters:
            raise ValueError("parameters must map at least one name to its value in each row")
        self.parameters: dict[str, Array] = {}
        for name, values in parameters.items():
            label = f"parameters[{name!r}]"
            column = as_floats(values, label).detach().cpu().double().numpy()
            if column.shape != shape[:1]:
                raise ValueError(f"{label} must have shape {shape[:1]}, got {column.shape}")
            check_finite(column, label)
            self.parameters[name] = column

    @property
    def bounds(self) -> dict[str, tuple[float, float]]:
        """The range of each parameter."""
        return {name: (float(x.min()), float(x.max())) for name, x in self.parameters.items()}

    def __call__(self, **values: float) -> Tensor:
        """The measurement in the nearest row."""
        offsets = [(x - values[name]) / (np.ptp(x) or 1) for name, x in self.parameters.items()]
        return self.measurements[np.square(offsets).sum(0).argmin()]
