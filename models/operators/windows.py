"""Convolutions and pools."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import numkern as nk
from numkern.dispatch.ops.rules import check_choice, layout_of, resized
from numkern.onnx.limits import checked_shape
from numkern.onnx.operators.indexing import checked_indices, scattered
from numkern.onnx.operators.reductions import REDUCTIONS
from numkern.onnx.operators.table import (
    Array,
    Indices,
    Known,
    beside,
    define,
    filled,
    ints,
    like,
    operator,
    positions,
    wide,
)

Ints = list[int] | None


class Windows(NamedTuple):
    taps: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]

    @property
    def extents(self) -> list[int]:
        return [(taps - 1) * dilation + 1 for taps, dilation in zip(self.taps, self.dilations, strict=True)]

    def counts(self, sizes: Sequence[int]) -> list[int]:
        """Returns how many fit along each axis, by the specification's formula."""
        axes = zip(sizes, self.padding, self.extents, self.strides, strict=True)
        return [(size + sum(pair) - extent) // stride + 1 for size, pair, extent, stride in axes]

    def empty_result(self, x: Array, channels: int, ceil_mode: int = 0) -> Array:
        """Returns it if there is no window along an axis, and otherwise None.

        ONNX's inference counts one where the formula gives 0 by rounding down. That is left to the op to refuse.
        """
        sizes = x.shape[2:]
        if min(self.strides, default=0) < 1:
            return None
        rounded_up = self.counts([size + stride - 1 for size, stride in zip(sizes, self.strides, strict=True)])
        counts = rounded_up if ceil_mode else self.counts(sizes)
        if not any(
            most == 0 or (count <= 0 and not size) for size, count, most in zip(sizes, counts, rounded_up, strict=True)
        ):
            return None
        return filled(x, (x.shape[0], channels, *np.maximum(counts, 0)))

    @property
    def geometry(self) -> dict[str, Any]:
        return {"stride": self.strides, "padding": self.padding, "dilation": self.dilations}


def _shared(total: int, auto_pad: str) -> tuple[int, int]:
    total = max(total, 0)
    return (total // 2, total - total // 2)[:: 1 if auto_pad == "SAME_UPPER" else -1]  # type: ignore[return-value]


def _windows(
    sizes: Sequence[int], taps: Sequence[int], strides: Ints, dilations: Ints, pads: Ints, auto_pad: str
) -> Windows:
    check_choice("auto_pad", auto_pad or "NOTSET", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))
    rank = len(sizes)
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    if not rank == len(taps) == len(strides) == len(dilations) == len(pads) / 2:
        raise ValueError(
            f"x has {rank} spatial axes, which the kernel {tuple(taps)}, strides, dilations and pads must fit"
        )
    windows = Windows(tuple(taps), tuple(strides), tuple(dilations), tuple(zip(pads[:rank], pads[rank:], strict=True)))
    if not auto_pad.startswith("SAME"):
        return windows
    totals = (
        extent - (size - 1) % stride - 1 for size, stride, extent in zip(sizes, strides, windows.extents, strict=True)
    )
    return windows._replace(padding=tuple(_shared(total, auto_pad) for total in totals))


@operator("Conv")
def conv(
    x: Array,
    w: Array,
    b: Array = None,
    *,
    auto_pad: str = "NOTSET",
    group: int = 1,
    dilations: Ints = None,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    windows = _windows(x.shape[2:], w.shape[2:], strides, dilations, pads, auto_pad)
    empty = windows.empty_result(x, len(w))
    return nk.conv(x, w, b, groups=group, **windows.geometry) if empty is None else empty


@operator("ConvTranspose")
def _conv_transpose(
    x: Array,
    w: Array,
    b: Array = None,
    *,
    auto_pad: str,
    group: int,
    dilations: Ints = None,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    windows, sizes = _windows(x.shape[2:], w.shape[2:], strides, dilations, pads, "NOTSET"), x.shape[2:]
    axes = zip(sizes, windows.strides, windows.extents, output_padding or [0] * len(sizes), strict=True)
    whole = [(size - 1) * stride + extent + more for size, stride, extent, more in axes]
    if output_shape or auto_pad.startswith("SAME"):
        wanted = (output_shape or list(map(math.prod, zip(sizes, windows.strides, strict=True))))[-len(sizes) :]
        windows = windows._replace(padding=tuple(_shared(a - b, auto_pad) for a, b in zip(whole, wanted, strict=True)))
    else:
        wanted = [size - sum(pair) for size, pair in zip(whole, windows.padding, strict=True)]
    if 0 in (*sizes, *wanted):
        zeros = filled(x, (x.shape[0], w.shape[1] * group, *wanted))
        return zeros if b is None else zeros + b.reshape(-1, *[1] * len(sizes))
    return nk.conv_transpose(x, w, b, groups=group, output_size=tuple(wanted), **windows.geometry)


def _padded(x: Array, padding: Sequence[tuple[int, int]], value: Any = 0) -> Array:
    widths = [(0, 0), (0, 0), *padding]
    checked_shape((size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)), x.dtype)
    return np.pad(x, widths, constant_values=value)


def _lowest(dtype: np.dtype) -> Any:
    return -np.inf if dtype.kind == "f" else np.iinfo(dtype).min


def _pooled(x: Array, windows: Windows, mode: str, ceil_mode: int, count_include_pad: int = 1) -> Array:
    if (empty := windows.empty_result(x, x.shape[1], ceil_mode)) is not None:
        return empty
    more: dict[str, Any] = {"mode": mode, "ceil_mode": bool(ceil_mode), "layout": layout_of(x.shape, None).letters}
    if all(max(pair) < taps for pair, taps in zip(windows.padding, windows.taps, strict=True)):
        return nk.pool(x, windows.taps, count_include_pad=bool(count_include_pad), **windows.geometry, **more)
    more |= windows.geometry | {"padding": 0}
    y = nk.pool(_padded(x, windows.padding, _lowest(x.dtype) if mode == "max" else 0), windows.taps, **more)
    if count_include_pad:
        return y
    return y / beside(
        x, nk.pool(_padded(np.ones((1, 1, *x.shape[2:]), x.dtype), windows.padding), windows.taps, **more)
    )


def _places_under(sizes: Sequence[int], counts: Sequence[int], windows: Windows) -> list[np.ndarray]:
    """For each axis, where each window's taps lie along it, as (windows, taps). They may lie outside."""
    checked_shape((*counts, *windows.taps))
    places = []
    for axis, (taps, stride, dilation, (before, _)) in enumerate(zip(*windows, strict=True)):
        shape = resized(resized((1,) * 2 * len(sizes), axis, counts[axis]), len(sizes) + axis, taps)
        own = np.add.outer(np.arange(counts[axis]) * stride - before, np.arange(taps) * dilation).reshape(shape)
        places.append(np.broadcast_to(own, (*counts, *windows.taps)).reshape(math.prod(counts), -1))
    return places


def _winners(x: Array, y: Array, windows: Windows, order: Any) -> Array:
    """The flat index of each window's first maximum. A tap in the padding counts as the window's first real one."""
    if not y.size:
        return y.astype(np.int64)
    (batch, channels, *sizes), pixels = x.shape, math.prod(x.shape[2:])
    places = _places_under(sizes, y.shape[2:], windows)
    first = np.all([(each >= 0) & (each < size) for each, size in zip(places, sizes, strict=True)], 0)
    places = [np.where(first, each, np.take_along_axis(each, first.argmax(1)[:, None], 1)) for each in places]
    seen, named = (np.ravel_multi_index(places, sizes, "clip", each) for each in ("C", order))
    best = x.reshape(batch * channels, pixels).take(beside(x, seen), 1).argmax(2)
    found = beside(x, named)[positions(x, len(seen)), best] + positions(x, batch * channels, 1) * pixels
    return found.reshape(y.shape)


@operator("MaxPool")
def max_pool(
    x: Array,
    *,
    kernel_shape: list[int],
    outputs: int,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
) -> Any:
    y = _pooled(x, windows := _windows(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad), "max", ceil_mode)
    return y if outputs == 1 else (y, _winners(x, y, windows, "F" if storage_order else "C"))


@operator("AveragePool")
def average_pool(
    x: Array,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    count_include_pad: int = 0,
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    windows = _windows(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    if ceil_mode and count_include_pad and max(windows.dilations) > 1:
        # ONNX's own tests count what a dilated last window overhangs, although ONNX Runtime does not.
        return like(_pooled(wide(x), windows, "sum", ceil_mode) / math.prod(kernel_shape), x)
    return _pooled(x, windows, "mean", ceil_mode, count_include_pad)


@operator("LpPool")
def _lp_pool(
    x: Array,
    *,
    auto_pad: str,
    kernel_shape: list[int],
    p: int,
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    windows = _windows(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    return like(_pooled(abs(wide(x)) ** p, windows, "sum", ceil_mode) ** (1 / p), x)


def globally(mode: str, x: Array) -> Array:
    if x.ndim not in (3, 4, 5) or not x.size:
        return like(REDUCTIONS[f"Reduce{mode.title()}"](x, tuple(range(2, x.ndim))), x)
    return nk.global_pool(x, mode=mode).reshape(*x.shape[:2], *[1] * (x.ndim - 2))


define(
    GlobalAveragePool=functools.partial(globally, "mean"),
    GlobalMaxPool=functools.partial(globally, "max"),
    GlobalLpPool=lambda x, *, p: like(globally("sum", abs(wide(x)) ** p) ** (1 / p), x),
)


@operator("MaxRoiPool", is_opaque=True)
def _max_roi_pool(x: np.ndarray, regions: np.ndarray, *, pooled_shape: list[int], spatial_scale: float) -> np.ndarray:
    """A bin that lies outside the image gives 0."""

    def bins(first: int, last: int, count: int) -> list[slice]:
        edges = np.arange(count + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / count)
        starts, ends = (np.maximum(first + each.astype(int), 0) for each in (np.floor(edges[:-1]), np.ceil(edges[1:])))
        return list(map(slice, starts, ends))

    y = np.zeros(checked_shape((len(regions), x.shape[1], *pooled_shape)), x.dtype)
    scaled = regions[:, 1:] * spatial_scale
    corners = np.trunc(scaled + np.copysign(0.5, scaled)).astype(int)
    for pooled, image, (left, top, right, bottom) in zip(y, regions[:, 0].astype(int), corners, strict=True):
        if image < 0:
            raise IndexError(f"its batch index {image} is negative")
        for i, rows in enumerate(bins(top, bottom, pooled_shape[0])):
            for j, columns in enumerate(bins(left, right, pooled_shape[1])):
                if (part := x[image, :, rows, columns]).size:
                    pooled[:, i, j] = part.max((1, 2))
    return y


@operator("MaxUnpool")
def _max_unpool(
    x: Array,
    indices: Indices,
    output_shape: Known = None,
    *,
    kernel_shape: list[int],
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    windows = _windows(x.shape[2:], kernel_shape, strides, None, pads, "NOTSET")
    axes = zip(x.shape[2:], windows.strides, windows.taps, windows.padding, strict=True)
    natural = (*x.shape[:2], *((size - 1) * stride + taps - sum(pair) for size, stride, taps, pair in axes))
    shape = checked_shape(natural if output_shape is None else ints(output_shape))
    zeros = filled(x, [math.prod(shape)])
    return scattered(zeros, checked_indices(indices, zeros.size), x).reshape(shape)


@operator("Col2Im")
def _col_2_im(
    x: Array, image_shape: Known, block_shape: Known, *, dilations: Ints = None, pads: Ints = None, strides: Ints = None
) -> Array:
    sizes, taps = checked_shape(ints(image_shape)), checked_shape(ints(block_shape))
    windows, pixels = _windows(sizes, taps, strides, dilations, pads, "NOTSET"), math.prod(sizes)
    shape = len(x), x.shape[1] // math.prod(taps), *sizes
    if not x.size:
        return filled(x, shape)
    places = _places_under(sizes, windows.counts(sizes), windows)
    is_inside = np.all([(each >= 0) & (each < size) for each, size in zip(places, sizes, strict=True)], 0)
    flat = np.where(is_inside, np.ravel_multi_index(places, sizes, "clip"), pixels).T  # the padding's go to a spare row
    terms = x.reshape(-1, flat.size).T
    zeros = filled(x, (pixels + 1, terms.shape[1]))
    return scattered(zeros, beside(x, flat), terms, "add")[:-1].T.reshape(shape)
