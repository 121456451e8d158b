"""Lyapunov exponents, maps, stiff and delay equations, and Markov chains. All run forward alone."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import ot
import torch
from ddeint import ddeint
from deeptime.markov.tools import analysis
from pynamicalsys import ContinuousDynamicalSystem, DiscreteDynamicalSystem
from scipy import integrate, sparse

import difftopo as dt
from benchmarks.checks import within
from benchmarks.harness import Row
from benchmarks.inputs import lorenz
from difftopo import dynamics

rng = np.random.default_rng(0)


def rows() -> Iterator[Row]:
    yield from flow_rows()
    yield stiff_row()
    yield delay_row()
    yield from map_rows()
    yield from chain_rows()
    run, reference = np.split(lorenz(10_000), 2)
    generator = torch.Generator().manual_seed(0)
    axes = torch.randn(64, 3, generator=generator, dtype=torch.float64).numpy().T

    def by_pot() -> float:
        clouds = ((x - reference.mean(0)) / reference.std(0) for x in (run, reference))
        directions = axes / np.linalg.norm(axes, axis=0)
        return ot.sliced_wasserstein_distance(*clouds, p=1, projections=directions)

    yield Row(
        "attractor distance, 5,000 samples of Lorenz",
        lambda: dt.assimilation.attractor_distance(run, reference),
        {"POT": by_pot},
        within(1e-9),
    )


def flow_rows() -> Iterator[Row]:
    """Each side takes its default steps: ours under error control, the peer's fixed at 0.01."""
    peer, start = ContinuousDynamicalSystem(model="lorenz system"), [1.0, 1, 20]
    options = {"parameters": [10, 28, 8 / 3], "transient_time": 50}
    yield Row(
        "largest Lyapunov exponent, Lorenz for 1,000",
        lambda: dt.lyapunov_exponent(dt.systems.lorenz, start, 1000, transient=50),
        {"pynamicalsys": lambda: peer.lyapunov(start, 1050, num_exponents=1, **options)},
        within(0.03),
    )
    yield Row(
        "Lyapunov spectrum, Lorenz for 1,000",
        lambda: dt.lyapunov_spectrum(dt.systems.lorenz, start, 1000, transient=50),
        {"pynamicalsys": lambda: peer.lyapunov(start, 1050, **options)},
        within(0.03),
    )


def stiff_row() -> Row:
    def rates(t, state, join):
        a, b, c = state
        made, lost = 0.04 * a - 1e4 * b * c, 3e7 * b * b
        return join([-made, made - lost, lost])

    start, times, tolerances = [1.0, 0, 0], np.array([0, 40, 1e5]), {"rtol": 1e-7, "atol": 1e-12}
    ours = dt.Simulator(partial(rates, join=torch.stack), stiff=True, **tolerances)
    return Row(
        "Robertson's stiff kinetics",
        lambda: ours(start, times),
        {
            "scipy": lambda: integrate.odeint(
                rates, start, times, (list,), tfirst=True, **tolerances
            )
        },
        within(1e-6),
    )


def delay_row() -> Row:
    def rate(now, past):
        return 0.2 * past / (1 + past**10) - 0.1 * now

    times = np.linspace(0, 100, 1000)
    ours = dt.Simulator(lambda t, y, past: rate(y, past[0]), delays=[17.0])
    return Row(
        "Mackey and Glass's delay equation to t = 100",
        lambda: ours([1.2], times)[:, 0],
        {
            "ddeint": lambda: np.ravel(
                ddeint(lambda y, t: rate(y(t), y(t - 17)), lambda t: 1.2, times)
            )
        },
        within(0.01),
    )


def map_rows() -> Iterator[Row]:
    henon, start = DiscreteDynamicalSystem(model="henon map"), [0.1, 0.1]
    yield Row(
        "Lyapunov spectrum, 100,000 steps of Hénon's map",
        lambda: dt.lyapunov_spectrum(dt.systems.henon, start, 10**5, transient=100, discrete=True),
        {"pynamicalsys": lambda: henon.lyapunov(start, 100_100, [1.4, 0.3], transient_time=100)},
        within(0.01),
    )
    steps = np.arange(10**6 + 1.0)
    yield Row(
        "10⁶ steps of Hénon's map",
        lambda: dt.simulate(dt.systems.henon, start, steps, discrete=True)[1:],
        {"pynamicalsys": lambda: henon.trajectory(start, 10**6, [1.4, 0.3])},
        lambda ours, theirs: within(1e-9)(ours[:30], theirs[:30]),
    )
    logistic, rates = DiscreteDynamicalSystem(model="logistic map"), np.linspace(2.8, 4, 1000)
    options = {"grid": {"r": rates}, "discrete": True}
    yield Row(
        "bifurcation diagram, logistic map, 1,000 × 1,000 steps",
        lambda: dt.bifurcation_diagram(dt.systems.logistic, [0.2], steps[:1001], **options).values,
        {
            "pynamicalsys": lambda: logistic.bifurcation_diagram(
                [0.2], 0, rates, 1000, transient_time=900
            )[1]
        },
        lambda ours, theirs: within(1e-9)(*(np.sort(x[rates < 3.5]) for x in (ours, theirs))),
    )


def chain_rows() -> Iterator[Row]:
    dense = rng.dirichlet(np.ones(1000), size=1000)
    yield Row(
        "stationary distribution, dense, 1,000 states",
        lambda: dynamics.stationary_distribution(dense),
        {"deeptime": lambda: analysis.stationary_distribution(dense, check_inputs=False)},
        within(1e-12),
    )
    free = walk(50, traps=0)
    matrix = sparse.csr_matrix(free.to_scipy())
    yield Row(
        "stationary distribution, walk on 50 × 50 states",
        lambda: dynamics.stationary_distribution(free),
        {"deeptime": lambda: analysis.stationary_distribution(matrix, check_inputs=False)},
        within(1e-10),
    )
    small = walk(12, traps=0).adjacency().numpy()
    yield Row(
        "hitting probabilities, walk on 12 × 12 states",
        lambda: dynamics.hitting_probabilities(small),
        {"deeptime": lambda: hitting_by_deeptime(small)},
        within(1e-9),
    )
    trapped = walk(100, traps=3)
    moves = trapped.to_scipy()
    yield Row(
        "basins of 3 traps, walk on 100 × 100 states",
        lambda: dynamics.basins(trapped).probabilities[3:],
        {"scipy": lambda: basins_by_scipy(moves)},
        within(1e-9),
    )


def walk(side: int, traps: int) -> dt.graphs.Graph:
    """Random steps to the four neighbours on a torus, whose first states hold it for ever."""
    states = np.arange(side**2).reshape(side, side)
    ends = np.stack([np.roll(states, k, axis).ravel() for k in (-1, 1) for axis in (0, 1)], 1)
    ends[:traps] = np.arange(traps)[:, None]
    edges = np.column_stack([states.repeat(4), ends.ravel()])
    chances = rng.dirichlet(np.full(4, 5), size=side**2).ravel()
    return dt.graphs.Graph.from_edges(edges, chances, directed=True)


def hitting_by_deeptime(matrix: np.ndarray) -> np.ndarray:
    """From the mean time of each round trip. deeptime takes one target at a time."""
    times = np.transpose([analysis.mfpt(matrix, target) for target in range(len(matrix))])
    trips = times + times.T + np.diag(np.full(len(matrix), np.inf))
    return 1 / (analysis.stationary_distribution(matrix)[:, None] * trips)


def basins_by_scipy(moves: sparse.csr_array) -> np.ndarray:
    _, classes = sparse.csgraph.connected_components(moves, connection="strong")
    sources, targets = (classes[ends] for ends in moves.nonzero())
    passing = np.isin(classes, sources[sources != targets])
    rows = moves[passing]
    system = (sparse.eye_array(passing.sum()) - rows[:, passing]).tocsc()
    return sparse.linalg.splu(system).solve(rows[:, ~passing].toarray())
