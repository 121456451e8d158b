"""Distances between diagrams. Rows that say so include the backward pass, on both sides."""

from collections.abc import Iterator, Sequence

import gudhi
import gudhi.hera
import numpy as np
import ot
import torch
from gudhi.representations import SlicedWassersteinDistance, SlicedWassersteinKernel
from gudhi.representations.metrics import pairwise_persistence_diagram_distances
from gudhi.wasserstein import wasserstein_distance
from gudhi.wasserstein.barycenter import lagrangian_barycenter

import difftopo as dt
from benchmarks.harness import Row, data_folder
from benchmarks.inputs import lorenz

Diagrams = Sequence[np.ndarray]


def rows() -> Iterator[Row]:
    rng = np.random.default_rng(3)

    def uniform(size):
        return np.sort(rng.random((size, 2)), 1)

    def noise(size, lifetime=0.1):
        return np.column_stack([rng.random(size), rng.exponential(lifetime, size)]).cumsum(1)

    def remote(size):
        return rng.random((size, 2)) + np.array([0, 3])

    def rounded(size):
        return (uniform(size) * 16).round() + np.array([0, 1])

    windows = [x.finite().numpy() for x in dt.rips(lorenz(31 * 256).reshape(256, 31, 3))[0]]
    base = uniform(2000)
    inputs = {
        "128 pairs of 30, uniform": [[uniform(30) for _ in range(128)] for _ in "ab"],
        "128 pairs of 30, Lorenz H0": [windows[:128], windows[128:]],
        "one pair of 30": [[uniform(30)], [uniform(30)]],
        **{f"{n:,}, uniform": [[uniform(n)], [uniform(n)]] for n in (500, 2000)},
        "500, short against long": [[noise(500)], [noise(500, 0.2)]],
        # The time of such a pair depends much on the draw, so one would say little.
        "8 pairs of 500, far from the diagonal": [[remote(500) for _ in range(8)] for _ in "ab"],
        "2,000, far from the diagonal": [[remote(2000)], [remote(2000)]],
        "2,000, nearly equal": [[base], [base + rng.random(base.shape) * [-1e-6, 1e-6]]],
        "2,000, many duplicates": [[rounded(2000)], [rounded(2000)]],
        "2,000 against 50": [[uniform(2000)], [uniform(50)]],
        **real_inputs(rng),
    }
    for name, (a, b) in inputs.items():
        yield wasserstein_row(name, a, b, 2)
    for name in ("128 pairs of 30, uniform", "8 pairs of 500, far from the diagonal"):
        yield wasserstein_row(name, *inputs[name], 1)
    for name in ("one pair of 30", "2,000, uniform"):
        yield bottleneck_row(name, *inputs[name])
    yield wasserstein_row("500, uniform", *inputs["500, uniform"], 1.5, ground=3)
    for name in ("128 pairs of 30, uniform", "one pair of 30"):
        yield backward_row(name, *inputs[name])
        yield sliced_row(name, *inputs[name])
    yield entropic_row("one pair of 30", *inputs["one pair of 30"], blur=0.1)
    yield entropic_row("500, uniform", *inputs["500, uniform"], blur=0.1)

    sets = {
        "46 of 40 bars": [noise(40) for _ in range(46)],
        "16 of 500 bars": [uniform(500) for _ in range(16)],
    }
    for name, diagrams in sets.items():
        yield from pairwise_rows(name, diagrams)
    yield from kernel_rows("46 of 40 bars", sets["46 of 40 bars"])
    yield matching_row("500, uniform", *inputs["500, uniform"])
    yield barycenter_row("10 of 40 bars", sets["46 of 40 bars"][:10])


def real_inputs(rng: np.random.Generator) -> dict[str, list[Diagrams]]:
    """Rips diagrams of pairs of samples from public clouds."""
    if not (data := data_folder()):
        return {}
    o3, dragon = (np.loadtxt(data / f"clouds/{name}.txt") for name in ("o3_4096", "dragon_2000"))
    digits = np.load(data / "mnist/mnist_2000.npz")["images"].reshape(2000, -1) / 255

    def sampled(cloud, size, dim, count=1):
        clouds = [cloud[rng.permutation(len(cloud))[:size]] for _ in range(2 * count)]
        diagrams = [x.finite().numpy() for x in dt.rips(clouds, dim)[dim]]
        return [diagrams[:count], diagrams[count:]]

    inputs = {
        "128 pairs of {}, dragon H1": sampled(dragon, 130, 1, 128),
        "{}, dragon H1": sampled(dragon, 1750, 1),
        "{}, dragon H0": sampled(dragon, 501, 0),
        "{}, MNIST H1": sampled(digits, 500, 1),
        "{}, o3 H1": sampled(o3, 1450, 1),
        "{}, o3 H0": sampled(o3, 2001, 0),
    }
    return {name.format(f"{len(pair[0][0]):,}"): pair for name, pair in inputs.items()}


def batched(diagrams: Diagrams) -> dt.Diagram:
    return dt.Diagram.stack([dt.Diagram.from_pairs(pairs) for pairs in diagrams])


def same_values(ours: torch.Tensor, theirs: Sequence[float]) -> None:
    np.testing.assert_allclose(ours.detach(), theirs, rtol=1e-8, atol=1e-14)


def wasserstein_row(name: str, a: Diagrams, b: Diagrams, order: float, ground=np.inf) -> Row:
    first, second = batched(a), batched(b)

    def loop(distance, **options):
        pairs = list(zip(a, b, strict=True))
        return lambda: [distance(*x, order=order, internal_p=ground, **options) for x in pairs]

    def check(ours, theirs):
        if isinstance(theirs, tuple):  # hera is only approximate, to its default of 1%
            np.testing.assert_allclose(ours, theirs, rtol=0.01)
        else:
            same_values(ours, theirs)

    return Row(
        f"W{order}{'' if ground == np.inf else f' in L{ground}'}: {name}",
        lambda: dt.wasserstein(first, second, order, ground),
        peers={"gudhi with POT": loop(wasserstein_distance)},
        check=check,
        context={"hera to 1%": lambda: tuple(loop(gudhi.hera.wasserstein_distance)())},
    )


def bottleneck_row(name: str, a: Diagrams, b: Diagrams) -> Row:
    first, second = batched(a), batched(b)
    return Row(
        f"bottleneck: {name}",
        lambda: dt.bottleneck(first, second),
        peers={"gudhi": lambda: list(map(gudhi.bottleneck_distance, a, b))},
        check=same_values,
        context={"hera": lambda: list(map(gudhi.hera.bottleneck_distance, a, b, [0] * len(a)))},
    )


def backward_row(name: str, a: Diagrams, b: Diagrams) -> Row:
    leaf, targets = torch.tensor(np.stack(a), requires_grad=True), torch.tensor(np.stack(b))
    first, second = dt.Diagram.from_pairs(leaf), dt.Diagram.from_pairs(targets)

    def ours():
        total = dt.wasserstein(first, second, 2).sum()
        return torch.autograd.grad(total, leaf, retain_graph=True)[0]

    def theirs():
        total = 0
        for x, y in zip(leaf, targets, strict=True):
            _, moves = wasserstein_distance(x.detach().numpy(), y.numpy(), matching=True, order=2)
            i, j = torch.from_numpy(moves).T
            halves = torch.cat([x[i[j < 0]], y[j[i < 0]]]).diff()[:, 0] / 2
            paired = (i >= 0) & (j >= 0)
            total += torch.cat([(x[i[paired]] - y[j[paired]]).abs().amax(1), halves]).norm()
        return torch.autograd.grad(total, leaf)[0]

    return Row(f"W2 and backward: {name}", ours, {"gudhi's matching": theirs}, same_values)


def same_but_for_a_line(ours: torch.Tensor, theirs: Sequence[float]) -> None:
    """gudhi leaves out the last of the 50 lines that it is asked to slice along."""
    np.testing.assert_allclose(ours, theirs, rtol=0.03, atol=1e-12)


def sliced_row(name: str, a: Diagrams, b: Diagrams) -> Row:
    first, second = batched(a), batched(b)
    peers = {"gudhi": lambda: list(map(SlicedWassersteinDistance(50), a, b))}
    return Row(
        f"sliced: {name}", lambda: dt.sliced_wasserstein(first, second), peers, same_but_for_a_line
    )


def entropic_row(name: str, a: Diagrams, b: Diagrams, blur: float) -> Row:
    (x,), (y,), first, second = a, b, batched(a), batched(b)

    def sinkhorn():
        costs = np.pad(ot.dist(x, y), (0, 1))
        costs[:-1, -1], costs[-1, :-1] = (np.diff(z)[:, 0] ** 2 / 2 for z in (x, y))
        masses = np.append(np.ones(len(x)), len(y)), np.append(np.ones(len(y)), len(x))
        return (
            ot.sinkhorn2(*masses, costs, blur**2, numItermax=10**5, stopThr=1e-7, warn=False) ** 0.5
        )

    return Row(
        f"entropic, blur {blur}: {name}",
        lambda: dt.entropic_wasserstein(first, second, 2, 2, blur=blur),
        {"POT": sinkhorn},
        lambda ours, theirs: np.testing.assert_allclose(ours, theirs, rtol=1e-4),
    )


def pairwise_rows(name: str, diagrams: Diagrams) -> Iterator[Row]:
    batch = batched(diagrams)

    def upper_triangle(distance):
        matrix = np.zeros((len(diagrams), len(diagrams)))
        for i, j in zip(*np.triu_indices(len(diagrams), 1), strict=True):
            matrix[i, j] = matrix[j, i] = distance(diagrams[i], diagrams[j])
        return matrix

    yield Row(
        f"pairwise bottleneck: {name}",
        lambda: dt.pairwise_distances(batch, distance="bottleneck"),
        {"gudhi": lambda: upper_triangle(gudhi.bottleneck_distance)},
        same_values,
        {"hera": lambda: upper_triangle(lambda *x: gudhi.hera.bottleneck_distance(*x, 0))},
    )
    options = {"metric": "sliced_wasserstein", "num_directions": 50}
    yield Row(
        f"pairwise sliced: {name}",
        lambda: dt.pairwise_distances(batch, distance="sliced_wasserstein"),
        {"gudhi": lambda: pairwise_persistence_diagram_distances(diagrams, **options)},
        same_but_for_a_line,
    )


def kernel_rows(name: str, diagrams: Diagrams) -> Iterator[Row]:
    batch, options = batched(diagrams), {"metric": "pot_wasserstein", "order": 1}
    yield Row(
        f"pairwise W1: {name}",
        lambda: dt.pairwise_distances(batch),
        {"gudhi with POT": lambda: pairwise_persistence_diagram_distances(diagrams, **options)},
        same_values,
    )
    yield Row(
        f"sliced kernel: {name}",
        lambda: dt.vectors.sliced_wasserstein_kernel(batch, bandwidth=10),
        {"gudhi": lambda: SlicedWassersteinKernel(50, 10).fit_transform(diagrams)},
        # The kernel's values are all near 1, and would pass almost whatever the distances.
        lambda ours, theirs: same_but_for_a_line(ours.log(), np.log(theirs)),
    )


def matching_row(name: str, a: Diagrams, b: Diagrams) -> Row:
    first, second = batched(a), batched(b)

    def check(ours, theirs):
        moves = theirs[theirs[:, 0] >= 0]
        np.testing.assert_array_equal(ours.a_to_b[0, moves[:, 0]], moves[:, 1])

    options = {"matching": True, "order": 2, "internal_p": 2}
    peers = {"gudhi with POT": lambda: wasserstein_distance(*a, *b, **options)[1]}
    return Row(f"matching: {name}", lambda: dt.matching(first, second, 2, 2), peers, check)


def barycenter_row(name: str, diagrams: Diagrams) -> Row:
    batch = batched(diagrams)

    def check(ours, theirs):
        assert dt.bottleneck(ours, dt.Diagram.from_pairs(theirs)) < 1e-9

    peers = {"gudhi with POT": lambda: lagrangian_barycenter(diagrams, init=0)}
    return Row(f"barycentre: {name}", lambda: dt.barycenter(batch), peers, check)
