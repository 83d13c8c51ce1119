"""`concat` and `split`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numkern.dispatch.ops.gpu import add_cuda
from numkern.dispatch.ops.rules import axis_of, exact_dtype, floating, resized, result_spec
from numkern.dispatch.ops.windows import PerAxis
from numkern.dispatch.registry import Call, Op, Outcome
from numkern.kernels.core.specs import Prepared, Spec
from numkern.kernels.index import pieces, reference
from numkern.kernels.index.problem import Pieces
from numkern.kernels.mapreduce.cpu import tiling
from numkern.kernels.pointwise.cpu.pointwise import prepare_copy

MOST_PIECES = 1 << 20


class ConcatSettings(NamedTuple):
    axis: int


class SplitSettings(NamedTuple):
    sizes: PerAxis
    axis: int


def _concat_rule(*arguments: Any) -> Outcome:
    *arrays, out, settings = arguments
    dtype = exact_dtype(allow_complex=True, **{f"arrays[{i}]": array for i, array in enumerate(arrays)})
    first = arrays[0]
    axis = axis_of(settings.axis, first.shape, "arrays[0]")
    for i, array in enumerate(arrays):
        if len(array.shape) != len(first.shape) or array.shape != resized(first.shape, axis, array.shape[axis]):
            raise ValueError(
                f"arrays[{i}] has shape {array.shape}, but must match {first.shape} except along axis {axis}"
            )
    whole = result_spec(resized(first.shape, axis, sum(array.shape[axis] for array in arrays)), dtype, out, like=first)
    return Outcome(whole, Pieces(whole, tuple(arrays), axis))


def _split_rule(x: Spec, out: Spec | None, settings: SplitSettings) -> Outcome:
    dtype = exact_dtype(x=x, allow_complex=True)
    axis = axis_of(settings.axis, x.shape, "x")
    sizes = settings.sizes
    length = x.shape[axis]
    if isinstance(sizes, int) and sizes > 0:
        if length > sizes * MOST_PIECES:
            raise ValueError(f"sizes is {sizes}, but an axis of {length} may be cut into at most {MOST_PIECES} pieces")
        sizes = tuple(min(sizes, length - first) for first in range(0, max(length, 1), sizes))
    if isinstance(sizes, int) or not sizes or min(sizes) < 0 or sum(sizes) != length:
        raise ValueError(
            f"sizes is {sizes}, but must be a positive int, or lengths that add up to {length}, that of axis {axis}"
        )
    outs = (out, *[None] * (len(sizes) - 1))
    results = tuple(
        result_spec(resized(x.shape, axis, size), dtype, each, like=x) for size, each in zip(sizes, outs, strict=True)
    )
    return Outcome(results[0], Pieces(x, results, axis), None, results[1:])


def _on_cpu(prepare: Callable[[pieces.Copy, Pieces], Prepared]) -> Callable[[Pieces, int], Prepared]:
    return lambda problem, threads: prepare(functools.partial(prepare_copy, threads=threads), problem)


def _same_integers(call: Call) -> str | None:
    fits = call.dtype.kind in "iu" and all(each and each.dtype == call.dtype for each in (*call.specs, *call.results))
    return None if fits else "needs integers of one dtype"


def _prepare_concat_of_integers(problem: Pieces, threads: int) -> Prepared:
    return pieces.prepare_concat(functools.partial(tiling.prepare_copy, threads=threads), problem)


CONCAT = Op("concat", ("arrays",), _concat_rule, variadic=True)
CONCAT.add_tuned("simd", _on_cpu(pieces.prepare_concat), requires=(floating,))
CONCAT.add_tuned("integers", _prepare_concat_of_integers, requires=(_same_integers,))
add_cuda(CONCAT, "index.cuda.prepare_concat", requires=(floating,))
CONCAT.add_reference(reference.prepare_concat)

SPLIT = Op("split", ("x",), _split_rule, bundle=tuple)
SPLIT.add_tuned("simd", _on_cpu(pieces.prepare_split), requires=(floating,))
add_cuda(SPLIT, "index.cuda.prepare_split", requires=(floating,))
SPLIT.add_reference(reference.prepare_split)
