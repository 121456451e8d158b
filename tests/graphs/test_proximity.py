import math

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.neighbors import kneighbors_graph

import difftopo as dt
from difftopo import graphs
from tests.oracles import random_tensor


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_neighbours_equal_scikit_learn(metric):
    clouds = [random_tensor(n, 2, seed=n).numpy() for n in (30, 900, 5)]
    both_ways = graphs.nearest_neighbor_network(clouds, metric=metric)
    one_way = graphs.nearest_neighbor_network(clouds, metric=metric, directed=True)
    assert both_ways.node_count.tolist() == [30, 900, 5]
    for item, cloud in enumerate(clouds):
        expected, n = kneighbors_graph(cloud, 4, metric=metric).toarray(), len(cloud)
        np.testing.assert_array_equal(one_way[item].adjacency()[:n, :n], expected)
        np.testing.assert_array_equal(
            both_ways[item].adjacency()[:n, :n], expected + expected.T > 0
        )


def test_neighbours_from_distances_and_among_copies():
    points = random_tensor(20, 3)
    found = graphs.nearest_neighbor_network(cdist(points, points), 2, metric="precomputed")
    assert torch.equal(found.edges, graphs.nearest_neighbor_network(points, 2).edges)
    copies = graphs.nearest_neighbor_network(torch.ones(9, 2), 3, directed=True).adjacency()
    assert copies.sum(-1).tolist() == [3] * 9
    assert copies.trace() == 0


@pytest.mark.parametrize("directed", [False, True])
def test_thresholds_and_densities(directed):
    similarity = random_tensor(2, 9, 9)
    similarity = similarity if directed else similarity * similarity.mT
    expected = (similarity >= 0.3) & ~torch.eye(9, dtype=torch.bool)
    similarity[:, 0, 0] = math.nan
    for options, weights in [
        ({}, expected.double()),
        ({"softness": 1e-9}, expected.double()),
        ({"weighted": True}, similarity.where(expected, 0)),
    ]:
        graph = graphs.threshold_network(similarity, 0.3, directed=directed, **options)
        torch.testing.assert_close(graph.adjacency(), weights)
    for density in (0, 0.25, 1):
        graph = graphs.threshold_network(similarity, density=density, directed=directed)
        assert graph.edge_count.tolist() == [density * 36 * (1 + directed)] * 2
    top = graphs.threshold_network(similarity, density=0.25, directed=directed).adjacency()[1] > 0
    assert similarity[1][top].min() > similarity[1].fill_diagonal_(0)[~top].max()


def test_a_soft_threshold_has_gradients():
    def weights(a, level):
        return graphs.threshold_network(a + a.mT, level, softness=0.8, weighted=True).adjacency()

    inputs = random_tensor(5, 5).requires_grad_(), torch.tensor(1.0).double().requires_grad_()
    assert torch.autograd.gradcheck(weights, inputs)


def test_a_chain_of_series_is_recovered():
    x = np.random.default_rng(0).normal(size=(4, 3000))
    for k in (1, 2):
        x[k, 1:] += x[k - 1, :-1]
    flows = dt.signals.transfer_entropy_matrix(x)
    graph = graphs.threshold_network(flows, 0.05, directed=True)
    assert graph.edges.tolist() == [[0, 1], [1, 2]]
    assert dt.network(graph)[0].death.isinf().sum() == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: graphs.threshold_network(np.ones((2, 3, 3)), np.ones((3, 1, 1))), "threshold m"),
        (lambda: graphs.nearest_neighbor_network(np.eye(4)), "k is 4"),
        (lambda: graphs.nearest_neighbor_network([[0], [math.nan]], 1), "NaN"),
        (lambda: graphs.threshold_network(np.tri(3), 0.5), "not symmetric"),
        (lambda: graphs.threshold_network(np.full((2, 2), math.nan), 0.5), "similarity contains"),
        (lambda: graphs.threshold_network(np.eye(3), math.nan), "threshold contains NaN"),
        (lambda: graphs.threshold_network(np.eye(3), [0, 1, 2]), "threshold must be"),
        (lambda: graphs.threshold_network(np.eye(3), density=2), "at most 1"),
        (lambda: graphs.threshold_network(np.eye(3)), "either threshold or density"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_thresholds_for_each_pair_and_each_graph():
    rng = np.random.default_rng(0)
    similarity, levels = (x + x.mT for x in (rng.random((6, 6)), rng.random((2, 6, 6))))
    similarity[0, 1], similarity[1, 0] = 1e-17, -1e-17  # symmetric but for rounding
    np.fill_diagonal(similarity, np.nan)
    for level in (levels, levels[:, :1, :1]):
        found = graphs.threshold_network(similarity, level).adjacency()
        np.testing.assert_array_equal(found, similarity >= level)
