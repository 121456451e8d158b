"""From the record of a search to its result: choose a route, and verify it."""

from itertools import islice

import numpy as np
import torch

from difftopo.diagram import Diagram
from difftopo.navigation.landscape import Landscape
from difftopo.navigation.path import Path
from difftopo.navigation.routes import routes
from difftopo.navigation.sources import Simulation
from difftopo.navigation.verdict import Verdict, from_long_run, from_trial

_CANDIDATES = 4  # ends to try, if a long run shows that a trial only seemed to meet the goal
_WAYPOINTS = (0.5, 0.25, 0.75)  # where a segment is tested against regions of diagram space


class Conclusion:
    """Makes the `Path` of a search that has at least one good trial."""

    def __init__(self, landscape: Landscape, *, verify: bool) -> None:
        self._landscape, self._verify, self._checks = landscape, verify, 0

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
            records=landscape.records,
            checks=self._checks,
            interrupted=interrupted,
            bounds=landscape.space.box.bounds,
        )

    def _choose(self) -> tuple[list[int], Verdict]:
        landscape = self._landscape
        rejected: list[tuple[list[int], Verdict]] = []
        found = routes(landscape, self._passable, retrace=landscape.continuation)
        for route in islice(found, _CANDIDATES):
            if rejected and not landscape.trials[route[-1]].met:
                break
            verdict = self._judge(route[-1])
            if verdict.reached is not False:
                return route, verdict
            rejected.append((route, verdict))
        return rejected[0]

    def _judge(self, index: int) -> Verdict:
        landscape, trial = self._landscape, self._landscape.trials[index]
        assert trial.score is not None
        assert trial.ends is not None
        if not (self._verify and isinstance(landscape.source, Simulation)):
            return from_trial(trial.score)
        self._checks += 2
        params = self._parameters(index)
        return from_long_run(
            landscape.source, landscape.objective, trial.score, params, trial.ends[0]
        )

    def _passable(self, origin: int, end: int) -> bool:
        landscape, space = self._landscape, self._landscape.space
        first, last = landscape.points[[origin, end]]
        if not space.clear(first, last):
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

    def _parameters(self, index: int) -> dict[str, float]:
        values = self._landscape.space.box.from_unit(torch.tensor(self._landscape.points[index]))
        return {name: value.item() for name, value in values.items()}
