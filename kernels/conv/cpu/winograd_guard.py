"""Finds the inputs on which Winograd would lose accuracy.

The transforms mix all the pixels of a tile, so each output's rounding error follows the largest of them, even one that
is outside its window. A tile is unsafe if that pixel is over 1,000 times the largest in one of its windows, taken
over all channels. Windows of nothing but zeros are left aside.

The error also follows the products, which cancel on the way back if an edge filter meets a high, nearly flat level.
"""

import math
from typing import NamedTuple

from numkern.kernels.blocks.cpu.boxes import Box
from numkern.kernels.compiler.simd import (
    Floats,
    Vector,
    any_lane,
    inline,
    lane_max,
    lanes,
    load,
    maximum,
    routine,
    splat,
    store,
    where,
)
from numkern.kernels.conv.cpu.toom_cook import noise_of
from numkern.kernels.conv.cpu.winograd_tiling import Tiling, Tilings, start_of

_LARGEST_RATIO = 1000.0
# In the units of `Noise.error`, of which F(4x4, 3x3) has 9 on random data. That is an error of about 1e-6.
_MOST_ERROR, _MOST_GRADIENT_ERROR = 30, 68
_MOST_GROWTH = 4.5, 10  # of the products over those of random data, in a convolution and in a weight gradient


class Slab(NamedTuple):
    """The padded pixels of one image in a patch. `row` and `plane` count pixels."""

    planes: int
    height: int
    width: int
    plane: int
    row: int


def most_cancelling(tilings: Tilings, *, of_weight_grad: bool = False) -> float:
    """The largest safe ratio of the products to the results."""
    noises = [noise_of(axis.scheme, of_weight_grad=of_weight_grad) for axis in tilings]
    products, error = map(math.prod, zip(*noises, strict=True))
    return products * min(
        (_MOST_GRADIENT_ERROR if of_weight_grad else _MOST_ERROR) / error, _MOST_GROWTH[of_weight_grad]
    )


@routine
def note_peaks(patch: Floats, pitch: int, channels: int, slab: Slab, peaks: Floats, afresh: bool) -> float:
    """Keep a vector for each pixel, with the largest magnitudes among the channels seen so far. Return the largest."""
    largest, side = splat(0.0, peaks), lanes(peaks)
    for d in range(slab.planes):
        for h in range(slab.height):
            first = d * slab.plane + h * slab.row
            for c in range(0, channels, side):
                values, own = patch + (first * pitch + c), peaks + first * side
                if afresh and c == 0:
                    largest = _note_row(True, values, pitch, own, slab.width, largest)
                else:
                    largest = _note_row(False, values, pitch, own, slab.width, largest)
    return lane_max(largest)


@inline
def _larger(a: Vector, b: Vector) -> Vector:
    """b if a is NaN."""
    return where(a > b, a, b)


@inline
def _note(afresh: bool, values: Floats, peaks: Floats) -> Vector:
    # Without the second `abs`, LLVM would make this a masked store, which is slow on AMD's processors.
    peak = _larger(abs(load(values)), splat(0.0, peaks) if afresh else abs(load(peaks)))
    store(peaks, peak)
    return peak


@inline
def _note_row(afresh: bool, values: Floats, pitch: int, peaks: Floats, pixels: int, largest: Vector) -> Vector:
    side = lanes(peaks)
    for _ in range(pixels >> 1):
        both = _larger(_note(afresh, values, peaks), _note(afresh, values + pitch, peaks + side))
        largest, values, peaks = _larger(both, largest), values + 2 * pitch, peaks + 2 * side
    return _larger(_note(afresh, values, peaks), largest) if pixels & 1 else largest


@routine
def is_safe(peaks: Floats, largest: float, slab: Slab, tilings: Tilings, tiles: Box, magnitudes: Floats) -> bool:
    if not _has_faint_pixel(peaks, slab, largest / _LARGEST_RATIO):  # as nearly always
        return True
    for d in range(slab.planes):
        for h in range(slab.height):
            first = d * slab.plane + h * slab.row
            for pixel in range(first, first + slab.width):
                magnitudes[pixel] = lane_max(load(peaks + pixel * lanes(peaks)))
    for d in range(tiles.d.length):
        for h in range(tiles.h.length):
            row = magnitudes + (_first_input(tilings.d, d) * slab.plane + _first_input(tilings.h, h) * slab.row)
            for w in range(tiles.w.length):
                if not _tile_is_safe(row + _first_input(tilings.w, w), slab, tilings):
                    return False
    return True


@inline
def _first_input(axis: Tiling, tile: int) -> int:
    return start_of(tile, axis.outputs, axis.dilation) * axis.stride


@inline
def _has_faint_pixel(peaks: Floats, slab: Slab, least: float) -> bool:
    for d in range(slab.planes):
        for h in range(slab.height):
            first = d * slab.plane + h * slab.row
            for pixel in range(first, first + slab.width):
                peak = load(peaks + pixel * lanes(peaks))
                if not any_lane(peak > least) and any_lane(peak > 0.0):
                    return True
    return False


@inline
def _tile_is_safe(tile: Floats, slab: Slab, tilings: Tilings) -> bool:
    d, h, w = tilings.d, tilings.h, tilings.w
    steps = d.dilation * slab.plane, h.dilation * slab.row, w.dilation
    least = _largest(tile, steps, (_mixed(d), _mixed(h), _mixed(w))) / _LARGEST_RATIO
    for i in range(0, d.outputs * d.stride, d.stride):
        for j in range(0, h.outputs * h.stride, h.stride):
            for k in range(0, w.outputs * w.stride, w.stride):
                window = tile + (i * steps[0] + j * steps[1] + k * steps[2])
                if 0 < _largest(window, steps, (d.window, h.window, w.window)) < least:
                    return False
    return True


@inline
def _mixed(axis: Tiling) -> int:
    """The inputs that a tile reads."""
    return (axis.groups * axis.outputs + axis.taps - 1) * axis.stride


@routine
def _largest(corner: Floats, steps: tuple[int, int, int], counts: tuple[int, int, int]) -> float:
    largest = 0.0
    for d in range(counts[0]):
        for h in range(counts[1]):
            for w in range(counts[2]):
                largest = max(largest, corner[d * steps[0] + h * steps[1] + w * steps[2]])
    return largest


@inline
def peak_of(peak: Vector, values: Floats, count: int, step: int) -> Vector:
    """The largest magnitude in each lane, among `peak` and that many vectors."""
    for i in range(count):
        peak = maximum(abs(load(values + i * step)), peak)
    return peak
