"""Kernels and distances for weighted graphs."""
