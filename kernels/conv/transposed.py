"""The transposed convolution, which is also the input gradient, on any kernel of the forward one.

Results that are a stride apart meet the same taps, so each such *phase* is a convolution at stride 1 with a part of the
flipped filter. No zeros are inserted, and none are multiplied.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from numkern.kernels.conv.problem import Conv, Transposed
from numkern.kernels.core.padding import add_rows, fold_axis, source_indices
from numkern.kernels.core.sizes import length, part_of, range_of
from numkern.kernels.core.specs import Prepared, Spec, optional_view, quietly, read_only, working_dtype, xp_of
from numkern.kernels.core.windows import Axis
from numkern.kernels.pointwise.epilogue import finish
from numkern.kernels.pointwise.problem import Epilogue, Pointwise

_MANY_PHASES = 8


class Kernels(NamedTuple):
    """Those of one device that the transpose is made of."""

    forward: Callable[[Conv], Prepared]
    pointwise: Callable[[Pointwise], Prepared]
    joins: bool = False  # whether `forward` gains from having many phases as more groups or filters


class Phase(NamedTuple):
    conv: Conv
    results: tuple[Any, ...]  # its index in y
    taps: tuple[Any, ...]  # its index in w


def _axis_phases(axis: Axis, flip: bool) -> Iterator[tuple[Axis, slice, slice]]:
    common = math.gcd(axis.stride, axis.dilation)
    tap_step, dilation = axis.stride // common, axis.dilation // common
    for tap in range(min(axis.taps, tap_step)):
        shift, first = divmod(tap * axis.dilation - axis.before, axis.stride)
        results, taps = length(range_of(first, axis.size, axis.stride)), len(range(tap, axis.taps, tap_step))
        if results:
            stored = axis.taps - 1 - tap - (taps - 1) * tap_step if flip else tap
            phase = Axis(
                axis.outputs, results, taps, 1, dilation if taps > 1 else 1, before=shift + (taps - 1) * dilation
            )
            yield phase, slice(first, None, axis.stride), slice(stored, None, tap_step)


def _sliced(array: Spec, index: tuple[slice, ...]) -> Spec:
    shape = tuple(length(part_of(size, part)) for size, part in zip(array.shape[-3:], index, strict=True))
    strides = tuple(stride * part.step for stride, part in zip(array.strides[-3:], index, strict=True))
    return Spec(array.shape[:-3] + shape, array.strides[:-3] + strides, array.dtype)


def _runs(axis: Axis, flip: bool, joins: bool) -> list[tuple[Axis, slice, slice, int]]:
    """The phases, each with a count: that many have its shape, and start at consecutive results and taps."""
    phases = list(_axis_phases(axis, flip))
    if not joins or axis.dilation > 1:
        return [(*phase, 1) for phase in phases]
    return [(*(run := list(group))[0], len(run)) for _, group in itertools.groupby(phases, lambda phase: phase[0])]


def _joined(conv: Conv, problem: Transposed, counts: tuple[int, ...]) -> Conv:
    """With a group axis for each run of phases. The innermost run serves as the filters if those are fewer."""

    def spread(array: Spec, steps: Sequence[int]) -> Spec:
        wider = Spec(counts + array.shape, (*steps, *array.strides), array.dtype)
        if counts[-1] <= conv.y.shape[-4]:
            return wider
        order, filters = list(range(len(wider.shape))), -5 if array is conv.w else -4
        order[2], order[filters] = order[filters], order[2]
        return wider.pick(order)

    y = spread(conv.y, problem.y.strides[-3:])
    w = spread(conv.w, [-step if problem.flip else step for step in problem.w.strides[-3:]])
    x = conv.x.broadcast(y.shape[:-5] + conv.x.shape[-5:])
    return conv._replace(x=x, w=w, y=y, bias=conv.bias and spread(conv.bias, (0, 0, 0)))


def _with_free_strides(problem: Transposed) -> Transposed:
    """Along an axis with a single window any stride will do, and with a long one each phase has one tap."""
    axes = (a._replace(stride=max(a.stride, a.taps)) if a.outputs == a.dilation == 1 else a for a in problem.axes)
    return problem._replace(axes=tuple(axes))


@functools.lru_cache(16)  # each kernel's preconditions ask
def phases_of(problem: Transposed, joins: bool) -> list[Phase]:
    """Those that some tap reaches, as if the padding were zeros."""
    axes, phases = (_with_free_strides(problem) if joins else problem).axes, []
    joins = joins and math.prod(min(axis.stride, axis.taps) for axis in axes) > _MANY_PHASES
    for parts in itertools.product(*(_runs(axis, problem.flip, joins) for axis in (axes if joins else problem.axes))):
        own, results, taps, counts = zip(*parts, strict=True)
        bias, y = problem.bias and _sliced(problem.bias, results), _sliced(problem.y, results)
        conv = Conv(problem.x, _sliced(problem.w, taps), bias, y, own, problem.epilogue)
        conv = conv._replace(flip=not problem.flip, frozen=problem.frozen)
        phases.append(Phase(_joined(conv, problem, counts) if max(counts) > 1 else conv, (..., *results), (..., *taps)))
    return phases


def prepare(using: Kernels, problem: Transposed) -> Prepared:
    padded = any(axis.before or axis.overhang for axis in problem.axes)
    if not padded or problem.padding_mode == "zeros":
        return _in_phases(using, problem)
    return (_with_borders if problem.y.dtype.itemsize > 2 else _in_float32)(using, problem)


def _needs_background(problem: Transposed, phases: list[Phase]) -> bool:
    """Whether parts of y need the epilogue although no tap reaches them."""
    epilogue = problem.epilogue
    stays = epilogue.beta == 1 and not epilogue.activation and not problem.bias
    return not stays and sum(phase.conv.y.size for phase in phases) < problem.y.size


def _unreached(problem: Transposed) -> list[tuple[slice, ...]]:
    """Parts of y that cover those."""
    if problem.epilogue.beta == 0:  # one dense pass, which the phases then overwrite
        return [(slice(0, None, 1),) * 3]
    parts = ([slice(first, None, axis.stride) for first in range(min(axis.stride, axis.size))] for axis in problem.axes)
    reached = [[results for _, results, _ in _axis_phases(axis, problem.flip)] for axis in problem.axes]
    return [part for part in itertools.product(*parts) if not all(map(list.__contains__, reached, part))]


def _in_three_passes(using: Kernels, problem: Transposed) -> Prepared:
    """The bias and beta, then the products, then the activation. It takes any number of unreached phases at once."""
    y, epilogue, zero = problem.y, problem.epilogue, Spec.dense((), problem.y.dtype.newbyteorder("="))
    start = using.pointwise(Pointwise(zero.broadcast(y.shape), problem.bias, y, Epilogue(beta=epilogue.beta)))
    products = _in_phases(using, problem._replace(bias=None, epilogue=Epilogue(epilogue.alpha, 1)))
    activate = epilogue.activation and using.pointwise(Pointwise(y, None, y, epilogue._replace(alpha=1, beta=0)))

    def run(result: np.ndarray, x: np.ndarray, w: np.ndarray, bias: np.ndarray | None = None) -> None:
        start.run(result, read_only(xp_of(result).zeros((), zero.dtype)), bias)
        products.run(result, x, w)
        if activate:
            activate.run(result, result)

    return Prepared(run, products.nbytes)


def _in_phases(using: Kernels, problem: Transposed) -> Prepared:
    phases, epilogue = phases_of(problem, using.joins), problem.epilogue
    has_background, are_many = (
        _needs_background(problem, phases),
        math.prod(a.stride for a in problem.axes) > _MANY_PHASES,
    )
    if has_background and are_many and epilogue.beta != 0 and not epilogue.gains:
        return _in_three_passes(using, problem)
    kernels = [using.forward(phase.conv) for phase in phases]
    if len(phases) == 1 and phases[0].conv.y == problem.y and phases[0].conv.w == problem.w:
        return kernels[0]
    zero = Spec.dense((), problem.y.dtype.newbyteorder("="))
    backgrounds: list[tuple[Any, Prepared]] = []
    for part in _unreached(problem) if has_background else ():
        y, bias = _sliced(problem.y, part), problem.bias and _sliced(problem.bias, part)
        background = Pointwise(zero.broadcast(y.shape), bias, y, problem.epilogue)
        backgrounds.append(((..., *part), using.pointwise(background)))

    def run(y: np.ndarray, x: np.ndarray, w: np.ndarray, bias: np.ndarray | None = None) -> None:
        y, w = problem.y.view(y), problem.w.view(w)
        for results, background in backgrounds:
            background.run(y[results], read_only(xp_of(y).zeros((), zero.dtype)), bias)
        for phase, kernel in zip(phases, kernels, strict=True):
            part, taps = y[phase.results], w[phase.taps]
            if len(phase.conv.y.shape) > len(part.shape):  # joined phases reach further, which bounds checks must know
                part, taps = phase.conv.y.view(part), phase.conv.w.view(taps)
            kernel.run(part, x, taps, bias)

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
        for first, border in ((-axis.before, axis.before), (axis.size, axis.overhang)):
            if border:
                slab_axes = (*axes[:i], axis._replace(size=border, before=axis.before + first), *whole)
                slab = Spec.dense(
                    y.shape[:-3] + tuple(each.size for each in slab_axes), working_dtype(y.dtype), y.memory_order()
                )
                part = problem._replace(bias=None, y=slab, axes=slab_axes, epilogue=Epilogue(epilogue.alpha))
                targets = source_indices(axis, mode, np.arange(first, first + border))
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
