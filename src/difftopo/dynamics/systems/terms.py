"""What several systems share."""

from torch import Tensor

Scalar = Tensor | float


def steep_sign(x: Tensor) -> Tensor:
    """sgn x, ramped over |x| < 0.005. A true jump would hide its effect from every derivative."""
    return (200 * x).clamp(-1, 1)
