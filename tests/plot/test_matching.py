import pytest
from matplotlib.figure import Figure

import difftopo as dt
from tests.oracles import INF


def segments(a, b, **options):
    a, b = dt.Diagram.from_pairs(a), dt.Diagram.from_pairs(b)
    ax = dt.plot.matching(a, b, ax=Figure().add_subplot(), **options)
    return sorted(line.tolist() for line in ax.collections[-1].get_segments())


def test_each_bar_is_joined_to_its_partner_or_the_diagonal():
    found = segments([(0, 2), (3, 3), (10, 20)], [(1, 1), (10, 21), (6, 7)])
    assert found == [[[0, 2], [1, 1]], [[6, 7], [6.5, 6.5]], [[10, 20], [10, 21]]]


def test_infinite_bars_are_joined_along_their_line():
    ((start, end),) = segments([(0, INF)], [(3, INF)], order=INF)
    assert (start[0], end[0]) == (0, 3)
    assert 3 < start[1] == end[1] < 4


def test_empty_diagrams_and_batches():
    assert segments([], []) == []
    with pytest.raises(ValueError, match="pick one"):
        segments([[(0, 1)]] * 2, [])
