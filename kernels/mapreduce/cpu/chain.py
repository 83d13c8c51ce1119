"""Runs a schedule as the program of one kernel, so that a new formula compiles nothing.

Each step is a loop over a *tile*: a matrix so small that its operands stay in the first-level cache. A *block* is the
tiles that hold some whole rows. A slot points to a tile's values: into an array where they lie as one run, and
otherwise into scratch.
"""

import math
from typing import NamedTuple

from numkern.kernels.blocks.cpu.folding import SUM, fold, fold_matrix, neutral
from numkern.kernels.blocks.cpu.grid import Cell, Grid, cell_of
from numkern.kernels.blocks.cpu.matrix import Matrix, copy, fill, has_rows, matrix_of, row_of, transposed
from numkern.kernels.blocks.cpu.walk import offset
from numkern.kernels.compiler.simd import (
    NATIVE,
    Arrays,
    Floats,
    Table,
    address,
    as_bytes,
    cast,
    convert_integers,
    inline,
    itemsize,
    keep_pointer,
    kept_pointer,
    lanes,
    load,
    pass_on,
    routine,
    storage_size,
    store,
    where,
)
from numkern.kernels.compiler.simd.storage import BOOL
from numkern.kernels.compiler.simd.threads import call_address, peek
from numkern.kernels.mapreduce.schedule import APPLY, FOLD, READ, SPREAD, START
from numkern.kernels.runtime.cpu.interrupts import is_interrupted
from numkern.kernels.runtime.cpu.job import Kernel
from numkern.kernels.runtime.cpu.scratch import Region, floats_at, table_at
from numkern.kernels.runtime.cpu.tasks import Tasks

_KIND, _CELL, _NUMBER, _RESULT, _A, _B, _C, _ARRAY = range(8)  # a step's words. A fold's number is its `how`
_IN_ARRAY, _STEP_WORDS = 8, 12  # then all ones for each of those four slots that stands for an array


class Tiles(NamedTuple):
    """How many there are along the kept axes, or along the reduced ones."""

    steps: int  # of the outer walk
    down: int
    across: int

    @property
    def total(self) -> int:
        return self.steps * self.down * self.across


class Plan(NamedTuple):
    grid: Grid  # its first array only leads the walk. That has the kept axes outside the reduced ones
    along: bool  # whether a row's values lie along a tile's rows, or down its columns
    kept: Tiles
    reduced: Tiles
    blocks: int
    blocks_in_task: int
    parts: int
    arrays: int
    part_bytes: Table  # for each array
    is_integer: Table
    stages: int
    stage_table: Table  # for each: whether it loops, its first step and its end
    steps: Table
    constants: int  # they have the first slots
    constant_values: Table
    count_slot: int  # of the constant that is a size, and so is not in that table
    count_value: float
    slots: int
    strip: int  # the values that a function works on at once
    room: int  # for a slot's values. After the slots, each array has as much, and so have a fold's terms
    lost: int  # where, in its slot, a sum keeps what rounding has lost
    values: Region
    pointers: Region  # for each slot, and then for each array at this step of the walk
    calls: Region  # for each step, where its result and its operands are
    copied: Region  # for each array, the address and the size of the tile that its room holds


class Place(NamedTuple):
    step: int
    down: int
    across: int


@Kernel
def evaluate(tasks: Tasks, scratch: Floats, plan: Plan, arrays: Arrays) -> None:
    values, pointers = floats_at(scratch, plan.values), table_at(scratch, plan.pointers)
    copied = table_at(scratch, plan.copied)
    for i in range(plan.constants):
        if i == plan.count_slot:
            fill(values + i * plan.room, plan.strip, plan.count_value)
        else:
            fill(values + i * plan.room, plan.strip, cast(plan.constant_values, scratch)[i])
        keep_pointer(pointers, i, values + i * plan.room)
    for i in range(2 * plan.arrays):
        copied[i] = 0
    tiles = plan.reduced.steps * plan.reduced.down * plan.reduced.across
    for task in tasks:
        block, part, walked = task // plan.parts * plan.blocks_in_task, task % plan.parts, -1
        kept, first, end = _place(plan.kept, block), part * tiles // plan.parts, (part + 1) * tiles // plan.parts
        start = _place(plan.reduced, first)
        for _ in range(min(plan.blocks_in_task, plan.blocks - block)):
            for number in range(plan.stages):
                stage = plan.stage_table + 3 * number
                at = start if stage[0] else Place(0, 0, 0)
                for _ in range(end - first if stage[0] else 1):
                    if is_interrupted(scratch):
                        return
                    step = kept.step * plan.reduced.steps + at.step
                    if step != walked:
                        _walk_to(plan, step, part, arrays, pointers)
                        walked = step
                    _run(plan, stage, cell_of(plan.grid, step, kept.down + at.down, kept.across + at.across), scratch)
                    at = _after(plan.reduced, at)
            kept = _after(plan.kept, kept)


@inline
def _place(tiles: Tiles, index: int) -> Place:
    return Place(index // tiles.across // tiles.down, index // tiles.across % tiles.down, index % tiles.across)


@inline
def _after(tiles: Tiles, at: Place) -> Place:
    if at.across + 1 < tiles.across:
        return Place(at.step, at.down, at.across + 1)
    return Place(at.step, at.down + 1, 0) if at.down + 1 < tiles.down else Place(at.step + 1, 0, 0)


@inline
def _walk_to(plan: Plan, step: int, part: int, arrays: Arrays, pointers: Table) -> None:
    for i in range(plan.arrays):
        distance = offset(plan.grid.outer, step, 1 + i) + part * plan.part_bytes[i]
        keep_pointer(pointers, plan.slots + i, arrays[i] + distance)


@inline
def _run(plan: Plan, stage: Table, tile: Cell, scratch: Floats) -> None:
    """A stage that does not loop works on one value for each row."""
    values, pointers = floats_at(scratch, plan.values), table_at(scratch, plan.pointers)
    rows, columns = tile.rows if stage[0] or plan.along else 1, tile.columns if stage[0] or not plan.along else 1
    calls, done = table_at(scratch, plan.calls), stage[1]
    for number in range(stage[1], stage[2]):
        step = plan.steps + number * _STEP_WORDS
        kind, array, y = step[_KIND], step[_ARRAY], values + step[_RESULT] * plan.room
        a, b = kept_pointer(pointers, step[_A], y), kept_pointer(pointers, step[_B], y)
        if array >= 0:
            stored = _tile_in(plan, pointers, array, tile)
            is_direct = _is_one_run(stored, rows, columns, y)
            y = row_of(stored, 0, y) if is_direct else values + (plan.slots + array) * plan.room
        if kind == APPLY:
            for place, operand in enumerate((y, a, b, kept_pointer(pointers, step[_C], y))):
                keep_pointer(calls, 4 * number + place, operand)
        moves = array >= 0 and not is_direct
        if kind != APPLY or moves or number + 1 == stage[2]:
            _apply(plan, calls, done, number + (kind == APPLY), rows * columns, y)
            done = number + 1
        if kind != APPLY and kind != READ:
            _fold_step(plan, step, tile, y, a, b, values)
        if moves:
            _move(plan, array, stored, y, rows, columns, kind == READ, table_at(scratch, plan.copied) + 2 * array)
        keep_pointer(pointers, step[_RESULT], y)


@inline
def _apply(plan: Plan, calls: Table, first: int, end: int, count: int, like: Floats) -> None:
    """A chain's functions take turns in short strips, so that memory is read and written at the same time."""
    for i in range(0, count if end > first else 0, plan.strip):
        for number in range(first, end):
            step, y = plan.steps + number * _STEP_WORDS, kept_pointer(calls, 4 * number, like)
            a, b = kept_pointer(calls, 4 * number + 1, y), kept_pointer(calls, 4 * number + 2, y)
            c, moves = kept_pointer(calls, 4 * number + 3, y), step + _IN_ARRAY
            y, a, b, c = y + (i & moves[0]), a + (i & moves[1]), b + (i & moves[2]), c + (i & moves[3])
            pass_on(call_address(peek(step[_CELL]), step[_NUMBER], y, a, b, c, min(plan.strip, count - i)))


@inline
def _tile_in(plan: Plan, pointers: Table, array: int, tile: Cell) -> Matrix:
    entry, start = plan.grid.arrays + 3 * (1 + array), kept_pointer(pointers, plan.slots + array, as_bytes(pointers))
    return Matrix(start + (tile.row * entry[1] + tile.column * entry[2]), entry[0], entry[1], entry[2])


@inline
def _is_one_run(matrix: Matrix, rows: int, columns: int, like: Floats) -> bool:
    """Of whole vectors."""
    joined = rows == 1 or matrix.row == columns * matrix.column
    return has_rows(matrix, like) and joined and rows * columns % lanes(like) == 0


@routine
def _move(
    plan: Plan, array: int, stored: Matrix, run: Floats, rows: int, columns: int, inward: bool, copied: Table
) -> None:
    """A broadcast array often gives the same tile again, which is then still there."""
    if inward and copied[0] == address(stored.data) and copied[1] == rows << 32 | columns:
        return
    copied[0], copied[1] = address(stored.data), rows << 32 | columns
    source, target = (stored, matrix_of(run, columns)) if inward else (matrix_of(run, columns), stored)
    if plan.is_integer[array]:
        _copy_integers(source, target, rows, columns, inward, run)
    else:
        copy(source, target, rows, columns, run)


@inline
def _copy_integers(source: Matrix, target: Matrix, rows: int, columns: int, inward: bool, like: Floats) -> None:
    if source.row == columns * source.column and target.row == columns * target.column:
        rows, columns = 1, rows * columns
    stored = source if inward else target
    in_vectors = columns - columns % lanes(like) if stored.column == storage_size(stored.storage, like) else 0
    for row in range(rows):
        i = 0
        if stored.storage == BOOL:  # the commonest, with its conversion chosen outside the loop
            while i < in_vectors:
                a = source.data + (row * source.row + i * source.column)
                convert_integers(a, target.data + (row * target.row + i * target.column), BOOL, inward, True, like)
                i += lanes(like)
        while i < columns:
            a = source.data + (row * source.row + i * source.column)
            b = target.data + (row * target.row + i * target.column)
            convert_integers(a, b, stored.storage, inward, i < in_vectors, like)
            i += lanes(like) if i < in_vectors else 1


@routine
def _fold_step(plan: Plan, step: Table, tile: Cell, y: Floats, a: Floats, b: Floats, values: Floats) -> None:
    kind, how, count, lost = step[_KIND], step[_NUMBER], tile.rows if plan.along else tile.columns, y + plan.lost
    if kind == SPREAD:
        repeated = Matrix(as_bytes(a), NATIVE, 0, itemsize(a))
        copy(transposed(repeated) if plan.along else repeated, matrix_of(y, tile.columns), tile.rows, tile.columns, y)
    elif kind == START:
        fill(y, plan.lost, neutral(how))
        fill(lost, plan.lost, 0.0)
    elif kind == FOLD:
        terms = values + (plan.slots + plan.arrays) * plan.room
        fold_matrix(how, plan.along, matrix_of(b, tile.columns), tile.rows, tile.columns, terms)
        for i in range(0, count, lanes(y)):
            old, term = load(y + i), load(terms + i)
            total = fold(how, old, term)
            store(y + i, total)
            store(lost + i, load(lost + i) + ((old - total) + term))  # as Kahan's sum, so that any length is accurate
    elif how == SUM:
        for i in range(0, count, lanes(y)):
            store(y + i, load(y + i) + where(abs(load(y + i)) < math.inf, load(lost + i), 0.0))
