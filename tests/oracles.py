"""Independent answers, and ways to compare with them."""

import gudhi
import numpy as np
import torch

INF = np.inf
ROOT2 = np.sqrt(2)
SQUARE = torch.tensor([[0, 0], [1, 0], [1, 1], [0, 1]], dtype=torch.float64)
GRID = torch.cartesian_prod(*[torch.arange(6, dtype=torch.float64)] * 2)


def tree_bars(tree, max_dim):
    """The bars of a gudhi complex in each dimension, mod 2."""
    options = {"persistence_dim_max": True} if isinstance(tree, gudhi.SimplexTree) else {}
    tree.compute_persistence(homology_coeff_field=2, **options)
    return [tree.persistence_intervals_in_dimension(dim) for dim in range(max_dim + 1)]


def flag_bars(matrix, max_dim=1, threshold=INF):
    """gudhi's bars for a flag complex. The diagonal holds vertex values; inf is no edge."""
    limit = min(threshold, np.finfo(float).max)
    tree = gudhi.SimplexTree.create_from_array(np.asarray(matrix, float), max_filtration=limit)
    if len(matrix) > 40:
        tree.collapse_edges()
    tree.expansion(max_dim + 1)
    return tree_bars(tree, max_dim)


def assert_bars(diagram, expected, *, rtol=1e-12, noise=0.0):
    """The diagram has these bars in some order, once those no longer than `noise` are dropped."""

    def canonical(pairs):
        pairs = np.asarray(pairs, dtype=float).reshape(-1, 2)
        pairs = pairs[abs(pairs[:, 1] - pairs[:, 0]) > noise] if noise else pairs
        if rtol == 0:
            return pairs[np.lexsort(pairs.T)]
        # Rounding can reorder near-ties, so compare three projections that pin the pairs down.
        return np.sort(np.column_stack([pairs, pairs @ [1, np.pi]]), axis=0)

    np.testing.assert_allclose(
        canonical(diagram.numpy()), canonical(expected), rtol=rtol, atol=noise
    )


def assert_diagrams(diagrams, expected, **tolerances):
    for diagram, pairs in zip(diagrams, expected, strict=True):
        assert_bars(diagram, pairs, **tolerances)


def random_tensor(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
