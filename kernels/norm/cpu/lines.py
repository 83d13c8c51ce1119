"""Sums along a line of contiguous values, which keep their digits beside a large mean."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numkern.kernels.compiler.simd import (
    Floats,
    Vector,
    first_lanes,
    inline,
    lane_max,
    lane_sum,
    lanes,
    load,
    routine,
    splat,
)

_STRETCH = 2048  # values that are summed in the kernel's dtype, before they join a total in float64


class Moments(NamedTuple):
    """The mean is `centre + off`, which a single number might not hold exactly."""

    centre: float
    off: float
    var: float


@inline
def near(x: Floats, count: int, centre: Vector) -> Vector:
    """x less the centre, and 0 in the lanes from `count` on."""
    values = load(x, count) - centre
    return values if count >= lanes(x) else first_lanes(values, count, 0.0)


def summing(terms_at: Callable[[Any, int, int], tuple[Vector, Vector]]) -> Callable[..., tuple[float, float]]:
    """For `terms_at(operands, i, count)`, a function of `(operands, length, like)` that sums `a` and `a * b`."""

    @inline
    def sums(operands: Any, length: int, like: Floats) -> tuple[float, float]:
        side, first, second = lanes(like), 0.0, 0.0
        for start in range(0, length, _STRETCH):
            i, end = start, min(start + _STRETCH, length)
            plain = products = plain2 = products2 = plain3 = products3 = splat(0.0, like)
            while i + 3 * side <= end:  # an addition takes as long as three to begin
                a, b = terms_at(operands, i, side)
                c, d = terms_at(operands, i + side, side)
                e, f = terms_at(operands, i + 2 * side, side)
                plain, plain2, plain3 = plain + a, plain2 + c, plain3 + e
                products, products2, products3 = products + a * b, products2 + c * d, products3 + e * f
                i += 3 * side
            while i < end:
                a, b = terms_at(operands, i, end - i)
                plain, products = plain + a, products + a * b
                i += side
            first += lane_sum(plain + plain2 + plain3)
            second += lane_sum(products + products2 + products3)
        return first, second

    return sums


@inline
def _differences(operands: tuple[Floats, Vector], i: int, count: int) -> tuple[Vector, Vector]:
    values = near(operands[0] + i, count, operands[1])
    return values, values


_sums_about = summing(_differences)


@routine
def moments_of(x: Floats, length: int, centred: bool) -> Moments:
    """One pass will do unless the first value is far from the mean, where the variance would be a small difference."""
    centre, off, var, share = x[0] if centred else 0.0, 0.0, 0.0, 1 / length
    for attempt in range(2):
        total, squares = _sums_about((x, splat(centre, x)), length, x)
        off = total * share if centred else 0.0
        var = squares * share - off * off
        if attempt or off * off <= 6 * var:
            break
        centre = lane_max(splat(centre + off, x))  # rounded to the kernel's dtype
    return Moments(centre, off, 0.0 if var < 0 else var)
