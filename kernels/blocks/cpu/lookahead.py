"""A queue of cache lines that a task will soon touch. The microkernel prefetches one in each step of its sum.

Copies and transposes would otherwise wait for memory while the multipliers idle, and the reverse. The
weights that are next in turn form one contiguous *stream*, which goes before the queue.
"""

from numkern.kernels.blocks.cpu.boxes import Box, Strides
from numkern.kernels.blocks.cpu.walk import ceil_div
from numkern.kernels.compiler.simd import TILE_ROWS, Bytes, Floats, Table, address, inline, itemsize, routine
from numkern.kernels.core.sizes import smaller
from numkern.kernels.runtime.cpu.scratch import LINE

_NEXT, _END, _STREAM, _STREAM_END, _RAMP = range(5)
_RAMP_STEPS, _STREAMING_TILES = 1024, 4
_FIRST = _RAMP + _RAMP_STEPS
QUEUE_LENGTH = _FIRST + 6144  # more lines than this would push the task's own data out of the cache


@inline
def clear(queue: Table) -> None:
    queue[_NEXT] = queue[_END] = _FIRST
    queue[_STREAM] = queue[_STREAM_END] = 0


def stream_pace(rows: int, panel_row_bytes: int) -> int:
    """The bytes to prefetch in each step, for a panel that meets this many rows.

    A stream that outruns memory stalls the sum, so it is spread over a few tiles. The others are spared its cost.
    """
    return smaller(LINE, ceil_div(panel_row_bytes, smaller(ceil_div(rows, TILE_ROWS), _STREAMING_TILES)))


@inline
def allow_streams(queue: Table, pace: int) -> None:
    for step in range(_RAMP_STEPS):
        queue[_RAMP + step] = step * pace


@inline
def stream(queue: Table, data: Floats, count: int) -> None:
    """In place of what is left of the last stream."""
    queue[_STREAM] = address(data)
    queue[_STREAM_END] = address(data) + count * itemsize(data)


@inline
def take(queue: Table, most: int) -> tuple[int, Table, int]:
    """Up to `most` lines: an address, their distances from it, and their number."""
    start = queue[_STREAM]
    if start < queue[_STREAM_END]:
        count = min(most, _RAMP_STEPS)
        queue[_STREAM] = start + count * queue[_RAMP + 1]
        return start, queue + _RAMP, count
    first = queue[_NEXT]
    count = min(most, queue[_END] - first)
    queue[_NEXT] = first + count
    return 0, queue + first, count


@routine
def expect(queue: Table, data: Bytes, rows: int, row: int, columns: int, column: int) -> None:
    """Add a matrix with those sizes and strides, if one of its axes is dense enough to be worth it."""
    if columns == 1 or (rows > 1 and abs(row) < abs(column)):
        rows, row, columns, column = columns, column, rows, row
    if row == columns * column:
        rows, columns = 1, rows * columns
    if not 0 < column <= LINE:
        return
    if queue[_NEXT] == queue[_END]:
        queue[_NEXT] = queue[_END] = _FIRST
    end = queue[_END]
    for r in range(rows):
        start = address(data) + r * row
        first = start & -LINE
        count = min((start + (columns - 1) * column - first) // LINE + 1, QUEUE_LENGTH - end)
        for i in range(count):
            queue[end + i] = first + i * LINE
        end += count
    queue[_END] = end


@routine
def expect_box(queue: Table, data: Bytes, strides: Strides, box: Box, channels: int) -> None:
    """Add the part of an array of images that a box covers."""
    if box.h.length == 0:
        return
    rows_at_once = box.h.length if strides.h == box.w.length * strides.w else 1
    for n in range(box.n.first, box.n.first + box.n.length):
        for d in range(box.d.first, box.d.first + box.d.length):
            for h in range(box.h.first, box.h.first + box.h.length, rows_at_once):
                start = data + (n * strides.n + d * strides.d + h * strides.h + box.w.first * strides.w)
                expect(queue, start, channels, strides.c, rows_at_once * box.w.length, strides.w)
