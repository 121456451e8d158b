import math

import numpy as np
import pytest
import torch

import difftopo as dt
from difftopo.dynamics.systems import lorenz, rossler

ROSSLER = (rossler, [-0.4, 0.6, 1], np.linspace(0, 200, 2500), {"a": (0.05, 0.3), "c": (4, 14)})
LORENZ = (lorenz, [1, 1, 1], np.linspace(0, 10, 1000), {"rho": (80, 300), "sigma": (4, 50)})


def to_half(**options):
    """y' = -k y, with y(1) = 1/2 as the goal: k = log 2."""
    defaults = {
        "f": lambda t, y, k: -k * y,
        "y0": [1],
        "t": [0, 1],
        "objective": lambda states: (states[-1] - 0.5) ** 2,
        "start": {"k": 1.5},
        "bounds": {"k": (0, 3)},
    }
    return dt.navigate(**{**defaults, **options})


def in_unit_cube(points, bounds):
    return torch.stack([(points[k] - low) / (high - low) for k, (low, high) in bounds.items()], -1)


@pytest.mark.parametrize(
    ("system", "start", "duration"),
    [
        (ROSSLER, {"a": 0.2, "c": 5.7}, 4000),
        (ROSSLER, {"a": 0.29, "c": 13}, 4000),
        (LORENZ, {"rho": 190, "sigma": 20}, 400),
        (LORENZ, {"rho": 110, "sigma": 28}, 400),
    ],
)
def test_from_chaos_to_a_periodic_orbit(system, start, duration):
    f, y0, t, bounds = system
    path = dt.navigate(f, y0, t, dt.navigation.periodic(), start=start, bounds=bounds)
    before, after = (dt.lyapunov_exponent(f, y0, duration, params=p) for p in (start, path.best))
    assert before * duration > 100
    assert abs(after * duration) < 2
    assert dt.simulate(f, y0, np.append(0, duration + t), params=path.best)[1:].std(0).max() > 1

    assert {name: values[0].item() for name, values in path.points.items()} == pytest.approx(start)
    assert {name: values[-1].item() for name, values in path.points.items()} == path.best
    assert in_unit_cube(path.points, bounds).diff(dim=0).norm(dim=1).max() < 0.1 + 1e-9
    states = dt.simulate(f, y0, t, params=path.best)
    assert dt.navigation.periodic()(states).item() == pytest.approx(path.best_loss)


@pytest.mark.parametrize("method", ["hybrid", "gradient"])
@pytest.mark.parametrize("budget", [1, 2, 7, 60])
def test_the_budget_the_box_and_the_step_length_hold(method, budget):
    f, y0, t, bounds = LORENZ
    scored = []

    def objective(states):
        scored.append(states.shape)
        return states[:, 2].mean()

    options = {"method": method, "budget": budget, "step_length": 0.05}
    path = dt.navigate(
        f, y0, t, objective, start={"rho": 80, "sigma": 20}, bounds=bounds, **options
    )
    assert scored == [(1000, 3)] * budget
    assert path.simulations == budget
    trials = in_unit_cube(path.trials, bounds)
    assert ((trials >= 0) & (trials <= 1)).all()
    for i in range(1, budget):
        assert (trials[:i] - trials[i]).norm(dim=1).min() < 0.05 + 1e-9


@pytest.mark.parametrize("method", ["hybrid", "gradient"])
def test_a_smooth_problem_is_solved_precisely(method):
    assert to_half(method=method).best["k"] == pytest.approx(math.log(2), abs=1e-3)


def test_eight_parameters():
    goal = {f"k{i}": 0.1 + 0.1 * i for i in range(8)}
    path = dt.navigate(
        lambda t, y, **inputs: torch.stack(list(inputs.values())) - y,
        [0] * 8,
        np.linspace(0, 20, 20),
        lambda states: (states[-1] - torch.tensor(list(goal.values()))).square().sum(),
        start=dict.fromkeys(goal, 1),
        bounds=dict.fromkeys(goal, (0, 1)),
    )
    assert path.best == pytest.approx(goal, abs=1e-3)


def test_exact_gradients_are_trusted_only_on_regular_motion():
    def second_trials(start):
        f, y0, t, bounds = ROSSLER
        loss = dt.navigation.periodic()
        options = {"start": start, "bounds": bounds, "budget": 20, "verify": False}
        paths = [dt.navigate(f, y0, t, loss, seed=seed, **options) for seed in (0, 1)]
        return {path.trials["a"][1].item() for path in paths}

    assert len(second_trials({"a": 0.1, "c": 5.2})) == 1  # down the gradient
    assert len(second_trials({"a": 0.2, "c": 5.7})) == 2  # at random


@pytest.mark.parametrize(("method", "start"), [("hybrid", 2.5), ("hybrid", 0), ("gradient", 0.7)])
def test_blow_up_is_a_bad_point(method, start):
    # y(1) = 1 / (1 - k), and the loss falls all the way to the blow-up at k = 1.
    path = to_half(
        f=lambda t, y, k: k * y * y,
        objective=lambda states: -states[-1].log(),
        start={"k": start},
        method=method,
    )
    assert path.trial_losses.isinf().any()
    assert 0.98 < path.best["k"] < 1 + 1e-6


@pytest.mark.parametrize("method", ["hybrid", "gradient"])
def test_nothing_finite_is_an_error(method):
    with pytest.raises(dt.SimulationError, match="no trial"):
        to_half(f=lambda t, y, k: (2 + k) * y * y, budget=20, method=method)


def test_an_objective_without_a_gradient():
    path = to_half(objective=lambda states: abs(states[-1].item() - 0.5))
    assert path.best["k"] == pytest.approx(math.log(2), abs=0.02)


def test_seeds_repeat_and_leave_no_trace():
    gain = torch.ones((), requires_grad=True)
    simulator = dt.Simulator(lambda t, y, k, b: -gain * k * y + b, step=0.1)
    state = torch.get_rng_state()

    def trials(seed):
        return to_half(f=simulator, params={"b": 0}, budget=40, seed=seed).trials["k"]

    first = trials(1)
    with torch.inference_mode():
        assert torch.equal(first, trials(1))
    assert not torch.equal(first, trials(2))
    assert gain.grad is None
    assert simulator.stepping.raises
    assert torch.equal(state, torch.get_rng_state())


def test_progress_bar(capsys):
    to_half(budget=5)
    assert capsys.readouterr().err == ""
    to_half(budget=5, progress=True)
    assert "5/5" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bounds": {}}, "bounds must map"),
        ({"bounds": {"k": (3, 0)}}, "low < high"),
        ({"bounds": {"k": (0, math.inf)}}, "finite"),
        ({"bounds": {"k": 3}}, "pair"),
        ({"start": {"k": 4}}, "outside its bounds"),
        ({"start": {"c": 1}}, "start must give"),
        ({"params": {"k": 1}}, "both params and bounds"),
        ({"params": {"b": [1, 2]}}, "single value"),
        ({"y0": [[1], [2]]}, "one state"),
        ({"t": [0]}, "two times"),
        ({"budget": 0}, "budget"),
        ({"method": "newton"}, "method"),
        ({"step_length": 0}, "step_length"),
        ({"objective": lambda states: states}, "one number"),
        ({"objective": dt.navigation.periodic}, "periodic"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        to_half(**change)
