"""The stand-in device must catch what CUDA would, or the tests that use it prove nothing."""

import numpy as np
import pytest
import torch

import difftopo as dt
from tests.stand_in import DEVICE, stand_in
from tests.surface.calls import Call
from tests.test_surface import CALLS, check_on, visits_of


class StrayBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, slope):
        return slope * torch.ones(slope.shape)


PLANTED = {
    "factory": lambda x: x + torch.zeros(3),
    "constant": lambda x: x * torch.tensor([1, 2, 3]),
    "not sent back": lambda x: x.cpu() * 2,
    "numpy": lambda x: x * np.asarray(x.detach()).sum(),
    "gather": lambda x: x.gather(1, torch.zeros(2, 1, dtype=torch.int64)),
    "joined": lambda x: torch.cat([x, torch.ones(1, 3)]),
    "index": lambda x: x * torch.arange(1, 4)[x.argmax(1)].to(x.device)[:, None],
    "accumulator": lambda x: torch.zeros(()).add_(x.sum()).to(x.device),
    "generator": lambda x: x * torch.rand(3, generator=torch.Generator(), device=x.device),
    "backward": StrayBackward.apply,
    "stacked scalar": lambda x: torch.stack([x.sum(), torch.tensor(1.0)]),
    "integer product": lambda x: x * ((9 * x).long() @ (9 * x).long().T).sum(),
    "histogram": lambda x: x * torch.histogram(x.detach(), 2).hist[0],
    "least squares": lambda x: x * torch.linalg.lstsq(x.T.detach(), x.T.detach()).solution.sum(),
}
LEFT_OPEN = {
    "ties": lambda x: x.gather(1, x.floor().argsort()),
    "signs": lambda x: torch.linalg.eigh(x @ x.T).eigenvectors,
}


@pytest.mark.parametrize("fault", PLANTED)
def test_planted_faults_are_caught(fault):
    call = Call(PLANTED[fault], [(3,)])
    check_on(torch.device("cpu"), call)
    errors = (RuntimeError, TypeError, AssertionError)
    with stand_in(), pytest.raises(errors, match=r"stand-in|cpu"):
        check_on(DEVICE, call)


@pytest.mark.parametrize("choice", LEFT_OPEN)
def test_relying_on_what_torch_leaves_open_is_caught(choice):
    with stand_in(), pytest.raises(AssertionError, match="not close"):
        check_on(DEVICE, Call(LEFT_OPEN[choice], [(3,)]))


def test_a_fault_planted_in_the_library_is_caught(monkeypatch):
    def without_device(self, *shape):
        return torch.zeros(*shape, dtype=self.dtype)

    monkeypatch.setattr(torch.Tensor, "new_zeros", without_device)
    check_on(torch.device("cpu"), CALLS["pairwise_distances"])
    with stand_in(), pytest.raises(RuntimeError, match="both the CPU and the stand-in"):
        check_on(DEVICE, CALLS["pairwise_distances"])


def test_a_visit_for_each_item_is_seen():
    def one_by_one(clouds):
        return [dt.rips(cloud) for cloud in clouds]

    assert [len(visits_of(Call(one_by_one, [(6, 2)]), batch)) for batch in (2, 5)] == [2, 5]


def test_what_cuda_allows_is_allowed():
    def run(x):
        y = x[[1, 0]] * torch.tensor(2.0) + x.new_tensor([1, 2, 3]) + x[:, torch.tensor([2, 0, 1])]
        y[y > 3] = 0.5
        y[0].mul_(x.tolist()[0][0])
        tied = x.gather(1, x.floor().argsort(stable=True))
        return torch.fft.rfft(y).abs(), torch.linalg.solve(x @ x.T, y), tied, x.topk(1, 0), x.sort()

    with stand_in():
        check_on(DEVICE, Call(run, [(3,)]))
