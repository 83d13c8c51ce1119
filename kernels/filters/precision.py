"""The dtype that a filter computes in, the order of its sums, and how they are rounded."""

import math
from typing import NamedTuple

import numpy as np

from numkern.kernels.filters.problem import Filter, Stage

_SINGLE, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)
_EPS = float(np.finfo(_DOUBLE).eps)
_FRACTION_BITS = 8  # of weights such as 1/16, whose sums are exact
_MOST_CANCELLING = 1000
_MOST_ASYMMETRY = 128 * _EPS  # as a share of a weight


def ends_of(dtype: np.dtype) -> tuple[int, int]:
    """The least value of an integer dtype, and how many it has. SciPy stores a bool as a byte."""
    return (int(np.iinfo(dtype).min) if dtype.kind == "i" else 0), 1 << 8 * dtype.itemsize


def widened(dtype: np.dtype) -> np.dtype:
    """Within a filter, a bool is a byte and a float16 is a float32."""
    return np.dtype({"?": np.uint8, "e": np.float32}.get(dtype.char, dtype))


def _holds(dtype: np.dtype, number: float) -> bool:
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return number != number or float(dtype.type(number)) == number
    least, count = ends_of(dtype)
    return least <= number < least + count and number == int(number)


def _fraction(weights: np.ndarray) -> int | None:
    """The least power of two that makes them all whole, if a small one does."""
    return next(
        (1 << bits for bits in range(_FRACTION_BITS + 1) if (np.modf(weights * (1 << bits))[0] == 0).all()), None
    )


def _reach(stage: Stage, largest: float) -> float:
    """A bound on its sums of whole numbers up to that size, in units of their last bit."""
    if stage.kind == "mean":  # its quotient must not round to the next whole number
        return 4 * largest * stage.terms
    weights = stage.values()
    if stage.kind != "sum":
        return largest + abs(weights).max(initial=0) if _fraction(weights) == 1 else math.inf
    scale = _fraction(weights)
    return largest * abs(weights).sum() * scale if scale else math.inf


def _is_exact_in_singles(problem: Filter) -> bool:
    """For an image of integers."""
    x, y, stages = problem.x.dtype, problem.y.dtype, problem.stages
    if y.kind != "f":
        largest = max(ends_of(x)[1], ends_of(y)[1])
        return all(_reach(stage, largest) <= 1 << 23 for stage in stages)
    reach = float(ends_of(x)[1])
    for stage in stages:
        reach = math.inf if stage.kind == "mean" else max(reach, _reach(stage, reach))
    return reach <= 1 << 23


def has_long_values(problem: Filter) -> bool:
    """Whether its values have 64 bits, so that float64 has no digits or range to spare for their sums."""
    return 8 in (problem.x.dtype.itemsize, problem.y.dtype.itemsize)


def are_long_integers(*dtypes: np.dtype) -> bool:
    return all(dtype.kind in "iu" and dtype.itemsize == 8 for dtype in dtypes)


def lanes_of(problem: Filter) -> np.dtype:
    """Values that are only compared keep their dtype. Sums are made in float64, unless float32 loses nothing."""
    x, y, stages, cval = problem.x.dtype.newbyteorder("="), problem.y.dtype.newbyteorder("="), *problem[2:]
    first = stages[0]
    if not first.is_sum and (first.kind == "rank" or first.numbers is None):
        own = widened(x)
        keeps_order = len(stages) == 1 or y.kind == "f" or np.can_cast(x, y) or are_long_integers(x, y)
        return own if keeps_order and (_holds(own, cval) or (x == y and x.kind == "f")) else _DOUBLE
    if not first.is_sum and are_long_integers(x, y):
        heights = first.values()
        return x if _holds(x, cval) and _fraction(heights) == 1 and abs(heights).max() < 2**63 else _DOUBLE
    if np.promote_types(x, _SINGLE) != _SINGLE or np.promote_types(y, _SINGLE) != _SINGLE:
        return _DOUBLE
    if x.kind == "f":  # SciPy adds a structure in the image's own dtype
        return _DOUBLE if first.is_sum or y.kind != "f" else _SINGLE
    return _SINGLE if _holds(x, cval) and _is_exact_in_singles(problem) else _DOUBLE


def allows_any_order(problem: Filter, stage: Stage) -> bool:
    """Whether a weighted sum takes short integers to short integers, exactly or at least with no cancelling."""
    x, y, weights = problem.x.dtype, problem.y.dtype, stage.values()
    are_short_integers = all(dtype.kind != "f" and dtype.itemsize <= 2 for dtype in (x, y))
    return are_short_integers and bool((weights >= 0).all() or _fraction(weights))


def terms_of(stage: Stage) -> tuple[int, np.ndarray]:
    """A weighted sum's symmetry, and its taps in the order in which SciPy reads them.

    With a symmetry of 1 or -1, taps are added or subtracted in pairs. A flipped image then gives the flipped result,
    and a flat one has no slope. SciPy also pairs weights that differ widely, if both are tiny.
    """
    weights, order = stage.values(), np.arange(stage.terms)
    if not stage.is_line:
        return 0, order
    left, right = weights[: stage.terms // 2], weights[: stage.terms // 2 : -1]
    for sign in (1, -1) if stage.terms % 2 else ():
        with np.errstate(all="ignore"):
            if (abs(left - sign * right) <= np.minimum(_EPS, _MOST_ASYMMETRY * abs(left))).all():
                return sign, order
    return 0, np.roll(order, 1)


class Rounding(NamedTuple):
    """What follows a sum, in this order. In the end it wraps into `period` numbers from `least` on."""

    divisor: float = 1.0
    to_single: bool = False
    tolerance: float = 0.0  # a sum that is within this share of a whole number becomes that number
    truncates: bool = False
    least: float = 0.0
    period: float = 0.0  # 0 if nothing wraps


def _tolerance(problem: Filter, stage: Stage) -> float:
    """A bound on the sum's relative error. Without it, a flat image would often fall just under its level."""
    weights = stage.values()
    if stage.kind == "mean":
        return 4 * _EPS if problem.x.dtype.kind == "f" else 0.0
    if stage.kind != "sum" or (weights.size and _fraction(weights)):
        return 0.0
    sizes, gain = abs(weights).sum(), abs(weights.sum())
    return (stage.terms + 4) * _EPS * float(sizes / gain if sizes < _MOST_CANCELLING * gain else 1)


def share_of(stage: Stage) -> float:
    """What a mean multiplies its terms by, so that their sum cannot overflow. A power of two loses nothing."""
    return 2.0 ** -(stage.terms - 1).bit_length()


def rounding_of(problem: Filter, stage: Stage, lanes: np.dtype) -> Rounding:
    """SciPy stores each stage's result in y. After the last stage, storing does that here too."""
    x, y, is_last = problem.x.dtype, problem.y.dtype, stage is problem.stages[-1]
    rounding = Rounding(divisor=float(stage.terms) if stage.kind == "mean" else 1.0)
    if y.kind == "f" or lanes.kind != "f":
        return rounding._replace(to_single=stage.is_sum and not is_last and y.itemsize < 8 and lanes == _DOUBLE)
    rounding = rounding._replace(tolerance=_tolerance(problem, stage), truncates=not is_last)
    weights = stage.values()
    stays = np.can_cast(x, y) and _holds(y, problem.cval) and (weights >= 0).all() and weights.sum() < 1 + 1e-12
    return rounding if is_last or stays else _wrapping(rounding, y)


def _wrapping(rounding: Rounding, dtype: np.dtype) -> Rounding:
    least, period = ends_of(dtype)
    return rounding._replace(least=float(least), period=float(period))


def lifts_of(problem: Filter, stage: Stage, lanes: np.dtype) -> tuple[np.ndarray, Rounding]:
    """What an extreme adds to its taps, and how those sums wrap. SciPy makes all but the first in x's own dtype."""
    heights = stage.values()
    if lanes.kind != "f":
        return heights.astype(np.int64).astype(lanes), Rounding()
    if problem.x.dtype.kind == "f":
        return heights, Rounding()
    return np.append(heights[0], np.trunc(heights[1:])), _wrapping(Rounding(), problem.x.dtype)
