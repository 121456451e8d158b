"""Simplicial complexes that are listed in full."""
