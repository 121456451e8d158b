"""Reading height maps, and the pits in them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from difftopo._runtime.arguments import as_floats, broadcasts, finite_number, widened
from difftopo.persistence.level_sets import sublevel
from difftopo.signals.series import finite
from difftopo.texture.levelling import levelled

_STRIKE_SHARE = 0.25  # of the deepest pit; shallower ones are taken for roughness
_NOISE_DEPTH = 5.5  # standard deviations; white noise digs no deeper pit in a million pixels
_SPECK = 4  # times the range of its neighbours; the tip of a cone has 2.4


class Pits(NamedTuple):
    """Every local minimum of each surface, the deepest first. Padding has depth 0."""

    heights: Tensor  # (..., rows, columns), as levelled
    floor: Tensor  # (..., pits)
    depth: Tensor  # (..., pits)
    pixel: Tensor  # (..., pits, 2)
    noise: Tensor  # (..., 1), the standard deviation of the pixels' noise


def as_surface(value: Any, name: str) -> Tensor:
    surface = as_floats(value, name)
    if surface.ndim < 2 or min(surface.shape[-2:]) < 2:
        raise ValueError(
            f"{name} must be heights of shape (..., rows, columns), at least 2 by 2, "
            f"got shape {tuple(surface.shape)}"
        )
    return finite(surface, name)


def as_surfaces(nominal: Any, measured: Any) -> tuple[Tensor, Tensor]:
    """Two surfaces of one dtype and device, whose batch axes broadcast."""
    first, second = as_surface(nominal, "nominal"), as_surface(measured, "measured")
    if not broadcasts(first.shape[:-2], second.shape[:-2]):
        raise ValueError(
            "the batch axes of nominal and measured must broadcast, "
            f"got shapes {tuple(first.shape)} and {tuple(second.shape)}"
        )
    dtype = torch.promote_types(first.dtype, second.dtype)
    device = second.device if isinstance(measured, Tensor) else first.device
    return first.to(device, dtype), second.to(device, dtype)


def pits_of(surface: Tensor, detrend: bool) -> Pits:
    """The bars of H0, with an end for the one that never dies."""
    given = _without_specks(widened(surface))
    heights = levelled(given) if detrend else given
    noise = _noise_deviation(heights)
    (h0,) = sublevel(heights, 2, max_dim=0)
    assert h0.birth_cell is not None
    if h0.mask.shape[-1] == 0:  # an empty batch
        blank = heights[..., 0, :1]
        return Pits(heights, blank, blank, h0.birth_cell.new_zeros(*blank.shape, 2), noise)
    endless = h0.death.isinf()
    mortal = h0.finite()

    # The lowest pit is given the rim of the nearest strike, which a tilt moves along with it.
    # If it is the only strike, its rim is the median height round the edge of the surface.
    lowest = endless.long().argmax(-1, keepdim=True)
    edge = torch.cat([heights[..., k, :] for k in (0, -1)] + [heights[..., k] for k in (0, -1)], -1)
    land = edge.sort().values[..., edge.shape[-1] // 2, None]
    deepest = mortal.lifetime.amax(-1, keepdim=True).maximum(land - h0.birth.gather(-1, lowest))
    others = mortal.lifetime > _least_strike(deepest, noise)
    offsets = h0.birth_cell - h0.birth_cell.take_along_dim(lowest[..., None], -2)
    distances = offsets.square().sum(-1).masked_fill(~others, torch.iinfo(torch.int64).max)
    rim = mortal.death.gather(-1, distances.argmin(-1, keepdim=True))
    rim = rim.where(others.any(-1, keepdim=True), land)

    depth, order = (rim.where(endless, mortal.death) - h0.birth).sort(descending=True, stable=True)
    if detrend:  # rounding leaves dimples in a plane
        largest = given.detach().abs().amax((-2, -1))[..., None]
        depth = depth * (depth > 8 * torch.finfo(given.dtype).eps * largest)
    pixel = h0.birth_cell.take_along_dim(order[..., None], -2)
    return Pits(heights, h0.birth.gather(-1, order), depth, pixel, noise)


def _without_specks(heights: Tensor) -> Tensor:
    """Raise each pixel that lies far below all its neighbours, unless nothing else is there.

    Such a pixel is a fault of the scan. As the deepest pit, it would hide all the strikes.
    """
    lowest, highest = _of_neighbours(heights), -_of_neighbours(-heights.detach())
    cleaned = lowest.where(lowest - heights > _SPECK * (highest - lowest), heights)
    flat = cleaned.amax((-2, -1), keepdim=True) == cleaned.amin((-2, -1), keepdim=True)
    return heights.where(flat, cleaned)


def _of_neighbours(heights: Tensor) -> Tensor:
    """The least of the eight pixels round each."""
    padded = pad(heights, (1, 1, 1, 1), value=torch.inf)
    beside = padded[..., :-2].minimum(padded[..., 2:])
    threes = beside.minimum(padded[..., 1:-1])
    return beside[..., 1:-1, :].minimum(threes[..., :-2, :]).minimum(threes[..., 2:, :])


def least_depth(pits: Pits, min_depth: float | None, design: Pits | None = None) -> Tensor | float:
    """What a pit must exceed to be a strike, on a surface made to a `design` if there is one."""
    if min_depth is None:
        return _least_strike((design or pits).depth[..., :1], pits.noise)
    return finite_number(min_depth, "min_depth")


def _least_strike(deepest: Tensor, noise: Tensor) -> Tensor:
    """A share of the `deepest` pit, or up to twice that if the pixels' noise digs so deep."""
    least = _STRIKE_SHARE * deepest.detach()
    return least.maximum(_NOISE_DEPTH * noise).minimum(2 * least)


def _noise_deviation(heights: Tensor) -> Tensor:
    twists = heights.detach().diff(dim=-1).diff(dim=-2)  # of twice the noise's deviation
    return twists[..., ::2, ::2].abs().flatten(-2).median(-1, keepdim=True).values / 1.349
