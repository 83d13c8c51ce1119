"""The kernel: it reads a tile with its halo, takes it through each stage in place, and writes what is left.

The last side is the tile's rows. Each stage shortens the tile along its own sides.
"""

from typing import NamedTuple

from numkern.kernels.blocks.cpu.patch import CONSTANT, source_index
from numkern.kernels.compiler.simd import VECTOR_BYTES, Bytes, Floats, Table, cast, inline, pass_on, routine, splat
from numkern.kernels.compiler.simd.threads import call_address, peek
from numkern.kernels.compiler.simd.wide import store_whole, wide_lanes, wide_zeros
from numkern.kernels.filters.cpu.moves import LANES
from numkern.kernels.filters.cpu.steps import IN_PLACE, Rows, Step
from numkern.kernels.runtime.cpu.job import Kernel
from numkern.kernels.runtime.cpu.scratch import Region, floats_at, table_at
from numkern.kernels.runtime.cpu.tasks import Tasks

NONE = -1


class Side(NamedTuple):
    size: int
    outputs: int
    before: int
    halo: int
    mode: int
    tile: int  # the outputs in one
    tiles: int
    pitch: int  # in the tile, in values
    x: int  # in bytes
    y: int


class Visit(NamedTuple):
    """One stage's work on a tile."""

    side: int  # that it goes along
    restores: bool  # whether that side's constant padding has been filtered by now
    halos: Table  # what it takes off each side
    on_tile: list[Step]
    steps: list[Step]
    writes: bool


class Plan(NamedTuple):
    sides: list[Side]
    members: int  # the values at each position of a row, such as a pixel's colours
    x_step: int  # from one value of a row to the next
    y_step: int
    x_is_dense: bool
    y_is_direct: bool  # steps can write to it
    reader: int
    writer: int
    cval: Table  # in the lanes' dtype
    visits: list[Visit]
    values: Region  # the tile, and then spare rows
    counters: Region
    columns: Region
    places: Region


class Tile(NamedTuple):
    """Each table has an entry for each side."""

    values: Floats
    first: Table  # of its outputs
    extent: Table
    at: Table  # the row at hand


def _filter(tasks: Tasks, scratch: Floats, plan: Plan, y: Bytes, x: Bytes) -> None:
    rank, counters = len(plan.sides), table_at(scratch, plan.counters)
    tile = Tile(floats_at(scratch, plan.values), counters, counters + rank, counters + 2 * rank)
    for task in tasks:
        rest = task
        for i in range(rank - 1, -1, -1):
            side = plan.sides[i]
            tile.first[i], tile.at[i] = rest % side.tiles * side.tile, 0
            tile.extent[i] = min(side.tile, side.outputs - tile.first[i]) + side.halo
            rest //= side.tiles
        _read(plan, tile, x, table_at(scratch, plan.columns))
        for number in range(len(plan.visits)):
            _visit(plan, plan.visits[number], tile, y, scratch)


FILTER = Kernel(_filter, dtypes=LANES)


@inline
def _moves_on(plan: Plan, tile: Tile, skipped: int) -> bool:
    """To the next row, or else back to the first."""
    for i in range(len(plan.sides) - 2, -1, -1):
        if i != skipped and tile.at[i] + 1 < tile.extent[i]:
            tile.at[i] += 1
            return True
        tile.at[i] = 0
    return False


@inline
def _row_at(plan: Plan, tile: Tile) -> int:
    distance = 0
    for i in range(len(plan.sides) - 1):
        distance += tile.at[i] * plan.sides[i].pitch
    return distance


@inline
def _inside(plan: Plan, tile: Tile, i: int) -> tuple[int, int]:
    """The part of a side that is no padding."""
    start, extent = tile.first[i] - plan.sides[i].before, tile.extent[i]
    return min(max(-start, 0), extent), min(max(plan.sides[i].size - start, 0), extent)


@routine
def _fill(plan: Plan, row: Floats, first: int, end: int) -> None:
    cval, rest = cast(plan.cval, row)[0], end - (end - first) % wide_lanes(row)
    for i in range(first, rest, wide_lanes(row)):
        store_whole(row + i, splat(cval, wide_zeros(row)))
    for i in range(rest, end):
        row[i] = cval


@inline
def _list_columns(plan: Plan, tile: Tile, first: int, end: int, columns: Table) -> None:
    last, members = len(plan.sides) - 1, plan.members
    side = plan.sides[last]
    for position in range(first, end):
        start = source_index(tile.first[last] - side.before + position, side.size, side.mode) * side.x
        for member in range(members):
            columns[position * members + member] = start + member * plan.x_step


@inline
def _read(plan: Plan, tile: Tile, x: Bytes, columns: Table) -> None:
    last, members = len(plan.sides) - 1, plan.members
    first, end = _inside(plan, tile, last)
    low, high = (first, end) if plan.sides[last].mode == CONSTANT else (0, tile.extent[last])
    if not plan.x_is_dense or (end - first) * members < VECTOR_BYTES:
        first = end = high
    _list_columns(plan, tile, low, min(first + 1, high), columns)
    _list_columns(plan, tile, end, high, columns)
    low, first, end, high, width = (
        low * members,
        first * members,
        end * members,
        high * members,
        tile.extent[last] * members,
    )
    while True:
        row, source, is_padding = tile.values + _row_at(plan, tile), x, False
        for i in range(last):
            side = plan.sides[i]
            index = tile.first[i] - side.before + tile.at[i]
            if not 0 <= index < side.size:
                index, is_padding = source_index(index, side.size, side.mode), is_padding or side.mode == CONSTANT
            source += index * side.x
        if is_padding or high - low < width:
            _fill(plan, row, 0, width if is_padding else low)
            _fill(plan, row, high, width)
        if not is_padding:
            pass_on(call_address(peek(plan.reader), source, columns, row, low, first, end, high))
        store_whole(row + width, wide_zeros(row))  # or else what is in the slack could fade into slow subnormals
        if not _moves_on(plan, tile, NONE):
            return


@inline
def _restore(plan: Plan, tile: Tile, i: int) -> None:
    last = len(plan.sides) - 1
    (first, end), width = _inside(plan, tile, i), tile.extent[last] * plan.members
    while end - first < tile.extent[i]:
        row = tile.values + _row_at(plan, tile)
        if i == last:
            _fill(plan, row, 0, first * plan.members)
            _fill(plan, row, end * plan.members, width)
        elif not first <= tile.at[i] < end:
            _fill(plan, row, 0, width)
        if not _moves_on(plan, tile, NONE):
            return


@inline
def _run(step: Step, places: Table, rows: Rows, scratch: Floats) -> None:
    pass_on(call_address(peek(step.cell), step, places, rows, scratch))


@inline
def _visit(plan: Plan, visit: Visit, tile: Tile, y: Bytes, scratch: Floats) -> None:
    last, values = len(plan.sides) - 1, tile.values
    if visit.restores:
        _restore(plan, tile, visit.side)
    size = plan.members
    for i in range(last + 1):
        size += (tile.extent[i] - 1) * plan.sides[i].pitch
        tile.extent[i] -= visit.halos[i]
    for number in range(len(visit.on_tile)):
        _run(visit.on_tile[number], visit.halos, Rows(values, values, values, 1, size, True), scratch)
    while True:
        row, length = values + _row_at(plan, tile), tile.extent[last] * plan.members
        if visit.side == last:
            _along_row(plan, visit, tile, row, length, y, scratch)
        else:
            for number in range(len(visit.steps)):
                step = visit.steps[number]
                top, height = row + step.shift, tile.extent[visit.side] + step.extra
                _run(step, step.offsets, Rows(top, top, values, height, length, True), scratch)
        if not _moves_on(plan, tile, visit.side):
            return


@inline
def _along_row(plan: Plan, visit: Visit, tile: Tile, row: Floats, length: int, y: Bytes, scratch: Floats) -> None:
    target, is_direct = row, False
    for i in range(len(plan.sides)):
        y += (tile.first[i] + tile.at[i]) * plan.sides[i].y
    for number in range(len(visit.steps)):
        step = visit.steps[number]
        places = step.offsets
        if step.in_row < step.taps and not step.pitch:
            places, back = table_at(scratch, plan.places), _row_at(plan, tile) + step.shift
            for tap in range(step.taps):
                places[tap] = step.offsets[tap] - (back if tap >= step.in_row else 0)
        source = row + step.shift
        target = source if step.target == IN_PLACE else tile.values + step.target
        is_last = visit.writes and number == len(visit.steps) - 1
        is_direct = is_last and plan.y_is_direct and step.target == IN_PLACE and length >= wide_lanes(row)
        count, width = ((length - 1) // step.pitch + 1, step.pitch) if step.pitch else (1, length + step.extra)
        _run(
            step,
            places,
            Rows(source, cast(y, row) if is_direct else target, tile.values, count, width, not is_direct),
            scratch,
        )
    if visit.writes and not is_direct:
        pass_on(call_address(peek(plan.writer), target, y, plan.y_step, length))
