"""The products of F(4x4, 3x3) for a few tiles, with weights that are transformed on their way into the multipliers.

Each transformed weight would be used so seldom that storing and fetching it takes longer than its products. So only the
filters' columns are transformed beforehand. Their rows are finished in registers, for two planes at a time.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.microkernel import Gathered, Panel
from numkern.kernels.compiler.simd import (
    VECTOR_BYTES,
    Floats,
    Table,
    Vector,
    address,
    inline,
    lanes,
    load,
    prefetch,
    routine,
    splat,
    store,
)
from numkern.kernels.compiler.simd.linear import linear_map
from numkern.kernels.conv.cpu.winograd.toom_cook import F4_3, factored

TILES_AT_ONCE = 4
_TAPS, _SIDE = 9, F4_3.side
_GAINS = F4_3.filter[
    :, 0
].tolist()  # a filter's row is transformed by taking it as a polynomial at a point, times these
_AHEAD_STEP = VECTOR_BYTES * 3 // 4  # bytes: 12 loops for each vector of filters prefetch the 9 taps of another

Rows = tuple[int, int, int, int]
Four = tuple[Vector, Vector, Vector, Vector]

_transform_columns = linear_map(lambda: (factored(F4_3.filter), [np.eye(3)]))


class Planes(NamedTuple):
    """The transformed inputs, and the products that they are added to."""

    inputs: Gathered
    input_plane: int
    products: Floats
    product_rows: Table
    product_plane: int
    tiles: int
    accumulate: bool


@inline
def _four_of(table: Table, first: int, count: int) -> Rows:
    """Past the end, the last one stands in: it gets the same sums twice."""
    last = count - 1
    return table[first], table[min(first + 1, last)], table[min(first + 2, last)], table[min(first + 3, last)]


@inline
def _added(sums: Four, x: Floats, rows: Rows, w: Vector) -> Four:
    return sums[0] + x[rows[0]] * w, sums[1] + x[rows[1]] * w, sums[2] + x[rows[2]] * w, sums[3] + x[rows[3]] * w


@inline
def _finish(sums: Four, gain: float, c: Floats, rows: Rows, accumulate: bool) -> None:
    zero = splat(0.0, c)
    old = (zero, zero, zero, zero)
    if accumulate:
        old = load(c + rows[0]), load(c + rows[1]), load(c + rows[2]), load(c + rows[3])
    store(c + rows[0], old[0] + gain * sums[0])
    store(c + rows[1], old[1] + gain * sums[1])
    store(c + rows[2], old[2] + gain * sums[2])
    store(c + rows[3], old[3] + gain * sums[3])


@inline
def _at_ends(w: Floats, ahead: int) -> tuple[Vector, Vector]:
    return load(w), load(w + 2 * lanes(w))


def _at_both_signs(point: float) -> Callable[[Floats, int], tuple[Vector, Vector]]:
    square = point * point

    @inline
    def weights(w: Floats, ahead: int) -> tuple[Vector, Vector]:
        prefetch(ahead)
        even, odd = load(w) + square * load(w + 2 * lanes(w)), load(w + lanes(w))
        return even + point * odd, even - point * odd

    return weights


def _pair_product(
    weights: Callable[[Floats, int], tuple[Vector, Vector]], columns: tuple[int, int], gains: tuple[float, float]
) -> Callable[..., None]:
    (left, right), (left_gain, right_gain) = columns, gains

    @routine
    def product(at: Planes, row: int, tile: int, w: Floats, channels: int, c: Floats, ahead: int) -> None:
        zero, rows = splat(0.0, c), _four_of(at.inputs.rows, tile, at.tiles)
        first = second = (zero, zero, zero, zero)
        a, b = (
            at.inputs.data + (_SIDE * row + left) * at.input_plane,
            at.inputs.data + (_SIDE * row + right) * at.input_plane,
        )
        for k in range(channels):
            u, v = weights(w + 3 * k * lanes(w), ahead + k * _AHEAD_STEP)
            first = _added(first, a + at.inputs.columns[k], rows, u)
            second = _added(second, b + at.inputs.columns[k], rows, v)
        rows = _four_of(at.product_rows, tile, at.tiles)
        _finish(first, left_gain, c + (_SIDE * row + left) * at.product_plane, rows, at.accumulate)
        _finish(second, right_gain, c + (_SIDE * row + right) * at.product_plane, rows, at.accumulate)

    return product


_ends = _pair_product(_at_ends, (0, 5), (_GAINS[0], 1.0))
_near, _far = (
    _pair_product(_at_both_signs(float(F4_3.points[i])), (i, i + 1), (_GAINS[i], _GAINS[i + 1])) for i in (1, 3)
)


@routine
def multiply_few(at: Planes, packed: Panel, flip: bool, room: Floats, next_piece: Floats) -> None:
    """For a (channels, taps, width) piece of the weights. `room` takes 18 vectors for each channel."""
    width, channels, vector = packed.pitch, packed.depth, lanes(room)
    start, across = ((_TAPS - 1) * width, -width) if flip else (0, width)
    ahead, row_size = address(next_piece), 3 * channels * vector
    for f in range(0, packed.columns, vector):
        for k in range(channels):
            taps = packed.data + (k * _TAPS * width + start + f)
            _transform_columns(taps, 3 * across, across, room + 3 * k * vector, row_size, vector)
        for row in range(_SIDE):
            w, c = room + row * row_size, at.products + f
            for tile in range(0, at.tiles, TILES_AT_ONCE):
                _near(at, row, tile, w, channels, c, ahead)
                _ends(at, row, tile, w, channels, c, ahead)
                _far(at, row, tile, w, channels, c, ahead + channels * _AHEAD_STEP)
            ahead += 2 * channels * _AHEAD_STEP
