"""Finds the results on which Winograd has lost its accuracy.

The transforms mix all the pixels of a tile, so each result's rounding error follows the largest of its tile, even if
its own window holds nothing large. The guard therefore looks for *faint* results, which are far smaller than that one.
It compares only the results of one filter, so the units of the other filters and of the channels do not matter.

The error also follows the products, which cancel on the way back if an edge filter meets a high, nearly flat level.
"""

import math
from typing import NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.boxes import Box, Strides
from numkern.kernels.blocks.cpu.walk import round_up
from numkern.kernels.compiler.simd import (
    VECTOR_BYTES,
    Floats,
    Table,
    Vector,
    any_lane,
    epsilon,
    inline,
    lane_sum,
    lanes,
    load,
    maximum,
    routine,
    splat,
    store,
    where,
)
from numkern.kernels.conv.cpu.winograd.tiling import Tilings, start_of
from numkern.kernels.conv.cpu.winograd.toom_cook import noise_of
from numkern.kernels.core.sizes import offsets_of

# In the units of `Noise.error`, of which F(4x4, 3x3) has 9 on random data. That is an error of about 1e-6.
_MOST_ERROR, _MOST_GRADIENT_ERROR = 30, 68
_MOST_GROWTH = 2.4, 10  # of the products over those of random data, in a convolution and in a weight gradient

# These are fractions of a tile's largest result. One result in 1,300 is faint by chance, so it takes several to fail.
_FAINT = 2.0**-11
_VERY_FAINT = 2.0**-17  # it counts as three
_SUSPECT = 2.0**-13  # a tile is looked at closely only if it has a result this small
_NOISE = 16  # in epsilons: a result that is no larger has no digit that can be trusted

TRUSTED, NEEDS_MENDING, FAILED = range(3)


class Guard(NamedTuple):
    tilings: Tilings
    pixels: Strides  # of the results, counted in pixels
    filters: int  # that a pixel has room for
    tile: Table  # the pixels of a tile, from its first
    offsets: Table  # the same in elements, repeated up to a multiple of four
    tile_size: int
    most_faint: float  # in one vector of filters of a tile


def most_cancelling(tilings: Tilings, *, of_weight_grad: bool = False) -> float:
    """Returns the largest safe ratio of the products to the results."""
    noises = [noise_of(axis.scheme, of_weight_grad=of_weight_grad) for axis in tilings]
    products, error = map(math.prod, zip(*noises, strict=True))
    return products * min(
        (_MOST_GRADIENT_ERROR if of_weight_grad else _MOST_ERROR) / error, _MOST_GROWTH[of_weight_grad]
    )


def plan_guard(tilings: Tilings, pixels: Strides, filters: int, dtype: np.dtype) -> Guard:
    indices = np.indices([axis.outputs for axis in tilings]).reshape(3, -1)
    steps = [axis.dilation * pitch for axis, pitch in zip(tilings, pixels[2:], strict=True)]
    size = indices.shape[1]
    repeated = indices.take(np.arange(round_up(size, 4)), 1, mode="wrap")
    results = size * VECTOR_BYTES // dtype.itemsize
    return Guard(
        tilings,
        pixels,
        filters,
        offsets_of(list(indices), steps),
        offsets_of(list(repeated), [step * filters for step in steps]),
        size,
        most_faint=4 + results / 128,
    )


@routine
def settle(guard: Guard, tiles: Box, results: Floats, filters: int, blanks: Table) -> int:
    """Sets the results that are only noise to NaN, and returns the verdict. The `blanks` are left out."""
    deep, high, pitch = guard.tilings.d, guard.tilings.h, guard.pixels
    verdict = TRUSTED
    for n in range(tiles.n.length):
        for d in range(tiles.d.length):
            for h in range(tiles.h.length):
                row = n * pitch.n + d * deep.outputs * pitch.d + start_of(h, high.outputs, high.dilation) * pitch.h
                for f in range(0, filters, lanes(results)):
                    own = _settle_row(guard, results + (row * guard.filters + f), tiles.w.length, blanks + row)
                    verdict = max(verdict, own)
    return verdict


@inline
def _settle_row(guard: Guard, results: Floats, tiles: int, blanks: Table) -> int:
    """This is for one vector of filters."""
    wide, before, verdict = guard.tilings.w, splat(0.0, results), TRUSTED
    for block in range(0, tiles * wide.outputs, wide.outputs * wide.dilation):
        for first in range(block, block + wide.dilation):
            tile = results + first * guard.filters
            largest, least = _range_of(guard, tile)
            if any_lane(least < _SUSPECT * largest):
                verdict = max(verdict, _settle_tile(guard, tile, largest, blanks + first))
                before = splat(0.0, results)  # beside blanks, too few results are left to compare
                continue
            # A spike may lie in all the windows of a small tile, and then only the next tile shows it.
            low, high = _smaller(largest, before), _larger(largest, before)
            if any_lane((low < _SUSPECT * high) & (low > 0.0)):
                return FAILED
            before = largest
    return verdict


@inline
def _range_of(guard: Guard, tile: Floats) -> tuple[Vector, Vector]:
    """Returns the largest magnitudes and the least."""
    largest, least = splat(0.0, tile), splat(math.inf, tile)
    for i in range(0, guard.tile_size, 4):
        at = guard.offsets + i
        a, b, c, d = abs(load(tile + at[0])), abs(load(tile + at[1])), abs(load(tile + at[2])), abs(load(tile + at[3]))
        largest = _larger(_larger(_larger(a, b), _larger(c, d)), largest)
        least = _smaller(_smaller(_smaller(a, b), _smaller(c, d)), least)
    return largest, least


@inline
def _larger(a: Vector, b: Vector) -> Vector:
    """It is quicker than `maximum`, and will do for finite results."""
    return where(a > b, a, b)


@inline
def _smaller(a: Vector, b: Vector) -> Vector:
    return where(a < b, a, b)


@inline
def _settle_tile(guard: Guard, tile: Floats, largest: Vector, blanks: Table) -> int:
    faint, noise, verdict = splat(0.0, tile), _NOISE * epsilon(largest) * largest, TRUSTED
    for i in range(guard.tile_size):
        if blanks[guard.tile[i]]:
            continue
        place = tile + guard.offsets[i]
        size = abs(load(place))
        faint += where(size < _FAINT * largest, where(size < _VERY_FAINT * largest, splat(3.0, size), 1.0), 0.0)
        if any_lane(size < noise):
            store(place, where(size < noise, math.nan, load(place)))
            verdict = NEEDS_MENDING
    return FAILED if lane_sum(faint) > guard.most_faint else verdict


@inline
def peak_of(peak: Vector, values: Floats, count: int, step: int) -> Vector:
    """Returns the largest magnitude in each lane, among `peak` and that many vectors."""
    for i in range(count):
        peak = maximum(abs(load(values + i * step)), peak)
    return peak
