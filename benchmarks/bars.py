"""What the suites that compute diagrams share."""

from collections.abc import Callable

import numpy as np
import torch

import difftopo as dt
from benchmarks.harness import Call


def with_backward(filtration: Callable, array: np.ndarray) -> Call:
    """A call that takes the diagrams of `array`, and back-propagates a loss on all their bars."""
    leaf = torch.tensor(array, requires_grad=True)

    def call() -> tuple[dt.Diagram, ...]:
        leaf.grad = None
        diagrams = filtration(leaf)
        sum(map(dt.total_persistence, diagrams)).sum().backward()
        return diagrams

    return call


def same_bars(ours: tuple[dt.Diagram, ...], theirs: list[list[np.ndarray]]) -> None:
    """Compare sorted finite lifetimes, to the float32 precision in which some peers work."""
    for item, expected in enumerate(theirs):
        for diagram, pairs in zip(ours, expected, strict=True):
            found = diagram[item].finite().numpy()
            pairs = pairs[np.isfinite(pairs[:, 1])]
            size = max(len(found), len(pairs))
            a, b = (np.sort(np.pad(x[:, 1] - x[:, 0], (0, size - len(x)))) for x in (found, pairs))
            np.testing.assert_allclose(a, b, atol=1e-6 * found.max(initial=0))
