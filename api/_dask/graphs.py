"""Turns a call with Dask arrays into a graph of calls on blocks."""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.array.core import Array
from dask.array.utils import meta_from_array

from numkern._dask.halos import gathered, spans_of
from numkern._dask.tasks import NAMED, BlockCall, StackCall, WindowCall
from numkern.dispatch.arrays import is_masked
from numkern.dispatch.call import rehearsal
from numkern.dispatch.ops.norm import batch_and_channel
from numkern.dispatch.ops.pool import pooled_axes
from numkern.dispatch.ops.rules import Layout, layout_of
from numkern.dispatch.planning import outcome_of
from numkern.dispatch.registry import OPS, Op, Outcome
from numkern.fusion.composites.activations import COMPOSITE_ACTIVATIONS
from numkern.kernels.core.specs import Spec
from numkern.kernels.core.windows import Axis
from numkern.kernels.linalg.algorithms import ALGORITHMS
from numkern.kernels.pointwise.problem import ACTIVATIONS

Operand = tuple[Array, Sequence[int]]  # with a label for each axis


def lazy_result(op: Op, arrays: Sequence[Any], settings: Any, out: Any) -> Any:
    """The op's rule checks the whole call now, so a bad one fails here and not on a worker."""
    _check(op, arrays, out)
    specs = [None if array is None else Spec.dense(array.shape, array.dtype) for array in arrays]
    outcome = outcome_of(op, [*specs, None], settings)
    operands = [None if array is None else _chunked(array) for array in arrays]
    results = _GRAPHS[op.name](BlockCall.of(op, settings), outcome, *operands)
    return op.bundle(results) if op.bundle else results


def _check(op: Op, arrays: Sequence[Any], out: Any) -> None:
    if op.name not in _GRAPHS or NAMED[op.name] is not op:
        raise TypeError(
            f"{op.name} does not take Dask arrays; compute them first, or call it on each block with map_blocks. "
            "The ops that do are conv, pool, lrn, batch_norm, the pointwise ops, concat, linalg's and ndimage's"
        )
    if out is not None:
        raise TypeError(f"{op.name}: with Dask arrays the result is lazy, so out must be None; use result.store(out)")
    if rehearsal.get() is not None:
        raise TypeError("explain does not take Dask arrays; pass NumPy arrays with the shape of one block")
    names = [f"arrays[{i}]" for i in range(len(arrays))] if op.variadic else op.arrays
    for name, array in zip(names, arrays, strict=True):
        if isinstance(array, Array) and is_masked(meta_from_array(array)):
            raise TypeError(
                f"{op.name}: {name} has masked chunks, but its mask would be lost; use dask.array.ma.filled"
            )
        if isinstance(array, Array) and any(map(math.isnan, array.shape)):
            raise ValueError(f"{op.name}: {name} has chunks of unknown size; call {name}.compute_chunk_sizes() first")


def _chunked(array: Any) -> Array:
    """Without empty chunks, which have nothing for a window to slide over or for another array to broadcast from."""
    if not isinstance(array, Array):
        return da.from_array(array.copy(), chunks=-1, asarray=False)  # the caller may go on to change it
    if all(0 not in chunks or chunks == (0,) for chunks in array.chunks):
        return array
    if not array.size:
        return da.empty_like(array, chunks=-1)
    return _rechunked(array, {axis: tuple(filter(None, chunks)) for axis, chunks in enumerate(array.chunks)})


def _rechunked(x: Array, chunks: dict[int, tuple[int, ...] | int]) -> Array:
    """Between neighbours, and in one step. Left to choose, Dask may send the whole array through its workers' disks."""
    return x.rechunk(chunks, threshold=x.npartitions, method="tasks")


def _joined(x: Array, axes: Iterable[int | None]) -> Array:
    return _rechunked(x, {axis: -1 for axis in axes if axis is not None})


def _meta(like: Array, result: Spec) -> np.ndarray:
    """An empty array that tells Dask what the blocks will be, so that it does not try the task out."""
    return np.empty_like(meta_from_array(like), result.dtype, shape=(0,) * len(result.shape))


def _blockwise(task: Any, name: str, axes: Sequence[int], operands: Iterable[Operand], **details: Any) -> Array:
    """Dask lines up the chunks along the axes that have the same label."""
    pairs = (each for array, labels in operands for each in (array, tuple(labels)))
    return da.blockwise(task, tuple(axes), *pairs, token=f"numkern-{name}", **details)


def _pointwise(call: BlockCall, outcome: Outcome, *arrays: Array) -> Array:
    rank = len(outcome.result.shape)
    operands = [(array, range(rank - array.ndim, rank)) for array in arrays]
    return _blockwise(call, call.op, range(rank), operands, meta=_meta(arrays[0], outcome.result))


def _batch_norm(call: BlockCall, outcome: Outcome, x: Array, *statistics: Array) -> Array:
    operands = [(x, range(x.ndim)), *((each, outcome.problem.axes) for each in statistics)]
    return _blockwise(call, call.op, range(x.ndim), operands, meta=_meta(x, outcome.result))


def _lrn(call: BlockCall, outcome: Outcome, x: Array) -> Array:
    _, channel = batch_and_channel(outcome.result, call.settings.layout, needs_channel=True)
    return _pointwise(call, outcome, _joined(x, [channel]))


def _concat(call: BlockCall, outcome: Outcome, *arrays: Array) -> Array:
    return da.concatenate([array.astype(outcome.result.dtype) for array in arrays], call.settings.axis)


def _with_halos(x: Array, windows: Iterable[tuple[int, Axis, str]]) -> tuple[Array, list[Any], dict[int, Any]]:
    """A window has its place in x and its padding mode. Also gives the result's chunks, and the paddings."""
    chunks, paddings = list(x.chunks), {}
    for position, axis, mode in windows:
        spans = spans_of(axis, x.chunks[position], mode)
        x, chunks[position] = gathered(x, position, spans), tuple(span.outputs for span in spans)
        paddings[position] = {i: (span.before, span.after) for i, span in enumerate(spans) if span.before or span.after}
    return x, chunks, paddings


def _sliding(call: BlockCall, outcome: Outcome, layout: Layout, padding_mode: str, x: Array, *others: Any) -> Array:
    axes = zip(layout.spatial, outcome.problem.axes[-len(layout.spatial) :], strict=True)
    x, chunks, paddings = _with_halos(x, [(position, axis, padding_mode) for position, axis in axes])
    if call.op == "conv" and layout.channel is not None:
        chunks[layout.channel] = (outcome.result.shape[layout.channel],)
    task, meta = WindowCall(call, paddings), _meta(x, outcome.result)
    return da.map_blocks(task, x, *others, chunks=tuple(chunks), meta=meta)


def _conv(call: BlockCall, outcome: Outcome, x: Array, w: Array, b: Array | None) -> Array:
    layout = layout_of(x.shape, call.settings.geometry.layout)
    whole = [None if each is None else dask.delayed(each) for each in (w, b)]
    return _sliding(call, outcome, layout, outcome.problem.padding_mode, _joined(x, [layout.channel]), *whole)


def _pool(call: BlockCall, outcome: Outcome, x: Array) -> Array:
    return _sliding(call, outcome, pooled_axes(outcome.result, call.settings.window, call.settings.layout), "zeros", x)


def _filter(call: BlockCall, outcome: Outcome, x: Array, weights: Array | None) -> Array:
    windows = [
        (position, Axis(x.shape[position], x.shape[position], taps, 1, 1, before, after), mode)
        for stage in call.settings.stages
        for position, taps, before, after, mode in stage.sides
    ]
    x, chunks, paddings = _with_halos(x, windows)
    whole = None if weights is None else dask.delayed(weights)
    return da.map_blocks(WindowCall(call, paddings), x, whole, chunks=tuple(chunks), meta=_meta(x, outcome.result))


def _linalg(call: BlockCall, outcome: Outcome, *arrays: Array) -> Any:
    shape = outcome.problem.a.shape[:-2]
    stack, operands = range(len(shape)), list[Operand]()
    unshared = itertools.count(len(shape))
    for array in arrays:
        depth = max(array.ndim - 2, 0)
        own = range(depth, array.ndim)
        operands.append((_joined(array, own), [*stack[len(stack) - depth :], *(next(unshared) for _ in own)]))
    chunks, _ = da.unify_chunks(*(each for operand in operands for each in operand))
    operands += [(da.arange(size, chunks=(chunks[axis],)), [axis]) for axis, size in enumerate(shape)]
    bundles = _blockwise(StackCall(call), call.op, stack, operands, concatenate=True, dtype=object, meta=np.empty(0))

    def result(number: int, spec: Any) -> Array:
        own = {axis: size for axis, size in enumerate(spec.shape) if axis not in stack}
        pick, meta = operator.itemgetter(number), _meta(arrays[0], spec)
        return _blockwise(pick, f"{call.op}-{number}", [*stack, *own], [(bundles, stack)], new_axes=own, meta=meta)

    results = [result(*each) for each in enumerate(outcome.results)]
    return results if OPS[call.op].bundle else results[0]


_GRAPHS: dict[str, Callable[..., Any]] = {
    "conv": _conv,
    "pool": _pool,
    "filter": _filter,
    "rank_filter": _filter,
    "lrn": _lrn,
    "batch_norm": _batch_norm,
    "concat": _concat,
    **dict.fromkeys((*ACTIVATIONS, *COMPOSITE_ACTIVATIONS, "add", "relu_grad"), _pointwise),
    **dict.fromkeys(ALGORITHMS, _linalg),
}
