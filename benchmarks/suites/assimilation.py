"""Forecast models beside statsmodels and teaspoon, and a TADA step beside torch_topological."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from statsmodels.datasets import sunspots
from statsmodels.tsa.ar_model import AutoReg
from statsmodels.tsa.arima.model import ARIMA
from teaspoon.DAF import data_assimilation, forecasting
from torch_topological.nn import VietorisRipsComplex, WassersteinDistance

import difftopo as dt
from benchmarks.checks import within
from benchmarks.harness import Row

da = dt.assimilation
NOISE = 0.04
PUBLISHED = {"width": 0.005, "ridge": 4e-5, "standardize": False}


def rows() -> Iterator[Row]:
    times = 0.02 * torch.arange(12_500, dtype=torch.float64)
    truth = dt.simulate(dt.systems.lorenz, [3.0, -2, 20], times)[500:]
    observed = truth + NOISE**0.5 * torch.from_numpy(
        np.random.default_rng(2027).normal(size=(12_000, 3))
    )
    yield from linear_rows(sunspots.load_pandas().data["SUNACTIVITY"].to_numpy(copy=True))
    yield roll_out_row(observed)
    yield rafda_row(observed, truth)
    yield tada_row(observed)
    right = truth[:1000].numpy()
    wrong = right + 1e-3 * np.exp(np.arange(1000) / 50)[:, None]
    yield Row(
        "forecast time, 1,000 steps",
        lambda: da.forecast_time(wrong, right, error="cumulative").time,
        {"teaspoon": lambda: forecasting.forecast_time(wrong.T, right.T)},
        within(0),
    )


def linear_rows(series: np.ndarray) -> Iterator[Row]:
    def ours(p: int, q: int):
        return lambda: da.ARMA(p, q).fit(series).forecast(series, 20).detach().numpy()

    yield Row(
        "AR(9) of the sunspots, fit and forecast",
        ours(9, 0),
        {"statsmodels": lambda: AutoReg(series, 9).fit().forecast(20)},
        within(1e-6),
    )
    yield Row(
        "ARMA(2, 1) of the sunspots, fit and forecast",
        ours(2, 1),
        {"statsmodels": lambda: ARIMA(series, order=(2, 0, 1)).fit().forecast(20)},
        within(0.1),
    )


def roll_out_row(observed: torch.Tensor) -> Row:
    model = da.RandomFeatures(**PUBLISHED).fit(observed[:4000]).requires_grad_(False)
    layers, start = (model.inner.numpy(), model.bias.numpy()[:, None]), observed[4000:4001]

    def teaspoon():
        return forecasting.get_forecast(start.numpy().T, model.weight.numpy(), layers, 501).T[1:]

    return Row(
        "300 random features, 500 steps",
        lambda: model.forecast(start, 500).numpy(),
        {"teaspoon": teaspoon},
        within(1e-3),
    )


def rafda_row(observed: torch.Tensor, truth: torch.Tensor) -> Row:
    """teaspoon takes minutes over 4,000 steps, so both do 100. Each includes its ridge fit.

    That favours teaspoon: our time is then mostly the setting up, and its time is nearly all steps.
    """

    def error(step) -> float:
        return (step(truth[:100]) - truth[1:101]).square().mean().sqrt().item()

    def ours():
        model = da.RandomFeatures(**PUBLISHED)
        learnt = da.rafda(model, observed[:101], NOISE, members=1000, spread=1000).model.model
        return error(lambda states: learnt(states[:, None]))

    def teaspoon():
        found = data_assimilation.rafda(observed[:101].numpy().T, 300, NOISE * np.eye(3), seed=1)
        readout, inner, bias = map(torch.from_numpy, found)
        return error(lambda states: (readout @ (inner @ states.T + bias).tanh()).T)

    def both_beat_the_noise(*errors: float) -> None:
        assert max(errors) < NOISE**0.5, errors

    name = "RAFDA, 300 features, 1,000 members: 100 steps"
    return Row(name, ours, {"teaspoon": teaspoon}, both_beat_the_noise)


class EuclideanWasserstein(WassersteinDistance):
    """torch_topological's `p` reaches only the diagonal: between bars it uses the maximum norm."""

    def _make_distance_matrix(self, a, b):
        between = torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist")
        upper = torch.hstack([between, self._distance_to_diagonal(a)[:, None]])
        return torch.vstack([upper, torch.nn.functional.pad(self._distance_to_diagonal(b), (0, 1))])


def tada_row(observed: torch.Tensor) -> Row:
    """A step is the update, the roll-out that checks it for divergence, and the next forecast.

    Each call takes the next steps of its own stream, and the first calls are compared. The peer
    makes no periodic checks, so neither do we.
    """
    lr, count = 1e-7, 20
    model = da.RandomFeatures(**PUBLISHED).fit(observed[:4000])
    stream = da.TADA(model, observed[3949:4000], optimizer="sign", lr=lr, gain=1, check_every=None)
    stream.assimilate(observed[4000:4050])
    weight, inner, bias = stream.model.weight.detach().clone(), model.inner, model.bias
    rips, distance = VietorisRipsComplex(dim=1), EuclideanWasserstein(p=2, q=1)
    samples, ends = itertools.cycle(observed[4050:]), itertools.cycle(range(4051, len(observed)))

    def ours():
        for sample in itertools.islice(samples, count):
            stream.update(sample)
        return stream.model.weight.detach().numpy().copy()

    def rolled(state: torch.Tensor, steps: int) -> torch.Tensor:
        path = [state]
        for _ in range(steps):
            path.append(weight @ torch.addmv(bias, inner, path[-1]).tanh())
        return torch.stack(path[1:])

    def torch_topological():
        weight.requires_grad_()
        for end in itertools.islice(ends, count):
            window, forecast = observed[end - 50 : end], rolled(observed[end - 51], 50)
            errors = (observed[3949:3999] @ inner.T + bias).tanh() @ weight.T - observed[3950:4000]
            loss = distance(rips(forecast), rips(window))
            for bars in (*rips(forecast - window), *rips(errors)):
                loss = loss + bars.diagram.diff().sum() / 2**0.5
            move = lr * torch.autograd.grad(loss, weight)[0].sign()
            with torch.no_grad():
                weight.sub_(move)
                if rolled(observed[end - 51], 50).dist(window) > 2 * forecast.dist(window):
                    weight.add_(move)
                rolled(window[-1], 1)
        return weight.detach().numpy().copy()

    name = f"{count} TADA steps, window of 50, 300 features"
    return Row(name, ours, {"torch_topological": torch_topological}, within(lr / 2))
