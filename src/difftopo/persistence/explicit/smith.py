"""The Smith normal form of a sparse integer matrix, in Python's exact integers."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from difftopo._runtime.arguments import check_limit
from difftopo._runtime.jit import Array

MOST_ENTRIES = 3_000_000  # held at once
MOST_DENSE = 200_000  # entries in a block that has no pivot left

Matrix = dict[int, dict[int, int]]  # the entries of each column that has any, by row


def invariant_factors(columns: Matrix) -> list[int]:
    """The nonzero diagonal of the normal form, each dividing the next. It uses up `columns`."""
    rows: dict[int, set[int]] = defaultdict(set)
    for j, column in columns.items():
        for i in column:
            rows[i].add(j)
    diagonal = _eliminate(columns, rows)
    for block in _blocks(columns, rows):
        diagonal += _dense_factors(block)
    return _dividing_chain(diagonal)


def check_entries(count: int) -> None:
    check_limit(
        "simplices",
        count,
        "entries in a boundary matrix that does not collapse",
        most=MOST_ENTRIES,
        remedy="lower max_dim, or take Betti numbers mod 2 from lower_star",
    )


def _eliminate(columns: Matrix, rows: dict[int, set[int]]) -> list[int]:
    """Remove each entry that divides its row and column, the sparsest first; return their sizes."""
    heap = [(len(column), j) for j, column in columns.items()]
    heapq.heapify(heap)
    diagonal, held = [], sum(size for size, _ in heap)
    while heap:
        size, j = heapq.heappop(heap)
        column = columns.get(j)
        if column is None or len(column) != size:
            continue
        divisor = math.gcd(*column.values())
        usable = [
            i
            for i, entry in column.items()
            if abs(entry) == divisor
            and (divisor == 1 or all(columns[k][i] % divisor == 0 for k in rows[i]))
        ]
        if not usable:
            continue
        row = min(usable, key=lambda i: len(rows[i]))
        diagonal.append(divisor)
        for i in columns.pop(j):
            rows[i].remove(j)
        pivot, held = column.pop(row), held - size
        for k in rows.pop(row):
            other = columns[k]
            held -= len(other)
            multiple = other.pop(row) // pivot
            for i, entry in column.items():
                if left := other.get(i, 0) - multiple * entry:
                    other[i] = left
                    rows[i].add(k)
                else:
                    del other[i]
                    rows[i].remove(k)
            held += len(other)
            if other:
                heapq.heappush(heap, (len(other), k))
            else:
                del columns[k]
        check_entries(held)
    return diagonal


def _blocks(columns: Matrix, rows: dict[int, set[int]]) -> Iterator[Array]:
    """The dense parts that share no row or column."""
    while columns:
        members = [columns.popitem()[1]]
        place: dict[int, int] = {}
        for column in members:  # which grows as it is read
            for i in column.keys() - place.keys():
                place[i] = len(place)
                members += [columns.pop(k) for k in rows[i] if k in columns]
        check_limit(
            "simplices",
            len(members) * len(place),
            "entries in the dense core of a boundary matrix",
            most=MOST_DENSE,
            remedy="take Betti numbers mod 2 from lower_star",
        )
        block = np.zeros((len(members), len(place)), object)
        for line, column in zip(block, members, strict=True):
            line[[place[i] for i in column]] = list(column.values())
        yield block


def _dense_factors(matrix: Array) -> list[int]:
    """Every factor divides every minor of full rank, so entries can be kept below those."""
    rank, modulus = _rank_and_divisor(matrix)
    diagonal, matrix = [], matrix % modulus
    while matrix.size:
        divisor = math.gcd(matrix[0, 0], modulus)
        for view in (matrix, matrix.T):
            if len(awkward := np.flatnonzero(view[:, 0] % divisor)):
                _lower_corner(view, awkward[0], modulus)
                break
        else:
            inverse = pow(matrix[0, 0] // divisor, -1, modulus // divisor)
            multiples = matrix[1:, :1] // divisor * inverse % modulus
            matrix = (matrix[1:, 1:] - multiples * matrix[:1, 1:]) % modulus
            diagonal.append(divisor)
    return _dividing_chain(diagonal)[:rank]


def _lower_corner(matrix: Array, row: int, modulus: int) -> None:
    """Add `row` to the first until the corner shares with `modulus` only what both rows did."""
    common = math.gcd(matrix[0, 0], matrix[row, 0], modulus)
    while math.gcd(matrix[0, 0], modulus) != common:
        matrix[0] = (matrix[0] + matrix[row]) % modulus


def _rank_and_divisor(matrix: Array) -> tuple[int, int]:
    """The rank, and the gcd of some minors of that size: the last entries in Bareiss's method."""
    rank, minor, last = 0, 1, matrix
    while len(nonzero := np.argwhere(matrix)):
        i, j = nonzero[0]
        pivot, last = matrix[i, j], matrix
        matrix = (pivot * matrix - matrix[:, j : j + 1] * matrix[i]) // minor
        matrix = np.delete(np.delete(matrix, i, 0), j, 1)
        rank, minor = rank + 1, pivot
    return rank, math.gcd(*last.flat)


def _dividing_chain(diagonal: Iterable[int]) -> list[int]:
    """As many orders of cyclic groups with the same product group, each dividing the next."""
    chain: list[int] = []
    for order in sorted(diagonal):
        at = len(chain)
        chain.append(order)
        while at and chain[at] % chain[at - 1]:
            pair = chain[at - 1 : at + 1]
            chain[at - 1 : at + 1] = math.gcd(*pair), math.lcm(*pair)
            at -= 1
    return chain
