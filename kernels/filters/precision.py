"""The dtype that a filter computes in, and how its sums become integers."""

from typing import NamedTuple

import numpy as np

from numkern.kernels.filters.problem import Filter, Stage

_SINGLE, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)
_MOST_SINGLE_TERMS, _MOST_RUNNING_TERMS, _MOST_BYTE_TERMS = 768, 512, 64
_FRACTION_BITS = 8  # of weights such as 1/16, whose sums are exact
_MOST_CANCELLING = 1000


def ends_of(dtype: np.dtype) -> tuple[int, int]:
    """The least value of an integer dtype, and how many it has. SciPy stores a bool as a byte."""
    return (int(np.iinfo(dtype).min) if dtype.kind == "i" else 0), 1 << 8 * dtype.itemsize


def _holds(dtype: np.dtype, number: float) -> bool:
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return number != number or float(dtype.type(number)) == number
    least, count = ends_of(dtype)
    return number.is_integer() and least <= number < least + count


def _fraction(weights: np.ndarray) -> int | None:
    """The least power of two that makes them all whole, if a small one does."""
    return next(
        (1 << bits for bits in range(_FRACTION_BITS + 1) if (np.modf(weights * (1 << bits))[0] == 0).all()), None
    )


def _suits_singles(stage: Stage) -> bool:
    sizes, info = abs(stage.values()), np.finfo(_SINGLE)
    in_range = not sizes.any() or info.tiny / info.eps < sizes.max() < info.max
    return in_range and stage.terms <= (_MOST_RUNNING_TERMS if stage.kind == "mean" else _MOST_SINGLE_TERMS)


def _is_exact_in_singles(stage: Stage, largest: int) -> bool:
    """For whole numbers up to that size. A mean needs room for its nudge too."""
    if stage.kind == "mean":
        return largest * stage.terms <= 1 << 21
    weights = stage.values()
    scale = _fraction(weights) if stage.kind == "sum" or (np.modf(weights)[0] == 0).all() else None
    reach = largest * abs(weights).sum() if stage.kind == "sum" else largest + abs(weights).max(initial=0)
    return scale is not None and reach * scale < 1 << 23


def _smooths(stage: Stage) -> bool:
    weights = stage.values()
    return stage.kind == "sum" and stage.terms <= _MOST_BYTE_TERMS and bool((weights >= 0).all() and weights.sum() < 2)


def lanes_of(problem: Filter) -> np.dtype:
    """Values that are only compared keep their dtype. Integers are summed in float32 only where that loses nothing."""
    x, y, stages, cval = problem.x.dtype.newbyteorder("="), problem.y.dtype.newbyteorder("="), *problem[2:]
    if all(stage.kind in ("max", "min", "rank") and stage.numbers is None for stage in stages):
        own = np.dtype({"?": np.uint8, "e": np.float32}.get(x.char, x))
        keeps_order = len(stages) == 1 or y.kind == "f" or np.can_cast(x, y)
        return own if keeps_order and (_holds(own, cval) or (x == y and x.kind == "f")) else _DOUBLE
    if np.promote_types(x, _SINGLE) != _SINGLE or np.promote_types(y, _SINGLE) != _SINGLE:
        return _DOUBLE
    if x.kind == "f":
        fits = y.kind == "f" and not 0 < float(np.finfo(_SINGLE).max) / abs(cval or 1) < 1
        return _SINGLE if fits and all(map(_suits_singles, stages)) else _DOUBLE
    largest = ends_of(x if y.kind == "f" else max(x, y, key=lambda dtype: dtype.itemsize))[1]
    are_bytes = largest == 256 and "i" not in (x.kind, y.kind)

    def fits_singles(stage: Stage) -> bool:
        return _is_exact_in_singles(stage, largest) or (are_bytes and _smooths(stage))

    return _SINGLE if _holds(x, cval) and all(map(fits_singles, stages)) else _DOUBLE


class Rounding(NamedTuple):
    """What follows a sum: a factor, dropping the fraction, and wrapping into `period` numbers from `least` on."""

    scale: float = 1.0
    truncates: bool = False
    least: float = 0.0
    period: float = 0.0  # 0 if nothing wraps


def _nudge(stage: Stage, lanes: np.dtype) -> float:
    """A bound on the sum's relative error. Without it, a flat image would often fall just under its level."""
    eps, weights = float(np.finfo(lanes).eps), stage.values()
    if stage.kind == "mean":
        return 2 * eps
    if stage.kind != "sum" or (weights.size and _fraction(weights)):
        return 0.0
    if lanes == _SINGLE:
        return (stage.terms / 4 + 2) * eps
    sizes, gain = abs(weights).sum(), abs(weights.sum())
    return (stage.terms + 4) * eps * float(sizes / gain if sizes < _MOST_CANCELLING * gain else 1)


def share_of(stage: Stage) -> float:
    """What a mean multiplies its terms by, so that their sum cannot overflow. A power of two loses nothing."""
    return 2.0 ** -(stage.terms - 1).bit_length()


def rounding_of(problem: Filter, stage: Stage, lanes: np.dtype) -> Rounding:
    x, y, scale = problem.x.dtype, problem.y.dtype, 1 / (stage.terms * share_of(stage)) if stage.kind == "mean" else 1.0
    if y.kind == "f" or lanes.kind != "f":
        return Rounding(scale)
    scale *= 1 + _nudge(stage, lanes)
    if stage is problem.stages[-1]:  # storing does the rest
        return Rounding(scale)
    weights = stage.values()
    stays = np.can_cast(x, y) and _holds(y, problem.cval) and (weights >= 0).all() and weights.sum() < 1 + 1e-12
    return Rounding(scale, True, *((0, 0) if stays else ends_of(y)))


def lifts_of(problem: Filter, stage: Stage) -> tuple[np.ndarray, Rounding]:
    """What an extreme adds to its taps, and how those sums wrap. SciPy makes all but the first in x's own dtype."""
    heights = stage.values()
    if problem.x.dtype.kind == "f":
        return heights, Rounding()
    return np.append(heights[0], np.trunc(heights[1:])), Rounding(1.0, False, *ends_of(problem.x.dtype))
