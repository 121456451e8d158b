"""Differentiable persistent homology and dynamical systems for PyTorch."""

from difftopo import plot, signals
from difftopo.diagram import Diagram
from difftopo.losses.penalties import box_penalty, lifetime_penalty
from difftopo.losses.summaries import max_persistence, persistent_entropy, total_persistence
from difftopo.persistence.landmarks import farthest_points
from difftopo.persistence.rips import rips

__all__ = [
    "Diagram",
    "box_penalty",
    "farthest_points",
    "lifetime_penalty",
    "max_persistence",
    "persistent_entropy",
    "plot",
    "rips",
    "signals",
    "total_persistence",
]
