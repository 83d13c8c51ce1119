"""The register-tile matrix product under convolution, Winograd and gemm."""

from collections.abc import Callable
from typing import NamedTuple

from numkern.kernels.cpu.lookahead import take
from numkern.kernels.cpu.simd import (
    TILE_ROWS,
    TILE_VECTORS,
    Floats,
    Table,
    add_rows,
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


def _tile_product(rows: int, vectors: int) -> Callable[..., None]:
    zeros = zero_tile(rows, vectors)

    @routine
    def product(a: Gathered, b: Panel, c: Floats, c_rows: Table, accumulate: bool, ahead: Table) -> None:
        sums = zeros(c)
        lines, count = take(ahead, b.depth)
        for k in range(count):
            prefetch(lines[k])
            sums = rank_one(sums, a.data, a.rows, a.columns[k], b.data + k * b.pitch)
        for k in range(count, b.depth):
            sums = rank_one(sums, a.data, a.rows, a.columns[k], b.data + k * b.pitch)
        # Adding the old values last keeps long sums accurate: each part of the depth starts from zero.
        store_rows(add_rows(sums, c, c_rows) if accumulate else sums, c, c_rows)

    return product


_product_of_shape = one_of([_tile_product(r + 1, v + 1) for v in range(TILE_VECTORS) for r in range(TILE_ROWS)])


@routine
def multiply(a: Gathered, rows: int, b: Panel, c: Floats, c_rows: Table, accumulate: bool, ahead: Table) -> None:
    """Set or add to each row `c[c_rows[r] :]` the product of a's row r and b. Whole vectors are written."""
    shapes = (ceil_div(b.columns, lanes(c)) - 1) * TILE_ROWS - 1
    row = 0
    while row < rows:
        left = rows - row
        # Two middling tiles are faster than a full one and a sliver.
        height = left if left <= TILE_ROWS else min(TILE_ROWS, (left + 1) // 2)
        _product_of_shape(
            shapes + height, Gathered(a.data, a.rows + row, a.columns), b, c, c_rows + row, accumulate, ahead
        )
        row += height
