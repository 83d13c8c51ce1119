"""Reads SciPy's arguments. Each refusal has the type that SciPy's has, which is often RuntimeError."""

import math
import numbers
import operator
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from numkern import _arguments as check
from numkern.dispatch.arrays import as_array
from numkern.dispatch.plan import caller
from numkern.fusion.graph.nodes import refusal
from numkern.fusion.tracing.tracer import Tracer
from numkern.kernels.filters.precision import are_long_integers, ends_of
from numkern.kernels.filters.problem import CONSTANT, Side
from numkern.kernels.runtime.cuda.launch import is_cupy
from numkern.ndimage._recipes import note_side_effect

Array = Any  # NumPy's, CuPy's, Dask's or a traced one
Output = Array | DTypeLike
Ints = int | Sequence[int]
Modes = str | Sequence[str]

_MODES = {"reflect": "symmetric", "mirror": "reflect", "nearest": "replicate", "wrap": "circular", "constant": CONSTANT}
_MODES |= {"grid-mirror": "symmetric", "grid-wrap": "circular", "grid-constant": CONSTANT}
_MOST_TAPS = 1 << 26


def warn(message: str) -> None:
    note_side_effect()
    warnings.warn(message, UserWarning, stacklevel=caller()[1])


def check_dtype(name: str, dtype: np.dtype) -> None:
    if dtype.kind not in "biufc" or dtype.itemsize > (16 if dtype.kind == "c" else 8):
        raise RuntimeError(f"{name} has dtype {dtype}, but must hold numbers of up to 64 bits")


def image(input: Any, *, real: bool = False) -> Array:
    (x,) = check.arrays(("input",), (check.whole_numbers(input),))
    check_dtype("input", x.dtype)
    if real and x.dtype.kind == "c":
        raise TypeError(f"input has dtype {x.dtype}, but complex numbers have no order")
    return x


def known(name: str, value: Any) -> Any:
    if isinstance(value, Tracer):
        raise refusal(f"{name} is traced, but only a filter's input and weights may be; close over it, or pass numbers")
    return value


def on_host(name: str, value: Any, dtype: type) -> np.ndarray:
    """A footprint or a structure, which the plan is made from."""
    array = as_array(name, known(name, value))
    return np.asarray(array.get() if is_cupy(array) else array, dtype)  # type: ignore[attr-defined]


def axes_of(axes: Any, rank: int) -> tuple[int, ...]:
    if axes is None:
        return tuple(range(rank))
    if not isinstance(axes, numbers.Number | Iterable):
        raise ValueError(f"axes is {axes!r}, but must be an integer, a sequence of them or None")
    listed: Iterable[Any] = axes if isinstance(axes, Iterable) else [axes]
    given = list(map(operator.index, listed))
    if not all(-rank <= axis < rank for axis in given):
        raise ValueError(f"axes is {axes}, which is out of range for an input with {rank} axes")
    if len({axis % rank for axis in given}) < len(given):
        raise ValueError(f"axes is {axes}, but axes must be unique")
    return tuple(axis % rank for axis in given)


def axis_of(axis: int, x: Array) -> int:
    return normalize_axis_index(axis, x.ndim)


def each_axis(name: str, value: Any, count: int) -> list[Any]:
    values = list(value) if np.iterable(known(name, value)) and not isinstance(value, str) else [value] * count
    if len(values) != count:
        rule = "a sequence argument must have length equal to input rank"  # programs match these words of SciPy's
        raise RuntimeError(f"{name} has {len(values)} entries for {count} filtered axes, but {rule}, or to len(axes)")
    return values


def check_one_mode(mode: Modes) -> None:
    if isinstance(mode, Iterable) and not isinstance(mode, str):
        raise RuntimeError(f"mode is {mode!r}, but only a separable filter takes a sequence of modes")


def side(axis: int, taps: int, origin: int, mode: Any, *, flipped: bool = False) -> Side:
    """A `flipped` window, as a convolution's, reaches as far back as the plain one reaches ahead."""
    if not isinstance(mode, str) or mode not in _MODES:
        raise RuntimeError(f"mode is {mode!r}, but must be one of {', '.join(_MODES)}")
    if operator.index(taps) < 1:
        raise RuntimeError(f"the window has {taps} taps along axis {axis}, but needs at least one")
    check_taps(taps)
    before, after = int(taps) // 2 + operator.index(origin), (int(taps) - 1) // 2 - operator.index(origin)
    if min(before, after) < 0:
        raise ValueError(f"origin is {origin}, but must be from {-(taps // 2)} to {(taps - 1) // 2} for {taps} taps")
    return Side(axis, int(taps), *((after, before) if flipped else (before, after)), _MODES[mode])


def check_taps(taps: float) -> None:
    if not taps <= _MOST_TAPS:
        raise ValueError(f"the window would have {taps} taps, but may have at most {_MOST_TAPS}")


def window(
    name: str, shape: Sequence[int], x: Array, axes: Ints | None, origin: Ints, mode: Modes, *, flipped: bool = False
) -> tuple[Side, ...]:
    """For an array of taps, whose axes go with the filtered ones in rising order. Those of length 1 have no side."""
    chosen = axes_of(axes, x.ndim)
    if len(shape) != len(chosen):
        raise RuntimeError(f"{name}.ndim ({len(shape)}) must match len(axes) ({len(chosen)})")
    check_one_mode(mode)
    origins = by_axis("origin", origin, chosen, x)
    sides = [
        side(axis, taps, origins[axis], mode, flipped=flipped) for axis, taps in zip(sorted(chosen), shape, strict=True)
    ]
    return tuple(each for each in sides if each.taps > 1)


def by_axis(name: str, value: Any, axes: Sequence[int], x: Array) -> dict[int, Any]:
    """For the arguments with which SciPy heeds the order of `axes` only if it leaves some out."""
    return dict(zip(axes if len(axes) < x.ndim else sorted(axes), each_axis(name, value, len(axes)), strict=True))


def note_ignored(size: Any, footprint: Any) -> None:
    if size is not None and footprint is not None:
        warn("ignoring size because footprint is set")


def real_cval(cval: Any) -> float:
    """A whole number stays an int, since a float could lose its digits."""
    number = check.real("cval", known("cval", cval))
    is_integer = isinstance(cval, int) or (isinstance(cval, np.ndarray | np.generic) and cval.dtype.kind in "iu")
    return int(cval) if is_integer else number


def stored(cval: float, dtype: np.dtype) -> float:
    """With a footprint, SciPy gives `cval` the input's dtype."""
    if not math.isfinite(cval := real_cval(cval)) or dtype.kind == "f" or are_long_integers(dtype):
        return cval
    least, count = ends_of(dtype)
    return (int(cval) - least) % count + least
