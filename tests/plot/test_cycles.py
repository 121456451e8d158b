import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

import difftopo as dt
from tests.oracles import SQUARE


@pytest.mark.parametrize("d", [2, 3])
def test_the_longest_bar_is_drawn_edge_by_edge(d):
    points = torch.nn.functional.pad(torch.cat([SQUARE, 3 * SQUARE + 20]), (0, d - 2))
    ax = Figure().add_subplot(projection="3d" if d == 3 else None)
    (line,) = dt.plot.cycle(points, dt.rips(points, cycles=True)[1], ax=ax).lines
    drawn = np.array(line.get_data_3d() if d == 3 else line.get_data()).T.reshape(4, 3, d)
    assert np.linalg.norm(drawn[:, 0] - drawn[:, 1], axis=1).tolist() == [3] * 4


def test_refusals():
    with pytest.raises(ValueError, match="cycles=True"):
        dt.plot.cycle(SQUARE, dt.rips(SQUARE)[1])
    with pytest.raises(IndexError, match="position 1"):
        dt.plot.cycle(SQUARE, dt.rips(SQUARE, cycles=True)[1], 1, ax=Figure().add_subplot())
