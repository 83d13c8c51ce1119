"""The transposed convolution, which is also the input gradient, on any kernel of the forward one.

Results that are a stride apart meet the same taps, so each such *phase* is a convolution at stride 1 with a part of the
flipped filter. No zeros are inserted, and none are multiplied.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from numkern.kernels.conv.problem import Conv, Transposed
from numkern.kernels.core.padding import add_rows, fold_axis, source_indices
from numkern.kernels.core.specs import Prepared, Spec, optional_view, quietly, read_only, working_dtype, xp_of
from numkern.kernels.core.windows import Axis
from numkern.kernels.pointwise.epilogue import finish
from numkern.kernels.pointwise.problem import Epilogue, Pointwise


class Kernels(NamedTuple):
    """Those of one device that the transpose is made of."""

    forward: Callable[[Conv], Prepared]
    pointwise: Callable[[Pointwise], Prepared]


class Phase(NamedTuple):
    conv: Conv
    results: tuple[Any, ...]  # its index in y
    taps: tuple[Any, ...]  # its index in w


def _axis_phases(axis: Axis, flip: bool) -> Iterator[tuple[Axis, slice, slice]]:
    common = math.gcd(axis.stride, axis.dilation)
    tap_step, dilation = axis.stride // common, axis.dilation // common
    for tap in range(min(axis.taps, tap_step)):
        shift, first = divmod(tap * axis.dilation - axis.before, axis.stride)
        results, taps = len(range(first, axis.size, axis.stride)), len(range(tap, axis.taps, tap_step))
        if results:
            stored = axis.taps - 1 - tap - (taps - 1) * tap_step if flip else tap
            phase = Axis(
                axis.outputs, results, taps, 1, dilation if taps > 1 else 1, before=shift + (taps - 1) * dilation
            )
            yield phase, slice(first, None, axis.stride), slice(stored, None, tap_step)


def _sliced(array: Spec, index: tuple[slice, ...]) -> Spec:
    shape = tuple(len(range(size)[part]) for size, part in zip(array.shape[-3:], index, strict=True))
    strides = tuple(stride * part.step for stride, part in zip(array.strides[-3:], index, strict=True))
    return Spec(array.shape[:-3] + shape, array.strides[:-3] + strides, array.dtype)


def phases_of(problem: Transposed) -> list[Phase]:
    """Those that some tap reaches, as if the padding were zeros."""
    phases = []
    for parts in itertools.product(*(_axis_phases(axis, problem.flip) for axis in problem.axes)):
        axes, results, taps = zip(*parts, strict=True)
        bias, y = problem.bias and _sliced(problem.bias, results), _sliced(problem.y, results)
        conv = Conv(problem.x, _sliced(problem.w, taps), bias, y, axes, problem.epilogue)
        conv = conv._replace(flip=not problem.flip, frozen=problem.frozen)
        phases.append(Phase(conv, (..., *results), (..., *taps)))
    return phases


def prepare(using: Kernels, problem: Transposed) -> Prepared:
    padded = any(axis.before or axis.overhang for axis in problem.axes)
    if not padded or problem.padding_mode == "zeros":
        return _in_phases(using, problem)
    return (_with_borders if problem.y.dtype.itemsize > 2 else _in_float32)(using, problem)


def _unreached(problem: Transposed, phases: list[Phase]) -> list[tuple[slice, ...]]:
    """The parts of y that need the epilogue although no tap reaches them."""
    epilogue = problem.epilogue
    stays = epilogue.beta == 1 and not epilogue.activation and not problem.bias
    if stays or sum(phase.conv.y.size for phase in phases) == problem.y.size:
        return []
    if epilogue.beta == 0:  # one dense pass, which the phases then overwrite
        return [(slice(0, None, 1),) * 3]
    parts = ([slice(first, None, axis.stride) for first in range(min(axis.stride, axis.size))] for axis in problem.axes)
    reached = [phase.results[1:] for phase in phases]
    return [part for part in itertools.product(*parts) if part not in reached]


def _in_phases(using: Kernels, problem: Transposed) -> Prepared:
    phases = phases_of(problem)
    kernels = [using.forward(phase.conv) for phase in phases]
    if all(axis.stride == 1 for axis in problem.axes):  # one phase, with every result and every tap
        return kernels[0]
    zero = Spec.dense((), problem.y.dtype.newbyteorder("="))
    backgrounds: list[tuple[Any, Prepared]] = []
    for part in _unreached(problem, phases):
        y, bias = _sliced(problem.y, part), problem.bias and _sliced(problem.bias, part)
        background = Pointwise(zero.broadcast(y.shape), bias, y, problem.epilogue)
        backgrounds.append(((..., *part), using.pointwise(background)))

    def run(y: np.ndarray, x: np.ndarray, w: np.ndarray, bias: np.ndarray | None = None) -> None:
        y, w = problem.y.view(y), problem.w.view(w)
        for results, background in backgrounds:
            background.run(y[results], read_only(xp_of(y).zeros((), zero.dtype)), bias)
        for phase, kernel in zip(phases, kernels, strict=True):
            kernel.run(y[phase.results], x, w[phase.taps], bias)

    return Prepared(run, sum(kernel.nbytes for kernel in kernels))


def _with_borders(using: Kernels, problem: Transposed) -> Prepared:
    """What falls on the padding belongs to the inputs that it repeats. It is computed a slab at a time and added."""
    axes, y, mode, epilogue = problem.axes, problem.y, problem.padding_mode, problem.epilogue
    inside = _in_phases(using, problem._replace(epilogue=Epilogue(epilogue.alpha, epilogue.beta)))
    activate = (
        using.pointwise(Pointwise(y, None, y, epilogue._replace(alpha=1, beta=0))) if epilogue.activation else None
    )
    slabs = []
    for i, axis in enumerate(axes):
        whole = [other._replace(size=other.before + other.size + other.overhang, before=0) for other in axes[i + 1 :]]
        for first, length in ((-axis.before, axis.before), (axis.size, axis.overhang)):
            if length:
                slab_axes = (*axes[:i], axis._replace(size=length, before=axis.before + first), *whole)
                slab = Spec.dense(
                    y.shape[:-3] + tuple(each.size for each in slab_axes), working_dtype(y.dtype), y.memory_order()
                )
                part = problem._replace(bias=None, y=slab, axes=slab_axes, epilogue=Epilogue(epilogue.alpha))
                targets = source_indices(axis, mode, np.arange(first, first + length))
                slabs.append((_in_phases(using, part), slab, i, targets))

    @np.errstate(all="ignore")
    def run(result: np.ndarray, x: np.ndarray, w: np.ndarray, bias: np.ndarray | None = None) -> None:
        inside.run(result, x, w, bias)
        for kernel, spec, i, targets in slabs:
            values = spec.empty(result)
            kernel.run(values, x, w)
            for later in range(i + 1, 3):
                values = fold_axis(values, later - 3, axes[later], mode)
            add_rows(np.moveaxis(y.view(result), i - 3, 0), targets, np.moveaxis(values, i - 3, 0))
        if activate is not None:
            activate.run(result, result)

    return Prepared(run, inside.nbytes + sum(kernel.nbytes for kernel, *_ in slabs))


def _in_float32(using: Kernels, problem: Transposed) -> Prepared:
    """For a float16 result with borders, which must not be rounded before they have been added."""
    y = problem.y
    wide = Spec.dense(y.shape, working_dtype(y.dtype), y.memory_order())
    summing = _with_borders(using, problem._replace(bias=None, y=wide, epilogue=Epilogue()))

    @quietly
    def run(result: np.ndarray, x: np.ndarray, w: np.ndarray, bias: np.ndarray | None = None) -> None:
        summing.run(sums := wide.empty(result), x, w)
        finish(sums, problem.epilogue, optional_view(problem.bias, bias), y.view(result))

    return Prepared(run, summing.nbytes)
