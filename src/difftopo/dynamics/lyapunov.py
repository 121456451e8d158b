"""The largest Lyapunov exponent."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from difftopo._runtime.arguments import TensorLike, number
from difftopo._runtime.jit import Array
from difftopo.dynamics import compiled, fallback
from difftopo.dynamics.problem import Field, Problem, irregular, pose
from difftopo.dynamics.simulation import Backend, OnFailure, Simulator
from difftopo.dynamics.stepping import Stepping

_SAMPLES = 1000


@torch.no_grad()
def lyapunov_exponent(
    f: Field,
    y0: TensorLike,
    duration: float,
    *,
    params: Mapping[str, TensorLike] | None = None,
    param_ndim: Mapping[str, int] | None = None,
    transient: float | None = None,
    rtol: float = 1e-7,
    max_steps: int = 10_000_000,
    on_failure: OnFailure = "raise",
    backend: Backend = "auto",
) -> Tensor:
    """The mean rate at which nearby trajectories separate, per unit of time.

    It is positive in chaos, zero on a periodic or quasi-periodic orbit of an autonomous system,
    and negative at a stable equilibrium. A tangent vector v is carried along the trajectory, and
    the result is the least-squares slope of log |v| against time. It has no gradient.

    Args:
        f: The right-hand side, as for `simulate`; so are the other options.
        y0: States at time 0, `(..., d)`.
        duration: How long to measure for. In chaos the error falls as its square root.
        transient: How long to run before measuring; by default a quarter of `duration`.

    Returns:
        One exponent for each trajectory, `(...)`.

    >>> from difftopo.dynamics.systems import lorenz
    >>> round(lyapunov_exponent(lorenz, [1.0, 1.0, 1.0], 2000).item(), 1)
    0.9
    """
    duration = number(duration, "duration", minimum=0, strict=True)
    transient = duration / 4 if transient is None else number(transient, "transient", minimum=0)
    if np.isinf(duration + transient):
        raise ValueError("duration and transient must be finite")
    simulator = Simulator(
        f,
        param_ndim=param_ndim,
        rtol=rtol,
        max_steps=max_steps,
        on_failure=on_failure,
        backend=backend,
    )
    measured = np.linspace(transient, transient + duration, _SAMPLES)
    problem = pose(f, y0, np.union1d([0], measured), params, simulator.param_ndim)
    growth = np.empty((0, _SAMPLES))
    if len(problem.y0):
        program, recording = simulator.prepare(problem)
        if program is None:
            growth = _log_growth_in_torch(problem, simulator.stepping)
        else:
            growth = compiled.log_growth(program, recording.captured, problem, simulator.stepping)
    centred = measured - measured.mean()
    slopes = growth[:, -_SAMPLES:] @ centred / (centred @ centred)
    return torch.from_numpy(slopes).reshape(problem.batch).to(problem.y0.device, problem.dtype)


def _log_growth_in_torch(problem: Problem, stepping: Stepping) -> Array:
    """Follow a unit tangent by central differences, which work on any function at all."""
    f, size = problem.f, problem.y0.shape[1]
    epsilon = torch.finfo(problem.y0.dtype).eps

    def with_tangent(t: Tensor, state: Tensor, /, **params: Tensor) -> Tensor:
        y, direction, unit = state[:size], state[size:-2], state[-2]
        reach = epsilon ** (1 / 3) * y.abs().max().maximum(unit)
        ahead, behind = (f(t, y + side * reach * direction, **params) for side in (1, -1))
        change = (ahead - behind).reshape(size) / (2 * reach)
        rate = (direction @ change / (direction @ direction))[None]
        return torch.cat(
            [f(t, y, **params).reshape(size), change - rate * direction, 0 * rate, rate]
        )

    largest = problem.y0.abs().amax(1, keepdim=True)
    direction = problem.y0.new_tensor(irregular(size)).expand_as(problem.y0)
    columns = [
        problem.y0,
        direction,
        torch.where(largest > 0, largest, 1),
        torch.ones_like(largest),
    ]
    tangent_problem = replace(problem, f=with_tangent, y0=torch.cat(columns, dim=1))
    stepping = replace(stepping, rtol=max(stepping.rtol, 4 * epsilon ** (2 / 3)))
    return fallback.solve(tangent_problem, [], stepping)[..., -1].cpu().double().numpy()
