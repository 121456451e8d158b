"""The loss as a function on the unit cube, which keeps count of its simulations."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from difftopo._runtime.arguments import number
from difftopo._runtime.jit import Array
from difftopo.navigation.objectives import Objective

# From the second tenth of a run to the last, sensitivity to the parameters grows about sevenfold
# on a periodic orbit, whose phase drifts. In chaos it grows exponentially.
_REGULAR_GROWTH = 100


@dataclass(frozen=True)
class Box:
    """Named parameters and their bounds, mapped onto the unit cube."""

    bounds: dict[str, tuple[float, float]]

    @staticmethod
    def checked(bounds: Mapping[str, tuple[float, float]]) -> "Box":
        if not isinstance(bounds, Mapping) or not bounds:
            raise ValueError(f"bounds must map at least one name to (low, high), got {bounds!r}")
        ranges = {}
        for name, pair in bounds.items():
            label = f"bounds[{name!r}]"
            if np.shape(pair) != (2,):
                raise ValueError(f"{label} must be a pair (low, high), got {pair!r}")
            low, high = (number(end, label) for end in pair)
            if not 0 < high - low < math.inf:
                raise ValueError(f"{label} must be finite with low < high, got {pair!r}")
            ranges[name] = (low, high)
        return Box(ranges)

    def to_unit(self, start: Mapping[str, float]) -> Array:
        if not isinstance(start, Mapping) or set(start) != set(self.bounds):
            raise ValueError(
                f"start must give a value for each of {list(self.bounds)} and no other"
            )
        point = []
        for name, (low, high) in self.bounds.items():
            value = number(start[name], f"start[{name!r}]")
            if not low <= value <= high:
                raise ValueError(f"start[{name!r}] is {value}, outside its bounds {(low, high)}")
            point.append((value - low) / (high - low))
        return np.array(point)

    def from_unit(self, points: Tensor) -> dict[str, Tensor]:
        low, high = points.new_tensor(list(self.bounds.values())).T
        return dict(zip(self.bounds, low.lerp(high, points).unbind(-1), strict=True))


class Slope(NamedTuple):
    """The loss at a point and its exact gradient, which is of use only if the motion is regular."""

    loss: float
    gradient: Array
    regular: bool


class Landscape:
    """Simulates and scores points, within a budget. A failed simulation has infinite loss.

    Attributes:
        points: Every point simulated so far, `(trials, parameters)`.
        losses: Their losses.
    """

    def __init__(
        self,
        run: Callable[[dict[str, Tensor]], Tensor],
        objective: Objective,
        box: Box,
        budget: int,
        report: Callable[[int, float], None],
    ) -> None:
        self.box, self.budget = box, budget
        self.points, self.losses = np.empty((0, len(box.bounds))), np.empty(0)
        self._run, self._objective, self._report = run, objective, report

    @property
    def remaining(self) -> int:
        return self.budget - len(self.losses)

    @property
    def best(self) -> Array:
        return self.points[self.losses.argmin()]

    @torch.no_grad()
    def sample(self, points: Array) -> Array:
        """The loss at each point; infinite, and not simulated, once the budget is spent."""
        losses, affordable = np.full(len(points), math.inf), points[: self.remaining]
        if len(affordable):
            batch = self._run(self.box.from_unit(torch.tensor(affordable)))
            losses[: len(batch)] = [self._score(states).item() for states in batch]
            self._record(affordable, losses[: len(batch)])
        return losses

    @torch.inference_mode(False)
    @torch.enable_grad()
    def slope(self, point: Array) -> Slope:
        """Simulate one point, with gradients."""
        if not self.remaining:
            return Slope(math.inf, np.zeros_like(point), False)
        variable = torch.tensor(point[None], requires_grad=True)
        (states,) = self._run(self.box.from_unit(variable))
        loss = self._score(states)
        self._record(point[None], np.array([loss.item()]))
        if not (loss.requires_grad and states.requires_grad):
            return Slope(loss.item(), np.zeros_like(point), False)

        def gradient_of(value: Tensor) -> Array:
            found = torch.autograd.grad(value, variable, retain_graph=True, materialize_grads=True)
            return found[0][0].numpy()

        tenth = max(1, len(states) // 10)
        signs = torch.arange(states[:tenth].numel()).square().cos().view(tenth, -1).to(states)
        early, late = (
            np.abs(gradient_of((window * signs).sum())).max()
            for window in (states[tenth : 2 * tenth], states[-tenth:])
        )
        gradient = gradient_of(loss)
        regular = late / _REGULAR_GROWTH <= early and np.isfinite(gradient).all()
        return Slope(loss.item(), gradient, bool(regular))

    def _score(self, states: Tensor) -> Tensor:
        if not states.isfinite().all():
            return torch.tensor(math.inf)
        loss = torch.as_tensor(self._objective(states))
        if loss.numel() != 1:
            raise ValueError(
                f"objective must give one number for a trajectory of shape {tuple(states.shape)}, "
                f"got shape {tuple(loss.shape)}"
            )
        return loss.reshape(()) if loss.isfinite() else torch.tensor(math.inf)

    def _record(self, points: Array, losses: Array) -> None:
        self.points, self.losses = np.vstack([self.points, points]), np.append(self.losses, losses)
        self._report(len(losses), self.losses.min())
