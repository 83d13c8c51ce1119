"""The register-tile matrix product under convolution, Winograd and gemm."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numkern.kernels.blocks.cpu.lookahead import take
from numkern.kernels.blocks.cpu.walk import ceil_div
from numkern.kernels.compiler.simd import (
    TILE_ROWS,
    TILE_VECTORS,
    Floats,
    Table,
    add_and_clip,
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
from numkern.kernels.runtime.cpu.routines import shared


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


class Ending(NamedTuple):
    """The common epilogues, applied while the sums are still in registers."""

    accumulate: bool
    is_last: bool  # of the parts of the sum: only then do the next two count
    bias: Floats  # one row
    floor: float  # 0 for relu, or else minus infinity


Tile = Any
Step = Callable[[Tile, Gathered, Panel, int], Tile]
End = Callable[[Tile, Floats, Table, Any], Tile]
Product = Callable[[Gathered, int, Panel, Floats, Table, Any, Table], None]


def _tile_product(step: Step, end: End, rows: int, vectors: int) -> Callable[..., None]:
    zeros = zero_tile(rows, vectors)

    @routine
    def product(a: Gathered, b: Panel, c: Floats, c_rows: Table, ending: Any, ahead: Table) -> None:
        sums = zeros(c)
        start, lines, count = take(ahead, b.depth)
        for k in range(count):
            prefetch(start + lines[k])
            sums = step(sums, a, b, k)
        for k in range(count, b.depth):
            sums = step(sums, a, b, k)
        store_rows(end(sums, c, c_rows, ending), c, c_rows)

    return product


def _summed(name: str, step: Step, end: End) -> Product:
    """Turns one step of a tile's sum into the whole product, for any number of rows and up to a panel's columns.

    The product sets or adds to each row `c[c_rows[r] :]`, in whole vectors, and prefetches from the queue `ahead`.
    """
    of_shape = one_of([_tile_product(step, end, r + 1, v + 1) for v in range(TILE_VECTORS) for r in range(TILE_ROWS)])

    def multiply(a: Gathered, rows: int, b: Panel, c: Floats, c_rows: Table, ending: Any, ahead: Table) -> None:
        shapes = (ceil_div(b.columns, lanes(c)) - 1) * TILE_ROWS - 1
        row = 0
        while row < rows:
            left = rows - row
            # Two middling tiles are faster than a full one and a sliver.
            height = left if left <= TILE_ROWS else min(TILE_ROWS, (left + 1) // 2)
            of_shape(shapes + height, Gathered(a.data, a.rows + row, a.columns), b, c, c_rows + row, ending, ahead)
            row += height

    multiply.__name__, multiply.__annotations__["ending"] = name, Ending if end is _finished else bool
    return shared(multiply)


@inline
def _accumulated(sums: Tile, c: Floats, c_rows: Table, accumulate: bool) -> Tile:
    # Adding the old values last keeps long sums accurate: each part of the depth starts from zero.
    return add_rows(sums, c, c_rows) if accumulate else sums


@inline
def _finished(sums: Tile, c: Floats, c_rows: Table, ending: Ending) -> Tile:
    sums = _accumulated(sums, c, c_rows, ending.accumulate)
    return add_and_clip(sums, ending.bias, ending.floor) if ending.is_last else sums


@inline
def _product_step(sums: Tile, a: Gathered, b: Panel, k: int) -> Tile:
    return rank_one(sums, a.data, a.rows, a.columns[k], b.data + k * b.pitch)


@inline
def _windows_step(sums: Tile, a: Gathered, b: Panel, k: int) -> Tile:
    """a's columns are in order. Their table places b's rows instead, which may overlap."""
    return rank_one(sums, a.data, a.rows, k, b.data + a.columns[k])


@inline
def _lanes_step(sums: Tile, a: Gathered, b: Panel, k: int) -> Tile:
    """A separate product for each of b's columns: an element of a is the start of a row as wide as b's."""
    return lane_products(sums, a.data, a.rows, a.columns[k], b.data + k * b.pitch)


multiply = _summed("multiply", _product_step, _accumulated)
multiply_and_finish = _summed("multiply_and_finish", _product_step, _finished)
multiply_windows = _summed("multiply_windows", _windows_step, _accumulated)
multiply_lanes = _summed("multiply_lanes", _lanes_step, _accumulated)
multiply_lanes_and_finish = _summed("multiply_lanes_and_finish", _lanes_step, _finished)

ROW_VECTORS = 8  # a single row needs this many sums under way to keep the multipliers busy
multiply_row = _tile_product(_product_step, _accumulated, 1, ROW_VECTORS)
multiply_row_of_windows = _tile_product(_windows_step, _accumulated, 1, ROW_VECTORS)
