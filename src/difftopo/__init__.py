"""Differentiable persistent homology and dynamical systems for PyTorch."""
