"""Differentiable numbers made from diagrams."""
