"""Distances between diagrams: a kernel chooses the matching, and torch differentiates its cost."""
