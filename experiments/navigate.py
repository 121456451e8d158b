"""Steer the Rössler and Lorenz systems from chaos to a periodic orbit, with a persistence loss."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from matplotlib import pyplot
from tqdm import tqdm

import difftopo as dt

FIGURE = Path("figures/navigate.png")
GRID = 36


@dataclass(frozen=True)
class System:
    """A flow, a box of its parameters, and how to tell order from chaos in it."""

    name: str
    f: Callable[..., torch.Tensor]
    y0: list[float]
    t: torch.Tensor
    bounds: dict[str, tuple[float, float]]
    start: dict[str, float]
    long_run: float  # for the Lyapunov exponent
    zero: float  # smaller exponents count as zero


SYSTEMS = [
    System(
        name="Rössler",
        f=dt.systems.rossler,
        y0=[-0.4, 0.6, 1.0],
        t=torch.linspace(0, 200, 2500),
        bounds={"a": (0.05, 0.3), "c": (4, 14)},
        start={"a": 0.25, "c": 11},
        long_run=4800,
        zero=0.005,
    ),
    System(
        name="Lorenz",
        f=dt.systems.lorenz,
        y0=[1.0, 1.0, 1.0],
        t=torch.linspace(0, 10, 1000),
        bounds={"rho": (80, 300), "sigma": (4, 50)},
        start={"rho": 190, "sigma": 20},
        long_run=600,
        zero=0.02,
    ),
]


def main() -> None:
    print("The first run compiles for a while; later ones start at once.")
    figure = pyplot.figure(figsize=(14, 9), layout="constrained")
    for system, panel in zip(SYSTEMS, figure.subfigures(len(SYSTEMS)), strict=True):
        print(f"\n{system.name}", flush=True)
        path = dt.navigate(
            system.f,
            system.y0,
            system.t,
            dt.navigation.periodic(),
            start=system.start,
            bounds=system.bounds,
            progress=True,
        )
        dt.plot.path(path, landscape(system), ax=panel.add_subplot(1, 3, 2)).set_title(system.name)
        for label, params, column in (("start", system.start, 1), ("best", path.best, 3)):
            exponent = dt.lyapunov_exponent(system.f, system.y0, system.long_run, params=params)
            verdict = "regular" if exponent < system.zero else "chaotic"
            values = ", ".join(f"{name} = {value:.4g}" for name, value in params.items())
            print(f"  {label:5}  {values:28} Lyapunov exponent {exponent:z7.4f}  {verdict}")

            states = dt.simulate(system.f, system.y0, system.t, params=params)
            ax = panel.add_subplot(1, 3, column, projection="3d")
            dt.plot.trajectory(states[len(states) // 2 :], labels="xyz", ax=ax)
            ax.set_title(f"{label}: {values}\nLyapunov exponent {exponent:z.3f}")
        print(f"  {path}")

    FIGURE.parent.mkdir(exist_ok=True)
    figure.savefig(FIGURE, dpi=120)
    print(f"\nSaved {FIGURE}")


def landscape(system: System) -> torch.Tensor:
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
