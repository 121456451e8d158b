"""Sublevel persistence of signals, images and volumes.

gudhi's fast path gives values alone; cripser and difftopo also give the pixel behind each. Rows
marked "backward" add a loss and its gradient to our side only.
"""

from collections.abc import Iterator

import cripser
import numpy as np
import torch
from gudhi.sklearn import CubicalPersistence
from scipy.ndimage import gaussian_filter

import difftopo as dt
from benchmarks.harness import Row, data_folder


def rows() -> Iterator[Row]:
    rng = np.random.default_rng(2027)
    noise = rng.normal(size=(1, 512, 512))
    yield row("signal, noise, 10^6", rng.normal(size=(1, 10**6)))
    yield row("signal, random walk, 10^6", rng.normal(size=(1, 10**6)).cumsum(1))
    yield row("signal, sine, 10^6", np.sin(np.arange(10**6) / 1000)[None])
    yield row("signal, noise, 100", rng.normal(size=(1, 100)))
    yield row("1,000 signals of 500", rng.normal(size=(1000, 500)))
    yield row("image, noise, 512^2", noise)
    yield row("image, noise, 512^2, backward", noise, backward=True)
    yield row("image, smooth, 512^2", gaussian_filter(noise, (0, 8, 8)))
    yield row("image, noise, 28^2", rng.normal(size=(1, 28, 28)))
    yield row("image, noise, 512^2, vertices", noise, construction="vertices")
    blobs = gaussian_filter(rng.normal(size=(16, 128, 128)), (0, 2, 2))
    yield row("16 smooth images of 128^2, backward", blobs, backward=True)
    cube = rng.normal(size=(1, 64, 64, 64))
    yield row("volume, noise, 64^3", cube)
    yield row("volume, noise, 64^3, vertices", cube, construction="vertices")
    yield row("volume, smooth, 64^3", gaussian_filter(cube, (0, 3, 3, 3)))
    yield row("volume, binary, 64^3", gaussian_filter(cube, (0, 1, 1, 1)) > 0)
    if data := data_folder():
        membranes = np.load(data / "isbi2012/membranes.npz")
        digits = np.load(data / "mnist/mnist_2000.npz")["images"]
        yield row("Bonn EEG, 100 signals", np.load(data / "bonn_eeg/bonn.npz")["E"])
        yield row("ISBI, 6 slices", membranes["images"])
        yield row("ISBI, 6 masks", membranes["masks"])
        yield row("height map, 256^2", np.load(data / "surface/afm_256.npz")["height_nm"][None])
        yield row("MNIST, 2,000 digits", digits)
        yield row("MNIST, 2,000 digits, backward", digits, backward=True)
        yield row("bonsai, 64^3", np.load(data / "volume/bonsai64.npz")["volume"][None])


def row(
    name: str, fields: np.ndarray, *, construction: str = "top_cells", backward: bool = False
) -> Row:
    fields, ndim = fields.astype(np.float64), fields.ndim - 1
    leaf = torch.tensor(fields, requires_grad=backward)

    def ours():
        diagrams = dt.sublevel(leaf, ndim, construction=construction)
        if backward:
            leaf.grad = None
            sum(dt.total_persistence(diagram) for diagram in diagrams).sum().backward()
        return diagrams

    compute = cripser.computePH_T if construction == "top_cells" else cripser.computePH
    peers = {"cripser": lambda: [compute(field, maxdim=ndim - 1) for field in fields]}
    if ndim < 3 and construction == "top_cells":  # otherwise gudhi has no fast path
        peers["gudhi"] = lambda: CubicalPersistence(range(ndim)).fit_transform(fields)
    return Row(name, ours, peers, check=same_bars)


def same_bars(ours: tuple[dt.Diagram, ...], theirs: list) -> None:
    """Compare the bars exactly. cripser gives one table for each field, and gudhi a list."""

    def in_order(pairs: np.ndarray) -> np.ndarray:
        pairs = np.where(pairs == np.finfo(float).max, np.inf, pairs)
        pairs = pairs[pairs[:, 0] != pairs[:, 1]]
        return pairs[np.lexsort(pairs.T)]

    for item, answer in enumerate(theirs):
        for dim, diagram in enumerate(ours):
            pairs = answer[dim] if isinstance(answer, list) else answer[answer[:, 0] == dim, 1:3]
            np.testing.assert_array_equal(in_order(diagram[item].numpy()), in_order(pairs))
