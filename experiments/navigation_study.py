"""How often, and how soon, each search leads from a chaotic start to a periodic orbit.

All searches have the same loss, starts, budget, step length and forbidden region. Starts and ends
are judged by a separate long run.
"""

import argparse
import math
import warnings
from pathlib import Path

import numpy as np
from matplotlib import pyplot
from navigation_problems import HARD, TUNED, UNSEEN, Problem

import difftopo as dt
from difftopo.navigation import Landscape, forbid_parameters, periodic

FIGURE = Path("figures/navigation_study.png")
BUDGET = 160
GROUPS = {"tuned": TUNED, "hard": HARD, "unseen": UNSEEN}
SURVEY = {"tuned": 100, "hard": 400, "unseen": 100}  # points from which the periodic share is taken


def random_search(landscape: Landscape, start: np.ndarray, random: np.random.Generator) -> None:
    """Draw points from the whole box, and step towards each from the nearest earlier trial."""
    landscape.sample(start)
    while True:
        landscape.sample(landscape.approach(random.random(len(start))))


def cma_es(landscape: Landscape, start: np.ndarray, random: np.random.Generator) -> None:
    """CMA-ES with restarts, whose candidates are approached in the same way."""
    import cma

    def loss(candidate: np.ndarray) -> float:
        return min(landscape.sample(landscape.approach(candidate)), 10)

    landscape.sample(start)
    while True:
        options = {"bounds": [0, 1], "seed": int(random.integers(1, 2**31)), "verbose": -9}
        strategy = cma.CMAEvolutionStrategy(start, 0.3, options)
        while not strategy.stop():
            candidates = strategy.ask()
            strategy.tell(candidates, [loss(candidate) for candidate in candidates])


METHODS = {
    "hybrid": "hybrid",
    "CMA-ES": cma_es,
    "random": random_search,
    "global": "global",
    "local": "local",
    "gradient": "gradient",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS)[:3])
    parser.add_argument("--starts", type=int, default=20, help="for each problem")
    parser.add_argument("--seed", type=int, default=1000)
    options = parser.parse_args()
    warnings.filterwarnings("error", "navigation was interrupted")  # let Ctrl-C end the study

    print("| Problem | Periodic share | Defaults |", " | ".join(options.methods), "|")
    print("|---|--:|--:|" + "--:|" * len(options.methods), flush=True)
    costs: dict[str, list[float]] = {name: [] for name in options.methods}
    for group in options.groups:
        for problem in GROUPS[group]:
            share, starts = survey(problem, SURVEY[group], options.starts, options.seed)
            runs = list(enumerate(starts, options.seed))
            # No long run may overrule the search here: it has its budget and no more.
            ends = [search(problem, start, seed=seed, verify=False).best for seed, start in runs]
            cells = [f"{share:.1%}", str(sum(problem.motion(end) == "periodic" for end in ends))]
            for name in options.methods:
                counts, lengths = np.array([race(problem, name, *run) for run in runs]).T
                costs[name].extend(counts)
                successes, medians = np.isfinite(counts).sum(), np.median([counts, lengths], 1)
                cells.append(f"{successes}; {medians[0]:g}; {medians[1]:.2f}")
            print(f"| {problem.name} | {' | '.join(cells)} |", flush=True)

    print(f"\nDefaults: successes of {options.starts}, after the whole budget.")
    print("Each method, stopped at the goal: successes; median simulations; median path length.")
    for name, counts in costs.items():
        print(f"{name}: {np.isfinite(counts).sum()} of {len(counts)}, median {np.median(counts):g}")
    draw(costs)


def survey(problem: Problem, size: int, count: int, seed: int) -> tuple[float, list[dict]]:
    """The share of the box that is periodic, and chaotic starts outside the forbidden region."""
    random, motions, starts = np.random.default_rng(seed), [], []
    while len(motions) < size or len(starts) < count:
        params = problem.parameters(random.random(len(problem.bounds)))
        motions.append(problem.motion(params))
        if motions[-1] == "chaotic" and not problem.in_central_ball(**params):
            starts.append(params)
    return motions.count("periodic") / len(motions), starts[:count]


def search(problem: Problem, start: dict, **options) -> dt.navigation.Path:
    goal = periodic() + forbid_parameters(problem.in_central_ball)
    options = {"start": start, "bounds": problem.bounds, "budget": BUDGET, **options}
    return dt.navigate(problem.f, problem.y0, problem.t, goal, **options)


def race(problem: Problem, method: str, seed: int, start: dict) -> tuple[float, float]:
    """The simulations and the path length to a periodic orbit; infinite if none is found."""
    path = search(problem, start, method=METHODS[method], seed=seed, stop_at_goal=True)
    success = problem.motion(path.best) == "periodic"
    return (path.simulations, path.length) if success else (math.inf, math.inf)


def draw(costs: dict[str, list[float]]) -> None:
    figure, ax = pyplot.subplots(figsize=(6, 4), layout="constrained")
    budgets = np.arange(1, BUDGET + 1)
    for name, counts in costs.items():
        ax.step(budgets, (np.array(counts)[:, None] <= budgets).mean(0), where="post", label=name)
    ax.set(xscale="log", xlabel="simulations", ylabel="share of starts led to a periodic orbit")
    ax.legend()
    FIGURE.parent.mkdir(exist_ok=True)
    figure.savefig(FIGURE, dpi=120)
    print(f"Saved {FIGURE}")


if __name__ == "__main__":
    main()
