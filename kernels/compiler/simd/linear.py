"""Small constant matrices, applied to blocks of vectors in registers."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numkern.kernels.compiler.simd.pointer import moved
from numkern.kernels.compiler.simd.primitive import WORD, Code, Primitive, Value, primitive
from numkern.kernels.compiler.simd.vector import CONTRACT, emit_load, emit_store, vector_of

Factors = Sequence[np.ndarray]  # sparse matrices, in the order in which they apply


def _dot(builder: Any, row: np.ndarray, vectors: Sequence[Any]) -> Any:
    """A factor of 1 comes first, so that each other term is one multiply-add."""
    total = None
    for i in sorted(np.flatnonzero(row).tolist(), key=lambda i: row[i] != 1):
        term = builder.fmul(vectors[i], vectors[i].type(float(row[i])), flags=CONTRACT)
        total = term if total is None else builder.fadd(total, term, flags=CONTRACT)
    return total


def _applied(builder: Any, factors: Factors, vectors: Sequence[Any]) -> Sequence[Any]:
    for matrix in factors:
        vectors = [_dot(builder, row, vectors) for row in matrix]
    return vectors


def _line(code: Code, start: Value, step: Value, count: int) -> list[Value]:
    return [moved(code, start, code.builder.mul(code.integer(step), WORD(i))) for i in range(count)]


def linear_map(factors: Callable[[], tuple[Factors, Factors]]) -> Primitive:
    """A function of `(x, down, across, y, down, across)` that sets the block of vectors y to `left @ x @ right.T`.

    It returns the sum of y, which is finite only if all of y is. y may overlap x.
    `factors` gives left and right. It is called only to compile, so that an import does not pay for the matrices.
    """

    @primitive(vector_of)
    def apply(code: Code, x: Value, down: Value, across: Value, y: Value, y_down: Value, y_across: Value) -> Any:
        builder, sums = code.builder, []
        left, right = factors()
        columns = [
            _applied(builder, left, [emit_load(code, each) for each in _line(code, top, down, left[0].shape[1])])
            for top in _line(code, x, across, right[0].shape[1])
        ]
        for start, row in zip(_line(code, y, y_down, len(left[-1])), zip(*columns, strict=True), strict=True):
            results = _applied(builder, right, row)
            for place, result in zip(_line(code, start, y_across, len(results)), results, strict=True):
                emit_store(code, place, result)
            sums.append(_dot(builder, np.ones(len(results)), results))
        return _dot(builder, np.ones(len(sums)), sums)

    return apply
