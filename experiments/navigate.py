"""Steer the Rössler and Lorenz systems from chaos to a periodic orbit, with a persistence loss."""

from pathlib import Path

import torch
from matplotlib import pyplot
from navigation_problems import LORENZ, ROSSLER, Problem
from tqdm import tqdm

import difftopo as dt

FIGURE = Path("figures/navigate.png")
GRID = 36
STARTS = [(ROSSLER, {"a": 0.25, "c": 11}), (LORENZ, {"rho": 190, "sigma": 20})]


def main() -> None:
    print("The first run compiles for a while; later ones start at once.")
    figure = pyplot.figure(figsize=(14, 9), layout="constrained")
    for (system, start), panel in zip(STARTS, figure.subfigures(len(STARTS)), strict=True):
        print(f"\n{system.name}", flush=True)
        path = dt.navigate(
            system.f,
            system.y0,
            system.t,
            dt.navigation.periodic(),
            start=start,
            bounds=system.bounds,
            progress=True,
        )
        dt.plot.path(path, landscape(system), ax=panel.add_subplot(1, 3, 2)).set_title(system.name)
        for label, params, column in (("start", start, 1), ("best", path.best, 3)):
            exponent = dt.lyapunov_exponent(system.f, system.y0, 30 * system.span, params=params)
            verdict = system.motion(params)
            values = ", ".join(f"{name} = {value:.4g}" for name, value in params.items())
            print(f"  {label:5}  {values:28} Lyapunov exponent {exponent:z7.4f}  {verdict}")

            states = dt.simulate(
                system.f, system.y0, torch.linspace(0, system.span, 20_000), params=params
            )
            ax = panel.add_subplot(1, 3, column, projection="3d")
            dt.plot.trajectory(states[len(states) // 2 :], labels="xyz", ax=ax)
            ax.locator_params(nbins=4)
            ax.set_title(f"{label}: {values}\nLyapunov exponent {exponent:z.3f}")
        print(f"  {path}")

    FIGURE.parent.mkdir(exist_ok=True)
    figure.savefig(FIGURE, dpi=120)
    print(f"\nSaved {FIGURE}")


def landscape(system: Problem) -> torch.Tensor:
    """The loss all over the box. It is only the figure's background: the search never sees it."""
    (across, xs), (up, ys) = (
        (name, torch.linspace(*ends, GRID)) for name, ends in system.bounds.items()
    )
    simulator, loss = dt.Simulator(system.f), dt.navigation.periodic()
    columns = tqdm(xs, desc="drawing the landscape", leave=False)
    return torch.stack(
        [loss(simulator(system.y0, system.t, params={across: x, up: ys})) for x in columns]
    )


if __name__ == "__main__":
    main()
