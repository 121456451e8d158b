"""Integrate a batch with machine code on the host, and connect the result to autograd."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from difftopo._runtime.jit import Array
from difftopo._runtime.threads import map_chunks
from difftopo.dynamics.integrator import Control, Entry, backpropagate, integrate
from difftopo.dynamics.problem import Problem, irregular, transforms_active
from difftopo.dynamics.stepping import Outcome, SimulationError, Stepping
from difftopo.dynamics.tableaux import TABLEAUX, Tableau
from difftopo.dynamics.tracing.program import Program

_TYPICAL_STEPS = 1000
_UNINTERRUPTED = 0.1  # seconds that a solve may hold the calling thread, deaf to Ctrl-C


@dataclass
class _Job:
    """One batch; the largest gradient of each input; a tape of rows (t, y) for each trajectory."""

    program: Program
    times: Array
    stepping: Stepping
    batch: tuple[int, ...]
    limits: Array | float = math.inf
    tapes: Sequence[Array] = ()

    @property
    def method(self) -> tuple[Entry, Tableau]:
        entry = Entry(*(self.program.code.addresses.get(name, 0) for name in Entry._fields))
        return entry, TABLEAUX[self.stepping.method]

    @property
    def step_seconds(self) -> float:
        return 2e-7 + 1e-8 * self.program.operations


def solve(
    program: Program, captured: Sequence[Tensor], problem: Problem, stepping: Stepping
) -> Tensor:
    """The states `(rows, times, d)`, differentiable once."""
    inputs = _gather(problem, captured)
    job = _Job(program, problem.times, stepping, problem.batch, _limits(problem, captured))
    taped = inputs.requires_grad or transforms_active()
    return _Solve.apply(inputs, job, problem.y0.shape[1], taped)[0]


def log_growth(
    program: Program, captured: Sequence[Tensor], problem: Problem, stepping: Stepping
) -> Array:
    """The logarithm of the length of a tangent vector at each time, `(rows, times)`."""
    job = _Job(program, problem.times, stepping, problem.batch)
    inputs = _gather(problem, captured).numpy(force=True)
    return _run(job, inputs, problem.y0.shape[1], growth=True)[..., -1]


def _gather(problem: Problem, captured: Sequence[Tensor]) -> Tensor:
    """Each row's initial state, parameters and captured tensors, side by side."""
    rows, device = len(problem.y0), problem.y0.device
    columns = [problem.y0, *(value.reshape(rows, -1) for value in problem.params.values())]
    columns += [tensor.to(device).reshape(1, -1).expand(rows, -1) for tensor in captured]
    return torch.cat([column.cpu().double() for column in columns], dim=1)


def _limits(problem: Problem, captured: Sequence[Tensor]) -> Array:
    """For each column of `_gather`, the largest gradient it can hold, or NaN if it wants none."""
    rows = [problem.y0, *problem.params.values()]
    widths = [x.shape[1:].numel() for x in rows] + [x.numel() for x in captured]
    limits = [torch.finfo(x.dtype).max if x.requires_grad else np.nan for x in (*rows, *captured)]
    return np.repeat(limits, widths)


def _run(
    job: _Job, inputs: Array, size: int, *, taped: bool = False, growth: bool = False
) -> Array:
    """Integrate each row of `inputs`. Outputs past a failure are NaN, unless that raises."""
    stepping, count = job.stepping, len(inputs)
    starts, values = inputs[:, :size].copy(), job.program.with_constants(inputs[:, size:])
    probes, directions = _probe(starts, inputs[:, size:])
    if stepping.step is None:
        grid, starts = np.empty(0), np.ascontiguousarray(np.hstack([starts, probes]))
    else:
        grid = stepping.grid(job.times)
    if growth:
        directions[:] = 0
    states = np.empty((count, len(job.times), size + growth))
    tapes, outcomes = [np.empty(0)] * count, np.zeros(count, int)

    def attempt(max_steps: int, seconds: float) -> None:
        longest = stepping.longest_step(job.times)
        control = Control(grid, stepping.rtol, stepping.atol, longest, max_steps)
        system = (*job.method, control, job.times)

        def work(first: int, end: int, stop: Array) -> None:
            tape = np.empty((max(4 * _TYPICAL_STEPS, len(grid)) if taped else 1, 1 + size))
            for row in range(first, end):
                if stop[0]:
                    return
                own = (starts[row], values[row], directions[row], states[row])
                outcomes[row], points = integrate(*system, *own, tape, stop)
                if outcomes[row] == Outcome.OUT_OF_STEPS and max_steps < stepping.max_steps:
                    return
                if outcomes[row] != Outcome.FINISHED:
                    reached = tape[min(points, len(tape)) - 1, 0]
                    if stepping.raises:
                        raise stepping.failure(outcomes[row], reached, row, job.batch)
                    states[row, (job.times - reached) * (job.times[-1] - job.times[0]) > 0] = np.nan
                if taped and points > len(tape):
                    tape = np.empty((2 * points, 1 + size))
                    integrate(*system, *own, tape, stop)
                if taped:
                    tapes[row] = tape[:points].copy()

        map_chunks(work, count, seconds=seconds)

    # Starting a thread costs more than a short solve, but no one knows the number of steps in
    # advance. So try with few of them first.
    few = min(stepping.max_steps, int(_UNINTERRUPTED / (count * job.step_seconds)))
    if few >= _TYPICAL_STEPS:
        attempt(few, count * _TYPICAL_STEPS * job.step_seconds)
    if few < _TYPICAL_STEPS or (few < stepping.max_steps and Outcome.OUT_OF_STEPS in outcomes):
        attempt(stepping.max_steps, math.inf)
    job.tapes = tapes
    return states


def _probe(starts: Array, values: Array) -> tuple[Array, Array]:
    """A change of each state and value in proportion to its size; zeros borrow a size."""
    largest = np.abs(starts).max(axis=1, keepdims=True)
    probes = np.where(starts != 0, np.abs(starts), np.where(largest != 0, largest, 1))
    directions = np.where(values != 0, np.abs(values), np.maximum(largest, 1))
    return probes * irregular(starts.shape[1]), directions * irregular(values.shape[1])


class _Solve(torch.autograd.Function):
    """Also returns each row's place among the tapes, which `vmap` then carries along."""

    @staticmethod
    def forward(inputs: Tensor, job: _Job, size: int, taped: bool) -> tuple[Tensor, Tensor]:
        states = _run(job, inputs.numpy(force=True), size, taped=taped)
        return torch.from_numpy(states), torch.from_numpy(np.arange(len(states)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.job = inputs[1]
        ctx.save_for_backward(inputs[0], output[1])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        watched = torch.is_grad_enabled() or transforms_active()
        adjoint: Any = _Adjoint.apply if watched else _Adjoint.forward
        return adjoint(gradients[0], *ctx.saved_tensors, ctx.job), None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError("simulate has no forward-mode derivative; use reverse mode")

    @staticmethod
    def vmap(info: Any, axes: Any, inputs: Tensor, *options: Any) -> Any:
        outputs = _Solve.apply(_merged(inputs, axes[0], info.batch_size), *options)
        return tuple(x.unflatten(0, (info.batch_size, -1)) for x in outputs), (0, 0)


class _Adjoint(torch.autograd.Function):
    """The backward pass, as a function of its own so that differentiating it again can raise."""

    @staticmethod
    def forward(weights: Tensor, inputs: Tensor, places: Tensor, job: _Job) -> Tensor:
        by_output = weights.contiguous().numpy(force=True)
        values = job.program.with_constants(inputs.numpy(force=True)[:, by_output.shape[2] :])
        tapes = [job.tapes[place] for place in places.tolist()]
        gradients = np.zeros(inputs.shape)
        system = (*job.method, job.times)

        def work(first: int, end: int, stop: Array) -> None:
            for row in range(first, end):
                backpropagate(
                    *system, tapes[row], values[row], by_output[row], gradients[row], stop
                )

        map_chunks(work, len(tapes), seconds=sum(map(len, tapes)) * job.step_seconds)
        broken = ~(np.abs(gradients) <= job.limits) & ~np.isnan(job.limits)
        if job.stepping.raises and broken.any() and np.isfinite(by_output).all():
            raise SimulationError(
                "the gradient of the simulation is not finite: either f has an infinite slope on "
                "the trajectory, or chaos has made it overflow, and t should span less time"
            )
        return torch.from_numpy(gradients)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise NotImplementedError(
            "the compiled simulator has no second derivative; pass backend='torch' for one"
        )

    @staticmethod
    def vmap(info: Any, axes: Any, *arguments: Any) -> Any:
        *tensors, job = arguments
        merged = [_merged(x, axis, info.batch_size) for x, axis in zip(tensors, axes, strict=False)]
        return _Adjoint.apply(*merged, job).unflatten(0, (info.batch_size, -1)), 0


def _merged(tensor: Tensor, axis: int | None, count: int) -> Tensor:
    """Fold the axis of a `vmap` into the rows."""
    mapped = tensor.expand(count, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
    return mapped.flatten(0, 1)
