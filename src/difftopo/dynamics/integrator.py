"""Runge–Kutta integration of compiled right-hand sides, and its discrete adjoint.

The kernels are compiled once, for all systems: they call a `Program`'s functions by address.

An adaptive solve carries a *probe* beside the state: a small change of the initial state and the
parameters, moved along by the linearised equations, with its error controlled like the state's.
The state alone is not enough. At an equilibrium, on an invariant subspace, or under forcing of
amplitude zero it allows steps that are far too long for its derivatives. The probe's rate of
growth is also the largest Lyapunov exponent.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from difftopo._runtime.jit import Array, inlined, kernel, leaf
from difftopo._runtime.threads import stopped
from difftopo.dynamics.stepping import FADING, NEGLIGIBLE, ROUNDING, Outcome
from difftopo.dynamics.tableaux import Tableau

_NOISE = ROUNDING * 2.0**-52
_PROBE_RANGE = 2.0**20  # the probe is rescaled when it has grown or shrunk by this much
_EXCUSED = 1.0  # the error ratio of a step that passes only because it cannot be shorter
_FINISHED, _DIVERGED, _OUT_OF_STEPS = map(int, Outcome)


class Control(NamedTuple):
    """Fixed steps along `grid`, or, if that is empty, adaptive ones."""

    grid: Array
    rtol: float
    atol: float
    longest: float
    max_steps: int


class Entry(NamedTuple):
    """The addresses of a program's functions; the last two are 0 if it has no whole steps."""

    field: int
    tangent: int
    pullback: int
    step: int
    step_back: int


class _System(NamedTuple):
    """What is needed to take a step, and room for its stages and their slopes."""

    entry: Entry
    tableau: Tableau
    values: Array
    extra: Array
    stages: Array
    slopes: Array


class _Progress(NamedTuple):
    """The working memory of a solve. Rows have an entry for each state and probe component."""

    point: Array  # the state and its slope
    step: Array  # the new state, its slope, its error, and dense output's four coefficients
    recent: Array  # the fading size against which errors are measured
    peak: Array
    spare: Array


@intrinsic
def _call(
    context: Any, address: Any, t: Any, h: Any, state: Any, values: Any, extra: Any, out: Any
) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        arrays = zip(signature.args[3:], arguments[3:], strict=True)
        passed = [*arguments[1:3]]
        passed += [context.make_array(kind)(context, builder, x).data for kind, x in arrays]
        kind = ir.FunctionType(ir.VoidType(), [x.type for x in passed])
        builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), passed)

    if any(array.layout != "C" for array in (state, values, extra, out)):
        return None  # a typing error: the code would read strided arrays wrongly
    return types.none(address, t, h, state, values, extra, out), generate


@kernel
def integrate(
    entry: Entry,
    tableau: Tableau,
    control: Control,
    times: Array,
    start: Array,
    values: Array,
    direction: Array,
    states: Array,
    tape: Array,
    stop: Array,
) -> tuple[int, int]:
    """Follow one trajectory; give the outcome and the number of points reached.

    `start` is the state, followed by the probe if the steps are adaptive; `direction` is the
    probe's change of `values`. Outputs go to `states`, which may have one more column for the
    logarithm of the probe's length. Each point (t, y) goes to `tape`; if that is too short, its
    last row holds the latest.
    """
    shape, rows = (len(tableau.nodes), len(start)), np.empty((14, len(start)))
    system = _System(entry, tableau, values, direction.copy(), np.empty(shape), np.empty(shape))
    progress = _Progress(rows[:2], rows[2:9], rows[9], rows[10], rows[11:])
    return _follow(system, progress, control, times, start, direction, states, tape, stop)


@leaf
def _follow(
    system: _System,
    progress: _Progress,
    control: Control,
    times: Array,
    start: Array,
    direction: Array,
    states: Array,
    tape: Array,
    stop: Array,
) -> tuple[int, int]:
    point, step, size = progress.point, progress.step, tape.shape[1] - 1
    units = start[size:]  # the probe's length is measured in units of its first value
    adaptive, t, end = len(control.grid) == 0, times[0], times[-1]
    function = system.entry.tangent if adaptive else system.entry.field
    sign, span = math.copysign(1, end - t), abs(end - t)
    length, growth, ratio, log_scale = 1e-3 * control.longest, 10.0, 0.0, 0.0
    points = output = 1

    for i in range(len(start)):
        point[0, i] = start[i]
        progress.recent[i] = progress.peak[i] = abs(start[i])
    _copy(start, states[0], size)
    states[0, size:] = math.log(_probe_length(start, units))
    _write_point(tape[0], t, start)
    _call(function, t, 0.0, point[0], system.values, system.extra, point[1])

    for _ in range(control.max_steps):
        if t == end or stopped(stop):
            break
        shortest = _NOISE * max(abs(t), 1e-6 * span)
        length = max(shortest, min(length, control.longest))
        after = sign * min(sign * t + length, sign * end) if adaptive else control.grid[points]
        h = after - t
        if system.entry.step:
            _call(system.entry.step, t, h, point, system.values, system.extra, step)
        else:
            _step_by_stages(system, function, t, h, point, step)

        if adaptive:
            ratio = _judge(system, progress, control, t, h, length == shortest)
            if ratio > 1 and length == shortest:
                return _DIVERGED, points
            length = abs(h) * min(growth, max(0.2, 0.9 * ratio**-0.2))
            growth = 1.0 if ratio > 1 else 10.0
            if ratio > 1:
                continue
        elif not _all_finite(step[0], size):
            return _DIVERGED, points

        while output < len(times) and sign * times[output] <= sign * after:
            theta = (times[output] - t) / h
            _interpolate(point, step, theta, states[output], size)
            if states.shape[1] > size:
                old, new = _probe_length(point[0], units), _probe_length(step[0], units)
                states[output, size] = log_scale + math.log(old) + theta * math.log(new / old)
            output += 1

        t = after
        for i in range(len(start)):
            point[0, i], point[1, i] = step[0, i], step[1, i]
            if progress.peak[i] > 0 or ratio != _EXCUSED:
                progress.recent[i] = max(abs(step[0, i]), FADING * progress.recent[i])
                progress.peak[i] = max(progress.peak[i], progress.recent[i])
        _write_point(tape[points if points < len(tape) else -1], t, step[0])
        points += 1

        if adaptive and points % 8 == 0:
            probe_length = _probe_length(point[0], units)
            if not 1 / _PROBE_RANGE < probe_length < _PROBE_RANGE:
                _rescale_probe(system, progress, units, direction, probe_length)
                log_scale += math.log(probe_length)
                _call(function, t, 0.0, point[0], system.values, system.extra, point[1])
    return (_FINISHED if t == end else _OUT_OF_STEPS), points


@leaf
def _step_by_stages(
    system: _System, function: int, t: float, h: float, point: Array, step: Array
) -> None:
    tableau, stages, slopes = system.tableau, system.stages, system.slopes
    _copy(point[1], slopes[0], len(point[1]))
    _take_stages(system, function, t, h, point[0])
    step[2:] = 0.0
    for i in range(step.shape[1]):
        step[0, i], step[1, i] = stages[-1, i], slopes[-1, i]
    for j in range(len(slopes)):
        _accumulate(h * tableau.error[j], slopes[j], step[2])
        for power in range(4):
            _accumulate(h * tableau.dense[power, j], slopes[j], step[3 + power])


@leaf
def _take_stages(system: _System, function: int, t: float, h: float, state: Array) -> None:
    """Fill in the stages after the first and their slopes, given the first slope."""
    tableau, stages, slopes = system.tableau, system.stages, system.slopes
    for stage in range(1, len(stages)):
        stages[stage] = 0.0
        for j in range(stage):
            _accumulate(h * tableau.weights[stage, j], slopes[j], stages[stage])
        _accumulate(1.0, state, stages[stage])
        time = t + h * tableau.nodes[stage]
        _call(function, time, 0.0, stages[stage], system.values, system.extra, slopes[stage])


@inlined
def _interpolate(point: Array, step: Array, theta: float, out: Array, size: int) -> None:
    for i in range(size):
        higher = step[4, i] + theta * (step[5, i] + theta * step[6, i])
        out[i] = step[0, i] if theta == 1 else point[0, i] + theta * (step[3, i] + theta * higher)


@inlined
def _judge(
    system: _System, progress: _Progress, control: Control, t: float, h: float, shortest: bool
) -> float:
    """The error of the step just taken, as a multiple of what is allowed."""
    new, errors, peak = progress.step[0], progress.step[2], progress.peak
    size = len(new) // 2
    if not (_all_finite(new, size) and _all_finite(errors, size)):
        return math.inf
    ratio = _error_ratio(errors, new, progress.recent, control)
    if ratio <= 1:
        return ratio
    if not shortest:
        _forgive_noise(system, progress, control.rtol, t, h)
        return _error_ratio(errors, new, progress.recent, control)
    # f jumps here, or the solution blows up. A jump is small beside all that has been seen so far,
    # unless it moves a component off zero; that has no size until it takes a step on its merits.
    for i in range(size):
        if peak[i] > 0 and abs(errors[i]) > control.atol + control.rtol * peak[i]:
            return math.inf
    return _EXCUSED


@inlined
def _error_ratio(errors: Array, new: Array, sizes: Array, control: Control) -> float:
    worst = 0.0
    for i in range(len(new)):
        allowed = control.rtol * max(sizes[i], abs(new[i])) + NEGLIGIBLE
        ratio = abs(errors[i]) / (allowed + control.atol if 2 * i < len(new) else allowed)
        worst = ratio if ratio > worst else worst  # a probe that has become NaN has no say
    return worst


@leaf
def _forgive_noise(system: _System, progress: _Progress, rtol: float, t: float, h: float) -> None:
    """Raise the sizes of components whose slope is mostly rounding error; no step would cure it.

    Over a change of a few ulps f is linear, so its second difference there is its noise.
    """
    state, slope, peak, spare = progress.point[0], progress.point[1], progress.peak, progress.spare
    reach = _NOISE * (1 + math.sin(t / h) / 2)  # varied, lest one unlucky reach find no noise
    for side in range(2):
        for i in range(len(state)):
            spare[2, i] = state[i] + (reach if side else -reach) * peak[i] / (1 + i % 3 / 3)
        _call(system.entry.tangent, t, 0.0, spare[2], system.values, system.extra, spare[side])
    size = len(state) // 2
    for first in (0, size):
        largest = 0.0
        for i in range(first, first + size):
            largest = max(largest, peak[i])
        for i in range(first, first + size):
            noise = abs(h * (spare[0, i] + spare[1, i] - 2 * slope[i]))
            if noise < _NOISE * largest:  # anything more is a jump in f
                progress.recent[i] = max(progress.recent[i], noise / rtol)


@leaf
def _probe_length(state: Array, units: Array) -> float:
    total = 0.0
    for i in range(len(units)):
        total += (state[len(units) + i] / units[i]) ** 2
    return math.sqrt(total)


@leaf
def _rescale_probe(
    system: _System, progress: _Progress, units: Array, direction: Array, length: float
) -> None:
    """Give the probe length 1, or start it afresh if it has none."""
    state, size, usable = progress.point[0], len(units), 0 < length < math.inf
    for i in range(size, 2 * size):
        state[i] = state[i] / length if usable else units[i - size]
        progress.recent[i] = progress.peak[i] = abs(state[i])
    for j in range(len(direction)):
        system.extra[j] = min(system.extra[j] / length, direction[j]) if usable else direction[j]


@kernel
def backpropagate(
    entry: Entry,
    tableau: Tableau,
    times: Array,
    tape: Array,
    values: Array,
    by_output: Array,
    gradient: Array,
    stop: Array,
) -> None:
    """Differentiate the taped steps, last first, holding their lengths fixed.

    `by_output` is the gradient by the outputs; those that were never reached are ignored. The
    gradient by the initial state and then by the values goes to `gradient`, which starts at zero.
    """
    size = tape.shape[1] - 1
    shape = (len(tableau.nodes), size)
    system = _System(entry, tableau, values, values, np.empty(shape), np.empty(shape))
    _retrace(system, times, tape, by_output, np.zeros((6, size)), gradient, stop)


@leaf
def _retrace(
    system: _System,
    times: Array,
    tape: Array,
    by_output: Array,
    by_step: Array,
    gradient: Array,
    stop: Array,
) -> None:
    """`by_step` is the gradient by the new state and by dense output's coefficients, θ⁰ to θ⁴."""
    size, sign, output = by_step.shape[1], math.copysign(1, times[-1] - times[0]), len(times) - 1
    while sign * times[output] > sign * tape[-1, 0]:
        output -= 1

    for point in range(len(tape) - 2, -1, -1):
        if stopped(stop):
            return
        t, h, state = tape[point, 0], tape[point + 1, 0] - tape[point, 0], tape[point][1:]
        for i in range(size):
            by_step[0, i] = gradient[i]
            by_step[1, i] = by_step[2, i] = by_step[3, i] = by_step[4, i] = by_step[5, i] = 0.0
        while sign * times[output] > sign * t:
            theta = (times[output] - t) / h
            for i in range(size):
                term = by_output[output, i]
                for power in range(5):
                    by_step[1 + power, i] += term
                    term *= theta
            output -= 1
        if system.entry.step_back:
            _call(system.entry.step_back, t, h, state, system.values, by_step, gradient)
        else:
            _step_back_by_stages(system, t, h, state, by_step, gradient)
    _accumulate(1.0, by_output[0], gradient)


@leaf
def _step_back_by_stages(
    system: _System, t: float, h: float, state: Array, by_step: Array, gradient: Array
) -> None:
    entry, tableau, stages, values = system.entry, system.tableau, system.stages, system.values
    _copy(state, stages[0], len(state))
    _call(entry.field, t, 0.0, state, values, values, system.slopes[0])
    _take_stages(system, entry.field, t, h, state)

    by_slope, by_state = system.slopes, by_step[1]
    by_slope[:] = 0.0
    for j in range(len(stages)):
        for power in range(4):
            _accumulate(h * tableau.dense[power, j], by_step[2 + power], by_slope[j])
    for stage in range(len(stages) - 1, -1, -1):
        time = t + h * tableau.nodes[stage]
        _call(entry.pullback, time, 0.0, stages[stage], values, by_slope[stage], gradient)
        by_stage = gradient[: len(state)]
        if stage == len(stages) - 1:
            _accumulate(1.0, by_step[0], by_stage)
        _accumulate(1.0, by_stage, by_state)
        for j in range(stage):
            _accumulate(h * tableau.weights[stage, j], by_stage, by_slope[j])
    _copy(by_state, gradient, len(state))


@leaf
def _accumulate(weight: float, term: Array, total: Array) -> None:
    if weight != 0:
        for i in range(len(term)):
            total[i] += weight * term[i]


@inlined
def _copy(source: Array, target: Array, count: int) -> None:
    for i in range(count):
        target[i] = source[i]


@inlined
def _write_point(row: Array, t: float, state: Array) -> None:
    row[0] = t
    _copy(state, row[1:], len(row) - 1)


@inlined
def _all_finite(numbers: Array, count: int) -> bool:
    finite = True
    for i in range(count):
        finite &= math.isfinite(numbers[i])
    return finite
