import math

import pytest
import torch

import difftopo as dt

ANGLE = torch.linspace(0, 100, 1000, dtype=torch.float64)
CIRCLE = torch.stack([ANGLE.cos(), ANGLE.sin()], -1)
LOSS = dt.navigation.periodic()


def test_a_circle_scores_its_one_bar():
    # The bar runs from the landmarks' spacing to √3, and the gap is at its floor of 0.001.
    closed = 0.6 * math.log(4 / 3) - math.sqrt(3)
    assert closed < LOSS(CIRCLE).item() < closed + 4 * math.pi / 80


@pytest.mark.parametrize(
    "states",
    [
        torch.zeros(1000, 2),
        torch.full((1000, 2), 1e9),
        CIRCLE * torch.exp(-0.02 * ANGLE)[:, None],
        CIRCLE * torch.exp(0.02 * ANGLE)[:, None],
        CIRCLE * torch.exp(-0.5 * ANGLE)[:, None],
        CIRCLE * (torch.exp(-ANGLE) + 1e-9)[:, None],
        (5 + 3e-7 * CIRCLE).float(),
        CIRCLE * (1 + 0.2 * torch.sin(0.1 * ANGLE))[:, None],
        torch.stack([ANGLE, ANGLE], -1),
    ],
)
def test_rest_spirals_and_bands_are_not_periodic(states):
    states = states.clone().requires_grad_()
    loss = LOSS(states)
    assert loss > 0
    assert torch.autograd.grad(loss, states)[0].isfinite().all()


def test_simple_orbits_rank_below_doubled_ones_and_those_below_chaos():
    t = torch.linspace(0, 300, 3000)
    single, doubled, chaotic = LOSS(
        dt.simulate(dt.systems.rossler, [1, 1, 1], t, params={"c": [2.5, 3.5, 5.7]})
    )
    assert single < doubled < chaotic - 1


def test_units_offsets_and_idle_coordinates_do_not_matter():
    rescaled = (CIRCLE + 3) * torch.tensor([1e-200, 1e200], dtype=torch.float64)
    torch.testing.assert_close(LOSS(rescaled), LOSS(CIRCLE))
    padded = torch.column_stack([CIRCLE, torch.exp(-ANGLE), 0 * ANGLE])
    torch.testing.assert_close(LOSS(padded), LOSS(CIRCLE))


def test_gradcheck():
    noise = torch.randn(40, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    states = (CIRCLE[::5][:40] + 0.05 * noise).requires_grad_()
    assert torch.autograd.gradcheck(dt.navigation.periodic(tail=0.9, landmarks=20), states)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LOSS(CIRCLE[:, 0]), "single signal"),
        (lambda: LOSS(CIRCLE[:10]), "more output times"),
        (lambda: LOSS(CIRCLE * math.nan), "states contains NaN"),
        (lambda: dt.navigation.periodic(tail=2), "tail"),
        (lambda: dt.navigation.periodic(landmarks=1), "landmarks"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
