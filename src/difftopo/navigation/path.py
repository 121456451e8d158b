"""The result of a navigation."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from difftopo._runtime.jit import Array


@dataclass(frozen=True, eq=False)
class Path:
    """A route through parameter space, and all that was tried on the way.

    Attributes:
        best: The parameters with the lowest loss of all trials.
        best_loss: That loss.
        points: For each parameter, its values `(steps,)` along the route, from the start.
        losses: The loss at each point of the route.
        trials: For each parameter, its value `(simulations,)` in every simulation, in order.
        trial_losses: The loss of each trial; infinite if the simulation failed.
        bounds: The box that was searched.
    """

    best: dict[str, float]
    best_loss: float
    points: dict[str, Tensor]
    losses: Tensor
    trials: dict[str, Tensor]
    trial_losses: Tensor
    bounds: dict[str, tuple[float, float]]

    @property
    def simulations(self) -> int:
        """How many trajectories were simulated."""
        return len(self.trial_losses)

    def __repr__(self) -> str:
        best = ", ".join(f"{name}={value:.6g}" for name, value in self.best.items())
        return (
            f"Path(best: {best}; loss {self.losses[0]:.3g} -> {self.best_loss:.3g}; "
            f"{len(self.losses) - 1} steps, {self.simulations} simulations)"
        )


def shortest_route(points: Array, end: int, step_length: float) -> Array:
    """The indices of the shortest chain of steps from the first point to point `end`."""
    lengths, previous = np.full(len(points), np.inf), np.zeros(len(points), int)
    lengths[0], current, done = 0, 0, np.zeros(len(points), bool)
    while current != end:  # Dijkstra's algorithm
        done[current] = True
        steps = np.linalg.norm(points - points[current], axis=1)
        shorter = (steps <= step_length * (1 + 1e-9)) & (lengths[current] + steps < lengths - 1e-12)
        lengths[shorter], previous[shorter] = lengths[current] + steps[shorter], current
        current = int(np.where(done, np.inf, lengths).argmin())
    route = [end]
    while route[-1]:
        route.append(previous[route[-1]])
    return np.array(route[::-1])
