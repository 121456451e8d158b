"""Rips in H0 and H1 from points. Ours runs forward and backward; the peers, forward alone."""

from collections.abc import Iterator

import numpy as np
import redzed_tda
import ripser
import torch
from gudhi.sklearn import RipsPersistence
from scipy.spatial.distance import pdist
from torch_topological.nn import VietorisRipsComplex

import difftopo as dt
from benchmarks.bars import same_bars, with_backward
from benchmarks.harness import Row, data_folder
from benchmarks.inputs import lorenz, noisy_circle


def rows() -> Iterator[Row]:
    rng = np.random.default_rng(2027)
    yield row("Lorenz, 500", lorenz(500))
    yield row("Lorenz, 5,000", lorenz(5000))
    yield row("noisy circle, 1,000", noisy_circle(1000, rng))
    yield row("uniform 3-D, 2,000", rng.uniform(size=(2000, 3)))
    yield row("Gaussian 16-D, 1,000", rng.normal(size=(1000, 16)))
    if data := data_folder():
        digits = np.load(data / "mnist/mnist_2000.npz")["images"][:1000].reshape(1000, -1) / 255
        digits -= digits.mean(0)
        components = np.linalg.svd(digits, full_matrices=False).Vh[:64]
        yield row("MNIST in 64 components, 1,000", digits @ components.T)
        yield row("dragon_2000", np.loadtxt(data / "clouds/dragon_2000.txt"))
        yield row("o3_1024", np.loadtxt(data / "clouds/o3_1024.txt"))
        laser = np.load(data / "santa_fe/laser.npz")["intensity"]
        yield row("Santa Fe laser, 1,500", dt.signals.delay_embedding(laser, 3, 2)[:1500].numpy())
    yield row("256 Lorenz windows of 50", lorenz(256 * 50).reshape(256, 50, 3))
    yield row("64 Gaussian 32-D clouds of 128", rng.normal(size=(64, 128, 32)))


def row(name: str, points: np.ndarray) -> Row:
    clouds = points.reshape(-1, *points.shape[-2:])

    def torch_topological():
        layer = VietorisRipsComplex(dim=1)
        return [
            [info.diagram.numpy() for info in layer(cloud)] for cloud in torch.from_numpy(clouds)
        ]

    return Row(
        name,
        with_backward(dt.rips, clouds),
        peers={"RedZeD": lambda: [redzed_tda.rips(redzed_input(cloud)) for cloud in clouds]},
        check=same_bars,
        context={
            "Ripser": lambda: [ripser.ripser(cloud)["dgms"] for cloud in clouds],
            "gudhi": lambda: RipsPersistence([0, 1], homology_coeff_field=2).fit_transform(clouds),
            "torch_topological": torch_topological,
        },
    )


def redzed_input(cloud: np.ndarray) -> np.ndarray:
    """Distances by whichever of RedZeD's two documented ways is the faster for this dimension."""
    return pdist(cloud) if cloud.shape[1] < 24 else redzed_tda.pairwise_distances(cloud)
