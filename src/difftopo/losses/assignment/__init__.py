"""Kernels that find an optimal matching between the bars of two diagrams."""
