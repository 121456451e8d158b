from functools import partial

import pytest
import scipy.stats
import torch

import difftopo as dt
from tests.oracles import INF, SQUARE, random_tensor

SUMMARIES = [
    dt.total_persistence,
    partial(dt.total_persistence, p=0.5),
    partial(dt.total_persistence, p=1.5),
    dt.max_persistence,
    dt.persistent_entropy,
    partial(dt.persistent_entropy, normalize=True),
    partial(dt.lifetime_penalty, limit=0.3),
]


def value_and_gradient(summary, pairs):
    pairs = torch.tensor(pairs, dtype=torch.float64).reshape(-1, 2).requires_grad_()
    value = summary(dt.Diagram.from_pairs(pairs))
    return value.item(), torch.autograd.grad(value, pairs)[0]


def test_totals_and_maximum():
    diagram = dt.Diagram.from_pairs([(0, 3), (1, 5), (0, INF)])
    assert dt.total_persistence(diagram) == 7
    assert dt.total_persistence(diagram, p=2) == 25
    assert dt.total_persistence(diagram, p=2).sqrt() == 5
    assert dt.max_persistence(diagram) == 4
    assert dt.lifetime_penalty(diagram, 3.5) == 0.5


@pytest.mark.parametrize("extra", [[], [(1, 1)], [(0, INF)]])
def test_entropy_and_its_gradient(extra):
    value, gradient = value_and_gradient(dt.persistent_entropy, [(0, 1), (0, 3), *extra])
    assert value == pytest.approx(0.562335, abs=1e-6)
    assert gradient[:2, 1].tolist() == pytest.approx([0.205990, -0.068663], abs=1e-6)
    assert not gradient[2:].any()


@pytest.mark.parametrize("scale", [1e-30, 1, 1e38])
def test_entropy_equals_scipy_at_any_scale(scale):
    lifetimes = random_tensor(50)
    diagram = dt.Diagram.from_pairs(torch.stack([0 * lifetimes, lifetimes * scale], -1).float())
    expected = scipy.stats.entropy(lifetimes.numpy(), base=50)
    assert dt.persistent_entropy(diagram, normalize=True).item() == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("pairs", [[], [(1, 4)], [(1, 1), (2, 2)]])
def test_entropy_of_fewer_than_two_bars_is_flat_zero(pairs, normalize):
    value, gradient = value_and_gradient(partial(dt.persistent_entropy, normalize=normalize), pairs)
    assert value == 0
    assert not gradient.any()


@pytest.mark.parametrize("summary", SUMMARIES)
def test_derivatives_with_padding_and_infinite_bars(summary):
    def loss(pairs):
        several = [
            pairs,
            pairs[:2],
            pairs[:0],
            torch.cat([pairs[:3], pairs.new_tensor([[0, INF]])]),
        ]
        return summary(dt.Diagram.stack([dt.Diagram.from_pairs(x) for x in several]))

    pairs = random_tensor(6, 2).cumsum(-1).requires_grad_()
    assert loss(pairs)[1].item() == pytest.approx(summary(dt.Diagram.from_pairs(pairs[:2])).item())
    assert torch.autograd.gradcheck(loss, pairs)
    assert torch.autograd.gradgradcheck(loss, pairs)


@pytest.mark.parametrize("summary", SUMMARIES)
def test_only_a_diagram_is_accepted(summary):
    with pytest.raises(TypeError, match="pick one dimension"):
        summary(dt.rips(SQUARE))
    with pytest.raises(TypeError, match="from_pairs"):
        summary(torch.ones(3, 2))


@pytest.mark.parametrize("p", [0, -1, INF])
def test_bad_exponents(p):
    with pytest.raises(ValueError, match="p must be"):
        dt.total_persistence(dt.rips(SQUARE)[0], p=p)
