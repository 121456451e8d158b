import numpy as np
import pytest
from matplotlib.figure import Figure

import difftopo as dt
from tests.oracles import INF, ROOT2, SQUARE


@pytest.fixture
def ax():
    return Figure().add_subplot()


def test_each_bar_is_a_point_and_infinite_ones_lie_above_the_rest(ax):
    dt.plot.diagram(dt.rips(SQUARE.clone().requires_grad_()), ax=ax)
    h0, h1 = (points.get_offsets() for points in ax.collections)
    np.testing.assert_allclose(h1, [(1, ROOT2)])
    assert h0[0].tolist() == [0, 1]
    assert np.diff(ax.collections[0].get_sizes()) < 0  # three bars share the first point
    assert ROOT2 < h0[:, 1].max() < ax.get_ylim()[1]


def test_the_legend_names_each_diagram_by_its_own_dimension(ax):
    legend = dt.plot.diagram(dt.rips(SQUARE, 2)[1:], ax=ax).get_legend()
    assert [text.get_text() for text in legend.get_texts()] == ["$H_{1}$", "$H_{2}$"]


def test_each_bar_is_a_line(ax):
    dt.plot.barcode(dt.Diagram.from_pairs([(2, 3), (1, 1), (0, 5)]), ax=ax)
    assert [line[:, 0].tolist() for line in ax.collections[0].get_segments()] == [[0, 5], [2, 3]]


@pytest.mark.parametrize("draw", [dt.plot.diagram, dt.plot.barcode])
@pytest.mark.parametrize("pairs", [[], [(0, INF)], [(1e-20, 3e-20)]])
def test_degenerate_diagrams_get_usable_limits(ax, draw, pairs):
    low, high = draw(dt.Diagram.from_pairs(pairs), ax=ax).get_xlim()
    assert 0 < high - low < (1e-19 if pairs and pairs[0][1] < 1 else 2)
    ax.figure.draw_without_rendering()


def test_a_batch_is_refused(ax):
    with pytest.raises(ValueError, match="pick one"):
        dt.plot.diagram(dt.rips([SQUARE, SQUARE]), ax=ax)
