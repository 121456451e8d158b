"""How often each search leads from a chaotic start to a periodic orbit, in 160 simulations.

Every method minimises the same loss. Starts and ends are judged by a separate, long run.
"""

import argparse
from functools import partial

import numpy as np
import torch
from navigate import SYSTEMS, System
from tqdm import tqdm

import difftopo as dt

BUDGET = 160
STEP = 0.1  # navigate's default, with each parameter's range counted as 1
LOSS = dt.navigation.periodic()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--starts", type=int, default=20, help="for each system")
    parser.add_argument("--seed", type=int, default=1000, help="of the first start")
    options = parser.parse_args()
    methods = {
        "navigate": partial(by_navigate, method="hybrid"),
        'navigate, `method="gradient"`': partial(by_navigate, method="gradient"),
        "random search, same step length": by_random_steps,
        "random search, free": by_random_jumps,
    }
    seeds = range(options.seed, options.seed + options.starts)

    print("| System | Method | Periodic | Median loss |\n|---|---|--:|--:|")
    for system in SYSTEMS:
        starts = [chaotic_start(system, np.random.default_rng([seed, 0])) for seed in seeds]
        for name, method in methods.items():
            runs = tqdm(list(zip(starts, seeds, strict=True)), desc=name, leave=False, disable=None)
            ends, losses = zip(*(method(system, start, seed) for start, seed in runs), strict=True)
            count = sum(is_periodic(system, end) for end in ends)
            cells = [system.name, name, f"{count} / {len(ends)}", f"{np.median(losses):.2f}"]
            print(f"| {' | '.join(cells)} |", flush=True)


def parameters(system: System, points: np.ndarray) -> dict:
    """From the unit square to the box."""
    ranges = enumerate(system.bounds.items())
    return {name: low + (high - low) * points[..., i] for i, (name, (low, high)) in ranges}


def exponent(system: System, params: dict) -> float:
    return dt.lyapunov_exponent(system.f, system.y0, system.long_run, params=params).item()


def chaotic_start(system: System, random: np.random.Generator) -> np.ndarray:
    while True:
        point = random.random(2)
        if exponent(system, parameters(system, point)) > 3 * system.zero:
            return point


def is_periodic(system: System, params: dict) -> bool:
    """The exponent is zero, and the state is still moving at the end of the long run."""
    late = torch.cat([torch.zeros(1), system.long_run + system.t])
    states = dt.simulate(system.f, system.y0, late, params=params)[1:]
    moving = states.std(0).max() > 0.01 * states.abs().max()
    return bool(moving) and abs(exponent(system, params)) < system.zero


def losses_at(system: System, points: np.ndarray) -> torch.Tensor:
    return LOSS(dt.simulate(system.f, system.y0, system.t, params=parameters(system, points)))


def by_navigate(system: System, start: np.ndarray, seed: int, method: str) -> tuple[dict, float]:
    options = {"start": parameters(system, start), "bounds": system.bounds, "budget": BUDGET}
    path = dt.navigate(system.f, system.y0, system.t, LOSS, method=method, seed=seed, **options)
    return path.best, path.best_loss


def by_random_jumps(system: System, start: np.ndarray, seed: int) -> tuple[dict, float]:
    """The best of points drawn from the whole box."""
    points = np.random.default_rng([seed, 1]).random((BUDGET, 2))
    loss, best = losses_at(system, points).min(0)
    return parameters(system, points[best]), loss.item()


def by_random_steps(system: System, start: np.ndarray, seed: int) -> tuple[dict, float]:
    """Try a full step in a random direction, and keep it if the loss falls."""
    point, loss = start, losses_at(system, start).item()
    for angle in np.random.default_rng([seed, 1]).uniform(0, 2 * np.pi, BUDGET - 1):
        trial = np.clip(point + STEP * np.array([np.cos(angle), np.sin(angle)]), 0, 1)
        if (trial_loss := losses_at(system, trial).item()) < loss:
            point, loss = trial, trial_loss
    return parameters(system, point), loss


if __name__ == "__main__":
    main()
