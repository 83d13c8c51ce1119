"""Two-dimensional views of memory, and the one routine that moves a block between any two of them."""

from typing import NamedTuple

import numpy as np

from numkern.kernels.compiler.simd import (
    HALF,
    NATIVE,
    Bytes,
    Floats,
    Vector,
    as_bytes,
    cast,
    decode_half,
    decode_one,
    decode_vector,
    encode_half,
    encode_one,
    encode_vector,
    even_lanes,
    inline,
    itemsize,
    lanes,
    load,
    routine,
    splat,
    square_on_stack,
    storage_code,
    storage_size,
    store,
    transpose_corner,
    transpose_square,
)
from numkern.kernels.runtime.cpu.routines import Routine, shared

_FEW_COLUMNS = 3  # which are quicker to copy one by one than under a mask

# Functions here take `like`, any pointer of the dtype that the kernel computes in.


class Matrix(NamedTuple):
    data: Bytes
    storage: int
    row: int  # bytes from one row to the next
    column: int


@inline
def matrix_of(values: Floats, pitch: int) -> Matrix:
    """Rows of contiguous values that start `pitch` elements apart."""
    return Matrix(as_bytes(values), NATIVE, pitch * itemsize(values), itemsize(values))


@inline
def shifted(matrix: Matrix, distance: int) -> Matrix:
    return Matrix(matrix.data + distance, matrix.storage, matrix.row, matrix.column)


@inline
def transposed(matrix: Matrix) -> Matrix:
    return Matrix(matrix.data, matrix.storage, matrix.column, matrix.row)


@inline
def row_of(matrix: Matrix, row: int, like: Floats) -> Floats:
    return cast(matrix.data + row * matrix.row, like)


@inline
def has_rows(matrix: Matrix, like: Floats) -> bool:
    """Whether vectors can be loaded from and stored to the matrix as it is."""
    return matrix.storage == NATIVE and matrix.column == itemsize(like)


@inline
def readable(matrix: Matrix, rows: int, columns: int, spare: Floats) -> Matrix:
    """The matrix itself if `vector_at` can read it, or else a copy in `spare`."""
    if matrix.storage == NATIVE and (matrix.column == 0 or matrix.column == itemsize(spare)):
        return matrix
    repeats = matrix.row == 0
    converted = matrix_of(spare, 0 if repeats else columns)
    copy(matrix, converted, 1 if repeats else rows, columns, spare)
    return converted


@inline
def with_rows(matrix: Matrix, rows: int, columns: int, spare: Floats) -> Matrix:
    """The matrix itself if it `has_rows`, or else a copy in `spare`."""
    if has_rows(matrix, spare):
        return matrix
    copy(matrix, matrix_of(spare, columns), rows, columns, spare)
    return matrix_of(spare, columns)


@inline
def writable(target: Matrix, columns: int, spare: Floats) -> Matrix:
    """The matrix itself if vectors can be stored to it, or else a stand-in for `finish_writing` to copy."""
    return target if has_rows(target, spare) else matrix_of(spare, columns)


@inline
def finish_writing(written: Matrix, target: Matrix, rows: int, columns: int, like: Floats) -> None:
    if not has_rows(target, like):
        copy(written, target, rows, columns, like)


@inline
def vector_at(matrix: Matrix, row: int, column: int, count: int, like: Floats) -> Vector:
    values = row_of(matrix, row, like)
    return splat(values[0], like) if matrix.column == 0 else load(values + column, count)


@routine
def fill(target: Floats, count: int, value: float) -> None:
    whole = count & -2 * lanes(target)
    for i in range(0, whole, 2 * lanes(target)):
        store(target + i, splat(value, target))
        store(target + (i + lanes(target)), splat(value, target))
    for i in range(max(whole, 0), count, lanes(target)):
        store(target + i, splat(value, target), count - i)


@shared
def copy(source: Matrix, target: Matrix, rows: int, columns: int, like: Floats) -> None:
    if rows == 0 or columns == 0:  # an empty array may look like a broadcast one, but has no value to repeat
        return
    if rows > 1 and (columns == 1 or abs(target.row) < abs(target.column)):
        source, target, rows, columns = transposed(source), transposed(target), columns, rows
    if source.row == columns * source.column and target.row == columns * target.column:
        rows, columns = 1, rows * columns
    if source.storage != NATIVE or target.storage != NATIVE:
        _convert(source, target, rows, columns, like)
    elif columns <= _FEW_COLUMNS < rows:
        _copy_columns(source, target, rows, columns, like)
    elif has_rows(target, like) and has_rows(source, like):
        _copy_rows(source, target, rows, columns, like)
    elif has_rows(target, like) and source.column == 0:
        for row in range(rows):
            fill(row_of(target, row, like), columns, row_of(source, row, like)[0])
    elif has_rows(target, like) and has_rows(transposed(source), like) and rows > 1:
        _transpose(source, target, rows, columns, like)
    else:
        _copy_elements(source, target, rows, columns, like)


@inline
def _copy_columns(source: Matrix, target: Matrix, rows: int, columns: int, like: Floats) -> None:
    """Two or three."""
    last_from, last_to = (columns - 1) * source.column, (columns - 1) * target.column
    for row in range(rows):
        a, b = source.data + row * source.row, target.data + row * target.row
        cast(b, like)[0] = cast(a, like)[0]
        cast(b + target.column, like)[0] = cast(a + source.column, like)[0]
        cast(b + last_to, like)[0] = cast(a + last_from, like)[0]


@inline
def _copy_rows(source: Matrix, target: Matrix, rows: int, columns: int, like: Floats) -> None:
    for row in range(rows):
        copy_row(row_of(source, row, like), row_of(target, row, like), columns)


@inline
def copy_row(source: Floats, target: Floats, count: int) -> None:
    """The last vector overlaps the one before it, since some processors are slow to store under a mask."""
    last = max(count - lanes(source), 0)
    for i in range(0, last, lanes(source)):
        store(target + i, load(source + i))
    store(target + last, load(source + last, count), count)


@inline
def _copy_elements(source: Matrix, target: Matrix, rows: int, columns: int, like: Floats) -> None:
    for row in range(rows):
        a, b = source.data + row * source.row, target.data + row * target.row
        done = 0
        if source.column == 2 * itemsize(like) and has_rows(target, like):
            while done + lanes(like) < columns:
                pair = cast(a, like) + 2 * done
                store(cast(b, like) + done, even_lanes(load(pair), load(pair + lanes(like))))
                done += lanes(like)
        for i in range(done, columns):
            cast(b + i * target.column, like)[0] = cast(a + i * source.column, like)[0]


@inline
def _transpose(source: Matrix, target: Matrix, rows: int, columns: int, like: Floats) -> None:
    side = lanes(like)
    # The side with the longer pitch is the large array. Follow its lines, so that the hardware prefetches them.
    follow_source = abs(source.column) > abs(target.row)
    for outer in range(0, columns if follow_source else rows, side):
        for inner in range(0, rows if follow_source else columns, side):
            row, column = (inner, outer) if follow_source else (outer, inner)
            a, b = cast(source.data + column * source.column, like) + row, row_of(target, row, like) + column
            if row + side <= rows and column + side <= columns:
                transpose_square(a, source.column, b, target.row)
            else:
                transpose_corner(a, source.column, b, target.row, columns - column, rows - row)


def _convert(source: Matrix, target: Matrix, rows: int, columns: int, like: Floats) -> None:
    if source.storage == HALF and source.row == 2 and has_rows(target, like) and min(rows, columns) >= lanes(like):
        _transpose_halves(source, target, rows, columns, like)
        return
    contiguous = source.column == storage_size(source.storage, like) and target.column == storage_size(
        target.storage, like
    )
    in_vectors = columns - columns % lanes(like) if contiguous else 0
    for row in range(rows):
        a, b = source.data + row * source.row, target.data + row * target.row
        if source.storage == HALF and target.storage == NATIVE:
            for i in range(0, in_vectors, lanes(like)):
                store(cast(b, like) + i, decode_half(a + 2 * i, like))
        elif source.storage == NATIVE and target.storage == HALF:
            for i in range(0, in_vectors, lanes(like)):
                encode_half(b + 2 * i, load(cast(a, like) + i))
        else:
            for i in range(0, in_vectors, lanes(like)):
                encode_vector(
                    b + i * target.column, target.storage, decode_vector(a + i * source.column, source.storage, like)
                )
        for i in range(in_vectors, columns):
            encode_one(b + i * target.column, target.storage, decode_one(a + i * source.column, source.storage, like))


@inline
def _transpose_halves(source: Matrix, target: Matrix, rows: int, columns: int, like: Floats) -> None:
    """From contiguous columns of float16. Squares overlap at the far edges, so both sides must be as long as one."""
    side, square = lanes(like), square_on_stack(like)
    for across in range(0, columns, side):
        for down in range(0, rows, side):
            row, column = min(down, rows - side), min(across, columns - side)
            for i in range(side):
                store(square + i * side, decode_half(source.data + (2 * row + (column + i) * source.column), like))
            transpose_square(square, side * itemsize(like), row_of(target, row, like) + column, target.row)


_CONVERSIONS = Routine(_convert, rare=True)


def storage_of(stored: np.dtype, computed: np.dtype) -> int:
    """The `storage` of a matrix that is stored in one dtype, for a kernel that computes in another."""
    if stored != computed:
        _CONVERSIONS.program(computed)
    return storage_code(stored, computed)
