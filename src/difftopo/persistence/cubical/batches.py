"""Check a batch of fields, and share it out among threads in stacks that fit the cache."""

import math
from collections.abc import Sequence

from difftopo._runtime.jit import Array
from difftopo._runtime.threads import map_chunks
from difftopo.persistence.cubical.fields import field_pairs
from difftopo.persistence.cubical.grid import layout_of
from difftopo.persistence.cubical.pairs import Pairs, no_pairs, padded_pairs
from difftopo.persistence.cubical.signals import signal_pairs

_STACK = 1 << 18  # pixels; small fields are taken together up to this many
_SECONDS_PER_PIXEL = {1: 1e-8, 2: 5e-8, 3: 5e-7}
_MOST_PIXELS = {1: 2**30, 2: 16_384**2, 3: 512**3}  # with their walls they fit 32-bit indices


def check_size(shape: Sequence[int], name: str) -> None:
    """Refuse a single signal, image or volume that is too large."""
    size, limit = math.prod(shape), _MOST_PIXELS[len(shape)]
    if size > limit:
        raise ValueError(
            f"{name} has {size:,} values in one item of shape {tuple(shape)}, above the limit of "
            f"{limit:,}; downsample it, or cut it into tiles and pass those as a batch"
        )


def check_levels(values: Array, name: str, superlevel: bool) -> None:
    """Refuse NaN, and the infinity that would enter before everything else."""
    first = -values.max(initial=0) if superlevel else values.min(initial=0)
    if math.isnan(first):
        raise ValueError(
            f"{name} contains NaN; mask with {'-inf' if superlevel else '+inf'} instead"
        )
    if math.isinf(first):
        found, mask, kind = ("+", "-", "super") if superlevel else ("-", "+", "sub")
        raise ValueError(
            f"{name} contains {found}inf, where a class would be born at an infinite value; "
            f"{kind}level sets are masked with {mask}inf"
        )


def critical_pixels(
    fields: Array,
    periodic: list[bool],
    top_cells: bool,
    superlevel: bool,
    max_dim: int,
    as_places: bool,
) -> list[Array]:
    """The pixels behind every bar of `(batch, *shape)` fields, as `padded_pairs` gives them."""
    shape, sign = fields.shape[1:], -1.0 if superlevel else 1.0
    ndim, layout = len(shape), layout_of(shape, tuple(periodic))
    per_stack = max(1, _STACK // math.prod(layout.vertices))

    def stack_pairs(stack: Array, stop: Array) -> list[Pairs]:
        check_levels(stack, "field", superlevel)
        if stack.size == 0:
            pairs = []
        elif ndim == 1 and not periodic[0]:
            pairs = [signal_pairs(stack, sign)]
        else:
            pairs = field_pairs(stack, sign, layout, top_cells, max_dim, stop)
        return pairs + [no_pairs(len(stack), ndim) for _ in range(len(pairs), max_dim + 1)]

    def job(start: int, end: int, stop: Array) -> list[list[Pairs]]:
        firsts = range(start, end, per_stack) or [start]  # an empty batch still has its dimensions
        stacks = [fields[first : min(first + per_stack, end)] for first in firsts]
        return [stack_pairs(stack, stop) for stack in stacks if not stop[0]]

    chunks = map_chunks(job, len(fields), seconds=fields.size * _SECONDS_PER_PIXEL[ndim])
    return padded_pairs(
        [part for chunk in chunks for part in chunk], fields, sign * math.inf, as_places
    )
