"""Iterate a map along a grid of times, and differentiate that.

A stochastic equation is a map too, of the step and its Brownian increments, with which its `values`
begin. A plain map has no sources of noise.
"""

import math

import numpy as np

from difftopo._runtime.jit import Array, inlined, kernel, leaf
from difftopo._runtime.threads import stopped
from difftopo.dynamics.kernels.calls import Entry, accumulate, all_finite, apply, call, clear, copy
from difftopo.dynamics.kernels.noise import Noise, draw
from difftopo.dynamics.kernels.probes import orthonormalise, report, widen
from difftopo.dynamics.stepping import Outcome

_FINISHED, _DIVERGED = int(Outcome.FINISHED), int(Outcome.DIVERGED)


@kernel
def iterate(
    entry: Entry,
    stops: Array,
    noise: Noise,
    size: int,
    times: Array,
    start: Array,
    values: Array,
    direction: Array,
    states: Array,
    tape: Array,
    stop: Array,
) -> tuple[int, int]:
    """Give the outcome and the number of points reached; the arguments are as for `integrate`."""
    rows, pair = np.empty((4, len(start))), np.empty((2, 2 * size))
    return _iterate(
        entry, stops, noise, times, start, values, direction, states, tape, rows, pair, stop
    )


@leaf
def _iterate(
    entry: Entry,
    stops: Array,
    noise: Noise,
    times: Array,
    start: Array,
    values: Array,
    direction: Array,
    states: Array,
    tape: Array,
    rows: Array,
    pair: Array,
    stop: Array,
) -> tuple[int, int]:
    size = tape.shape[1] - 1
    state, new, units, growth = rows[0], rows[1], rows[2][:size], rows[3][: len(start) // size - 1]
    copy(start, state, len(start))
    copy(start[size:], units, min(size, len(start) - size))
    clear(growth)
    t, output = times[0], 0
    for point in range(len(stops) + 1):
        if point:
            _drive(noise, point - 1, stops[point - 1] - t, values)
            apply(entry, t, state, values, direction, new, pair)
            if not all_finite(new, size) or stopped(stop):
                return _DIVERGED, point
            copy(new, state, len(new))
            t = stops[point - 1]
        row = min(point, len(tape) - 1)
        tape[row, 0] = t
        for i in range(size):
            tape[row, 1 + i] = state[i]
        if len(growth):
            if output == 1:
                widen(units, state)
            orthonormalise(state, start, units, growth)
        if t == times[output]:
            copy(state, states[output], size)
            report(growth, states[output])
            output += 1
    return _FINISHED, len(stops) + 1


@kernel
def iterate_back(
    entry: Entry,
    noise: Noise,
    times: Array,
    tape: Array,
    values: Array,
    by_output: Array,
    gradient: Array,
    stop: Array,
) -> None:
    """The gradient with the noise held fixed; the arguments are as for `backpropagate`."""
    by_state = np.empty(by_output.shape[1])
    _iterate_back(entry, noise, times, tape, values, by_output, by_state, gradient, stop)


@leaf
def _iterate_back(
    entry: Entry,
    noise: Noise,
    times: Array,
    tape: Array,
    values: Array,
    by_output: Array,
    by_state: Array,
    gradient: Array,
    stop: Array,
) -> None:
    output = len(times) - 1
    while times[output] > tape[-1, 0]:
        output -= 1
    for point in range(len(tape) - 1, -1, -1):
        if tape[point, 0] == times[output]:
            accumulate(1.0, by_output[output], gradient)
            output -= 1
        if point == 0 or stopped(stop):
            return
        t = tape[point - 1, 0]
        _drive(noise, point - 1, tape[point, 0] - t, values)
        copy(gradient, by_state, len(by_state))
        call(entry.pullback, t, 0.0, tape[point - 1][1:], values, by_state, gradient)


@inlined
def _drive(noise: Noise, step: int, h: float, values: Array) -> None:
    if noise.sources:
        values[0] = h
        draw(noise, step, math.sqrt(h), values[1:])
