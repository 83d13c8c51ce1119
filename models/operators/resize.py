"""Resizing in all of ONNX's coordinate modes, and sampling at given places."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from numkern.dispatch.ops.resize import RESAMPLE, ResampleSettings
from numkern.dispatch.ops.rules import check_choice
from numkern.fusion.gradients.rules import apply
from numkern.kernels.core.sizes import example, in_single, pinned, replaced
from numkern.kernels.resize.problem import Stretch
from numkern.onnx.limits import checked_shape
from numkern.onnx.operators.sized import items_of
from numkern.onnx.operators.table import (
    Array,
    Known,
    beside,
    filled,
    ints,
    like,
    operator,
    wide,
)

_MODES = ("nearest", "linear", "cubic")
_EXACT_PLACES = 1 << 20  # Up to so many outputs, float32 finds the right pixel for a whole factor.
_TIE = 1e-6  # a place this close to the middle of two pixels counts as the middle, as in ONNX Runtime
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda places: np.ceil(places.astype(np.float64) - 0.5 - _TIE),
    "round_prefer_ceil": lambda places: np.floor(places.astype(np.float64) + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


class _Axis(NamedTuple):
    before: int
    after: int
    scale: float
    roi: tuple[float, float]

    def places(self, outputs: np.ndarray, mode: str, real: Any) -> np.ndarray:
        """Of the outputs, among the inputs."""
        self = replaced(self, pinned)
        j, scale, last = outputs.astype(real), real(self.scale), self.before - 1
        if mode == "tf_crop_and_resize":
            start, end = map(real, self.roi)
            return (
                start * last + j * (end - start) * last / (self.after - 1)
                if self.after > 1
                else j + (start + end) / 2 * last
            )
        offset = real(self.before) / 2 * (1 - real(self.after) / (scale * real(self.before)))
        return {
            "half_pixel": lambda: (j + 0.5) / scale - 0.5,
            "half_pixel_symmetric": lambda: (offset + (j.astype(np.float64) + 0.5) / scale - 0.5).astype(real),
            "pytorch_half_pixel": lambda: (j + 0.5) / scale - 0.5 if self.after > 1 else j,
            "tf_half_pixel_for_nn": lambda: (j + 0.5) / scale,
            "align_corners": lambda: j * last / max(self.after - 1, 1),
            "asymmetric": lambda: j / scale,
        }[mode]()


def _weights(distances: Array, mode: str, a: float) -> Array:
    d = abs(distances)
    if mode == "linear":
        return np.maximum(1 - d, 0)
    return np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, np.where(d < 2, a * (d - 1) * (d - 2) ** 2, 0))


def _scaled(size: int, factor: float) -> int:
    """The runtimes multiply in float32."""
    return (
        size * int(factor) if float(factor).is_integer() else math.floor(in_single(in_single(size) * in_single(factor)))
    )


class _Sampling(NamedTuple):
    """It makes an axis's table only when a kernel is planned, so a template need not know the sizes."""

    axis: _Axis
    mode: str
    coordinates: str
    rounding: str
    squeeze: float  # of the filter, where it smooths before it shrinks
    cubic_coeff_a: float
    excludes_outside: bool
    is_normalised: bool

    @property
    def taps(self) -> int:
        return 1 if self.mode == "nearest" else 2 * math.ceil(_MODES.index(self.mode) / self.squeeze)

    @property
    def repeats(self) -> int | None:
        before, after, scale, _ = self.axis
        is_plain = (self.coordinates, self.rounding) == ("asymmetric", "floor")
        if self.mode != "nearest" or not (is_plain or (self.coordinates == "half_pixel" and "round" in self.rounding)):
            return None
        count = after // before
        return pinned(count) if scale == count and after == count * before < _EXACT_PLACES else None

    def places(self, outputs: np.ndarray) -> np.ndarray:
        """The runtimes find the nearest pixel in float32, whose rounding decides ties."""
        return self.axis.places(outputs, self.coordinates, np.float32 if self.mode == "nearest" else np.float64)

    def matrix(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        places = self.places(outputs)[:, None]
        if self.mode == "nearest":
            return _ROUNDINGS[self.rounding](places).astype(np.float64), np.ones(places.shape)
        reach = pinned(self.taps) // 2
        sources = np.floor(places) + np.arange(1 - reach, reach + 1)
        weights = _weights((sources - places) * pinned(self.squeeze), self.mode, self.cubic_coeff_a)
        if self.excludes_outside:
            weights = np.where((sources < 0) | (sources >= pinned(self.axis.before)), 0, weights)
        with np.errstate(all="ignore"):
            return sources, np.nan_to_num(weights / weights.sum(1, keepdims=True)) if self.is_normalised else weights


def _axes_of(x: Array, roi: Any, scales: Any, sizes: Any, axes: Any, policy: str) -> dict[int, _Axis]:
    axes = normalize_axis_tuple(range(x.ndim) if axes is None else axes, x.ndim)
    before, given = [x.shape[axis] for axis in axes], sizes if sizes is not None and sizes.size else scales
    if given is None or np.size(given) != len(axes):
        raise ValueError(f"it needs scales or sizes, with a value for each of {len(axes)} axes")
    if given is sizes:
        after, factors = ints(sizes), [b / max(a, 1) for a, b in zip(before, ints(sizes), strict=True)]
        if policy != "stretch":
            factors = [{"not_larger": min, "not_smaller": max}[policy](factors)] * len(axes)
            after = [math.trunc(size * factors[0] + 0.5) for size in before]
    else:
        factors = list(items_of(scales))
        after = list(map(_scaled, before, factors))
    checked_shape(after[axes.index(axis)] if axis in axes else size for axis, size in enumerate(x.shape))
    ends = (
        list(map(tuple, np.reshape(roi, (2, -1)).T.tolist()))
        if roi is not None and np.size(roi) == 2 * len(axes)
        else [(0, 1)] * len(axes)
    )
    return dict(zip(axes, map(_Axis, before, after, factors, ends), strict=True))


def _nearest_integers(y: Array, dtype: np.dtype) -> Array:
    if y.dtype == dtype:
        return y
    info = np.iinfo(dtype)
    highest = np.nextafter(info.max + 1.0, 0)  # as a float, the largest of 64 bits would round up and out of range
    return np.clip(np.rint(y), info.min, math.floor(highest))


@operator("Resize", "Upsample", is_always_traced=True)
def _resize(
    x: Array,
    roi: Known = None,
    scales: Known = None,
    sizes: Known = None,
    *,
    mode: str,
    opset: int,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "asymmetric",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    nearest_mode: str | None = None,
) -> Array:
    """Before opset 11 the second input has the scales, and nearest rounds down to enlarge and up to shrink."""
    check_choice("mode", mode := mode.removeprefix("bi"), _MODES)
    roi, scales = (None, roi) if opset < 11 and scales is None else (roi, scales)
    stretches, is_outside, is_crop = [], np.zeros((), bool), coordinate_transformation_mode == "tf_crop_and_resize"
    resized = _axes_of(x, roi, scales, sizes, axes, keep_aspect_ratio_policy)
    shape = [resized[position].after if position in resized else size for position, size in enumerate(x.shape)]
    if 0 in shape:
        return filled(x, shape)
    for position, axis in resized.items():
        if axis.before == axis.after and axis.scale == 1 and not (is_crop and tuple(axis.roi) != (0, 1)):
            continue
        if not axis.before:
            raise ValueError(f"it cannot resize an axis from {axis.before} to {axis.after}")
        rounding = nearest_mode or ("ceil" if axis.scale < 1 else "floor")
        squeeze = min(axis.scale, 1) if antialias else 1
        filtering = squeeze, cubic_coeff_a, bool(exclude_outside), bool(exclude_outside or antialias)
        sampling = _Sampling(axis, mode, coordinate_transformation_mode, rounding, *filtering)
        checked_shape((axis.after, sampling.taps))
        replaced(sampling, example).matrix(np.arange(1))  # so that a wrong attribute is refused now
        if is_crop:
            places = sampling.places(np.arange(axis.after)).reshape(-1, *[1] * (x.ndim - 1 - position))
            is_outside = is_outside | (places < 0) | (places > axis.before - 1)
        stretches.append(Stretch(position, axis.before, axis.after, 1 / axis.scale, sampling))
    if mode == "nearest" and x.dtype.kind != "f":
        for each in stretches:
            sources = each.table.matrix(np.arange(each.after))[0].ravel()  # type: ignore[union-attr]
            x = x.take(beside(x, sources.clip(0, pinned(each.before) - 1), np.int64), each.axis)
        y = x
    else:
        y = apply(RESAMPLE, [x], ResampleSettings(tuple(stretches))) if stretches else x
        y = y if x.dtype.kind == "f" else _nearest_integers(y, x.dtype)
    y = like(y, x)
    return np.where(beside(x, is_outside), np.array(extrapolation_value).astype(x.dtype), y) if is_outside.any() else y


def _reflected(places: Array, low: float, high: float) -> Array:
    return low + abs((places - low + (high - low)) % (2 * (high - low)) - (high - low)) if high > low else places * 0


class _Tap(NamedTuple):
    place: Array
    weight: Array
    is_inside: Array


def _taps_at(coordinates: Array, size: int, mode: str, padding_mode: str, align_corners: int) -> list[_Tap]:
    places = (coordinates + 1) / 2 * (size - 1) if align_corners else ((coordinates + 1) * size - 1) / 2
    bounds = (0, size - 1) if align_corners else (-0.5, size - 0.5)
    if mode != "cubic" and padding_mode != "zeros":
        places = np.clip(_reflected(places, *bounds) if padding_mode == "reflection" else places, 0, size - 1)
    reach, taps = _MODES.index(mode), []
    for offset in range(1 - reach, reach + 1) or [0]:
        source = (np.floor(places) if reach else np.rint(places)) + offset
        weight = (
            _weights(places - source, mode, -0.75)
            if reach > 1
            else (places - source + 1 if offset else 1 - (places - source))
            if reach
            else 1
        )
        source = np.rint(_reflected(source, *bounds)) if padding_mode == "reflection" else source
        is_inside = (source >= 0) & (source < size) if padding_mode == "zeros" else True
        taps.append(_Tap(np.nan_to_num(np.clip(source, 0, size - 1)).astype(np.int64), weight, is_inside))
    return taps


@operator("AffineGrid")
def _affine_grid(theta: Array, size: Known, *, align_corners: int) -> Array:
    batch, _, *sizes = ints(size)
    if theta.shape != (batch, len(sizes), len(sizes) + 1):
        raise ValueError(f"theta has shape {theta.shape}, which does not fit the size {ints(size)}")
    shape = checked_shape((batch, *sizes, len(sizes)))
    lines = [np.linspace(-1, 1, n) if align_corners else (2 * np.arange(n) + 1) / n - 1 for n in sizes]
    points = np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(sizes)], -1).reshape(-1, len(sizes) + 1)
    return like(beside(theta, points, wide(theta).dtype) @ wide(theta).mT, theta).reshape(shape)


@operator("GridSample")
def _grid_sample(x: Array, grid: Array, *, align_corners: int, mode: str, padding_mode: str) -> Array:
    check_choice("mode", mode := mode.removeprefix("bi"), _MODES)
    check_choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    (batch, channels, *sizes), points = (
        x.shape,
        wide(grid).reshape(grid.shape[0], 1, math.prod(grid.shape[1:-1]), grid.shape[-1]),
    )
    if not 1 <= len(sizes) == grid.shape[-1] <= 3 or grid.shape[0] != batch:
        raise ValueError(f"grid has shape {grid.shape}, which does not fit an image of shape {x.shape}")
    axes = [
        _taps_at(points[..., -1 - axis], size, mode, padding_mode, align_corners) for axis, size in enumerate(sizes)
    ]
    pixels, terms = x.reshape(batch, channels, math.prod(sizes)), []
    for corner in itertools.product(*axes):
        flat: Array = sum(tap.place * math.prod(sizes[axis + 1 :]) for axis, tap in enumerate(corner))
        term = np.take_along_axis(pixels, flat, 2)
        if padding_mode == "zeros":  # a weight of 0 would not hide the edge's NaN
            term = np.where(functools.reduce(np.logical_and, (tap.is_inside for tap in corner)), term, 0)
        terms.append(term * math.prod(tap.weight for tap in corner))
    return like(functools.reduce(np.add, terms), x).reshape(batch, channels, *grid.shape[1:-1])
