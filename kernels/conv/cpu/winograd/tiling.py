"""Which Toom-Cook scheme each axis of a convolution gets, and where its tiles lie.

Dilation d is d interleaved convolutions, and stride s is the sum of s *phases*, each with every s-th tap. Either way a
tile's inputs lie that far apart, and that many interleaved tiles make a *block*. A filter too long for any scheme goes
in *groups* of as many taps as a tile has outputs, so that a group reads the next block's transformed input.

A *segment* is one phase and one group of each axis. The products sum over the segments and the channels.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.boxes import Box, Span, Strides
from numkern.kernels.blocks.cpu.walk import ceil_div
from numkern.kernels.compiler.simd import inline
from numkern.kernels.conv.cpu.schedule import box_sizes
from numkern.kernels.conv.cpu.winograd.toom_cook import F2_3, F3_5, F4_2, F4_3, F4_4, F4_5, F6_2, F6_3, PLAIN, Scheme
from numkern.kernels.conv.problem import Conv
from numkern.kernels.core.sizes import pinned
from numkern.kernels.core.windows import Axis

# By the taps in a phase; F4_4 takes any other number. The axes' errors multiply, so two need smaller tiles than one.
ONE_AXIS = {2: F6_2, 3: F6_3, 5: F4_5}
TWO_AXES = {2: F4_2, 3: F4_3, 5: F3_5}
_SCHEMES = {scheme[:2]: scheme for scheme in (PLAIN, F2_3, F4_4, *ONE_AXIS.values(), *TWO_AXES.values())}
ABSENT = -1  # in place of a tap


class Tiling(NamedTuple):
    """Of one axis."""

    outputs: int
    taps: int
    side: int
    stride: int
    dilation: int
    groups: int
    window: int  # the filter's taps

    @property
    def scheme(self) -> Scheme:
        return _SCHEMES[self.outputs, self.taps]

    @property
    def step(self) -> int:
        return self.stride * self.dilation

    @property
    def unit(self) -> int:
        """A block's outputs."""
        return self.outputs * self.dilation

    def blocks(self, axis: Axis) -> Axis:
        """The axis as windows that are whole blocks."""
        span = (self.groups * self.outputs + self.taps - 1) * self.step
        return Axis(axis.size, ceil_div(axis.outputs, self.unit), span, self.outputs * self.step, before=axis.before)

    def segments(self) -> tuple[np.ndarray, np.ndarray]:
        """How many transformed tiles each lies ahead, and its taps."""
        group, phase = np.divmod(np.arange(self.groups * self.stride), self.stride)
        taps = np.add.outer(group * self.taps * self.stride + phase, np.arange(self.taps) * self.stride)
        needed = taps[:, 0] < self.window
        return (group * self.step + phase)[needed], np.where(taps < self.window, taps, ABSENT)[needed]


class Tilings(NamedTuple):
    d: Tiling
    h: Tiling
    w: Tiling

    @property
    def units(self) -> tuple[int, ...]:
        return 1, *(axis.unit for axis in self)

    @property
    def planes(self) -> int:
        return math.prod(axis.side for axis in self)

    @property
    def taps(self) -> int:
        """In a segment."""
        return math.prod(axis.taps for axis in self)

    @property
    def tiles_in_block(self) -> int:
        return math.prod(axis.dilation for axis in self)

    def tiles_in_group(self, conv: Conv) -> int:
        return math.prod(map(ceil_div, box_sizes(conv), self.units)) * self.tiles_in_block


def _tiling(axis: Axis, scheme: Scheme) -> Tiling:
    groups, dilation = ceil_div(axis.taps, axis.stride * scheme.taps), axis.dilation if axis.taps > 1 else 1
    return Tiling(scheme.outputs, scheme.taps, scheme.side, axis.stride, dilation, groups, axis.taps)


@functools.lru_cache(64)
def tilings_of(axes: tuple[Axis, ...]) -> Tilings | None:
    """None if no scheme saves anything."""
    deep, (high, wide) = axes[0], (ceil_div(axis.taps, axis.stride) for axis in axes[1:])
    if high == wide == 1 or any(min(axis.stride, axis.dilation, axis.taps) > 1 for axis in axes):
        return None
    flat = (TWO_AXES if min(high, wide) > 1 else ONE_AXIS).get(pinned(max(high, wide)), F4_4)
    is_cubic = flat == F4_3 and (deep.taps, deep.stride, deep.dilation) == (3, 1, 1) and deep.outputs > 1
    schemes = F2_3 if is_cubic else PLAIN, flat if high > 1 else PLAIN, flat if wide > 1 else PLAIN
    return Tilings(*map(_tiling, axes, schemes))


class Segments(NamedTuple):
    shifts: np.ndarray  # (segment, axis): how many transformed tiles it lies ahead
    taps: np.ndarray  # (segment, tap): each tap's number in the filter, or ABSENT
    needed: np.ndarray  # for each plane, how many of the segments count. At infinity, an absent last tap gives 0


@functools.lru_cache(64)
def segments_of(tilings: Tilings) -> Segments:
    shifts, taps = zip(*(axis.segments() for axis in tilings), strict=True)
    d, h, w = taps[0][:, None, None, :, None, None], taps[1][:, None, None, :, None], taps[2][:, None, None, :]
    numbers = np.where((d < 0) | (h < 0) | (w < 0), ABSENT, (d * tilings.h.window + h) * tilings.w.window + w)
    lit = (
        np.where(np.arange(axis.side) < axis.side - 1, True, own[:, -1:] != ABSENT)
        for axis, own in zip(tilings, taps, strict=True)
    )
    is_lit = functools.reduce(np.kron, lit)
    return Segments(
        np.stack(np.meshgrid(*shifts, indexing="ij"), -1).reshape(-1, 3),
        numbers.reshape(-1, tilings.taps),
        len(is_lit) - is_lit[::-1].argmax(0),
    )


def results_pitch(tilings: Tilings, box: tuple[int, ...], pixel: int) -> Strides:
    """Of a buffer with channels last, for the outputs of a box of that many blocks."""
    _, depth, height, width = (blocks * unit for blocks, unit in zip(box, tilings.units, strict=True))
    return Strides(depth * height * width * pixel, 1, height * width * pixel, width * pixel, pixel)


@inline
def _blocks(axis: Tiling, outputs: Span) -> Span:
    unit = axis.outputs * axis.dilation
    return Span(outputs.first // unit, ceil_div(outputs.length, unit))


@inline
def blocks_of(tilings: Tilings, box: Box) -> Box:
    return Box(box.n, _blocks(tilings.d, box.d), _blocks(tilings.h, box.h), _blocks(tilings.w, box.w))


@inline
def tiles_of(tilings: Tilings, blocks: Box) -> Box:
    d, h = Span(0, blocks.d.length * tilings.d.dilation), Span(0, blocks.h.length * tilings.h.dilation)
    return Box(blocks.n, d, h, Span(0, blocks.w.length * tilings.w.dilation))


@inline
def start_of(tile: int, outputs: int, interleaved: int) -> int:
    """Where a tile starts, with that many to a block."""
    return tile // interleaved * interleaved * outputs + tile % interleaved
