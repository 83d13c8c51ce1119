"""Copies the part of the input that a box of outputs reads into scratch, padded and in the kernel's dtype.

After that a window is a fixed set of offsets, and the arithmetic never meets a border. Along each axis the patch holds
either the whole span that the windows cover or, where stride or dilation would leave that mostly unused, one segment
for each tap.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.boxes import Box, Span, Stored, Strides, corner, in_elements
from numkern.kernels.blocks.cpu.matrix import Matrix, copy, fill, matrix_of, shifted, storage_of
from numkern.kernels.compiler.simd import NATIVE, Bytes, Floats, Table, as_bytes, inline, itemsize, routine
from numkern.kernels.core.sizes import chosen, is_less, offsets_of, room_for, smaller
from numkern.kernels.core.specs import Spec
from numkern.kernels.core.windows import PADDING_MODES, Axis
from numkern.kernels.runtime.cpu.scratch import LINE, Layout, Region, table_at

CONSTANT, _REFLECT, _SYMMETRIC, _REPLICATE, _CIRCULAR = range(len(PADDING_MODES))
_RUN = 3  # the entries of a run in its table: where it starts in the input and in the patch, and its length


class PatchAxis(NamedTuple):
    size: int
    stride: int
    before: int
    segments: int
    dilation: int
    step: int  # the inputs from one position in a segment to the next
    advance: int  # the positions from one window to the next
    reach: int  # the positions that one window covers in a segment
    length: int  # of a segment
    runs: Region


class Patch(NamedTuple):
    d: PatchAxis
    h: PatchAxis
    w: PatchAxis
    storage: int
    source: Strides  # in bytes
    pitch: Strides  # in elements
    size: int
    mode: int
    constant: float

    @property
    def windows(self) -> Strides:
        """The distances between the windows of neighbouring outputs."""
        n, c, d, h, w = self.pitch
        return Strides(n, c, d * self.d.advance, h * self.h.advance, w * self.w.advance)

    @property
    def taps(self) -> Strides:
        """The distances between the taps of one window."""
        n, c, *pitches = self.pitch
        gaps = (axis.dilation if axis.segments == 1 else axis.length for axis in (self.d, self.h, self.w))
        return Strides(n, c, *(gap * pitch for gap, pitch in zip(gaps, pitches, strict=True)))


def is_planar(x: Spec) -> bool:
    """Whether the pixels of one channel lie closer together than the channels of one pixel."""
    (channels, *sizes), (channel, *strides) = x.shape[-4:], map(abs, x.strides[-4:])
    return channels == 1 or any(size > 1 and stride < channel for size, stride in zip(sizes, strides, strict=True))


def windows_in(x: Spec, axes: Sequence[Axis], dtype: np.dtype) -> tuple[Strides, Strides] | None:
    """A patch's `windows` and `taps` for the input itself, if it needs neither padding nor conversion."""
    strides = in_elements(x, dtype)
    if strides is None or any(axis.before or axis.overhang for axis in axes):
        return None
    n, c, *gaps = strides
    windows = Strides(n, c, *(gap * axis.stride for gap, axis in zip(gaps, axes, strict=True)))
    return windows, Strides(n, c, *(gap * axis.dilation for gap, axis in zip(gaps, axes, strict=True)))


def odd_lines(elements: int, dtype: np.dtype) -> int:
    """A pitch for runs of that many elements, which spreads them over all sets of the cache."""
    line = LINE // dtype.itemsize
    return chosen(is_less(2 * line, elements), ((elements + line - 1) // line // 2 * 2 + 1) * line, elements)


def plan_patch(
    x: Spec,
    axes: Sequence[Axis],
    box: Sequence[int],
    channels: int,
    dtype: np.dtype,
    layout: Layout,
    *,
    planar: bool,
    mode: str = "zeros",
    constant: float = 0.0,
    longest_step: float = math.inf,
) -> Patch:
    """For boxes of up to `box` outputs. `planar` keeps each channel together; otherwise channels come last.

    In a planar patch, the windows of a row are at most `longest_step` elements apart.
    """
    # A contiguous row is copied with vectors, which is worth some unused values.
    row_waste = 1 if not planar else 4 if axes[2].stride <= longest_step else 0
    d, h, w = map(_plan_axis, axes, box[1:], (1, 1, row_waste), [layout] * 3)
    depth, height, width = (axis.segments * axis.length for axis in (d, h, w))
    pixel = 1 if planar else odd_lines(channels, dtype)
    image = depth * height * width * pixel
    channel = odd_lines(box[0] * image, dtype) if planar else 1
    pitch = Strides(image, channel, height * width * pixel, width * pixel, pixel)
    size = channels * channel if planar else box[0] * image
    source = Strides(*x.strides[-5:])
    return Patch(d, h, w, storage_of(x.dtype, dtype), source, pitch, size, PADDING_MODES.index(mode), constant)


def _plan_axis(axis: Axis, outputs: int, waste: int, layout: Layout) -> PatchAxis:
    span = (outputs - 1) * axis.stride + axis.reach
    # With a stride no longer than its taps, and no dilation, nothing in the span is unused.
    whole = (waste and axis.stride <= axis.taps == axis.reach) or span <= waste * axis.taps * outputs
    segments, step, advance, reach, length = (
        (1, 1, axis.stride, axis.reach, span) if whole else (axis.taps, axis.stride, 1, 1, outputs)
    )
    runs = layout.table(_RUN * segments * smaller(length, 1 + max(axis.before, 0) + axis.overhang))
    return PatchAxis(axis.size, axis.stride, axis.before, segments, axis.dilation, step, advance, reach, length, runs)


def tap_offsets(
    axes: Sequence[Axis], taps: Strides, channels: int, flip: bool, order: Sequence[int] = range(4)
) -> Table:
    """Where each weight's input lies in a window, as a flat (channel, d, h, w) table with its axes in that order."""
    numbers = (np.arange(axis.taps)[:: -1 if flip else 1] for axis in axes)
    may_spare = all(axis.taps == 1 for axis in axes)  # Further channels then come at the end.
    indices = np.ix_(np.arange(room_for(channels) if may_spare else channels), *numbers)
    return offsets_of([each.transpose(order) for each in indices], taps[1:])


@inline
def inputs_of(patch: Patch, box: Box) -> Box:
    """The part of the input that a box's patch comes from."""
    return Box(box.n, _inputs(patch.d, box.d), _inputs(patch.h, box.h), _inputs(patch.w, box.w))


@inline
def _inputs(axis: PatchAxis, outputs: Span) -> Span:
    first = outputs.first * axis.stride - axis.before
    end = first + outputs.length * axis.stride + max(0, axis.reach - axis.stride)  # of the first segment
    return Span(max(first, 0), max(0, min(end, axis.size) - max(first, 0)))


@inline
def stage(patch: Patch, x: Bytes, box: Box, channels: int, target: Floats, scratch: Floats) -> None:
    """Fill `target` with the patch of a box. `x` points to the first channel that is wanted."""
    stage_over(False, patch, x, box, channels, target, scratch)


@routine
def stage_over(
    is_padded: bool, patch: Patch, x: Bytes, box: Box, channels: int, target: Floats, scratch: Floats
) -> None:
    """The same, where the box's constant padding may be in place already."""
    planes = table_at(scratch, patch.d.runs)
    rows = table_at(scratch, patch.h.runs)
    columns = table_at(scratch, patch.w.runs)
    d_runs, d_gaps = _list_runs(patch.d, patch.mode, box.d, planes)
    h_runs, h_gaps = _list_runs(patch.h, patch.mode, box.h, rows)
    w_runs, w_gaps = _list_runs(patch.w, patch.mode, box.w, columns)
    if not is_padded and (d_gaps or h_gaps or w_gaps):
        fill(target, patch.size, patch.constant)
    for n in range(box.n.length):
        for run in range(0, d_runs * _RUN, _RUN):
            for d in range(planes[run + 2]):
                source = x + ((box.n.first + n) * patch.source.n + (planes[run] + d * patch.d.step) * patch.source.d)
                plane = target + (n * patch.pitch.n + (planes[run + 1] + d) * patch.pitch.d)
                for h in range(h_runs):
                    for w in range(w_runs):
                        _copy_rectangle(patch, source, plane, rows + h * _RUN, columns + w * _RUN, channels)


@routine
def read_box(array: Bytes, form: Stored, box: Box, channels: int, target: Floats, pitch: Strides) -> None:
    """Copy a box of an array, as it is, to a buffer with channels last."""
    at = form.strides
    rows_at_once = box.h.length if pitch.h == box.w.length * pitch.w and at.h == box.w.length * at.w else 1
    source = Matrix(array + corner(at, box), form.storage, at.w, at.c)
    for n in range(box.n.length):
        for d in range(box.d.length):
            for h in range(0, box.h.length, rows_at_once):
                pixels = matrix_of(target + (n * pitch.n + d * pitch.d + h * pitch.h), pitch.w)
                copy(
                    shifted(source, n * at.n + d * at.d + h * at.h),
                    pixels,
                    rows_at_once * box.w.length,
                    channels,
                    target,
                )


@inline
def _copy_rectangle(patch: Patch, x: Bytes, plane: Floats, rows: Table, columns: Table, channels: int) -> None:
    source, pitch, size = patch.source, patch.pitch, itemsize(plane)
    start = x + (rows[0] * source.h + columns[0] * source.w)
    end = as_bytes(plane + (rows[1] * pitch.h + columns[1] * pitch.w))
    down, across = source.h * patch.h.step, source.w * patch.w.step
    if pitch.w == 1 and (rows[2] > 1 or channels == 1):
        a, b = Matrix(start, patch.storage, down, across), Matrix(end, NATIVE, pitch.h * size, size)
        for c in range(channels):
            copy(shifted(a, c * source.c), shifted(b, c * pitch.c * size), rows[2], columns[2], plane)
    else:
        a, b = Matrix(start, patch.storage, across, source.c), Matrix(end, NATIVE, pitch.w * size, pitch.c * size)
        for h in range(rows[2]):
            copy(shifted(a, h * down), shifted(b, h * pitch.h * size), columns[2], channels, plane)


@routine
def _list_runs(axis: PatchAxis, mode: int, outputs: Span, runs: Table) -> tuple[int, bool]:
    """Write the stretches to copy along an axis. Return their number, and whether constant padding lies between."""
    count, gaps, wanted = 0, False, (outputs.length - 1) * axis.advance + axis.reach
    for segment in range(axis.segments):
        position = 0
        while position < wanted:
            index = outputs.first * axis.stride - axis.before + segment * axis.dilation + position * axis.step
            inside = 0 <= index < axis.size
            length = min(wanted - position, (axis.size - 1 - index) // axis.step + 1) if inside else 1
            if inside or mode != CONSTANT:
                run = runs + count * _RUN
                run[0] = source_index(index, axis.size, mode)
                run[1] = segment * axis.length + position
                run[2] = length
                count += 1
            else:
                gaps = True
            position += length
    return count, gaps


@inline
def source_index(index: int, size: int, mode: int) -> int:
    """The input that stands at an index of the padded axis."""
    if mode == _REFLECT and size > 1:
        index %= 2 * size - 2
        return min(index, 2 * size - 2 - index)
    if mode == _SYMMETRIC:
        index %= 2 * size
        return min(index, 2 * size - 1 - index)
    return index % size if mode == _CIRCULAR else min(max(index, 0), size - 1)
