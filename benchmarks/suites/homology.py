"""Integer homology and shortest cycles, beside the nearest jobs that other libraries do.

gudhi gives Betti numbers mod 2 and mod 3, which the integer groups decide. networkx gives the
shortest cycles of a growing graph, where no bar dies and each cycle is an edge and a shortest path.
"""

import itertools
from collections.abc import Iterator

import gudhi
import networkx
import numpy as np
from scipy.spatial import Delaunay

import difftopo as dt
from benchmarks.harness import Row

PRIMES = (2, 3)


def rows() -> Iterator[Row]:
    rng = np.random.default_rng(2027)
    points = rng.uniform(size=(10_000, 3))
    cells = Delaunay(points).simplices
    small = np.ptp(points[cells], axis=1).max(1) < 0.08
    yield gudhi_row("porous 3-D mesh", cells[small])
    yield gudhi_row("6 × 6 chessboard complex", rooks(6, 6))
    triangles = np.array(list(itertools.combinations(range(70), 3)))
    yield gudhi_row("random triangles", triangles[rng.random(len(triangles)) < 3 / 70])
    yield sympy_row(rooks(3, 5))
    for n in (100, 3000):
        yield graph_row(rng.uniform(size=(n, 2)), rng)


def rooks(height: int, width: int) -> np.ndarray:
    return np.array(list(itertools.permutations(range(width), height))) + width * np.arange(height)


def gudhi_row(name: str, cells: np.ndarray) -> Row:
    def peer() -> list[list[int]]:
        tree, found = gudhi.SimplexTree(), []
        tree.insert_batch(cells.T, np.zeros(len(cells)))
        for prime in PRIMES:
            tree.compute_persistence(prime, persistence_dim_max=True)
            found.append(tree.betti_numbers())
        return found

    def check(ours: dt.Homology, theirs: list[list[int]]) -> None:
        for prime, betti in zip(PRIMES, theirs, strict=True):
            extra = np.array([0, *(sum(t % prime == 0 for t in x) for x in ours.torsion)])
            np.testing.assert_array_equal(ours.betti + extra[1:] + extra[:-1], betti)

    name = f"integer homology, {name}, {len(cells):,} facets"
    return Row(name, lambda: dt.integer_homology(cells), {"gudhi, mod 2 and 3": peer}, check)


def sympy_row(triangles: np.ndarray) -> Row:
    from sympy import ZZ
    from sympy.polys.matrices import DM
    from sympy.polys.matrices.normalforms import invariant_factors

    def peer() -> tuple[list[int], list[list[int]]]:
        listed = triangles.tolist()
        levels = [{x for t in listed for x in itertools.combinations(t, k)} for k in (1, 2, 3)]
        factors: list[list[int]] = [[]]
        for faces, cells in itertools.pairwise(levels):
            signs = [{x[:k] + x[k + 1 :]: (-1) ** k for k in range(len(x))} for x in cells]
            matrix = DM([[row.get(face, 0) for face in faces] for row in signs], ZZ)
            factors.append([abs(int(t)) for t in invariant_factors(matrix) if t])
        factors.append([])
        betti = [len(levels[k]) - len(factors[k]) - len(factors[k + 1]) for k in range(3)]
        return betti, [[t for t in found if t > 1] for found in factors[1:]]

    name = f"integer homology, 3 × 5 chessboard complex, {len(triangles)} facets"
    return Row(
        name, lambda: dt.integer_homology(triangles), {"sympy": peer}, np.testing.assert_equal
    )


def graph_row(points: np.ndarray, rng: np.random.Generator) -> Row:
    sides = np.sort(Delaunay(points).simplices)[:, [0, 1, 0, 2, 1, 2]].reshape(-1, 2)
    edges = rng.permutation(np.unique(sides, axis=0))
    simplices = [np.arange(len(points))[:, None], edges]
    values = np.concatenate([np.zeros(len(points)), 1 + np.arange(len(edges))])

    def peer() -> set[frozenset[int]]:
        graph, parts, cycles = networkx.Graph(), networkx.utils.UnionFind(), set()
        lengths = np.linalg.norm(points[edges[:, 0]] - points[edges[:, 1]], axis=1)
        for (u, v), length in zip(edges.tolist(), lengths.tolist(), strict=True):
            if parts[u] == parts[v]:
                cycles.add(frozenset(networkx.bidirectional_dijkstra(graph, u, v)[1]))
            parts.union(u, v)
            graph.add_edge(u, v, weight=length)
        return cycles

    def check(ours: dt.ShortestCycles, theirs: set[frozenset[int]]) -> None:
        cycles = (ours.h1.cycle(bar).flatten().tolist() for bar in range(ours.h1.count))
        np.testing.assert_equal(set(map(frozenset, cycles)), theirs)

    name = f"shortest cycles, growing graph of {len(points):,} nodes"
    return Row(
        name, lambda: dt.shortest_cycles(points, simplices, values), {"networkx": peer}, check
    )
