"""The work of a sweep, cut into chunks that any process can compute."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from difftopo._runtime.arguments import TensorLike, as_floats, check_finite, integer
from difftopo._runtime.jit import Array
from difftopo._runtime.threads import map_chunks
from difftopo.dynamics.equations import Stochastic
from difftopo.dynamics.problem import Field
from difftopo.dynamics.simulation import Simulator
from difftopo.navigation.sweeping.checkpoint import Chunk

_MOST_POINTS = 100_000_000
_CHUNK_NUMBERS = 4_000_000  # 32 MB of trajectories


@dataclass(frozen=True, eq=False)
class Job:
    """All that a worker needs. Calling it with a chunk's number computes that chunk."""

    simulator: Simulator
    y0: Tensor
    t: Tensor
    feature: Callable[[Tensor], TensorLike]
    grid: dict[str, Tensor]
    params: dict[str, Tensor]
    chunk_size: int

    @classmethod
    def checked(
        cls,
        f: Field | Simulator,
        y0: TensorLike,
        t: TensorLike,
        feature: Callable[[Tensor], TensorLike],
        grid: Mapping[str, TensorLike],
        params: Mapping[str, TensorLike],
        chunk_size: int | None,
    ) -> "Job":
        if not callable(feature):
            raise TypeError(f"feature must be a function of a trajectory, got {feature!r}")
        if not isinstance(grid, Mapping) or not grid:
            raise TypeError(
                "grid must map each swept parameter to its values, as in {'rho': [1, 2]}"
            )
        axes = {
            name: as_floats(values, f"grid[{name!r}]").detach().clone()
            for name, values in grid.items()
        }
        for name, values in axes.items():
            if values.ndim != 1 or len(values) == 0:
                raise ValueError(
                    f"grid[{name!r}] must be a list of values, got shape {tuple(values.shape)}"
                )
            check_finite(values.double().numpy(force=True), f"grid[{name!r}]")
        points = math.prod(map(len, axes.values()))
        if points > _MOST_POINTS:
            raise ValueError(
                f"grid has {points:,} points, above the limit of {_MOST_POINTS:,}; "
                "navigate searches without one"
            )
        simulator, state, times, fixed = trial_setup(f, y0, t, params, axes)
        for end in (torch.min, torch.max):  # refuse a bad value, such as a delay of 0, at once
            simulator(state, times[:1], params=fixed | {name: end(x) for name, x in axes.items()})
        if chunk_size is None:  # of the problem alone, so that another cluster can resume it
            chunk_size = max(
                1, min(256, 8 + points // 32, _CHUNK_NUMBERS // (len(times) * len(state)))
            )
        return cls(
            simulator,
            state,
            times,
            feature,
            axes,
            fixed,
            integer(chunk_size, "chunk_size", minimum=1),
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.grid.values()))

    @property
    def points(self) -> int:
        return math.prod(self.shape)

    def description(self) -> dict[str, Array]:
        """The inputs that a checkpoint must share to be resumed."""
        tensors = {"y0": self.y0, "t": self.t, "chunk_size": torch.tensor(self.chunk_size)}
        tensors |= {f"grid axis {k}, {name}": x for k, (name, x) in enumerate(self.grid.items())}
        tensors |= {f"params[{name!r}]": x for name, x in self.params.items()}
        return {name: x.double().numpy(force=True) for name, x in tensors.items()}

    def __call__(self, index: int) -> Chunk:
        return self.at(
            index, np.arange(min(self.chunk_size, self.points - index * self.chunk_size))
        )

    @torch.no_grad()
    def at(self, index: Array | int, offsets: Array) -> Chunk:
        """The results at these places within these chunks."""
        places = np.unravel_index(index * self.chunk_size + offsets, self.shape)
        moving = {name: x[at] for (name, x), at in zip(self.grid.items(), places, strict=True)}

        def run(items: int | slice) -> Tensor:
            params = self.params | {name: x[items] for name, x in moving.items()}
            return self.simulator(self.y0, self.t, params=params)

        # Alone, each point gets the same noise; in a batch it would depend on the chunks.
        noisy = isinstance(self.simulator.equation, Stochastic)
        states = torch.stack([run(k) for k in range(len(offsets))]) if noisy else run(slice(None))
        failed = ~states.isfinite().flatten(1).all(1).numpy(force=True)
        alive = np.flatnonzero(~failed).tolist()

        @torch.no_grad()
        def measure(start: int, end: int, stop: Array) -> list[Array]:
            results = (self.feature(states[item]) for item in alive[start:end] if not stop[0])
            return [
                as_floats(x, "the result of feature").double().numpy(force=True).copy()
                for x in results
            ]

        parts = map_chunks(
            measure, len(alive), seconds=math.inf if torch.get_num_threads() > 1 else 0
        )
        values = [value for part in parts for value in part]
        check_shapes({value.shape for value in values})
        return Chunk(np.array(values), failed)


def check_shapes(shapes: set[tuple[int, ...]]) -> None:
    if len(shapes) > 1:
        raise ValueError(f"feature must always give one shape, but gave {sorted(shapes)[:2]}")


def trial_setup(
    f: Field | Simulator,
    y0: TensorLike,
    t: TensorLike,
    params: Mapping[str, TensorLike],
    moving: Collection[str],
) -> tuple[Simulator, Tensor, Tensor, dict[str, Tensor]]:
    """A simulator whose failures are NaN, and one state, the times and the fixed parameters."""
    simulator = (f if isinstance(f, Simulator) else Simulator(f)).with_options(on_failure="nan")
    if isinstance(simulator.equation, Stochastic):
        seed = simulator.equation.seed
        simulator = simulator.with_options(
            seed=integer(0 if seed is None else seed, "seed", minimum=0)
        )
    state, times = as_floats(y0, "y0").detach(), as_floats(t, "t").detach()
    if state.ndim != 1 or times.ndim != 1 or state.numel() * times.numel() == 0:
        raise ValueError(
            f"y0 must be one state (d,) and t a list, "
            f"got {tuple(state.shape)} and {tuple(times.shape)}"
        )
    fixed = {name: as_floats(value, f"params[{name!r}]").detach() for name, value in params.items()}
    for name, value in fixed.items():
        if name in moving:
            raise ValueError(f"{name!r} is in both params and grid; it is either fixed or swept")
        if value.ndim != simulator.param_ndim.get(name, 0):
            raise ValueError(
                f"params[{name!r}] must be a single value; for a vector or matrix, pass "
                "Simulator(f, param_ndim=...) as f"
            )
    return simulator, state, times, fixed
