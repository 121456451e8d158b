"""Ways to compare our answer with a peer's."""

from collections.abc import Callable
from typing import Any

import numpy as np


def within(tolerance: float) -> Callable[[Any, Any], None]:
    """A check that no two numbers differ by more than this."""
    return lambda ours, theirs: np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)


def same_partition(ours: Any, theirs: Any) -> None:
    """Two lists of labels that differ only in how they are numbered."""
    pairs = np.unique(np.stack([np.ravel(ours), np.ravel(theirs)]), axis=1)
    assert pairs.shape[1] == len(np.unique(ours)) == len(np.unique(theirs))
