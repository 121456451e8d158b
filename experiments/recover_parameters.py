"""Recover two parameters of the Rössler system from one noisy coordinate, by its diagram alone.

The measurement has its own initial state and phase, so a fit sample by sample has nothing to hold.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from matplotlib import pyplot
from navigation_problems import ROSSLER

import difftopo as dt

FIGURE = Path("figures/recover_parameters.png")
TRUTHS = {
    "period 2": {"a": 0.1, "c": 6.0},
    "period 3": {"a": 0.2, "c": 5.3},
    "chaotic": {"a": 0.15, "c": 10.0},
}
START = {"a": 0.25, "c": 13}
NOISE = 0.05  # of the signal's standard deviation


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5, help="draws of the noise")
    repeats = parser.parse_args().repeats

    figure, axes = pyplot.subplots(2, len(TRUTHS), figsize=(15, 7.5), layout="constrained")
    print("| Motion | a | Found | c | Found |\n|---|--:|--:|--:|--:|")
    for (name, truth), (above, below) in zip(TRUTHS.items(), axes.T, strict=True):
        signals = [measure(truth, seed) for seed in range(repeats)]
        paths = [recover(signal, seed) for seed, signal in enumerate(signals)]
        cells = [name]
        for parameter, value in truth.items():
            found = [path.best[parameter] for path in paths]
            cells += [
                f"{value:g}",
                f"{np.median(found):.3g} ({min(found):.3g} to {max(found):.3g})",
            ]
        print(f"| {' | '.join(cells)} |", flush=True)

        times = ROSSLER.t[: len(signals[0])]
        above.plot(times, signals[0], ".", markersize=2, label="measured")
        above.plot(times, observe(ROSSLER.y0, paths[0].best), linewidth=0.8, label="recovered")
        above.set(title=name, xlabel="t", ylabel="x")
        above.legend(loc="upper right")
        dt.plot.path(paths[0], ax=below).plot(*truth.values(), "k+", markersize=18)

    FIGURE.parent.mkdir(exist_ok=True)
    figure.savefig(FIGURE, dpi=110)
    print(f"Saved {FIGURE}; a cross marks the truth")


def observe(y0: list[float], params: dict[str, float]) -> torch.Tensor:
    return dt.simulate(ROSSLER.f, y0, ROSSLER.t, params=params)[ROSSLER.samples // 2 :, 0]


def measure(truth: dict[str, float], seed: int) -> torch.Tensor:
    clean = observe([5, -3, 0.1], truth)
    noise = torch.randn(len(clean), generator=torch.Generator().manual_seed(seed))
    return clean + NOISE * clean.std() * noise


def recover(signal: torch.Tensor, seed: int) -> dt.navigation.Path:
    goal = dt.navigation.match_signal(signal).observing(0)
    return dt.navigate(
        ROSSLER.f, ROSSLER.y0, ROSSLER.t, goal, start=START, bounds=ROSSLER.bounds, seed=seed
    )


if __name__ == "__main__":
    main()
