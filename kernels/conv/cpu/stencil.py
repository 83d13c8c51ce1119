"""One 3x3 filter for each plane, as in a depthwise layer with its channels first, read and written in place.

A strip as wide as a vector slides down the plane. Each input row is loaded once and serves three output rows.
"""

import math
from typing import NamedTuple

from numkern.kernels.blocks.cpu.grid import CELL_VALUES, Cell, Grid, cell_at, grid_of, matrix_in
from numkern.kernels.blocks.cpu.matrix import Matrix, has_rows, matrix_of, row_of
from numkern.kernels.blocks.cpu.walk import ceil_div
from numkern.kernels.compiler.simd import (
    VECTOR_BYTES,
    Bytes,
    Floats,
    Vector,
    decode_one,
    inline,
    lanes,
    load_between,
    splat,
    store,
)
from numkern.kernels.conv.cpu.schedule import simplified
from numkern.kernels.conv.problem import Conv
from numkern.kernels.core.loops import Loop, loops_over
from numkern.kernels.core.sizes import smaller
from numkern.kernels.core.specs import Prepared, Spec, working_dtype
from numkern.kernels.core.windows import Axis
from numkern.kernels.pointwise.cpu.epilogue import SPARE_BLOCKS, Steps, changes_values, finish, steps_of
from numkern.kernels.runtime.cpu.job import Job, Kernel
from numkern.kernels.runtime.cpu.tasks import Tasks

_Y, _X, _W, _BIAS = range(4)
_CELL_COLUMNS = 256

Three = tuple[Vector, Vector, Vector]


class Plan(NamedTuple):
    grid: Grid
    h: Axis
    w: Axis
    first_tap: int  # in bytes, like the next two
    tap_down: int
    tap_across: int
    steps: Steps


@Kernel
def _convolve(tasks: Tasks, scratch: Floats, plan: Plan, y: Bytes, x: Bytes, w: Bytes, bias: Bytes) -> None:
    grid = plan.grid
    for task in tasks:
        cell = cell_at(grid, task)
        target, weights = matrix_in(grid, cell, _Y, y), matrix_in(grid, cell, _W, w)
        direct = has_rows(target, scratch) and plan.steps.beta == 0
        sums = target if direct else matrix_of(scratch, cell.columns)
        taps = _taps(plan, weights, 0, scratch), _taps(plan, weights, 1, scratch), _taps(plan, weights, 2, scratch)
        for column in range(0, cell.columns, lanes(scratch)):
            _slide(plan, cell, column, matrix_in(grid, cell, _X, x), taps, sums, scratch)
        if changes_values(plan.steps) or not direct:
            spare = scratch + cell.rows * cell.columns
            finish(plan.steps, sums, matrix_in(grid, cell, _BIAS, bias), target, cell.rows, cell.columns, spare)


@inline
def _taps(plan: Plan, weights: Matrix, row: int, like: Floats) -> Three:
    w = weights.data + (plan.first_tap + row * plan.tap_down)
    step = plan.tap_across
    storage = weights.storage
    left, middle = splat(decode_one(w, storage, like), like), splat(decode_one(w + step, storage, like), like)
    return left, middle, splat(decode_one(w + 2 * step, storage, like), like)


@inline
def _slide(
    plan: Plan, cell: Cell, column: int, x: Matrix, taps: tuple[Three, Three, Three], sums: Matrix, like: Floats
) -> None:
    top, middle, bottom = taps
    start = cell.column + column - plan.w.before  # the input under the first lane's first tap
    first, end = -start, plan.w.size - start
    older = newer = zero = splat(0.0, like)
    for row in range(cell.rows + 2):
        a = b = c = zero
        if 0 <= cell.row + row - plan.h.before < plan.h.size:
            line = row_of(x, row - plan.h.before, like) + (column - plan.w.before)
            a = load_between(line, first, end)
            b = load_between(line + 1, first - 1, end - 1)
            c = load_between(line + 2, first - 2, end - 2)
        if row >= 2:
            store(
                row_of(sums, row - 2, like) + column,
                older + a * bottom[0] + b * bottom[1] + c * bottom[2],
                cell.columns - column,
            )
        older, newer = newer + a * middle[0] + b * middle[1] + c * middle[2], a * top[0] + b * top[1] + c * top[2]


def estimated_cycles(conv: Conv) -> float:
    """Infinite if the problem is not one for this kernel."""
    conv, dtype = simplified(conv), working_dtype(conv.y.dtype)
    deep, *flat = conv.axes
    simple = deep == Axis(deep.size, deep.size) and all(
        (axis.taps, axis.stride, axis.dilation) == (3, 1, 1) for axis in flat
    )
    in_place = conv.x.dtype == dtype and conv.x.strides[-1] == conv.y.strides[-1] == dtype.itemsize
    if not (simple and in_place and conv.x.shape[-4] == 1 and conv.padding_mode == "zeros"):
        return math.inf
    height, width = conv.y.shape[-2:]
    return conv.y.size / (height * width) * ((height + 2) * ceil_div(width * dtype.itemsize, VECTOR_BYTES) * 11 + 100)


def prepare(conv: Conv, threads: int) -> Prepared:
    cycles, conv, dtype = estimated_cycles(conv), simplified(conv), working_dtype(conv.y.dtype)
    y, (down, across) = conv.y, conv.w.strides[-2:]
    # Seen with y's shape, x does not move along the filters, and w moves along nothing else.
    x = Spec(y.shape, (*conv.x.strides[:-4], 0, *conv.x.strides[-3:]), dtype)
    w = Spec(y.shape, (*conv.w.strides[:-5], 0, conv.w.strides[-5], 0, 0, 0), conv.w.dtype)
    specs, rank = [y, x, w, conv.bias], len(y.shape)
    plane = [Loop(y.shape[axis], tuple(spec.strides[axis] if spec else 0 for spec in specs)) for axis in (-2, -1)]
    columns = smaller(y.shape[-1], _CELL_COLUMNS)
    grid = grid_of(specs, [*loops_over(specs, range(rank - 2)), *plane], CELL_VALUES // 2 // columns, columns, dtype)
    taps = (2 * (down + across), -down, -across) if conv.flip else (0, down, across)
    plan = Plan(grid, conv.axes[1], conv.axes[2], *taps, steps_of(conv.epilogue, conv.bias is not None, dtype))
    scratch = (1 + SPARE_BLOCKS) * grid.cell_values * dtype.itemsize
    job = Job(_convolve, dtype, plan, tasks=grid.cells, cycles=cycles, threads=threads, scratch=scratch)
    return Prepared(job, job.nbytes)
