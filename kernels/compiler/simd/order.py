"""Words for putting values in order: selection networks, sort keys, and sets of bits."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from numkern.kernels.compiler.simd.pointer import element, moved
from numkern.kernels.compiler.simd.primitive import WORD, Code, Primitive, Value, primitive
from numkern.kernels.compiler.simd.vector import emit_integer_extreme, emit_load, vector_of

Exchange = Callable[[Any, Any], list[Any]]  # gives the lesser, and then the greater


def _merged(a: list[Any], b: list[Any], exchange: Exchange) -> list[Any]:
    """Batcher's odd-even merge of two sorted lists."""
    if not a or not b:
        return a + b
    if len(a) == len(b) == 1:
        return exchange(a[0], b[0])
    (first, *evens), odds = (_merged(a[i::2], b[i::2], exchange) for i in range(2))
    pairs = [each for pair in zip(odds, evens, strict=False) for each in exchange(*pair)]
    return [first, *pairs, *odds[len(evens) :], *evens[len(odds) :]]


def selection(count: int, rank: int) -> Primitive:
    """A function of `(x, places)`: in each lane, that rank among the vectors at `x + places[i]`, or NaN if one is.

    It emits a whole sorting network, of which LLVM drops what that one result does not need.
    """

    @primitive(vector_of)
    def select(code: Code, x: Value, places: Value) -> Any:
        builder, kind, nans = code.builder, vector_of(x.type), list[Any]()

        def exchange(a: Any, b: Any) -> list[Any]:
            if kind.is_real:
                return [builder.select(builder.fcmp_ordered(beats, a, b), a, b) for beats in "<>"]
            return [emit_integer_extreme(code, name, kind, a, b) for name in ("min", "max")]

        def in_order(taps: range) -> list[Any]:
            if len(taps) > 2:
                return _merged(in_order(taps[: len(taps) // 2]), in_order(taps[len(taps) // 2 :]), exchange)
            offsets = (builder.load(element(code, moved(code, places, WORD(tap)))) for tap in taps)
            values = [emit_load(code, moved(code, x, offset)) for offset in offsets]
            if kind.is_real:
                found = builder.fcmp_unordered("uno", values[0], values[-1])
                nans.append(builder.or_(nans.pop(), found) if nans else found)
            return _merged(values[:1], values[1:], exchange)

        chosen = in_order(range(count))[rank]
        return builder.select(nans[0], kind.llvm(float("nan")), chosen) if nans else chosen

    return select


@primitive(types.int64)
def sort_key(code: Code, number: Value) -> Any:
    """As many bits as the number has, which are in its order if read as unsigned. NaN comes last."""
    builder, bits = code.builder, ir.IntType(number.type.bitwidth)
    key, top = builder.bitcast(number.llvm, bits), bits(-(1 << bits.width - 1))
    if isinstance(number.type, types.Float):
        key = builder.xor(key, builder.or_(builder.ashr(key, bits(bits.width - 1)), top))
        key = builder.select(builder.fcmp_unordered("uno", number.llvm, number.llvm), bits(-1), key)
    elif number.type.signed:
        key = builder.xor(key, top)
    return builder.zext(key, WORD)


@primitive(types.int64)
def count_ones(code: Code, word: Value) -> Any:
    return code.call("llvm.ctpop.i64", WORD, code.integer(word))
