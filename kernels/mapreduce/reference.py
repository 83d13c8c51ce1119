"""Formulas in NumPy or CuPy. NumPy goes through a whole chain for one cache-sized block at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numkern.kernels.compiler.array_words import on_arrays
from numkern.kernels.compiler.simd.special import erf
from numkern.kernels.core.conversions import WIDER, assign, converted, next_after, unflushed
from numkern.kernels.core.specs import Prepared, quietly, working_dtype, xp_of
from numkern.kernels.mapreduce.problem import FOLDS, Formula, MapReduce, Reduce
from numkern.kernels.pointwise import activations

_BLOCK = 16384


_ACTIVATIONS = {name: on_arrays(each) for name, each in (activations.FUNCTIONS | activations.GRADIENTS).items()}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **_ACTIVATIONS,
    "erf": on_arrays(erf),
    "astype": lambda x: x,
    "imag": np.imag,
    "where": np.where,
}
# The activations' own zeros are floats, which would round integers of 64 bits.
_OF_INTEGERS: dict[str, Callable[..., Any]] = {
    "relu": lambda x: np.maximum(x, 0),
    "relu_grad": lambda dy, x: dy * (x > 0),
}


def _converted(values: Any, dtype: np.dtype) -> Any:
    """A number stays a scalar, which goes with the arrays of any device."""
    values = values.real if dtype.kind in "iuf" else values
    return np.asarray(values).astype(dtype, copy=False)[()] if xp_of(values) is np else converted(values, dtype)


def _computed(name: str, arguments: list[Any]) -> Any:
    """On a GPU, single precision is computed in double, where CuPy keeps its subnormal values."""
    if name in _OF_INTEGERS and arguments[0].dtype.kind in "iu":
        return _OF_INTEGERS[name](*arguments)
    function = FUNCTIONS.get(name) or getattr(np, name)
    if all(xp_of(each) is np for each in arguments) or all(each.dtype not in WIDER for each in arguments):
        return function(*arguments)
    wide = [_converted(each, WIDER.get(each.dtype, each.dtype)) for each in arguments]
    return (next_after if name == "nextafter" else function)(*wide)


def _folded(mode: str, x: Any, axes: tuple[int, ...], dtype: np.dtype) -> Any:
    exact = mode in ("max", "min") or dtype.kind in "iu"
    precision = {} if exact else {"dtype": np.promote_types(dtype, np.float64)}
    if not exact and xp_of(x) is np and x.dtype == np.float64:  # NumPy sums pairwise only along contiguous memory
        last = range(-len(axes), 0)
        x = np.moveaxis(np.asarray(np.moveaxis(x, axes, last), order="C"), last, axes)
    return getattr(np, mode)(unflushed(x), axes, keepdims=True, **precision)


@quietly
def evaluate(formula: Formula, inputs: Sequence[Any], problem: MapReduce | None = None, xp: Any = np) -> list[Any]:
    """Folds need the problem for its shape and axes, and `xp` in case they fold a number."""
    values: list[Any] = [*inputs, *formula.constants]
    last_read = {i: step for step, each in enumerate(formula.instructions) for i in each.operands}
    results = [range(len(values), len(values) + len(formula.instructions))[i] for i in formula.results]
    for step, (name, operands, (*taken, given)) in enumerate(formula.instructions):
        arguments = [_converted(values[i], dtype) for i, dtype in zip(operands, taken, strict=True)]
        if name in FUNCTIONS and given == np.float16:
            arguments = [each.astype(working_dtype(given)) if each.dtype == given else each for each in arguments]
        if name in FOLDS:
            assert problem is not None
            terms = np.broadcast_to(xp.asarray(arguments[0]), problem.shape)
            values.append(_converted(_folded(name, terms, problem.axes, given), given))
        else:
            values.append(_converted(_computed(name, arguments), given))
        for i in operands:
            values[i] = None if last_read[i] == step and i not in results else values[i]
    return [values[i] for i in results]


def prepare(problem: MapReduce) -> Prepared:
    access: Any = [["writeonly"], *[["readonly"]] * len(problem.inputs)]

    def run(*arrays: np.ndarray) -> None:
        results, inputs = arrays[: len(problem.results)], arrays[len(problem.results) :]
        if problem.axes or results[0].size <= _BLOCK or xp_of(results[0]) is not np:
            computed = evaluate(problem.formula, inputs, problem, xp_of(results[0]))
            for result, values in zip(results, computed, strict=True):
                result[...] = values
            return
        with np.nditer(arrays, ["external_loop", "buffered"], access, buffersize=_BLOCK) as blocks:
            for result, *operands in blocks:
                (result[...],) = evaluate(problem.formula, operands)

    return Prepared(run)


def prepare_reduce(problem: Reduce) -> Prepared:
    axes = tuple(range(len(problem.y.shape), len(problem.x.shape)))

    @quietly
    def run(y: np.ndarray, x: np.ndarray) -> None:
        assign(y, _folded(problem.mode, problem.x.view(x), axes, problem.y.dtype).reshape(y.shape))

    return Prepared(run)
