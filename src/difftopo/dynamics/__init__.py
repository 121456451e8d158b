"""Dynamical systems: differentiable simulation, Lyapunov exponents and well-known flows."""

from difftopo.dynamics import systems
from difftopo.dynamics.lyapunov import lyapunov_exponent, lyapunov_spectrum
from difftopo.dynamics.simulation import FallbackWarning, Simulator, simulate
from difftopo.dynamics.stepping import SimulationError

__all__ = [
    "FallbackWarning",
    "SimulationError",
    "Simulator",
    "lyapunov_exponent",
    "lyapunov_spectrum",
    "simulate",
    "systems",
]
