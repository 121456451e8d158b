"""Steer the parameters of a dynamical system towards a wanted behaviour."""

from difftopo.navigation.navigator import navigate
from difftopo.navigation.objectives import periodic
from difftopo.navigation.path import Path

__all__ = ["Path", "navigate", "periodic"]
