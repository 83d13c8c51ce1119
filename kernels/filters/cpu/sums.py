"""The steps that make weighted sums in SciPy's order, and those that keep the digits of a float64 mean."""

import math
import sys
from collections.abc import Callable

import numpy as np

from numkern.kernels.compiler.simd import Floats, Table, Vector, any_lane, cast, copysign, inline, minimum, where
from numkern.kernels.compiler.simd.last_bits import leading_half, product
from numkern.kernels.compiler.simd.wide import load_wide, store_whole, wide_zeros
from numkern.kernels.filters.cpu.steps import Step, mapping, rounded
from numkern.kernels.runtime.cpu.routines import REALS, Routine

_DOUBLES = (np.dtype(np.float64),)
_SHRINK = 2.0**-64
_LARGEST_SHRUNK = sys.float_info.max * _SHRINK
_LARGEST_BUT_FOR_ROUNDING = _LARGEST_SHRUNK * (1 + 2.0**-44)

Total = Callable[[Step, Table, Floats, float], Vector]  # the last argument is a factor for each value


@inline
def _one_by_one(step: Step, places: Table, x: Floats, factor: float) -> Vector:
    weights, total = cast(step.numbers, x), wide_zeros(x)
    for tap in range(step.taps):
        total += product(load_wide(x + places[tap]) * factor, weights[tap])
    return total


@inline
def _in_pairs(step: Step, places: Table, x: Floats, factor: float) -> Vector:
    """It starts with the middle, and then goes inwards from both ends."""
    weights, middle = cast(step.numbers, x), step.taps >> 1
    total = product(load_wide(x + places[middle]) * factor, weights[middle])
    for tap in range(middle):
        left, right = load_wide(x + places[tap]), load_wide(x + places[step.taps - 1 - tap])
        total += product(left * factor + right * factor * step.symmetry, weights[tap])
    return total


def _weighted(name: str, total_of: Total) -> Routine:
    @inline
    def value(step: Step, places: Table, x: Floats) -> Vector:
        total = total_of(step, places, x, 1.0)
        if step.may_overflow and any_lane(total - total != 0):
            # A part of a sum can overflow where the whole does not, as with the largest float64 for missing data.
            small = total_of(step, places, x, _SHRINK)
            clipped = copysign(minimum(abs(small), _LARGEST_SHRUNK), small)
            small = where(abs(small) < _LARGEST_BUT_FOR_ROUNDING, clipped, small)
            total = where(abs(total) < math.inf, total, small / _SHRINK)
        return rounded(total, step.rounding)

    return mapping(name, value, REALS, module=__name__)


@inline
def _split(step: Step, places: Table, x: Floats) -> Vector:
    """Gives the values' leading halves, and puts the rest aside. Sums of either have room for every digit."""
    values = product(load_wide(x), cast(step.numbers, x)[0])
    store_whole(x + places[0], values - leading_half(values))
    return leading_half(values)


@inline
def _join(step: Step, places: Table, x: Floats) -> Vector:
    """Divides the sum of both halves' sums. The guess is short, so that its product with the count is exact."""
    leading, trailing, count = load_wide(x), load_wide(x + places[0]), cast(step.numbers, x)[0]
    guess = leading_half(leading * cast(step.numbers, x)[1])
    mean = guess + (leading - guess * count + trailing) / count
    return rounded(where(abs(leading) < math.inf, mean, leading), step.rounding)


ONE_BY_ONE = _weighted("one_by_one", _one_by_one)
IN_PAIRS = _weighted("in_pairs", _in_pairs)
SPLIT = mapping("split", _split, _DOUBLES, module=__name__)
JOIN = mapping("join", _join, _DOUBLES, module=__name__)
