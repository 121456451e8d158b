"""Listed complexes, alpha complexes, landmarks and the distance to measure, beside gudhi."""

from collections.abc import Iterator

import gudhi
import numpy as np
from gudhi.point_cloud.dtm import DistanceToMeasure
from gudhi.sklearn import CechPersistence
from gudhi.subsampling import choose_n_farthest_points
from scipy.spatial import Delaunay

import difftopo as dt
from benchmarks.bars import same_bars
from benchmarks.harness import Row
from benchmarks.inputs import lorenz


def rows() -> Iterator[Row]:
    rng = np.random.default_rng(2027)
    for n, d in ((50_000, 2), (5000, 3)):
        yield from lower_star_rows(Delaunay(rng.uniform(size=(n, d))).simplices, rng.normal(size=n))
    for n, d in ((200, 2), (10_000, 3)):
        yield alpha_row(rng.uniform(size=(n, d)))
    for n, d in ((50_000, 3), (3000, 32)):
        yield from neighbour_rows(rng.normal(size=(n, d)))
    yield alpha_row(rng.normal(size=(30_000, 2)), "Gaussian")
    windows = np.lib.stride_tricks.sliding_window_view(lorenz(20_070)[:, 0].copy(), 71)
    yield from neighbour_rows(windows[:, ::10].copy(), "Lorenz delays")
    yield listed_row(gudhi.AlphaComplex(rng.uniform(size=(3000, 3))).create_simplex_tree())


def listed_row(source: gudhi.SimplexTree) -> Row:
    """Both sides start from an array of simplices for each dimension, and their values."""
    listed = sorted(source.get_simplices(), key=lambda entry: len(entry[0]))
    groups = [np.array([s for s, _ in listed if len(s) == size]) for size in (1, 2, 3, 4)]
    values = np.array([value for _, value in listed])
    parts = np.split(values, np.cumsum([len(group) for group in groups[:-1]]))

    def peer() -> list[list[np.ndarray]]:
        tree = gudhi.SimplexTree()
        for group, part in zip(groups, parts, strict=True):
            tree.insert_batch(group.T, part)
        tree.compute_persistence(2)
        return [[tree.persistence_intervals_in_dimension(dim) for dim in range(3)]]

    name = f"{len(values):,} listed simplices in 3-D"
    return Row(name, lambda: dt.simplicial(groups, values[None], 2), {"gudhi": peer}, same_bars)


def lower_star_rows(cells: np.ndarray, values: np.ndarray) -> Iterator[Row]:
    dims, built = range(cells.shape[1]), dt.SimplicialComplex(cells)

    def peer() -> list[list[np.ndarray]]:
        tree = gudhi.SimplexTree()
        tree.insert_batch(cells.T, values[cells].max(1))
        for dim in dims[-2::-1]:  # inserting a face again lowers its value
            faces = built.vertices[built.offsets[dim] : built.offsets[dim + 1], : dim + 1].numpy()
            tree.insert_batch(faces.T, values[faces].max(1))
        tree.compute_persistence(2, persistence_dim_max=True)
        return [[tree.persistence_intervals_in_dimension(dim) for dim in dims]]

    name = f"lower star, {dims[-1]}-D mesh of {len(values):,} vertices"
    yield Row(name, lambda: dt.lower_star(cells, values[None]), {"gudhi": peer}, same_bars)
    yield Row(
        f"{name}, complex reused",
        lambda: dt.lower_star(built, values[None]),
        {"gudhi": peer},
        same_bars,
    )


def alpha_row(points: np.ndarray, kind: str = "uniform") -> Row:
    n, d = points.shape
    peer = CechPersistence(list(range(d)), output_squared_values=False, homology_coeff_field=2)
    peers = {"gudhi": lambda: peer.fit_transform([points])}
    return Row(f"alpha, {kind} {d}-D, {n:,}", lambda: dt.alpha(points[None]), peers, same_bars)


def neighbour_rows(points: np.ndarray, kind: str = "Gaussian") -> Iterator[Row]:
    size = f"{kind} {points.shape[1]}-D, {len(points):,}"
    yield Row(
        f"500 landmarks, {size}",
        lambda: points[dt.farthest_points(points, 500)],
        {"gudhi": lambda: choose_n_farthest_points(points=points, nb_points=500, starting_point=0)},
        np.testing.assert_array_equal,
    )
    yield Row(
        f"distance to measure, k = 10, {size}",
        lambda: dt.distance_to_measure(points, 10),
        {
            f"gudhi with {way}": lambda way=way: DistanceToMeasure(
                10, implementation=way
            ).fit_transform(points)
            for way in ("ckdtree", "sklearn")
        },
        lambda ours, theirs: np.testing.assert_allclose(ours, theirs, rtol=1e-6),
    )
