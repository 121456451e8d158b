"""Sets of small integers, as arrays of 64-bit words.

Words are signed, because numba turns a mix of signed and unsigned integers into floats.
"""

from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros

from difftopo._runtime.jit import Array, leaf


@leaf
def lowest_bit(word: int) -> int:
    """The position of the lowest set bit of a non-zero word."""
    return trailing_zeros(word)


@leaf
def highest_bit(word: int) -> int:
    """The position of the highest set bit of a non-zero word."""
    return 63 - leading_zeros(word)


@leaf
def word_count(size: int) -> int:
    """The number of words that hold `size` bits."""
    return (size + 63) >> 6


@leaf
def flip_edge(adjacency: Array, u: int, v: int) -> None:
    """Add the edge uv to a graph held as one bitset for each vertex, or remove it if present."""
    adjacency[u, v >> 6] ^= 1 << (v & 63)
    adjacency[v, u >> 6] ^= 1 << (u & 63)
