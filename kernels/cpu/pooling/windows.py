"""Which inputs a window has once it is clipped to the image, and how the pooling kernels see their arrays."""

from collections.abc import Sequence

from numkern.kernels.cpu.blocks import Span
from numkern.kernels.cpu.simd import inline
from numkern.kernels.cpu.walk import Walk, ceil_div, loops_over, walk_of
from numkern.kernels.problems import Axis, Spec


def as_images(arrays: list[Spec], axes: Sequence[Axis], order: Sequence[int]) -> tuple[Walk, list[Spec], list[Axis]]:
    """Each array as (1, C, D, H, W), with the pooled axes in that order. C is the innermost axis that is not pooled."""
    *images, channel = loops_over(arrays, range(len(arrays[0].shape) - 3), at_least=1)
    specs = [
        Spec((1, channel.size, *spatial.shape), (0, stride, *spatial.strides), spatial.dtype)
        for spatial, stride in zip((array.pick(order) for array in arrays), channel.strides, strict=True)
    ]
    return walk_of(images), specs, [axes[i] for i in order]


@inline
def _taps_between(axis: Axis, window: int, first: int, end: int) -> Span:
    start = window * axis.stride - axis.before
    if start >= first and start + (axis.taps - 1) * axis.dilation < end:
        return Span(start, axis.taps)
    skipped = max(0, ceil_div(first - start, axis.dilation))
    return Span(start + skipped * axis.dilation, max(0, min(axis.taps, ceil_div(end - start, axis.dilation)) - skipped))


@inline
def taps_inside(axis: Axis, window: int) -> Span:
    """A window's first input, and how many it has."""
    return _taps_between(axis, window, 0, axis.size)


@inline
def taps_counted(axis: Axis, window: int, with_padding: bool) -> int:
    """For a mean."""
    first, end = (-axis.before, axis.size + axis.after) if with_padding else (0, axis.size)
    return _taps_between(axis, window, first, end).length


@inline
def inputs_under(axis: Axis, windows: Span) -> Span:
    first = max(0, windows.first * axis.stride - axis.before)
    last = (windows.first + windows.length - 1) * axis.stride - axis.before + (axis.taps - 1) * axis.dilation
    return Span(first, max(0, min(axis.size, last + 1) - first))
