"""Transforms 3x3 filters into Winograd's 36 planes, a piece of a panel at a time."""

from typing import NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.boxes import Strides
from numkern.kernels.blocks.cpu.matrix import Matrix, shifted, storage_of
from numkern.kernels.blocks.cpu.packing import pack_panel
from numkern.kernels.blocks.cpu.patch import odd_lines
from numkern.kernels.blocks.cpu.walk import ceil_div, even_part, offset
from numkern.kernels.compiler.simd import Bytes, Floats, inline, lanes, routine
from numkern.kernels.conv.cpu.schedule import Schedule, W, filters_in
from numkern.kernels.conv.cpu.winograd_transforms import PLANES, transform_filter
from numkern.kernels.conv.problem import Conv
from numkern.kernels.runtime.cpu.job import Kernel
from numkern.kernels.runtime.cpu.scratch import Layout, Region, floats_at
from numkern.kernels.runtime.cpu.tasks import Tasks

_CHANNELS_AT_ONCE = 16
_TAPS = 9

# Transformed weights are four times as large. For a few tiles, it is quicker to transform them than to fetch them.
RAW, PACKED, TRANSFORMED = range(3)
_PIECE_CHANNELS = {RAW: 32, PACKED: 64, TRANSFORMED: 256}


class Filters(NamedTuple):
    """A piece has the 36 planes of some channels at one tap of the depth axis. Each is (channels, width)."""

    schedule: Schedule
    storage: int
    w: Strides  # n steps through the filters
    flip: bool
    depth_taps: int
    channels: int
    piece: int  # its channels
    pieces: int  # in a panel
    plane_pitch: int
    untransformed: Region
    stored: int  # in what form: RAW, PACKED or TRANSFORMED

    @property
    def piece_size(self) -> int:
        return PLANES * self.plane_pitch

    @property
    def all_pieces(self) -> int:
        return self.schedule.groups.steps * self.schedule.panels * self.pieces


@inline
def stored_size(weights: Filters) -> int:
    """Of a piece."""
    return (
        PLANES * weights.plane_pitch
        if weights.stored == TRANSFORMED
        else _TAPS * weights.piece * weights.schedule.width
    )


def plan_filters(conv: Conv, schedule: Schedule, stored: int, dtype: np.dtype, layout: Layout) -> Filters:
    channels, depth_taps = conv.w.shape[-4:-2]
    piece = even_part(channels, _PIECE_CHANNELS[stored])
    return Filters(
        schedule,
        storage_of(conv.w.dtype, dtype),
        Strides(*conv.w.strides[-5:]),
        conv.flip,
        depth_taps,
        channels,
        piece,
        pieces=depth_taps * ceil_div(channels, piece),
        plane_pitch=odd_lines(piece * schedule.width, dtype),
        untransformed=layout.floats(_CHANNELS_AT_ONCE * _TAPS * schedule.width),
        stored=stored,
    )


@inline
def piece_at(weights: Filters, piece: int) -> tuple[int, int, int]:
    """Its tap of the depth axis, its first channel and its number of channels."""
    first = piece // weights.depth_taps * weights.piece
    return piece % weights.depth_taps, first, min(weights.piece, weights.channels - first)


@inline
def place_in(packed: Floats, weights: Filters, group: int, panel: int, piece: int) -> Floats:
    return packed + ((group * weights.schedule.panels + panel) * weights.pieces + piece) * stored_size(weights)


@routine
def transform_piece(
    weights: Filters, w: Bytes, group: int, panel: int, piece: int, target: Floats, scratch: Floats
) -> None:
    _, _, channels = piece_at(weights, piece)
    w, untransformed = _piece_in(w, weights, group, panel, piece), floats_at(scratch, weights.untransformed)
    for done in range(0, channels, _CHANNELS_AT_ONCE):
        count = min(_CHANNELS_AT_ONCE, channels - done)
        _pack_taps(weights, w + done * weights.w.c, count, filters_in(weights.schedule, panel), untransformed)
        _transform_packed(weights, untransformed, count, panel, target + done * weights.schedule.width)


@routine
def _transform_packed(weights: Filters, packed: Floats, channels: int, panel: int, target: Floats) -> None:
    width = weights.schedule.width
    start, across = ((_TAPS - 1) * width, -width) if weights.flip else (0, width)
    for c in range(channels):
        for f in range(0, filters_in(weights.schedule, panel), lanes(target)):
            source = packed + (c * _TAPS * width + start + f)
            transform_filter(source, 3 * across, across, target + (c * width + f), weights.plane_pitch)


@inline
def _piece_in(w: Bytes, weights: Filters, group: int, panel: int, piece: int) -> Bytes:
    schedule, strides = weights.schedule, weights.w
    tap, first, _ = piece_at(weights, piece)
    tap = weights.depth_taps - 1 - tap if weights.flip else tap
    return w + (
        offset(schedule.groups, group, W) + panel * schedule.width * strides.n + tap * strides.d + first * strides.c
    )


@routine
def _pack_taps(weights: Filters, w: Bytes, channels: int, filters: int, target: Floats) -> None:
    """Gather a (channels, taps, width) array."""
    strides, width = weights.w, weights.schedule.width
    if strides.h == 3 * strides.w and strides.c == _TAPS * strides.w:
        pack_panel(Matrix(w, weights.storage, strides.w, strides.n), channels * _TAPS, filters, target, width)
        return
    if strides.h == 3 * strides.w and strides.n == _TAPS * strides.w:  # as the transposed convolution sees them
        for c in range(channels):
            pack_panel(
                Matrix(w + c * strides.c, weights.storage, strides.w, strides.n),
                _TAPS,
                filters,
                target + c * _TAPS * width,
                width,
            )
        return
    first_tap = Matrix(w, weights.storage, strides.c, strides.n)
    for tap in range(_TAPS):
        source = shifted(first_tap, tap // 3 * strides.h + tap % 3 * strides.w)
        pack_panel(source, channels, filters, target + tap * width, _TAPS * width)


@Kernel
def store_all(tasks: Tasks, scratch: Floats, weights: Filters, w: Bytes, packed: Floats) -> None:
    panels, pieces = weights.schedule.panels, weights.pieces
    for task in tasks:
        group, panel, piece = task // pieces // panels, task // pieces % panels, task % pieces
        target = place_in(packed, weights, group, panel, piece)
        if weights.stored == TRANSFORMED:
            transform_piece(weights, w, group, panel, piece, target, scratch)
        else:
            source, channels = _piece_in(w, weights, group, panel, piece), piece_at(weights, piece)[2]
            _pack_taps(weights, source, channels, filters_in(weights.schedule, panel), target)
