"""What happens to a block of values on its way into the result: scale, bias, residual and activation.

The steps are run-time data, so a new combination compiles nothing.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.matrix import Matrix, copy, has_rows, matrix_of, readable, row_of, shifted, vector_at
from numkern.kernels.compiler.simd import Floats, Vector, inline, lanes, load, one_of, splat, store, where
from numkern.kernels.compiler.translation import operands_of, padded
from numkern.kernels.pointwise import activations
from numkern.kernels.pointwise.problem import Epilogue
from numkern.kernels.runtime.cpu.routines import Routine, shared

_NAMES = sorted(activations.FUNCTIONS, key=lambda name: name != "relu")
_NO_ACTIVATION, _RELU = -1, 0
SPARE_BLOCKS = 4


class Steps(NamedTuple):
    sums: bool  # whether there is a scale, a bias or a residual
    alpha: float
    has_bias: bool
    gains: int
    beta: float
    then_relu: bool  # a plain relu after a sum shares its pass over the block
    activation: int
    slope: float


def steps_of(epilogue: Epilogue, has_bias: bool, dtype: np.dtype) -> Steps:
    (alpha, beta, _, slope, gains), name = epilogue, epilogue.function
    sums = has_bias or alpha != 1 or beta != 0
    then_relu = sums and name == "relu"
    activation = _NO_ACTIVATION if name is None or then_relu else _NAMES.index(name)
    if activation > _RELU:
        _OTHER_ACTIVATIONS.program(dtype)
    return Steps(sums, alpha.real, has_bias, gains, beta.real, then_relu, activation, slope)


@inline
def changes_values(steps: Steps) -> bool:
    return steps.sums or steps.activation != _NO_ACTIVATION


@shared
def finish(steps: Steps, values: Matrix, bias: Matrix, target: Matrix, rows: int, columns: int, spare: Floats) -> None:
    """target = activation(alpha * values + bias + beta * target). `spare` has room for SPARE_BLOCKS such blocks."""
    block, direct = rows * columns, has_rows(target, spare)
    if changes_values(steps):
        values = readable(values, rows, columns, spare + block)
        result = target if direct else matrix_of(spare, columns)
        if steps.sums:
            gains = readable(shifted(bias, steps.gains), rows, columns, spare + 3 * block) if steps.gains else bias
            bias = readable(bias, rows, columns, spare + 2 * block) if steps.has_bias else bias
            old = readable(target, rows, columns, spare) if steps.beta != 0 else target
            terms = (values, gains, bias, old)
            if not (steps.has_bias and values.column and bias.column and columns % lanes(spare) == 0):
                _sum(steps, terms, result, rows, columns, spare)
            elif steps.beta == 0 and not steps.gains:
                _sum_vectors(False, False, steps, terms, result, rows, columns, spare)
            else:
                _sum_vectors(steps.gains != 0, steps.beta != 0, steps, terms, result, rows, columns, spare)
            values = result
        if steps.activation == _RELU:
            _relu(steps.slope, values, result, rows, columns, spare)
        elif steps.activation != _NO_ACTIVATION:
            _activate(steps, values, result, rows, columns, spare)
        if direct:
            return
        values = result
    copy(values, target, rows, columns, spare)


@inline
def _sum(steps: Steps, terms: tuple[Matrix, ...], result: Matrix, rows: int, columns: int, like: Floats) -> None:
    values, gains, bias, old = terms
    for row in range(rows):
        for column in range(0, columns, lanes(like)):
            count = columns - column
            gain = vector_at(gains, row, column, count, like) if steps.gains else splat(steps.alpha, like)
            total = gain * vector_at(values, row, column, count, like)
            if steps.has_bias:
                total += vector_at(bias, row, column, count, like)
            if steps.beta != 0:
                total += steps.beta * vector_at(old, row, column, count, like)
            if steps.then_relu:
                total = activations.relu(total)
            store(row_of(result, row, like) + column, total, count)


@inline
def _sum_vectors(
    has_gains: bool,
    has_old: bool,
    steps: Steps,
    terms: tuple[Matrix, ...],
    result: Matrix,
    rows: int,
    columns: int,
    like: Floats,
) -> None:
    """`_sum` for its common case: there is a bias, and all rows are whole vectors."""
    alpha, beta, floor = (
        splat(steps.alpha, like),
        splat(steps.beta, like),
        splat(0.0 if steps.then_relu else -math.inf, like),
    )
    for row in range(rows):
        values, gains, bias = row_of(terms[0], row, like), row_of(terms[1], row, like), row_of(terms[2], row, like)
        old, target = row_of(terms[3], row, like), row_of(result, row, like)
        for i in range(0, columns, lanes(like)):
            total = (load(gains + i) if has_gains else alpha) * load(values + i) + load(bias + i)
            if has_old:
                total += beta * load(old + i)
            store(target + i, where(total < floor, floor, total))


def _mapping(activation: Callable[..., Vector]) -> Callable[..., None]:
    function = inline(padded(activation, operands_of(activation)))

    @inline
    def apply(slope: float, values: Matrix, result: Matrix, rows: int, columns: int, like: Floats) -> None:
        whole = columns & -lanes(like) if values.column else 0
        for row in range(rows):
            source, target = row_of(values, row, like), row_of(result, row, like)
            for column in range(0, whole, lanes(like)):
                store(target + column, function(load(source + column), slope, slope))
            for column in range(whole, columns, lanes(like)):
                activated = function(vector_at(values, row, column, columns - column, like), slope, slope)
                store(target + column, activated, columns - column)

    return apply


_relu, *_others = (_mapping(activations.FUNCTIONS[name]) for name in _NAMES)
_other = one_of(_others)


def _activate(steps: Steps, values: Matrix, result: Matrix, rows: int, columns: int, like: Floats) -> None:
    _other(steps.activation - 1, steps.slope, values, result, rows, columns, like)


_OTHER_ACTIVATIONS = Routine(_activate, rare=True)
