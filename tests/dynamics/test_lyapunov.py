import pytest
import torch

import difftopo as dt
from difftopo.dynamics.systems import lorenz, rossler


def test_published_values():
    # Sprott, Chaos and Time-Series Analysis: 0.9056 and 0.0714.
    assert dt.lyapunov_exponent(lorenz, [1, 1, 1], 4000).item() == pytest.approx(0.9056, abs=0.015)
    assert dt.lyapunov_exponent(rossler, [1, 1, 1], 2e4).item() == pytest.approx(0.0714, abs=0.004)


def test_a_limit_cycle_has_exponent_zero():
    exponents = dt.lyapunov_exponent(rossler, [1, 1, 1], 2000, params={"c": [2.5, 3.5]})
    assert exponents.tolist() == pytest.approx([0, 0], abs=1e-4)


@pytest.mark.parametrize("backend", ["compiled", "torch"])
@pytest.mark.parametrize("start", [0, 1e-20, 1e20])
def test_a_linear_system_gives_its_leading_eigenvalue(backend, start):
    def field(t, y, rate):
        return torch.stack([rate * y[0] + y[1], -4 * y[1]])

    options = {"params": {"rate": [-1, 0.5]}, "transient": 4, "backend": backend}
    exponents = dt.lyapunov_exponent(field, [start, start], 3, **options)
    assert exponents.tolist() == pytest.approx([-1, 0.5], abs=1e-4)


def test_a_stable_equilibrium_over_many_rescalings():
    exponent = dt.lyapunov_exponent(lorenz, [1, 1, 1], 2000, params={"rho": 0.5})
    assert exponent.item() == pytest.approx((-11 + 101**0.5) / 2, abs=1e-5)


def test_blow_up():
    with pytest.raises(dt.SimulationError):
        dt.lyapunov_exponent(lambda t, y: y * y - y, [2], 40)
    exponents = dt.lyapunov_exponent(lambda t, y: y * y - y, [[2], [0.5]], 40, on_failure="nan")
    assert exponents[0].isnan()
    assert exponents[1].item() == pytest.approx(-1, abs=1e-4)


def test_bad_duration():
    with pytest.raises(ValueError, match="duration"):
        dt.lyapunov_exponent(lorenz, [1, 1, 1], 0)
