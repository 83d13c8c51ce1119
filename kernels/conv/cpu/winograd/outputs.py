"""Transforms a box's products into its results, and says whether those can be trusted."""

import math
from typing import NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.boxes import Box, Strides
from numkern.kernels.blocks.cpu.patch import odd_lines
from numkern.kernels.blocks.cpu.walk import ceil_div
from numkern.kernels.compiler.simd import (
    VECTOR_BYTES,
    Floats,
    Table,
    Vector,
    inline,
    lane_max,
    lane_sum,
    lanes,
    load,
    routine,
    splat,
    store,
)
from numkern.kernels.conv.cpu.winograd.guard import most_cancelling, peak_of
from numkern.kernels.conv.cpu.winograd.tiling import Tiling, Tilings, blocks_of, results_pitch, start_of, tiles_of
from numkern.kernels.conv.cpu.winograd.transforms import (
    Steps,
    Transform,
    plan_line,
    plan_transform,
    transform_and_check,
)
from numkern.kernels.core.sizes import ramp
from numkern.kernels.runtime.cpu.scratch import Layout, Region, floats_at

_SAMPLE_GAP = 16  # blocks


class Products(NamedTuple):
    """They are (plane, tile, filter)."""

    tilings: Tilings
    plane: int
    rows: Table
    pitch: Strides  # of the results
    flat: Transform
    deep: Transform
    most_cancelling: float
    room: Region
    results_room: Region
    check_room: Region


def plan_products(tilings: Tilings, box: tuple[int, ...], filters: int, dtype: np.dtype, layout: Layout) -> Products:
    """For up to `box` blocks and that many filters."""
    (d, h, w), tiles = tilings, math.prod(box) * tilings.tiles_in_block
    plane, pitch = odd_lines(tiles * filters, dtype), results_pitch(tilings, box, filters)
    source, slices = Steps(w.side * plane, plane, w.dilation * filters), Steps(0, pitch.d, filters)
    target = Steps(h.dilation * pitch.h, w.dilation * filters, w.unit * filters)
    return Products(
        tilings,
        plane,
        ramp(tiles, filters),
        pitch,
        flat=plan_transform("output", h, w, source, target, dtype),
        deep=plan_line("output", d, slices, slices, dtype),
        most_cancelling=most_cancelling(tilings),
        room=layout.floats(tilings.planes * plane),
        results_room=layout.floats(box[0] * pitch.n + (d.taps - 1) * pitch.d),  # the depth is transformed in place
        check_room=layout.floats(VECTOR_BYTES // dtype.itemsize),
    )


@routine
def transform_products(plan: Products, blocks: Box, filters: int, scratch: Floats) -> bool:
    """Return whether all the results are finite."""
    deep, high, wide, pitch, tiles = (
        plan.tilings.d,
        plan.tilings.h,
        plan.tilings.w,
        plan.pitch,
        tiles_of(plan.tilings, blocks),
    )
    products, check = floats_at(scratch, plan.room), floats_at(scratch, plan.check_room)
    store(check, splat(0.0, check))
    for n in range(tiles.n.length):
        for d in range(tiles.d.length):
            slices = floats_at(scratch, plan.results_room) + (n * pitch.n + d * deep.outputs * pitch.d)
            for h in range(tiles.h.length):
                row = slices + start_of(h, high.outputs, high.dilation) * pitch.h
                for i in range(deep.side):
                    for w in range(wide.dilation):
                        source = products + (i * high.side * wide.side * plan.plane + w * pitch.w)
                        target = row + (i * pitch.d + w * pitch.w)
                        transform_and_check(plan.flat, source, target, blocks.w.length, filters, check)
                for j in range(high.outputs if plan.deep.cell else 0):
                    line = row + j * high.dilation * pitch.h
                    transform_and_check(plan.deep, line, line, tiles.w.length * wide.outputs, filters, check)
                products += tiles.w.length * pitch.w
    return lane_sum(load(check)) == 0


@inline
def _inside(axis: Tiling, first: int, length: int) -> int:
    """How many of a tile's outputs are the box's."""
    return min(axis.outputs, ceil_div(length - first, axis.dilation))


@routine
def cancels(plan: Products, box: Box, filters: int, before: Vector, scratch: Floats) -> bool:
    """Whether the products, or `before`, dwarf the results. A level is wide, so a few tiles in each row will do."""
    deep, high, wide, pitch, blocks = (
        plan.tilings.d,
        plan.tilings.h,
        plan.tilings.w,
        plan.pitch,
        blocks_of(plan.tilings, box),
    )
    tiles, planes = tiles_of(plan.tilings, blocks), deep.side * high.side * wide.side
    after = splat(0.0, scratch)
    for row in range(tiles.n.length * tiles.d.length * tiles.h.length):
        n, d = row // tiles.h.length // tiles.d.length, row // tiles.h.length % tiles.d.length * deep.outputs
        h = start_of(row % tiles.h.length, high.outputs, high.dilation)
        for block in range((min(blocks.w.length, _SAMPLE_GAP) - 1) // 2, blocks.w.length, _SAMPLE_GAP):
            w = block * wide.outputs * wide.dilation
            products = floats_at(scratch, plan.room) + (row * tiles.w.length + block * wide.dilation) * pitch.w
            results = floats_at(scratch, plan.results_room) + (n * pitch.n + d * pitch.d + h * pitch.h + w * pitch.w)
            slices, lines = _inside(deep, d, box.d.length), _inside(high, h, box.h.length)
            columns = _inside(wide, w, box.w.length)
            for f in range(0, filters, lanes(scratch)):
                before = peak_of(before, products + f, planes, plan.plane)
                for i in range(slices):
                    for j in range(lines):
                        line = results + (i * pitch.d + j * high.dilation * pitch.h + f)
                        after = peak_of(after, line, columns, wide.dilation * pitch.w)
    return lane_max(before) > plan.most_cancelling * lane_max(after)
