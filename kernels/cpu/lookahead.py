"""A queue of cache lines that a task will soon touch. The microkernel prefetches one in each step of its sum.

Copies and transposes would otherwise wait for memory while the multipliers idle, and the reverse.
"""

from numkern.kernels.cpu.blocks import Box, Strides
from numkern.kernels.cpu.runtime.scratch import LINE
from numkern.kernels.cpu.simd import Bytes, Table, address, inline, routine

_NEXT, _END, _FIRST = range(3)
QUEUE_LENGTH = _FIRST + 6144  # more lines than this would push the task's own data out of the cache


@inline
def clear(queue: Table) -> None:
    queue[_NEXT] = queue[_END] = _FIRST


@inline
def take(queue: Table, most: int) -> tuple[Table, int]:
    """The addresses of up to `most` lines, and their number."""
    first = queue[_NEXT]
    count = min(most, queue[_END] - first)
    queue[_NEXT] = first + count
    return queue + first, count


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
        clear(queue)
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
