import numpy as np
import pytest
import torch
from gudhi.point_cloud.timedelay import TimeDelayEmbedding

import difftopo as dt
from tests.oracles import random_tensor


@pytest.mark.parametrize(
    ("dimension", "delay", "stride"), [(1, 1, 1), (3, 2, 1), (4, 5, 3), (2, 39, 1)]
)
def test_equals_gudhi_over_a_batch(dimension, delay, stride):
    signals = random_tensor(3, 40)
    expected = TimeDelayEmbedding(dimension, delay, stride).transform(signals.numpy())
    found = dt.signals.delay_embedding(signals, dimension, delay, stride=stride)
    np.testing.assert_array_equal(found, expected)


def test_a_loss_reaches_the_signal():
    signal = (torch.arange(30) * 0.7 + random_tensor(30) / 5).sin().requires_grad_()

    def loss(x):
        return dt.max_persistence(dt.rips(dt.signals.delay_embedding(x, 2, 2))[1])

    assert loss(signal) > 0.5
    assert torch.autograd.gradcheck(loss, signal)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.arange(10), 4, 5), "at least 16 samples"),
        (([0, np.nan, 1], 2), "x contains NaN"),
        (([0, 1, 2], 2, 0), "delay must be at least 1"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ValueError, match=message):
        dt.signals.delay_embedding(*arguments)
