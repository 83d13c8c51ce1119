"""Two-dimensional blocks of registers: the sums of a matrix product, and square transposes."""

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.extending import register_model

from numkern.kernels.compiler.simd.compiler import emit_call
from numkern.kernels.compiler.simd.pointer import element, moved, moved_bytes
from numkern.kernels.compiler.simd.primitive import WORD, Code, Primitive, Value, like_first, primitive
from numkern.kernels.compiler.simd.vector import (
    CONTRACT,
    RegisterModel,
    RegisterType,
    broadcast,
    emit_load,
    emit_store,
    shuffle,
    vector_of,
)


class TileType(RegisterType):
    def __init__(self, like: Any, rows: int, vectors: int) -> None:
        self.rows, self.vectors, self.vector = rows, vectors, vector_of(like)
        self.llvm = ir.ArrayType(self.vector.llvm, rows * vectors)
        super().__init__(f"tile({like.dtype}, {rows}, {vectors})")


register_model(TileType)(RegisterModel)


def zero_tile(rows: int, vectors: int) -> Primitive:
    """A function that gives a tile of that shape, in the dtype of the pointer it is passed."""
    return primitive(lambda like: TileType(like, rows, vectors))(
        lambda code, like: TileType(like.type, rows, vectors).llvm(None)
    )


def _row(code: Code, base: Value, offsets: Value, row: int) -> Value:
    offset = code.builder.load(element(code, moved(code, offsets, WORD(row))))
    return moved(code, base, offset)


@primitive(like_first)
def rank_one(code: Code, tile: Value, a: Value, a_rows: Value, column: Value, b: Value) -> Any:
    """tile[r, :] + a[a_rows[r] + column] * b[:], for every row r."""
    builder, sums, kind = code.builder, tile.llvm, tile.type
    right = [emit_load(code, moved(code, b, WORD(v * kind.vector.lanes))) for v in range(kind.vectors)]
    for r in range(kind.rows):
        scalar = builder.load(element(code, moved(code, _row(code, a, a_rows, r), code.integer(column))), align=1)
        left = broadcast(code, scalar, kind.vector.lanes)
        for at, vector in enumerate(right, r * kind.vectors):
            sums = _multiply_add(builder, sums, at, left, vector)
    return sums


@primitive(like_first)
def lane_products(code: Code, tile: Value, a: Value, a_rows: Value, column: Value, b: Value) -> Any:
    """tile[r, :] + a[a_rows[r] + column :] * b[:], for every row r."""
    builder, sums, kind = code.builder, tile.llvm, tile.type
    right = [emit_load(code, moved(code, b, WORD(v * kind.vector.lanes))) for v in range(kind.vectors)]
    for at, place in enumerate(_places(code, kind, moved(code, a, code.integer(column)), a_rows)):
        sums = _multiply_add(builder, sums, at, emit_load(code, place), right[at % kind.vectors])
    return sums


def _grid(code: Code, kind: TileType, start: Value, pitch: Value, rows: int) -> Iterator[tuple[int, int, Value]]:
    for r in range(rows):
        row = moved(code, start, code.builder.mul(code.integer(pitch), WORD(r)))
        yield from ((r, v, moved(code, row, WORD(v * kind.vector.lanes))) for v in range(kind.vectors))


def sliding_products(taps: int) -> Primitive:
    """A function that gives tile[r, :] + weights[t] * x[(r + t) * pitch :], summed over t. It loads each row once."""

    @primitive(like_first)
    def add(code: Code, tile: Value, x: Value, pitch: Value, weights: Value) -> Any:
        builder, sums, kind = code.builder, tile.llvm, tile.type
        scalars = [builder.load(element(code, moved(code, weights, WORD(t))), align=1) for t in range(taps)]
        factors = [broadcast(code, each, kind.vector.lanes) for each in scalars]
        for row, v, place in _grid(code, kind, x, pitch, kind.rows + taps - 1):
            values = emit_load(code, place)
            for t in range(max(row - kind.rows + 1, 0), min(row + 1, taps)):
                sums = _multiply_add(builder, sums, (row - t) * kind.vectors + v, factors[t], values)
        return sums

    return add


def storing(function: Callable[..., Any]) -> Primitive:
    """A function that sets y[r * pitch :] to `function(tile[r, :], *args)`, for every row r."""

    @primitive()
    def store(code: Code, tile: Value, y: Value, pitch: Value, *args: Value) -> None:
        for at, (_, _, place) in enumerate(_grid(code, tile.type, y, pitch, tile.type.rows)):
            vector = Value(tile.type.vector, code.builder.extract_value(tile.llvm, at))
            emit_store(code, place, emit_call(code, function, [vector, *args]))

    return store


def _multiply_add(builder: Any, sums: Any, at: int, left: Any, right: Any) -> Any:
    product = builder.fmul(left, right, flags=CONTRACT)
    return builder.insert_value(sums, builder.fadd(builder.extract_value(sums, at), product, flags=CONTRACT), at)


def _places(code: Code, kind: TileType, c: Value, c_rows: Value) -> Iterator[Value]:
    for r in range(kind.rows):
        row = _row(code, c, c_rows, r)
        yield from (moved(code, row, WORD(v * kind.vector.lanes)) for v in range(kind.vectors))


@primitive(like_first)
def add_rows(code: Code, tile: Value, c: Value, c_rows: Value) -> Any:
    """tile[r, :] + c[c_rows[r] :], for every row r."""
    builder, sums = code.builder, tile.llvm
    for at, place in enumerate(_places(code, tile.type, c, c_rows)):
        sums = builder.insert_value(sums, builder.fadd(builder.extract_value(sums, at), emit_load(code, place)), at)
    return sums


@primitive(like_first)
def add_and_clip(code: Code, tile: Value, row: Value, floor: Value) -> Any:
    """tile[r, :] + row[:], raised to `floor` where it is less, for every row r."""
    builder, sums, kind = code.builder, tile.llvm, tile.type
    least = broadcast(code, code.cast(floor, kind.vector.dtype), kind.vector.lanes)
    for v in range(kind.vectors):
        addend = emit_load(code, moved(code, row, WORD(v * kind.vector.lanes)))
        for at in range(v, kind.rows * kind.vectors, kind.vectors):
            total = builder.fadd(builder.extract_value(sums, at), addend)
            sums = builder.insert_value(sums, builder.select(builder.fcmp_ordered("<", total, least), least, total), at)
    return sums


@primitive()
def store_rows(code: Code, tile: Value, c: Value, c_rows: Value) -> None:
    """c[c_rows[r] :] = tile[r, :], for every row r."""
    for at, place in enumerate(_places(code, tile.type, c, c_rows)):
        emit_store(code, place, code.builder.extract_value(tile.llvm, at))


def _transposed(code: Code, rows: list[Any], per_part: int) -> list[Any]:
    """Interleave inside 128-bit parts, then sort whole parts: each step is one cheap instruction on every host."""
    lanes, half = len(rows), per_part // 2
    starts = range(0, lanes, per_part)
    interleave = [[s + h + i + side for s in starts for i in range(half) for side in (0, lanes)] for h in (0, half)]
    sort = [[s + i for s in range(odd, 2 * lanes, 2 * per_part) for i in range(per_part)] for odd in (0, per_part)]
    for _ in range(per_part.bit_length() - 1):
        rows = [
            shuffle(code, rows[s + i], rows[s + half + i], o) for s in starts for i in range(half) for o in interleave
        ]
    for _ in range(len(starts).bit_length() - 1):
        pairs = [(s + i, s + per_part + i) for s in starts[::2] for i in range(per_part)]
        rows = [shuffle(code, rows[a], rows[b], order) for order in sort for a, b in pairs]
    return rows


@primitive()
def transpose_square(code: Code, source: Value, source_pitch: Value, target: Value, target_pitch: Value) -> None:
    """target[c, r] = source[r, c] for a square as wide as a vector. The pitches are in bytes."""
    kind, rows = vector_of(source.type), []
    for _ in range(kind.lanes):
        rows.append(emit_load(code, source))
        source = moved_bytes(code, source, source_pitch.llvm)
    for column in _transposed(code, rows, 16 // kind.itemsize):
        emit_store(code, target, column)
        target = moved_bytes(code, target, target_pitch.llvm)


@primitive()
def transpose_corner(
    code: Code, source: Value, source_pitch: Value, target: Value, target_pitch: Value, height: Value, width: Value
) -> None:
    """The same for the first `height` rows and `width` columns of the square. Nothing else is touched."""
    builder, kind, rows = code.builder, vector_of(source.type), []
    for r in range(kind.lanes):
        rows.append(emit_load(code, source, width.llvm))
        has_next = builder.icmp_signed("<", WORD(r + 1), height.llvm)
        source = moved_bytes(code, source, builder.select(has_next, source_pitch.llvm, WORD(0)))
    for c, column in enumerate(_transposed(code, rows, 16 // kind.itemsize)):
        with cgutils.if_likely(builder, builder.icmp_signed("<", WORD(c), width.llvm)):
            emit_store(code, target, column, height.llvm)
        target = moved_bytes(code, target, target_pitch.llvm)
