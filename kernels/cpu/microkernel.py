"""The register-tile matrix product under convolution, Winograd and gemm."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numkern.kernels.cpu.lookahead import take
from numkern.kernels.cpu.simd import (
    TILE_ROWS,
    TILE_VECTORS,
    Floats,
    Table,
    add_rows,
    inline,
    lane_products,
    lanes,
    one_of,
    prefetch,
    rank_one,
    routine,
    store_rows,
    zero_tile,
)
from numkern.kernels.cpu.walk import ceil_div


class Gathered(NamedTuple):
    """A matrix whose element (r, k) is `data[rows[r] + columns[k]]`. The tables stand in for an im2col buffer."""

    data: Floats
    rows: Table
    columns: Table


class Panel(NamedTuple):
    """A matrix at most TILE_VECTORS vectors wide, whose rows are filled up to whole vectors."""

    data: Floats
    pitch: int
    depth: int
    columns: int


Tile = Any
Step = Callable[[Tile, Gathered, Panel, int], Tile]


def _tile_product(step: Step, rows: int, vectors: int) -> Callable[..., None]:
    zeros = zero_tile(rows, vectors)

    @routine
    def product(a: Gathered, b: Panel, c: Floats, c_rows: Table, accumulate: bool, ahead: Table) -> None:
        sums = zeros(c)
        lines, count = take(ahead, b.depth)
        for k in range(count):
            prefetch(lines[k])
            sums = step(sums, a, b, k)
        for k in range(count, b.depth):
            sums = step(sums, a, b, k)
        # Adding the old values last keeps long sums accurate: each part of the depth starts from zero.
        store_rows(add_rows(sums, c, c_rows) if accumulate else sums, c, c_rows)

    return product


def _summed(step: Step) -> Callable[[Gathered, int, Panel, Floats, Table, bool, Table], None]:
    """Turns one step of a tile's sum into the whole product, for any number of rows and up to a panel's columns.

    The product sets or adds to each row `c[c_rows[r] :]`, in whole vectors, and prefetches from the queue `ahead`.
    """
    inline(step)
    of_shape = one_of([_tile_product(step, r + 1, v + 1) for v in range(TILE_VECTORS) for r in range(TILE_ROWS)])

    @routine
    def multiply(a: Gathered, rows: int, b: Panel, c: Floats, c_rows: Table, accumulate: bool, ahead: Table) -> None:
        shapes = (ceil_div(b.columns, lanes(c)) - 1) * TILE_ROWS - 1
        row = 0
        while row < rows:
            left = rows - row
            # Two middling tiles are faster than a full one and a sliver.
            height = left if left <= TILE_ROWS else min(TILE_ROWS, (left + 1) // 2)
            of_shape(shapes + height, Gathered(a.data, a.rows + row, a.columns), b, c, c_rows + row, accumulate, ahead)
            row += height

    return multiply


@_summed
def multiply(sums: Tile, a: Gathered, b: Panel, k: int) -> Tile:
    """The matrix product."""
    return rank_one(sums, a.data, a.rows, a.columns[k], b.data + k * b.pitch)


@_summed
def multiply_windows(sums: Tile, a: Gathered, b: Panel, k: int) -> Tile:
    """The matrix product, with a's columns in order. Their table places b's rows instead, which may overlap."""
    return rank_one(sums, a.data, a.rows, k, b.data + a.columns[k])


@_summed
def multiply_lanes(sums: Tile, a: Gathered, b: Panel, k: int) -> Tile:
    """A separate product for each of b's columns: an element of a is the start of a row as wide as b's."""
    return lane_products(sums, a.data, a.rows, a.columns[k], b.data + k * b.pitch)
