"""One gradient step on Lorenz: simulate, take the diagram of 500 points, and back-propagate."""

from collections.abc import Iterator

import gph
import torch
import torchdiffeq

import difftopo as dt
from benchmarks.harness import Row

TIMES = torch.linspace(0, 10, 1000, dtype=torch.float64)
START = torch.ones(3, dtype=torch.float64)


def rows() -> Iterator[Row]:
    simulator = dt.Simulator(dt.systems.lorenz)

    def plain(params):
        return dt.simulate(dt.systems.lorenz, START, TIMES, params=params)

    def handle(params):
        return simulator(START, TIMES, params=params)

    def odeint(params):
        return torchdiffeq.odeint(lambda t, y: dt.systems.lorenz(t, y, **params), START, TIMES)

    peers = {"torchdiffeq with giotto-ph": lambda: step(odeint, giotto_longest)}
    yield Row("gradient step, plain call", lambda: step(plain, longest), peers, agree)
    yield Row("gradient step, handle", lambda: step(handle, longest), peers, agree)


def step(solve, lifetime) -> tuple[torch.Tensor, torch.Tensor]:
    point = torch.tensor([190.0, 20.0], dtype=torch.float64, requires_grad=True)
    states = solve({"rho": point[0], "sigma": point[1]})
    loss = -lifetime(states[500:])
    loss.backward()
    return states.detach(), loss.detach()


def longest(cloud: torch.Tensor) -> torch.Tensor:
    return dt.max_persistence(dt.rips(cloud)[1])


def giotto_longest(cloud: torch.Tensor) -> torch.Tensor:
    found = gph.ripser_parallel(cloud.detach().numpy(), maxdim=1, return_generators=True)
    ends = cloud[torch.from_numpy(found["gens"][1][0]).long().view(-1, 2, 2)]
    return (ends[:, :, 0] - ends[:, :, 1]).norm(dim=-1).diff().max()


def agree(ours, theirs) -> None:
    """The motion is chaotic, so compare the runs early on, and the losses on one of them."""
    torch.testing.assert_close(ours[0][:200], theirs[0][:200], atol=0.05, rtol=0)
    torch.testing.assert_close(-longest(theirs[0][500:]), theirs[1], rtol=1e-5, atol=0)
