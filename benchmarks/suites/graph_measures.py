"""Graphs of states, neighbours and contacts, and what is measured on them."""

from collections.abc import Iterator

import networkx
import numpy as np
import ordpy
import pandas as pd
import rustworkx
from deeptime.markov.tools.estimation import count_matrix
from scipy import sparse, spatial, stats
from sklearn.neighbors import kneighbors_graph
from teaspoon.SP import network, tsa_tools
from teaspoon.TDA import PHN

import difftopo as dt
from benchmarks.checks import same_partition, within
from benchmarks.harness import Row
from benchmarks.inputs import lorenz
from difftopo import graphs

rng = np.random.default_rng(0)
close, equal = within(1e-9), np.testing.assert_array_equal


def rows() -> Iterator[Row]:
    orbit = lorenz(5000)
    yield from building_rows(orbit)
    yield from measure_rows(orbit[:, 0].copy())
    yield from distance_rows()


def same_graph(ours: graphs.Graph, theirs: sparse.sparray) -> None:
    assert abs(ours.to_scipy() - theirs).max() < 1e-9


def building_rows(orbit: np.ndarray) -> Iterator[Row]:
    states = rng.integers(-3, 4, size=10**6).cumsum() % 500
    yield Row(
        "transition network, 10⁶ steps among 500 states",
        lambda: graphs.transition_network(states),
        {"deeptime": lambda: count_matrix(states, 1)},
        same_graph,
    )
    points = rng.normal(size=(100_000, 3))
    yield Row(
        "coarse graining, 100,000 points in 3-D",
        lambda: graphs.coarse_grain(points),
        {"scipy": lambda: stats.binned_statistic_dd(points, None, "count", 12).binnumber},
        same_partition,
    )
    x = orbit[:, 0].copy()
    yield Row(
        "coarse-grained network, 5,000 samples of Lorenz",
        lambda: graphs.coarse_grained_network(x, 3, 10),
        {"teaspoon": lambda: network.cgss_graph(x, tsa_tools.cgss_binning(x, 3, 10), 3, 10)},
        lambda ours, theirs: equal(np.sort(ours.weights), np.sort(theirs[theirs > 0])),
    )

    def by_tree() -> sparse.csr_array:
        ends = spatial.KDTree(orbit).query(orbit, range(2, 6))[1].ravel()
        return sparse.csr_array((np.ones(len(ends)), ends, np.arange(0, len(ends) + 1, 4)))

    yield Row(
        "4 nearest neighbours, 5,000 points of Lorenz",
        lambda: graphs.nearest_neighbor_network(orbit, directed=True),
        {"scipy": by_tree, "scikit-learn": lambda: kneighbors_graph(orbit, 4)},
        same_graph,
    )
    similarity = np.corrcoef(rng.normal(size=(1000, 100)))
    yield Row(
        "threshold network, 1,000 nodes",
        lambda: graphs.threshold_network(similarity, 0.2),
        {"scipy": lambda: sparse.coo_array(np.triu(similarity >= 0.2, 1))},
        lambda ours, theirs: same_graph(ours, theirs + theirs.T),
    )
    pairs, weights = rng.integers(10_000, size=(200_000, 2)), rng.random(200_000)
    yield Row(
        "graph from 200,000 edges",
        lambda: graphs.Graph.from_edges(pairs, weights, nodes=10_000, directed=True),
        {"scipy": lambda: sparse.csr_array((weights, tuple(pairs.T)), (10_000, 10_000))},
        same_graph,
    )
    times, contacts = np.sort(rng.random(200_000)) * 100, pairs % 100

    def by_pandas() -> pd.Series:
        table = {"window": (times - times[0]).astype(int), "u": contacts[:, 0], "v": contacts[:, 1]}
        return pd.DataFrame(table).groupby(list(table)).size()

    yield Row(
        "contact networks, 200,000 contacts in 100 windows",
        lambda: graphs.contact_networks(times, contacts, 1, directed=True).graphs,
        {"pandas": by_pandas},
        lambda ours, theirs: equal(ours.weights[ours.weights > 0], theirs),
    )


def measure_rows(x: np.ndarray) -> Iterator[Row]:
    noise = rng.normal(size=20_000)
    visible = graphs.horizontal_visibility(noise)
    theirs = visible.to_networkx()
    yield Row(
        "degree distribution, 20,000 nodes",
        lambda: graphs.degree_distribution(visible),
        {"networkx": lambda: np.divide(networkx.degree_histogram(theirs), len(noise))},
        close,
    )
    yield Row(
        "ordinal network and its node entropy, 20,000 samples",
        lambda: graphs.node_entropy(graphs.ordinal_network(noise, 4), over="arrivals"),
        {"ordpy": lambda: ordpy.global_node_entropy(noise, 4)},
        close,
    )
    graph = graphs.coarse_grained_network(x, 3, 10, bins=10)
    counts, small = graph.adjacency().numpy(), graph.undirected().to_networkx()
    yield Row(
        f"loop scores, {len(counts)} nodes",
        lambda: graphs.loop_scores(graph).loops_per_node,
        {
            "teaspoon": lambda: PHN.point_summaries(
                PHN.PH_network(PHN.DistanceMatrix(counts.copy())), counts
            )[2]
        },
        close,
    )
    hops = spatial.distance.squareform(dt.network_distances(graph).numpy())

    def stress(points: np.ndarray) -> float:
        ratios = spatial.distance.pdist(points) / hops
        return 1 - ratios.mean() ** 2 / (ratios**2).mean()  # at the best scale

    yield Row(
        f"layout, {len(counts)} nodes",
        lambda: graphs.layout(graph),
        {"networkx": lambda: list(networkx.kamada_kawai_layout(small, weight=None).values())},
        lambda ours, theirs: np.testing.assert_array_less(stress(ours), 1.05 * stress(theirs)),
    )


def distance_rows() -> Iterator[Row]:
    graph = graphs.nearest_neighbor_network(rng.normal(size=(1000, 3)), 6)
    matrix = graph.to_scipy()
    in_rust = rustworkx.PyGraph.from_adjacency_matrix(matrix.toarray())
    yield Row(
        "distances in edges, 1,000 nodes",
        lambda: dt.network_distances(graph),
        {
            "scipy": lambda: sparse.csgraph.shortest_path(matrix, unweighted=True),
            "rustworkx": lambda: rustworkx.distance_matrix(in_rust, null_value=np.inf),
        },
        equal,
    )
    for name, share in (("sparse", 0.02), ("dense", 1)):
        lengths = np.where(rng.random((300, 300)) < share, rng.random((300, 300)), np.inf)
        listed = sparse.csr_array(np.where(lengths < np.inf, lengths, 0))
        yield Row(
            f"directed distances, {name}, 300 nodes",
            lambda lengths=lengths: dt.directed_distances(lengths),
            {
                f"scipy's {way.__name__}": lambda x=listed, way=way: way(x)
                for way in (sparse.csgraph.dijkstra, sparse.csgraph.floyd_warshall)
            },
            close,
        )
