"""Cuts up a product with a few rows or a few columns."""

from numkern.kernels.blocks.cpu.grid import Grid, grid_of
from numkern.kernels.core.loops import loops_over
from numkern.kernels.core.specs import Spec
from numkern.kernels.matmul.problem import Gemm

Y, A, B, BIAS = range(4)  # the grid's arrays


def grid_for(gemm: Gemm, cell_rows: int, cell_columns: int, *, stacks_as_columns: bool = False) -> tuple[Grid, bool]:
    """The short side makes its rows. Also says whether a and b have changed places for that."""
    a, b, y, rank = gemm.a, gemm.b, gemm.y, len(gemm.y.shape)
    # Seen with the result's shape, a does not move along the columns, nor b along the rows.
    left, right = (
        Spec(y.shape, (*a.strides[:-1], 0), a.dtype),
        Spec(y.shape, (*b.strides[:-2], 0, b.strides[-1]), b.dtype),
    )
    swapped = y.shape[-2] > y.shape[-1]
    specs = [y, right, left, gemm.bias] if swapped else [y, left, right, gemm.bias]
    rows, columns = (loops_over(specs, [axis], at_least=1)[0] for axis in (rank - 2, rank - 1)[:: -1 if swapped else 1])
    stacks = list(loops_over(specs, range(rank - 2)))
    columns = stacks.pop() if stacks_as_columns and stacks else columns
    return grid_of(specs, [*stacks, rows, columns], cell_rows, cell_columns, y.dtype), swapped
