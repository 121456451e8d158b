"""Homology classes as sums of loops, kept up to date lazily as loops die.

A class is the place of its entry in one pool of integers: what the class has since become (or
itself), its number of loops, and those loops from the youngest down. The pool starts with the class
zero and then with each loop alone, so that a loop has died when its own entry points elsewhere.
`pool[-1]` is the first free place.
"""

import numpy as np

from difftopo._runtime.jit import Array, kernel, leaf
from difftopo.persistence.structures.column import is_zero, pop_largest, toggle

ZERO = 0


@kernel
def new_pool(loops: int) -> Array:
    """A pool in which all `loops` are alive."""
    pool = np.empty(16 * loops + 32, np.int64)
    pool[ZERO], pool[ZERO + 1] = ZERO, 0
    for loop in range(loops):
        place = alone(loop)
        pool[place], pool[place + 1], pool[place + 2] = place, 1, loop
    pool[-1] = alone(loops)
    return pool


@kernel
def larger_pool(pool: Array) -> Array:
    """A copy with twice the room."""
    if len(pool) >= 2**30:
        raise MemoryError("the classes of H1 no longer fit their index type")
    larger = np.empty(2 * len(pool), np.int64)
    for place in range(pool[-1]):
        larger[place] = pool[place]
    larger[-1] = pool[-1]
    return larger


@leaf
def has_room(pool: Array, alive: int) -> bool:
    """Whether the few classes that one triangle can make will fit."""
    return pool[-1] + 5 * (alive + 2) < len(pool)


@leaf
def alone(loop: int) -> int:
    """The class of one loop."""
    return 2 + 3 * loop


@leaf
def current(pool: Array, total: Array, place: int) -> int:
    """The same class written in living loops. `total` is a zero column for scratch."""
    latest = place
    while pool[latest] != latest:
        latest = pool[latest]
    for i in range(latest + 2, latest + 2 + pool[latest + 1]):
        if pool[alone(pool[i])] != alone(pool[i]):
            add(pool, total, latest)
            pool[latest] = store(pool, total)
            latest = pool[latest]
            break
    pool[place] = latest
    return latest


@leaf
def add(pool: Array, total: Array, place: int) -> None:
    """Add a class to the column `total`."""
    for i in range(place + 2, place + 2 + pool[place + 1]):
        toggle(total, pool[i])


@leaf
def store(pool: Array, total: Array) -> int:
    """Empty `total` into a class of living loops."""
    place = pool[-1]
    end = place + 2
    while not is_zero(total):
        loop = pop_largest(total)
        if pool[alone(loop)] == alone(loop):
            pool[end] = loop
            end += 1
        else:
            add(pool, total, pool[alone(loop)])
    count = end - place - 2
    if count < 2:
        return ZERO if count == 0 else alone(pool[place + 2])
    pool[place], pool[place + 1], pool[-1] = place, count, end
    return place


@leaf
def kill_youngest(pool: Array, total: Array, place: int) -> int:
    """Declare a non-zero current class to be zero. Return the loop that dies of it."""
    add(pool, total, place)
    loop = pop_largest(total)
    pool[alone(loop)] = store(pool, total)
    return loop
