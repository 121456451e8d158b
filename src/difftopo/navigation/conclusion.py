"""From the record of a search to its result: choose a route, and verify it."""

import math
from functools import cache

import numpy as np
import torch

from difftopo._runtime.jit import Array
from difftopo.diagram import Diagram
from difftopo.dynamics.stepping import SimulationError
from difftopo.navigation.landscape import Landscape, SearchOver
from difftopo.navigation.path import Path
from difftopo.navigation.routes import Router
from difftopo.navigation.sources import Simulation
from difftopo.navigation.verdict import Verdict, from_long_run, from_trial

_CANDIDATES = 4  # ends to try, if a long run shows that a trial only seemed to meet the goal
_BESIDE = 0.1  # a point this near to a segment, as a share of its length, is on it
_WAYPOINTS = (0.5, 0.25, 0.75)  # where a segment is tested against regions of diagram space


class Conclusion:
    """Makes the `Path` of a search that has at least one good trial."""

    def __init__(self, landscape: Landscape, *, verify: bool) -> None:
        self._landscape, self._verify, self._checks = landscape, verify, 0
        self._router = Router(landscape, cache(self._passable))
        self._verdict = cache(self._judge)
        self._confirmed: list[int] = []

    @torch.no_grad()
    def stop_if_reached(self) -> None:
        """End the search if its latest trial reaches the goal."""
        trials = self._landscape.trials
        latest = len(trials) - 1
        if trials[latest].met and trials[latest].reachable and self._verdict(latest).reached:
            self._confirmed = self._router.route(latest)
            if self._confirmed:
                raise SearchOver

    @torch.no_grad()
    def path(self, *, interrupted: bool) -> Path:
        landscape = self._landscape
        route, verdict = self._choose()
        trials = landscape.space.box.from_unit(torch.tensor(landscape.points))
        losses = torch.tensor(landscape.losses)
        return Path(
            best=self._parameters(route[-1]),
            best_loss=losses[route[-1]].item(),
            verdict=verdict,
            points={name: values[route] for name, values in trials.items()},
            losses=losses[route],
            diagrams=Diagram.from_pairs([landscape.trials[index].pairs for index in route]),
            trials=trials,
            trial_losses=losses,
            checks=self._checks,
            interrupted=interrupted,
            bounds=landscape.space.box.bounds,
        )

    def _choose(self) -> tuple[list[int], Verdict]:
        """The route to the best trial whose verdict holds; or else to the best of all."""
        if self._confirmed:
            return self._confirmed, self._verdict(self._confirmed[-1])
        trials, apart = self._landscape.trials, self._landscape.space.step_length / 2
        good = (i for i, trial in enumerate(trials) if trial.reachable and trial.loss < math.inf)
        rejected: list[list[int]] = []
        for end in sorted(good, key=lambda index: trials[index].rank):
            if rejected and (len(rejected) == _CANDIDATES or not trials[end].met):
                break
            # The neighbours of a false end are likely to be false too.
            near = any(math.dist(trials[end].point, trials[x[-1]].point) < apart for x in rejected)
            if not near and (route := self._router.route(end)):
                if self._verdict(end).reached is not False:
                    return route, self._verdict(end)
                rejected.append(route)
        if not rejected:
            raise SimulationError("every route from start crosses a forbidden region")
        return rejected[0], self._verdict(rejected[0][-1])

    def _judge(self, index: int) -> Verdict:
        landscape, trial = self._landscape, self._landscape.trials[index]
        assert trial.score is not None
        assert trial.ends is not None
        if not (self._verify and isinstance(landscape.source, Simulation)):
            return from_trial(trial.score)
        self._checks += 2
        params = self._parameters(index)
        return from_long_run(landscape.source, landscape.objective, trial.score, params, trial.ends)

    def _passable(self, origin: int, end: int) -> bool:
        landscape, space = self._landscape, self._landscape.space
        first, last = landscape.points[[origin, end]]
        if not space.clear(first, last):
            return False
        if np.isfinite(landscape.losses[origin]) and self._meets_bad_trial(first, last):
            return False
        guarded = any(term.mandatory for term in landscape.objective.terms)
        if not (guarded and self._verify) or space.sites is not None:
            return True
        for share in _WAYPOINTS:
            self._checks += 1
            _, score = landscape.evaluate(torch.tensor(first + share * (last - first)), origin)
            if score is None:
                return bool(np.isinf(landscape.losses[origin]))
            if score.forbidden:
                return False
        return True

    def _meets_bad_trial(self, first: Array, last: Array) -> bool:
        """Whether a trial that failed or was forbidden lies along the segment."""
        landscape, step = self._landscape, last - first
        offsets = landscape.points[np.isinf(landscape.losses)] - first
        along = offsets @ step / (step @ step or 1)
        aside = np.linalg.norm(offsets - along[:, None] * step, axis=1)
        return bool(((along > 0) & (along < 1) & (aside < _BESIDE * np.linalg.norm(step))).any())

    def _parameters(self, index: int) -> dict[str, float]:
        values = self._landscape.space.box.from_unit(torch.tensor(self._landscape.points[index]))
        return {name: value.item() for name, value in values.items()}
