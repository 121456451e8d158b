"""The Betti numbers of a flat mask, from its runs of foreground along the rows.

Join two runs if they touch. No three touch each other, so that graph has the mask's topology.
"""

import numpy as np
import torch

from difftopo._runtime.jit import Array, kernel
from difftopo._runtime.operators import host_operator
from difftopo._runtime.threads import map_chunks
from difftopo.persistence.structures.union_find import find_root


def _compute(masks: Array, corners: bool) -> list[Array]:
    """`(items, 2)` components and holes. With `corners`, pixels also touch diagonally."""
    counts, width = np.zeros((len(masks), 2), np.int64), masks.shape[2] + 2

    def job(start: int, end: int, stop: Array) -> None:
        padded = np.zeros((masks.shape[1], width), bool)
        pixels = padded.ravel()
        for item in range(start, end):
            if stop[0]:
                return
            padded[:, 1:-1] = masks[item]
            runs = np.flatnonzero(pixels[1:] != pixels[:-1]).reshape(-1, 2)
            counts[item] = _components_and_cycles(runs, width, corners)

    map_chunks(job, len(masks), seconds=2e-9 * masks.size + 1e-5 * len(masks))
    return [counts]


@kernel
def _components_and_cycles(runs: Array, width: int, corners: bool) -> tuple[int, int]:
    """Each run is a start and an end in the flattened mask."""
    parents, joins, cycles, first = np.arange(len(runs)), 0, 0, 0
    for run in range(len(runs)):
        start, end = runs[run, 0] - width - corners, runs[run, 1] - width + corners
        while runs[first, 1] <= start:
            first += 1
        above = first
        while above < run and runs[above, 0] < end:
            root = find_root(parents, above)
            cycles, joins = cycles + (root == run), joins + (root != run)
            parents[root], above = run, above + 1
    return len(runs) - joins, cycles


flat_betti_numbers = host_operator(
    "flat_betti_numbers",
    "Tensor masks, bool corners",
    compute=_compute,
    describe=lambda masks, corners: [masks.new_empty(masks.shape[0], 2, dtype=torch.int64)],
)
