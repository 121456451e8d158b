"""Search a box of parameters for the behaviour that an objective asks for."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from difftopo._runtime.arguments import TensorLike, as_floats, choice, integer, number
from difftopo.dynamics.problem import Field
from difftopo.dynamics.simulation import Simulator
from difftopo.dynamics.stepping import SimulationError
from difftopo.navigation.descent import descend
from difftopo.navigation.hybrid import HybridSearch
from difftopo.navigation.landscape import Box, Landscape
from difftopo.navigation.objectives import Objective
from difftopo.navigation.path import Path


def navigate(
    f: Field | Simulator,
    y0: TensorLike,
    t: TensorLike,
    objective: Objective,
    *,
    start: Mapping[str, float],
    bounds: Mapping[str, tuple[float, float]],
    params: Mapping[str, TensorLike] | None = None,
    budget: int = 160,
    method: Literal["hybrid", "gradient"] = "hybrid",
    step_length: float = 0.1,
    seed: int = 0,
    progress: bool = False,
) -> Path:
    """Move the parameters from `start`, in short steps, to where `objective` is lowest.

    Each trial simulates from `y0`. One that blows up is a bad point, not an error.

    Args:
        f: The right-hand side, as for `simulate`; or a `Simulator`, to set its options.
        y0: One initial state, `(d,)`.
        t: Output times, long enough for transients to die out.
        objective: From one trajectory `(len(t), d)` to the loss, such as `navigation.periodic()`.
        start: The first value of each parameter that may move.
        bounds: `(low, high)` for each of them.
        params: Other arguments of `f`, which stay fixed.
        budget: The number of simulations, with or without a gradient.
        method: `"hybrid"` follows a smoothed slope while the motion is chaotic, and the exact
            gradient once it is regular. `"gradient"` is Adam on exact gradients throughout.
        step_length: The longest step, with each parameter's range counted as 1. Every trial lies
            within a step of an earlier one.
        seed: Of the random choices.
        progress: Show a progress bar.

    Example:
        >>> import difftopo as dt
        >>> rossler, y0, t = dt.systems.rossler, [1, 1, 1], torch.linspace(0, 200, 2000)
        >>> box = {"a": (0.05, 0.3), "c": (4, 14)}
        >>> goal = dt.navigation.periodic()
        >>> path = dt.navigate(rossler, y0, t, goal, start={"a": 0.2, "c": 5.7}, bounds=box)
        >>> abs(dt.lyapunov_exponent(rossler, y0, 5000, params=path.best).item()) < 0.001
        True
    """
    if not callable(objective):
        raise TypeError(f"objective must be a function of a trajectory, got {objective!r}")
    box = Box.checked(bounds)
    origin = box.to_unit(start)
    budget, seed = integer(budget, "budget", minimum=1), integer(seed, "seed", minimum=0)
    choice(method, "method", ("hybrid", "gradient"))
    step_length = min(number(step_length, "step_length", minimum=1e-5), len(origin) ** 0.5)
    run = _runner(f, y0, t, dict(params or {}), box)

    with _progress_bar(budget, shown=progress) as report:
        landscape = Landscape(run, objective, box, budget, report)
        if method == "gradient":
            route = descend(landscape, origin, step_length)
        else:
            route = HybridSearch(landscape, step_length, seed).run(origin)
    if not np.isfinite(landscape.losses).any():
        raise SimulationError(
            "no trial had a finite loss; simulate at start, and apply the objective, to see why"
        )

    trials, losses = box.from_unit(torch.tensor(landscape.points)), torch.tensor(landscape.losses)
    return Path(
        best={name: values[losses.argmin()].item() for name, values in trials.items()},
        best_loss=losses.min().item(),
        points={name: values[route] for name, values in trials.items()},
        losses=losses[route],
        trials=trials,
        trial_losses=losses,
        bounds=box.bounds,
    )


def _runner(
    f: Field | Simulator, y0: TensorLike, t: TensorLike, fixed: dict[str, TensorLike], box: Box
) -> Callable[[dict[str, Tensor]], Tensor]:
    """From a batch of the moving parameters to their trajectories, NaN where they fail."""
    simulator = copy.copy(f) if isinstance(f, Simulator) else Simulator(f)
    simulator.stepping = replace(simulator.stepping, raises=False)
    state, times = as_floats(y0, "y0").detach(), as_floats(t, "t").detach()
    if state.ndim != 1:
        raise ValueError(f"y0 must be one state of shape (d,), got {tuple(state.shape)}")
    if times.numel() < 2:
        raise ValueError("t must hold at least two times")
    for name, value in fixed.items():
        if name in box.bounds:
            raise ValueError(f"{name!r} is in both params and bounds; it is either fixed or free")
        if as_floats(value, f"params[{name!r}]").ndim != simulator.param_ndim.get(name, 0):
            raise ValueError(
                f"params[{name!r}] must be a single value; for a vector or matrix, pass "
                "Simulator(f, param_ndim=...) as f"
            )
    return lambda moving: simulator(state, times, params={**fixed, **moving})


@contextmanager
def _progress_bar(total: int, *, shown: bool) -> Iterator[Callable[[int, float], None]]:
    """Gives a function to call with each count of new simulations, and the best loss so far."""
    if not shown:
        yield lambda count, best: None
        return
    from tqdm.auto import tqdm

    with tqdm(total=total, desc="navigating", unit="sim") as bar:

        def report(count: int, best: float) -> None:
            bar.set_postfix_str(f"best loss {best:.3f}", refresh=False)
            bar.update(count)

        yield report
