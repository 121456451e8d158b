"""Vectorisations of 1,000 diagrams, beside gudhi, persim and teaspoon.

Each library starts from its own form of a batch: a `Diagram`, or a list of arrays.
"""

from collections.abc import Iterator
from types import SimpleNamespace

import numpy as np
import persim
import torch
from gudhi import representations as gudhi
from teaspoon.ML import feature_functions as teaspoon

import difftopo as dt
from benchmarks.harness import Row

COUNT = 1000
SIDE = 20
SIGMA = 0.05


def rows() -> Iterator[Row]:
    generator = torch.Generator().manual_seed(0)
    clouds = torch.rand(COUNT, 60, 2, dtype=torch.float64, generator=generator)
    images = torch.rand(COUNT, 28, 28, dtype=torch.float64, generator=generator)
    for name, diagrams in [
        ("H1 of 60 points", dt.rips(2.5 * clouds)[1]),
        ("H1 of 28 x 28 noise", dt.sublevel(images, 2)[1]),
    ]:
        label = f"{name}, {diagrams.count.double().mean():.0f} bars each"
        for job, ours, peers in jobs(diagrams, [x.numpy() for x in diagrams]):
            yield Row(f"{job}: {label}", ours, peers, check)


def check(ours: torch.Tensor, theirs: np.ndarray) -> None:
    np.testing.assert_allclose(ours, np.reshape(theirs, ours.shape), rtol=1e-9, atol=1e-11)


def jobs(batch: dt.Diagram, arrays: list[np.ndarray]) -> Iterator[tuple]:
    """Any rescaling to a peer's convention is timed on our side."""
    v = dt.vectors
    grid, points, edges = (np.linspace(0, 1, n) for n in (100, SIDE, SIDE + 1))
    curve = {"resolution": len(grid), "sample_range": [0, 1]}

    def by_gudhi(transformer, diagrams=arrays, fit_on=arrays[:1]) -> dict:
        transformer.fit(fit_on)
        return {"gudhi": lambda: transformer.transform(diagrams)}

    def lifetime(pair: np.ndarray) -> float:
        return pair[1] - pair[0]

    yield "Betti curve", lambda: v.betti_curve(batch, grid), by_gudhi(gudhi.BettiCurve(**curve))
    yield (
        "5 landscapes",
        lambda: v.landscape(batch, grid, 5).mul_(2**0.5),
        by_gudhi(gudhi.Landscape(5, **curve)),
    )
    yield (
        "silhouette",
        lambda: v.silhouette(batch, grid).mul_(2**0.5),
        by_gudhi(gudhi.Silhouette(lifetime, **curve)),
    )
    yield "5 lifetimes", lambda: v.top_lifetimes(batch, 5), by_gudhi(gudhi.PersistenceLengths(5))
    yield (
        "surface",
        lambda: v.persistence_surface(batch, points, points, sigma=SIGMA).mT,
        by_gudhi(gudhi.PersistenceImage(SIGMA, lambda x: x[1], [SIDE, SIDE], [0, 1, 0, 1])),
    )
    imager = persim.PersistenceImager(
        (0, 1), (0, 1), pixel_size=1 / SIDE, kernel_params={"sigma": SIGMA**2}
    )
    yield (
        "image",
        lambda: v.persistence_image(batch, edges, edges, sigma=SIGMA),
        {"persim": lambda: imager.transform(arrays)},
    )
    yield (
        "Carlsson coordinates",
        lambda: v.carlsson_coordinates(batch),
        {"teaspoon": lambda: teaspoon.F_CCoordinates(arrays)},
    )
    tents, nodes = SimpleNamespace(d=10, delta=0.1, epsilon=0), np.linspace(0, 1, 11)
    yield (
        "tents",
        lambda: v.tent_templates(batch, nodes, nodes[1:]),
        {"teaspoon": lambda: [teaspoon.tent(x, tents) for x in arrays]},
    )
    # teaspoon's nodes include the ends of its box, which is here the outermost pair of our nodes.
    reach = np.cos(np.pi / 4)
    box = {"nodes": np.array([-1, 2, -1, 2])}
    linear = SimpleNamespace(d=1, jacobi_poly="cheb1", partitions=[box])
    ends = (0.5 - 1.5 / reach, 0.5 + 1.5 / reach)
    yield (
        "polynomials of degree 1",
        lambda: v.polynomial_templates(batch, ends, ends, degree=1, taper=0),
        {"teaspoon": lambda: [teaspoon.interp_polynomial(x, linear) for x in arrays]},
    )
    few = batch[:4]
    yield (
        "scale-space kernel with 4 more",
        lambda: v.scale_space_kernel(batch, few, sigma=SIGMA**2 / 4) * (2 * np.pi) ** 0.5 * SIGMA,
        by_gudhi(gudhi.PersistenceScaleSpaceKernel(SIGMA), fit_on=arrays[:4]),
    )
