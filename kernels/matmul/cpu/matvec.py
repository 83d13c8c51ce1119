"""Matrix products with only a few rows, such as a linear layer on one sample, as dot products.

Each weight is used so few times that packing it would cost more than the arithmetic, so nothing is copied.
"""

from typing import NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.grid import Grid, cell_at, matrix_in
from numkern.kernels.blocks.cpu.matrix import matrix_of, row_of, transposed
from numkern.kernels.compiler.simd import Bytes, Floats, inline, lane_sum, lanes, load, splat
from numkern.kernels.core.specs import Prepared
from numkern.kernels.matmul.cpu.operands import BIAS, A, B, Y, grid_for
from numkern.kernels.matmul.problem import Gemm
from numkern.kernels.pointwise.cpu.epilogue import SPARE_BLOCKS, Steps, finish, steps_of
from numkern.kernels.runtime.cpu.interrupts import is_interrupted
from numkern.kernels.runtime.cpu.job import Job, Kernel
from numkern.kernels.runtime.cpu.tasks import Tasks

MOST_ROWS = 4
_CELL_COLUMNS = 64
_TERMS = 128  # vectors summed before they join the total, so that long sums stay accurate


class Plan(NamedTuple):
    grid: Grid
    depth: int
    pairs: bool  # a stack of dot products, in which each column has its own row of a
    steps: Steps


@Kernel
def _dot(tasks: Tasks, scratch: Floats, plan: Plan, y: Bytes, a: Bytes, b: Bytes, bias: Bytes) -> None:
    grid = plan.grid
    for task in tasks:
        cell = cell_at(grid, task)
        left = matrix_in(grid, cell, A, a)
        right = transposed(matrix_in(grid, cell, B, b))
        last = cell.columns - 1
        for j in range(0, cell.columns, 1 if plan.pairs else 4):
            if is_interrupted(scratch):
                return
            if plan.pairs:
                scratch[j] = _one_dot(row_of(transposed(left), j, scratch), row_of(right, j, scratch), plan.depth)
                continue
            b0, b1 = row_of(right, j, scratch), row_of(right, min(j + 1, last), scratch)
            b2, b3 = row_of(right, min(j + 2, last), scratch), row_of(right, min(j + 3, last), scratch)
            for i in range(cell.rows):
                _four_dots(row_of(left, i, scratch), b0, b1, b2, b3, plan.depth, scratch + (i * _CELL_COLUMNS + j))
        sums, spare = matrix_of(scratch, _CELL_COLUMNS), scratch + MOST_ROWS * _CELL_COLUMNS
        finish(
            plan.steps,
            sums,
            matrix_in(grid, cell, BIAS, bias),
            matrix_in(grid, cell, Y, y),
            cell.rows,
            cell.columns,
            spare,
        )


@inline
def _one_dot(a: Floats, b: Floats, depth: int) -> float:
    total, side = 0.0, lanes(a)
    for first in range(0, depth, 2 * _TERMS * side):
        even = odd = splat(0.0, a)
        for k in range(first, min(first + 2 * _TERMS * side, depth), 2 * side):
            even += load(a + k, depth - k) * load(b + k, depth - k)
            if k + side < depth:
                odd += load(a + (k + side), depth - k - side) * load(b + (k + side), depth - k - side)
        total += lane_sum(even + odd)
    return total


@inline
def _four_dots(a: Floats, b0: Floats, b1: Floats, b2: Floats, b3: Floats, depth: int, sums: Floats) -> None:
    t0 = t1 = t2 = t3 = 0.0  # in float64
    for first in range(0, depth, _TERMS * lanes(a)):
        s0 = s1 = s2 = s3 = splat(0.0, a)
        for k in range(first, min(first + _TERMS * lanes(a), depth), lanes(a)):
            count = depth - k
            x = load(a + k, count)
            s0, s1 = s0 + x * load(b0 + k, count), s1 + x * load(b1 + k, count)
            s2, s3 = s2 + x * load(b2 + k, count), s3 + x * load(b3 + k, count)
        t0, t1, t2, t3 = t0 + lane_sum(s0), t1 + lane_sum(s1), t2 + lane_sum(s2), t3 + lane_sum(s3)
    sums[0], sums[1], sums[2], sums[3] = t0, t1, t2, t3


def unfit(gemm: Gemm) -> str | None:
    """The reason why `prepare` cannot take the product, if there is one."""
    a, b, y = gemm.a, gemm.b, gemm.y
    if min(y.shape[-2:]) > MOST_ROWS:
        return f"needs at most {MOST_ROWS} rows or columns, got {y.shape[-2:]}"
    if not (a.dtype == b.dtype == y.dtype and y.dtype in (np.float32, np.float64)):
        return f"needs float32 or float64 throughout, got {a.dtype}, {b.dtype} and {y.dtype}"
    is_contiguous = a.strides[-1] == b.strides[-2] == y.dtype.itemsize
    return None if is_contiguous else "needs both operands contiguous along the sum"


def prepare(gemm: Gemm, threads: int) -> Prepared:
    """Either operand may be the one with few rows."""
    y, pairs = gemm.y, gemm.y.shape[-2:] == (1, 1)
    grid, swapped = grid_for(gemm, MOST_ROWS, _CELL_COLUMNS, stacks_as_columns=pairs)
    plan = Plan(grid, gemm.a.shape[-1], pairs, steps_of(gemm.epilogue, gemm.bias is not None, y.dtype))
    scratch = (1 + SPARE_BLOCKS) * MOST_ROWS * _CELL_COLUMNS * y.dtype.itemsize
    job = Job(
        _dot, y.dtype, plan, tasks=grid.cells, cycles=y.size * (plan.depth / 4 + 10), threads=threads, scratch=scratch
    )
    return Prepared((lambda y, a, b, bias: job(y, b, a, bias)) if swapped else job, job.nbytes)
