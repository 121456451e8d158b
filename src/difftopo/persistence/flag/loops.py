"""H1 of a dense flag filtration, by one sweep over the edges while some loop is alive.

Each edge has a homology class: that of the cycle which it forms with the spanning tree. A new edge
uv brings a triangle for each vertex w of its lune, so its class is that of uw plus that of wv. If
two vertices of the lune disagree about it, a loop dies. Two facts make that quick to find out:

- Most classes are zero. Edges whose class may not be are *marked*, in a bitset for each vertex, and
  the vertices that reach u and v by unmarked edges all agree on zero.
- Adjacent vertices of the lune agree, so asking one answers for all of its neighbours.
"""

from typing import NamedTuple

import numpy as np

from difftopo._runtime.jit import Array, kernel, leaf
from difftopo._runtime.threads import stopped
from difftopo.persistence.bars import Bars, new_bars
from difftopo.persistence.flag import classes
from difftopo.persistence.flag.bands import LONGEST, band_end, next_band, sampled_lengths
from difftopo.persistence.flag.classes import ZERO
from difftopo.persistence.flag.edges import unpack
from difftopo.persistence.structures.bitsets import flip_edge, lowest_bit, word_count
from difftopo.persistence.structures.column import new_column

# Finding a band costs a pass over the matrix, about as much as sorting this share of its edges.
_FIRST_SHARE = 1 / 48
_LARGEST_SHARE = 1 / 12
_LARGEST_BAND = 1 << 22
_UNKNOWN = -1


class _Graph(NamedTuple):
    adjacency: Array  # (n, words): the edges so far
    marked: Array  # (n, words)
    marks: Array  # (n,): the number of marked edges at each vertex
    classes: Array  # for each marked edge, in the order of the lower triangle


@kernel
def loop_bars(
    matrix: Array, births: Array, table: Array, item: int, width: int, stop: Array
) -> Bars:
    """H1 in order of birth, given the edges `births` that open loops, in order.

    `table` is scratch space: int32, with an entry for each edge.
    """
    n, loops = len(matrix), len(births)
    bars = new_bars(loops, item, 1, width)
    for loop in range(loops):
        u, v = unpack(births[loop])
        bars.values[loop, 0], bars.cells[loop, 0, 0], bars.cells[loop, 0, 1] = matrix[u, v], v, u
    if loops == 0:
        return bars

    shape = (n, word_count(n))
    graph = _Graph(
        np.zeros(shape, np.int64), np.zeros(shape, np.int64), np.zeros(n, np.int64), table
    )
    pool, total, doubtful = classes.new_pool(loops), new_column(loops), np.empty(shape[1], np.int64)
    sample = sampled_lengths(matrix)
    born = alive = np.int64(0)
    start = end = share = 0.0
    complete = True
    while (alive > 0 or born < loops) and not stopped(stop):
        if alive == 0:  # every class is zero until the next birth, so leap to it
            start, share = bars.values[born, 0], max(_FIRST_SHARE, 8 / n)
        else:
            start, share = end, max(min(2 * share, _LARGEST_SHARE), 8 / n)
        share = min(share, _LARGEST_BAND / len(table))
        if complete or start > end:
            end = band_end(sample, start, share)
        most_ties = int(share * len(table)) + n
        lengths, edges, complete = next_band(matrix, graph.adjacency, start, end, most_ties)
        while len(edges) > 0 and not stopped(stop):
            if not classes.has_room(pool, alive):
                pool = classes.larger_pool(pool)
            done, born, alive = _insert(
                lengths, edges, births, born, alive, graph, pool, total, doubtful, bars, stop
            )
            lengths, edges = lengths[done:], edges[done:]
        if complete and end == LONGEST:
            break
    return bars


@leaf
def _insert(
    lengths: Array,
    edges: Array,
    births: Array,
    born: int,
    alive: int,
    graph: _Graph,
    pool: Array,
    total: Array,
    doubtful: Array,
    bars: Bars,
    stop: Array,
) -> tuple[int, int, int]:
    """Insert edges until the pool is full. Return their number, and the new `born` and `alive`.

    An edge that is left half way may be inserted again from the start.
    """
    adjacency, marked, marks = graph.adjacency, graph.marked, graph.marks
    for position in range(len(edges)):
        u, v = unpack(edges[position])
        if born < len(births) and edges[position] == births[born]:
            _set_class(graph, u, v, classes.alone(born))
            born, alive = born + 1, alive + 1
        elif alive > 0 and marks[u] + marks[v] > 0:
            sure = left = 0
            for word in range(len(doubtful)):
                lune = adjacency[u, word] & adjacency[v, word]
                doubtful[word] = lune & (marked[u, word] | marked[v, word])
                sure |= lune ^ doubtful[word]
                left |= doubtful[word]
            own = _UNKNOWN if left != 0 and sure == 0 else ZERO
            word = 0
            while left != 0:
                while doubtful[word] == 0:
                    word += 1
                w = word << 6 | lowest_bit(doubtful[word])
                doubtful[word] &= doubtful[word] - 1
                left = 0
                for k in range(len(doubtful)):
                    doubtful[k] &= ~adjacency[w, k]
                    left |= doubtful[k]

                a, b = _class_of(graph, u, w), _class_of(graph, v, w)
                plain = ZERO if a == b else a + b if a == ZERO or b == ZERO else _UNKNOWN
                if plain != _UNKNOWN and plain == own:
                    continue
                if not classes.has_room(pool, alive) or stopped(stop):
                    return position, born, alive
                route = _route_class(graph, pool, total, u, v, w)
                own = route if own == _UNKNOWN else classes.current(pool, total, own)
                if own != route:
                    classes.add(pool, total, own)
                    classes.add(pool, total, route)
                    boundary = classes.store(pool, total)
                    if boundary != ZERO:
                        loop = classes.kill_youngest(pool, total, boundary)
                        bars.values[loop, 1] = lengths[position]
                        cell = bars.cells[loop, 1]
                        cell[0], cell[1], cell[2] = v, u, w
                        alive -= 1
            if own != ZERO:
                _set_class(graph, u, v, own)
        elif alive == 0 and born == len(births):
            break
        flip_edge(adjacency, u, v)
    return len(edges), born, alive


@leaf
def _route_class(graph: _Graph, pool: Array, total: Array, u: int, v: int, w: int) -> int:
    """The current class of the path u-w-v. Brings the classes of its two edges up to date."""
    a, b = _class_of(graph, u, w), _class_of(graph, v, w)
    if a != ZERO:
        a = classes.current(pool, total, a)
        _set_class(graph, u, w, a)
    if b != ZERO:
        b = classes.current(pool, total, b)
        _set_class(graph, v, w, b)
    if a == ZERO or b == ZERO:
        return a + b
    classes.add(pool, total, a)
    classes.add(pool, total, b)
    return classes.store(pool, total)


@leaf
def _class_of(graph: _Graph, u: int, v: int) -> int:
    return graph.classes[_slot(u, v)] if graph.marked[u, v >> 6] >> (v & 63) & 1 else ZERO


@leaf
def _set_class(graph: _Graph, u: int, v: int, place: int) -> None:
    change = (place != ZERO) - (graph.marked[u, v >> 6] >> (v & 63) & 1)
    graph.classes[_slot(u, v)] = place
    if change != 0:
        flip_edge(graph.marked, u, v)
        graph.marks[u] += change
        graph.marks[v] += change


@leaf
def _slot(u: int, v: int) -> int:
    high = max(u, v)
    return (high * (high - 1) >> 1) + min(u, v)
