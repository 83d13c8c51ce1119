"""What the shape rules of all ops share: dtypes, layouts and where the result goes."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numkern.dispatch.registry import Call
from numkern.kernels.core.specs import Spec

_DEFAULT_LAYOUTS = {3: "NCW", 4: "NCHW", 5: "NCDHW"}
_LARGEST_BYTES = 1 << 62


def is_long_integer(dtype: np.dtype) -> bool:
    """Whether float64 would round some of its values."""
    return dtype.kind in "iu" and dtype.itemsize == 8


def exact_dtype(*, allow_complex: bool = False, **arrays: Spec | None) -> np.dtype:
    """As `promote`, but it keeps 64-bit integers. It is for ops that only move, pick or add values."""
    given = {name: array.dtype for name, array in arrays.items() if array is not None}
    for name, dtype in given.items():
        if dtype.kind not in ("biufc" if allow_complex else "biuf") or dtype.itemsize > (
            16 if dtype.kind == "c" else 8
        ):
            fits = "float16, float32, float64, " + ("complex64, complex128, " if allow_complex else "")
            raise TypeError(f"{name} has dtype {dtype}, but must be {fits}an integer or bool")
    dtype = np.result_type(*given.values()).newbyteorder("=")
    return dtype if dtype.kind in "fc" or is_long_integer(dtype) else np.dtype(np.float64)


def promote(*, allow_complex: bool = False, **arrays: Spec | None) -> np.dtype:
    """NumPy's promotion, with float64 for integers alone."""
    dtype = exact_dtype(allow_complex=allow_complex, **arrays)
    return dtype if dtype.kind in "fc" else np.dtype(np.float64)


def _overlaps_itself(array: Spec) -> bool:
    span = array.dtype.itemsize
    for axis in reversed(array.memory_order()):
        if array.shape[axis] > 1 and abs(array.strides[axis]) < span:
            return True
        span += (array.shape[axis] - 1) * abs(array.strides[axis])
    return False


def result_spec(shape: tuple[int, ...], dtype: np.dtype, out: Spec | None, like: Spec | None = None) -> Spec:
    """`out` if it fits. Otherwise a new array, in the memory order of `like` if that is dense."""
    if out is None:
        if math.prod(max(size, 1) for size in shape) * dtype.itemsize > _LARGEST_BYTES:
            raise ValueError(f"the result would have shape {shape}, which no array can")
        return Spec.dense(shape, dtype, like and like.dense_order())
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape}, but the result has shape {shape}")
    if out.dtype.newbyteorder("=") != dtype:
        raise TypeError(f"out has dtype {out.dtype}, but the result has dtype {dtype}")
    if out.size and _overlaps_itself(out):
        raise ValueError(f"out has strides {out.strides}, so its elements overlap; each needs its own memory")
    return out


def broadcast_shapes(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    """NumPy's function stops at 32 axes, and takes a shape that is too large for a mismatch."""
    common: list[int] = []
    for axis in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        first, *others = [size for size in axis if size != 1] or [1]
        if any(size != first for size in others):
            raise ValueError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
        # Of equal sizes, a plain one is the cheapest to go on with.
        common.append(next((size for size in others if type(size) is int), first))
    return tuple(reversed(common))


def broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    return len(shape) <= len(target) and all(a in (1, b) for a, b in zip(shape[::-1], target[::-1], strict=False))


class Layout(NamedTuple):
    """Which of an array's axes are which."""

    letters: str
    batch: int | None
    channel: int | None
    spatial: tuple[int, ...]

    @property
    def three_spatial(self) -> tuple[int | None, ...]:
        return (None,) * (3 - len(self.spatial)) + self.spatial

    def resized(self, shape: tuple[int, ...], spatial: Sequence[int], channels: int | None = None) -> tuple[int, ...]:
        sizes: dict[int | None, int] = dict(zip(self.spatial, spatial, strict=True))
        if channels is not None:
            sizes[self.channel] = channels
        return tuple(sizes.get(axis, size) for axis, size in enumerate(shape))


def layout_of(shape: tuple[int, ...], layout: str | None, *, needs_spatial: bool = True) -> Layout:
    rank = len(shape)
    if layout is None and rank not in _DEFAULT_LAYOUTS:
        raise ValueError(f"x has shape {shape}, but without a layout it must be NCW, NCHW or NCDHW")
    letters = _DEFAULT_LAYOUTS[rank] if layout is None else layout
    spatial = tuple(axis for axis, letter in enumerate(letters) if letter in "DHW")
    if set(letters) - set("NCDHW") or len(set(letters)) < len(letters) or (needs_spatial and not spatial):
        wanted = ", with at least one of D, H and W" if needs_spatial else ""
        raise ValueError(f"layout is {layout!r}, but must be different letters out of N, C, D, H and W{wanted}")
    if len(letters) != rank:
        raise ValueError(f"layout {layout!r} names {len(letters)} axes, but x has shape {shape}")
    batch, channel = (letters.index(letter) if letter in letters else None for letter in "NC")
    return Layout(letters, batch, channel, spatial)


def check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}, but must be one of {', '.join(map(repr, choices))}")


def check_eps(eps: float) -> None:
    if not eps >= 0:
        raise ValueError(f"eps is {eps}, but must be 0 or more")


def axis_of(axis: int, shape: tuple[int, ...], name: str) -> int:
    rank = len(shape)
    if not -rank <= axis < rank:
        fits = f"must be from {-rank} to {rank - 1}" if rank else "there is none"
        raise ValueError(f"axis is {axis}, but {fits} for {name} of shape {shape}")
    return axis % rank


def check_same_shape(dy: Spec, x: Spec) -> None:
    if dy.shape != x.shape:
        raise ValueError(f"dy has shape {dy.shape}, but must have x's, {x.shape}")


def has_elements(call: Call) -> str | None:
    shapes = [*call.shapes, *(result.shape for result in call.results if result)]
    return "there is nothing to compute with an empty array" if any(0 in shape for shape in shapes) else None


def real_result(call: Call) -> str | None:
    return f"needs real values, got {call.dtype}" if call.dtype.kind == "c" else None


def floating(call: Call) -> str | None:
    return None if call.dtype.kind == "f" and call.dtype.itemsize <= 8 else f"needs a floating result, got {call.dtype}"


def resized(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])
