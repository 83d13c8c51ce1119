"""Transforms a box of input tiles into Winograd's planes, for the convolution and for its weight gradient."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.boxes import Box, Span, Strides
from numkern.kernels.blocks.cpu.matrix import fill
from numkern.kernels.blocks.cpu.patch import Patch, is_planar, odd_lines, plan_patch, stage_over
from numkern.kernels.blocks.cpu.walk import ceil_div
from numkern.kernels.compiler.simd import VECTOR_BYTES, Bytes, Floats, Table, inline, lanes, routine
from numkern.kernels.conv.cpu.winograd.blanks import Slab
from numkern.kernels.conv.cpu.winograd.tiling import Tiling, Tilings, segments_of, start_of
from numkern.kernels.conv.cpu.winograd.transforms import Steps, Transform, plan_line, plan_transform, transform
from numkern.kernels.conv.problem import Conv
from numkern.kernels.core.sizes import offsets_of
from numkern.kernels.runtime.cpu.scratch import Layout, Region, floats_at

_STAGED_VECTORS = 8


class Inputs(NamedTuple):
    """Transformed, it is (plane, vector of channels, n, d, tile row, tile, lane): a product streams through it."""

    tilings: Tilings
    patch: Patch
    staged_channels: int
    strides: Strides  # in a plane. c is for whole vectors of channels
    rows: Strides  # between the tiles of the output, which skip the phases
    plane: int
    deep: Transform
    flat: Transform
    patch_room: Region
    slices_room: Region
    planes_room: Region


def plan_inputs(
    conv: Conv, tilings: Tilings, box: Sequence[int], channels: int, dtype: np.dtype, layout: Layout
) -> Inputs:
    """For boxes of up to `box` blocks."""
    vector, images, (d, h, w) = VECTOR_BYTES // dtype.itemsize, box[0], tilings
    depth, height, width = (_transformed_tiles(axis, blocks) for axis, blocks in zip(tilings, box[1:], strict=True))
    vectors, axes = ceil_div(channels, vector), list(map(Tiling.blocks, tilings, conv.axes))
    staged = vector * min(vectors, 1 if is_planar(conv.x) else _STAGED_VECTORS)
    patch = plan_patch(conv.x, axes, (1, *box[1:]), staged, dtype, layout, planar=False, mode=conv.padding_mode)
    image, pitch = depth * height * width * vector, patch.pitch
    at = Strides(image, images * depth * height * width, height * width * vector, width * vector, vector)
    plane, slices = odd_lines(vectors * images * image, dtype), Steps(0, pitch.d, pitch.w)
    source = Steps(h.step * pitch.h, w.step * pitch.w, w.outputs * w.step * pitch.w)
    return Inputs(
        tilings,
        patch,
        staged,
        strides=at,
        rows=Strides(at.n, at.c, d.stride * at.d, h.stride * at.h, w.stride * at.w),
        plane=plane,
        deep=plan_line("input", d, slices, slices, dtype),
        flat=plan_transform("input", h, w, source, Steps(w.side * plane, plane, w.step * at.w, at.c), dtype),
        patch_room=layout.floats(patch.size),
        slices_room=layout.floats(d.side * pitch.d if d.side > 1 else 0),
        planes_room=layout.floats(tilings.planes * plane),
    )


def term_offsets(inputs: Inputs, channels: int, dtype: np.dtype, *, by_channel: bool = False) -> Table:
    """Where each term of a tile's sum is in a plane, as a flat (segment, channel) table or its transpose."""
    channel = np.arange(channels)
    lane = channel % (VECTOR_BYTES // dtype.itemsize)
    shifts = segments_of(inputs.tilings).shifts.T[..., None]
    indices = [each.T if by_channel else each for each in (*shifts, (channel - lane)[None], lane[None])]
    return offsets_of(indices, [*inputs.strides[2:], inputs.strides.c, 1])


@inline
def _transformed_tiles(axis: Tiling, blocks: int) -> int:
    return (blocks + axis.groups - 1) * axis.stride * axis.dilation


@inline
def _pixels(axis: Tiling, blocks: Span) -> int:
    return _transformed_tiles(axis, blocks.length) * axis.outputs + (axis.taps - 1) * axis.stride * axis.dilation


@inline
def slab_of(inputs: Inputs, blocks: Box) -> Slab:
    tilings, pitch = inputs.tilings, inputs.patch.pitch
    depth, height, width = _pixels(tilings.d, blocks.d), _pixels(tilings.h, blocks.h), _pixels(tilings.w, blocks.w)
    return Slab(depth, height, width, pitch.d // pitch.w, pitch.h // pitch.w)


@routine
def transform_channels(
    inputs: Inputs, x: Bytes, blocks: Box, n: int, first: int, count: int, is_new: bool, scratch: Floats
) -> Floats:
    """Transform up to `staged_channels` channels of the box's n-th image. Return the patch that they came through.

    Unless the box `is_new`, the patch still holds its padding, and past `count` only zeros or this image's values.
    """
    patch, pitch, at = floats_at(scratch, inputs.patch_room), inputs.patch.pitch, inputs.strides
    deep, slab = inputs.tilings.d, slab_of(inputs, blocks)
    is_ragged = is_new and count % lanes(patch) != 0
    if is_ragged:
        fill(patch, inputs.patch.size, 0.0)  # whole vectors are read
    image = Box(Span(blocks.n.first + n, 1), blocks.d, blocks.h, blocks.w)
    stage_over(is_ragged or not is_new, inputs.patch, x + first * inputs.patch.source.c, image, count, patch, scratch)
    planes = floats_at(scratch, inputs.planes_room) + (n * at.n + first * at.c)
    slice_planes = inputs.tilings.h.side * inputs.tilings.w.side * inputs.plane
    for d in range(_transformed_tiles(deep, blocks.d.length)):
        slices = patch + d * deep.outputs * pitch.d
        if inputs.deep.cell:
            raw, slices = slices, floats_at(scratch, inputs.slices_room)
            for h in range(slab.height):
                transform(inputs.deep, raw + h * pitch.h, slices + h * pitch.h, slab.width, count)
        for i in range(deep.side):
            _transform_slice(inputs, slices + i * pitch.d, blocks, count, planes + (i * slice_planes + d * at.d))
    return patch


@inline
def _transform_slice(inputs: Inputs, pixels: Floats, blocks: Box, channels: int, planes: Floats) -> None:
    high, wide, pitch, at = inputs.tilings.h, inputs.tilings.w, inputs.patch.pitch, inputs.strides
    for h in range(_transformed_tiles(high, blocks.h.length)):
        row = pixels + start_of(h, high.outputs, high.stride * high.dilation) * pitch.h
        for w in range(wide.stride * wide.dilation):
            target = planes + (h * at.h + w * at.w)
            transform(inputs.flat, row + w * pitch.w, target, blocks.w.length + wide.groups - 1, channels)
