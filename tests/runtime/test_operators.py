"""Plain calls skip torch's dispatcher; whatever watches it must still see every operator."""

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import difftopo as dt
from difftopo._runtime.arguments import as_floats
from difftopo._runtime.operators import is_plain


def deaths(signal):
    return dt.sublevel(signal)[0].death


def test_a_traced_graph_chooses_anew():
    graph = make_fx(deaths)(torch.tensor([0.0, 3, 1]))
    assert graph(torch.tensor([0.0, 5, 2])).tolist() == [5, torch.inf]


def test_the_profiler_names_the_operator():
    with torch.autograd.profiler.profile() as profile:
        deaths(torch.tensor([0.0, 3, 1]))
    assert "difftopo::cubical" in [event.name for event in profile.function_events]


def test_what_is_plain():
    x, weight = torch.ones(2), torch.nn.Parameter(torch.ones(2))
    assert is_plain(x)
    assert not is_plain(x, weight)
    assert is_plain(x, weight, backward=True)
    assert not is_plain(x.to("meta"), backward=True)
    assert not torch.vmap(lambda y: y * is_plain(y, backward=True))(x).any()


@pytest.mark.parametrize(
    "array",
    [np.ones(1)[::-1], np.arange(3.0).astype(">f8"), np.broadcast_to(2.0, 3), np.eye(2, 3).T],
)
def test_arrays_that_torch_cannot_share_are_copied(array):
    assert as_floats(array, "array").tolist() == array.tolist()


def test_a_column_of_a_single_record():
    assert as_floats(np.ones(1, "f8, i1")["f0"], "column").tolist() == [1]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "filtration", [dt.rips, dt.alpha, lambda x: dt.sublevel(x.reshape(6, 10), 2)]
)
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_a_trace_has_gradients_though_its_example_had_none(filtration):
    def loss(points):
        return dt.total_persistence(filtration(points)[1])

    example, points = torch.rand(2, 30, 2, generator=torch.Generator().manual_seed(0))
    traced = torch.jit.trace(loss, example, check_trace=False)
    points = points.clone().requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(f(points), points) for f in (traced, loss)))
