"""Distances and diagram of a transition network, beside teaspoon."""

from collections.abc import Iterator

import numpy as np
from teaspoon.TDA.PHN import DistanceMatrix, PH_network

import difftopo as dt
from benchmarks.bars import same_bars
from benchmarks.harness import Row
from benchmarks.inputs import lorenz

NODES = 336
TEASPOON_NAMES = {
    "shortest_unweighted_path": "shortest_unweighted_path",
    "shortest_weighted_path": "shortest_weighted_path",
    "weighted_shortest_path": "weighted_shortest_path",
    "diffusion": "diffusion_distance",
}


def rows() -> Iterator[Row]:
    weights = transition_network()
    for distance, method in TEASPOON_NAMES.items():
        yield row(weights, distance, method)


def transition_network() -> np.ndarray:
    """Transitions of Lorenz's x between 15^3 boxes of delay space, until `NODES` have been visited.

    Counts get a small jitter: on tied paths teaspoon's answer depends on the order of its search.
    """
    vectors = dt.signals.delay_embedding(lorenz(6000)[:, 0], 3, 13).numpy()
    boxes = np.minimum((vectors - vectors.min()) / np.ptp(vectors) * 15, 14).astype(int)
    _, first, states = np.unique(boxes, axis=0, return_index=True, return_inverse=True)
    states = first.argsort().argsort()[states][: np.sort(first)[NODES]]
    counts = np.zeros((NODES, NODES))
    np.add.at(counts, (states[:-1], states[1:]), 1)
    upper = np.triu(counts + counts.T, 1) * np.random.default_rng(0).uniform(1, 1.01, counts.shape)
    return upper + upper.T


def row(weights: np.ndarray, distance: str, method: str) -> Row:
    upper = np.triu(weights)  # teaspoon adds the transpose
    return Row(
        f"{distance}, {NODES} nodes",
        lambda: dt.network(weights[None], distance=distance),
        {"teaspoon": lambda: [PH_network(DistanceMatrix(upper.copy(), method))]},
        same_bars,
    )
