import pytest
import torch

import difftopo as dt
from tests.oracles import INF, SQUARE


def test_box_penalty_pushes_back_only_what_is_outside():
    points = torch.tensor([[[0.5, 3], [-2, 0]], [[0, 0], [1, -9]]], requires_grad=True)
    penalty = dt.box_penalty(points, low=[-1, -INF], high=1)
    assert penalty.tolist() == [3, 0]
    penalty.sum().backward()
    assert points.grad.tolist() == [[[0, 1], [-1, 0]], [[0, 0], [0, 0]]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((SQUARE, 1, 0), "low must not exceed high"),
        ((SQUARE, [0, 0, 0], 1), "low must be a number or one for each"),
        ((SQUARE / 0,), "points contains NaN"),
        ((SQUARE[0],), "points must have shape"),
    ],
)
def test_box_penalty_refuses(arguments, message):
    with pytest.raises(ValueError, match=message):
        dt.box_penalty(*arguments)
