"""Solve ordinary differential equations written in torch."""

import warnings
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from difftopo._runtime.arguments import TensorLike, choice, integer, number
from difftopo.dynamics import compiled, fallback
from difftopo.dynamics.problem import (
    Field,
    Problem,
    ordinary_torch,
    pose,
    transforms_active,
    without_autocast,
)
from difftopo.dynamics.stepping import Stepping
from difftopo.dynamics.tracing.graph import Untraceable
from difftopo.dynamics.tracing.program import Program, build, record
from difftopo.dynamics.tracing.recording import Recording

Backend = Literal["auto", "compiled", "torch"]
OnFailure = Literal["raise", "nan"]


class FallbackWarning(UserWarning):
    """A right-hand side could not be compiled, and runs in torch: correctly, but slowly."""


def simulate(
    f: Field,
    y0: TensorLike,
    t: TensorLike,
    *,
    params: Mapping[str, TensorLike] | None = None,
    param_ndim: Mapping[str, int] | None = None,
    rtol: float = 1e-8,
    atol: float = 0.0,
    step: float | None = None,
    max_step: float | None = None,
    max_steps: int = 1_000_000,
    on_failure: OnFailure = "raise",
    backend: Backend = "auto",
) -> Tensor:
    """Solve y' = f(t, y, **params) from y(t[0]) = y0, and give y at the times `t`.

    `f` is traced and compiled, and integrated in float64 by the Dormand–Prince method with error
    control. Gradients reach `y0`, `params`, and every tensor that `f` reads, such as a module's
    weights. They are the exact derivatives of the steps that were taken.

    Args:
        f: A function or module that takes a 0-D time and one state `(d,)`, and returns `(d,)`.
        y0: Initial states, `(..., d)`.
        t: Output times, strictly increasing or decreasing. They do not set the step.
        params: Keyword arguments for `f`. Their axes are batch axes, broadcast with those of `y0`.
        param_ndim: For vector and matrix parameters, how many trailing axes `f` receives.
        rtol: The error allowed in one step, relative to the recent size of each component.
        atol: A further absolute allowance. With none, the units of the state do not matter.
        step: Take fixed steps of the classical Runge–Kutta method, no longer than this, instead.
        max_step: The longest adaptive step; by default 1/32 of the whole span.
        max_steps: The budget of steps for one trajectory.
        on_failure: What a trajectory that blows up or exhausts its budget does: `"raise"` a
            `SimulationError`, or be `"nan"` from then on and leave the rest of the batch alone.
        backend: `"auto"` compiles `f` if it can, and otherwise warns and runs it in torch;
            `"compiled"` raises instead; `"torch"` does not try, and allows second derivatives.

    Returns:
        States `(..., len(t), d)`, with the dtype and device of `y0`.

    >>> rate = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)
    >>> states = simulate(lambda t, y, k: -k * y, [1.0], [0.0, 1.0], params={"k": rate})
    >>> states[-1].backward()
    >>> round(states[-1].item(), 6), round(rate.grad.item(), 6)
    (0.367879, -0.367879)
    """
    simulator = Simulator(
        f,
        param_ndim=param_ndim,
        rtol=rtol,
        atol=atol,
        step=step,
        max_step=max_step,
        max_steps=max_steps,
        on_failure=on_failure,
        backend=backend,
    )
    return simulator(y0, t, params=params)


class Simulator:
    """`simulate` for hot loops: it keeps its trace of `f` from one call to the next.

    The options are those of `simulate`. The trace cannot go stale: every call runs `f` once, picks
    up the tensors that it now reads, and traces again if it makes other torch calls than before.

    >>> decay = Simulator(lambda t, y, k: -k * y)
    >>> decay(torch.ones(1), [0.0, 1.0], params={"k": [1.0, 2.0]})[:, -1, 0]
    tensor([0.3679, 0.1353])
    """

    def __init__(
        self,
        f: Field,
        *,
        param_ndim: Mapping[str, int] | None = None,
        rtol: float = 1e-8,
        atol: float = 0.0,
        step: float | None = None,
        max_step: float | None = None,
        max_steps: int = 1_000_000,
        on_failure: OnFailure = "raise",
        backend: Backend = "auto",
    ) -> None:
        if not callable(f):
            raise TypeError(f"f must be a function or a module, got {type(f).__name__}")
        self.f = f
        self.param_ndim = {
            name: integer(ndim, f"param_ndim[{name!r}]", minimum=0)
            for name, ndim in (param_ndim or {}).items()
        }
        self.stepping = Stepping(
            rtol=number(rtol, "rtol", minimum=1e-15),
            atol=number(atol, "atol", minimum=0),
            step=_length(step, "step"),
            max_step=_length(max_step, "max_step"),
            max_steps=integer(max_steps, "max_steps", minimum=1),
            raises=choice(on_failure, "on_failure", ("raise", "nan")) == "raise",
        )
        if self.stepping.rtol >= 1:
            raise ValueError(f"rtol must be below 1, got {rtol}")
        self.backend = choice(backend, "backend", ("auto", "compiled", "torch"))
        self._trace: tuple[list[Any], Program | str] | None = None

    def __call__(
        self, y0: TensorLike, t: TensorLike, *, params: Mapping[str, TensorLike] | None = None
    ) -> Tensor:
        """The states `(..., len(t), d)`; the arguments are those of `simulate`."""
        if torch.compiler.is_compiling():  # as a decorator, this would import the compiler
            return torch.compiler.disable(self._simulate)(y0, t, params)
        return self._simulate(y0, t, params)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_trace": None}  # machine code belongs to one process

    def prepare(self, problem: Problem) -> tuple[Program | None, Recording]:
        """The code for `f` as it behaves now, if there is any, and the tensors that it reads."""
        with ordinary_torch(problem.y0.device):
            recording = record(problem.sample())
            if self.backend == "torch":
                return None, recording
            trace = self._trace
            if trace is None or trace[0] != recording.transcript:
                try:
                    program, recording = build(problem.sample(), self.stepping.method)
                    trace = (recording.transcript, program)
                except Untraceable as obstacle:
                    trace = (recording.transcript, str(obstacle))
                self._trace = trace
        if isinstance(trace[1], Program):
            return trace[1], recording
        reason = f"f cannot be compiled: it {trace[1]}"
        if self.backend == "compiled":
            raise ValueError(reason)
        advice = "It runs in torch, far more slowly; backend='torch' silences this."
        warnings.warn(f"{reason}. {advice}", FallbackWarning, stacklevel=5)
        return None, recording

    def _simulate(
        self, y0: TensorLike, t: TensorLike, params: Mapping[str, TensorLike] | None
    ) -> Tensor:
        problem = pose(self.f, y0, t, params, self.param_ndim)
        if len(problem.y0) == 0:
            states = problem.y0[:, None].expand(-1, len(problem.times), -1)
        else:
            program, recording = self.prepare(problem)
            with without_autocast(problem.y0.device):
                if program is None:
                    states = self._simulate_in_torch(problem, recording)
                else:
                    states = compiled.solve(program, recording.captured, problem, self.stepping)
        shaped = states.reshape(*problem.batch, *states.shape[1:])
        return shaped.to(problem.y0.device, problem.dtype)

    def _simulate_in_torch(self, problem: Problem, recording: Recording) -> Tensor:
        if transforms_active():
            raise NotImplementedError(
                "under torch.func transforms, simulate needs an f that it can compile; use "
                "batch axes and torch.autograd instead"
            )
        inputs = [problem.y0, *problem.params.values(), *recording.captured]
        if recording.leak and torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
            fallback.check_gradient(problem.sample(), recording.leak)
        return fallback.solve(problem, recording.captured, self.stepping)


def _length(value: float | None, name: str) -> float | None:
    return None if value is None else number(value, name, minimum=0, strict=True)
