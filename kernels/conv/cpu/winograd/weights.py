"""Transforms filters into Winograd's planes, a piece of a panel at a time."""

from typing import NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.boxes import Strides
from numkern.kernels.blocks.cpu.matrix import Matrix, fill, storage_of
from numkern.kernels.blocks.cpu.packing import pack_panel
from numkern.kernels.blocks.cpu.patch import odd_lines, tap_offsets
from numkern.kernels.blocks.cpu.walk import ceil_div, even_part, offset
from numkern.kernels.compiler.simd import Bytes, Floats, Table, inline, routine
from numkern.kernels.conv.cpu.schedule import Schedule, W, filters_in
from numkern.kernels.conv.cpu.winograd.tiling import ABSENT, Tilings, segments_of
from numkern.kernels.conv.cpu.winograd.transforms import Steps, Transform, plan_line, plan_transform, transform
from numkern.kernels.conv.problem import Conv
from numkern.kernels.runtime.cpu.job import Kernel
from numkern.kernels.runtime.cpu.scratch import Layout, Region, floats_at
from numkern.kernels.runtime.cpu.tasks import Tasks

_TERMS_AT_ONCE = 16

# Transformed weights are several times as large. For a few tiles, it is quicker to transform them than to fetch them.
RAW, PACKED, TRANSFORMED = range(3)
_PIECE_TERMS = {RAW: 32, PACKED: 64, TRANSFORMED: 256}


class Filters(NamedTuple):
    """The terms of a sum are (segment, channel). A piece has all the planes of some terms, each as (terms, width)."""

    schedule: Schedule
    tilings: Tilings
    storage: int
    w: Strides  # n steps through the filters
    flip: bool  # then a segment's taps are packed backwards
    taps: int  # in a segment
    tap_numbers: Table  # (segment, tap), in the order in which they are packed
    tap_offsets: Table  # by those numbers
    tap_step: int  # from each of a segment's taps to the next, or 0 if there is no one such
    channels: int
    terms: int
    piece: int  # its terms
    pieces: int  # in a panel
    planes: int
    plane_pitch: int
    deep: Transform
    flat: Transform
    untransformed: Region
    slices_room: Region
    stored: int  # in what form: RAW, PACKED or TRANSFORMED

    @property
    def piece_size(self) -> int:
        return self.planes * self.plane_pitch

    @property
    def all_pieces(self) -> int:
        return self.schedule.groups.steps * self.schedule.panels * self.pieces


@inline
def stored_size(weights: Filters) -> int:
    """Of a piece."""
    if weights.stored == TRANSFORMED:
        return weights.planes * weights.plane_pitch
    return weights.taps * weights.piece * weights.schedule.width


def plan_filters(
    conv: Conv, tilings: Tilings, schedule: Schedule, stored: int, dtype: np.dtype, layout: Layout
) -> Filters:
    (d, h, w), width, channels, strides = tilings, schedule.width, conv.w.shape[-4], Strides(*conv.w.strides[-5:])
    sign = -1 if conv.flip else 1
    numbers, offsets = segments_of(tilings).taps[:, ::sign], np.asarray(tap_offsets(conv.axes, strides, 1, conv.flip))
    gaps = np.diff(offsets[numbers])
    is_regular = ABSENT not in numbers and (gaps == gaps[0, 0]).all()
    terms, one_slice = len(numbers) * channels, h.taps * w.taps * width
    piece = even_part(terms, _PIECE_TERMS[stored])
    pitch, term = odd_lines(piece * width, dtype), d.side * one_slice
    slices = Steps(0, sign * one_slice, d.taps * one_slice, start=conv.flip * (d.taps - 1) * one_slice)
    taps = Steps(sign * w.taps * width, sign * width, term, start=conv.flip * (one_slice - width))
    return Filters(
        schedule,
        tilings,
        storage_of(conv.w.dtype, dtype),
        strides,
        conv.flip,
        taps=tilings.taps,
        tap_numbers=numbers,
        tap_offsets=offsets,
        tap_step=int(gaps[0, 0]) if is_regular else 0,
        channels=channels,
        terms=terms,
        piece=piece,
        pieces=ceil_div(terms, piece),
        planes=tilings.planes,
        plane_pitch=pitch,
        deep=plan_line("filter", d, slices, Steps(0, one_slice, term), dtype),
        flat=plan_transform("filter", h, w, taps, Steps(w.side * pitch, pitch, width), dtype),
        untransformed=layout.floats(_TERMS_AT_ONCE * tilings.taps * width),
        slices_room=layout.floats(_TERMS_AT_ONCE * term if d.side > 1 else 0),
        stored=stored,
    )


@inline
def piece_at(weights: Filters, piece: int) -> tuple[int, int]:
    """Its first term and its number of terms."""
    return piece * weights.piece, min(weights.piece, weights.terms - piece * weights.piece)


@inline
def place_in(packed: Floats, weights: Filters, group: int, panel: int, piece: int) -> Floats:
    return packed + ((group * weights.schedule.panels + panel) * weights.pieces + piece) * stored_size(weights)


@routine
def transform_piece(
    weights: Filters, w: Bytes, group: int, panel: int, piece: int, target: Floats, scratch: Floats
) -> None:
    (first, terms), width, high, wide = (
        piece_at(weights, piece),
        weights.schedule.width,
        weights.tilings.h,
        weights.tilings.w,
    )
    one_slice, slice_planes = high.taps * wide.taps * width, high.side * wide.side * weights.plane_pitch
    for done in range(0, terms, _TERMS_AT_ONCE):
        count, slices = min(_TERMS_AT_ONCE, terms - done), floats_at(scratch, weights.untransformed)
        _pack_terms(weights, w, group, panel, first + done, count, slices)
        if weights.deep.cell:
            raw, slices = slices, floats_at(scratch, weights.slices_room)
            transform(weights.deep, raw, slices, count, one_slice)
        for i in range(weights.tilings.d.side):
            planes = target + (i * slice_planes + done * width)
            transform(weights.flat, slices + i * one_slice, planes, count, filters_in(weights.schedule, panel))


@routine
def _pack_terms(weights: Filters, w: Bytes, group: int, panel: int, term: int, count: int, target: Floats) -> None:
    """Gather a (terms, taps, width) array."""
    schedule, end = weights.schedule, term + count
    w += offset(schedule.groups, group, W) + panel * schedule.width * weights.w.n
    while term < end:
        numbers, channel = weights.tap_numbers + term // weights.channels * weights.taps, term % weights.channels
        channels = min(end - term, weights.channels - channel)
        _pack_segment(weights, w + channel * weights.w.c, numbers, channels, filters_in(schedule, panel), target)
        term, target = term + channels, target + channels * weights.taps * schedule.width


@inline
def _pack_segment(weights: Filters, w: Bytes, numbers: Table, channels: int, filters: int, target: Floats) -> None:
    at, width, taps, step = weights.w, weights.schedule.width, weights.taps, weights.tap_step
    if step and (at.c == taps * step or at.n == taps * step):  # the second as the transposed convolution sees them
        run = channels if at.c == taps * step else 1
        for c in range(0, channels, run):
            source = Matrix(w + (weights.tap_offsets[numbers[0]] + c * at.c), weights.storage, step, at.n)
            pack_panel(source, run * taps, filters, target + c * taps * width, width)
        return
    for tap in range(taps):
        if numbers[tap] == ABSENT:
            for c in range(channels):
                fill(target + (c * taps + tap) * width, width, 0.0)
        else:
            source = Matrix(w + weights.tap_offsets[numbers[tap]], weights.storage, at.c, at.n)
            pack_panel(source, channels, filters, target + tap * width, taps * width)


@Kernel
def store_all(tasks: Tasks, scratch: Floats, weights: Filters, w: Bytes, packed: Floats) -> None:
    panels, pieces = weights.schedule.panels, weights.pieces
    for task in tasks:
        group, panel, piece = task // pieces // panels, task // pieces % panels, task % pieces
        target = place_in(packed, weights, group, panel, piece)
        if weights.stored == TRANSFORMED:
            transform_piece(weights, w, group, panel, piece, target, scratch)
        else:
            first, terms = piece_at(weights, piece)
            _pack_terms(weights, w, group, panel, first, terms, target)
