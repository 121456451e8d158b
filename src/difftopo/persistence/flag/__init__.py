"""Kernels for the flag complex of a weighted graph: arrays in, bars out."""
