"""Pooling over windows and over whole images."""

from typing import NamedTuple

import numpy as np

from numkern.dispatch.ops.epilogue import epilogue_of
from numkern.dispatch.ops.gpu import add_cuda
from numkern.dispatch.ops.rules import Layout, check_choice, floating, layout_of, promote, result_spec
from numkern.dispatch.ops.windows import Padding, PerAxis, check_taps, per_axis, sliding, three
from numkern.dispatch.registry import Call, Op, Outcome
from numkern.kernels.core.specs import Spec
from numkern.kernels.core.windows import POOL_MODES
from numkern.kernels.mapreduce.cpu import reduce
from numkern.kernels.mapreduce.problem import Reduce
from numkern.kernels.mapreduce.reference import prepare_reduce
from numkern.kernels.pool import reference
from numkern.kernels.pool.cpu import forward as pooling
from numkern.kernels.pool.cpu import gradient, wide_gradient
from numkern.kernels.pool.problem import Pool, PoolGrad


class PoolSettings(NamedTuple):
    window: PerAxis
    mode: str
    stride: PerAxis | None
    padding: Padding
    dilation: PerAxis
    ceil_mode: bool
    count_include_pad: bool
    ties: str
    layout: str | None


class PoolGradSettings(NamedTuple):
    pool: PoolSettings
    beta: float


class GlobalPoolSettings(NamedTuple):
    mode: str
    layout: str | None


def _pooled_dtype(x: Spec, mode: str) -> np.dtype:
    check_choice("mode", mode, POOL_MODES)
    promoted = promote(x=x)
    return x.dtype.newbyteorder("=") if mode in ("max", "min") else promoted


def pooled_axes(x: Spec, window: PerAxis, layout: str | None) -> Layout:
    rank = len(x.shape)
    if layout is not None or (isinstance(window, int) and rank in (4, 5)):
        return layout_of(x.shape, layout)
    if isinstance(window, int):
        raise ValueError(f"window is {window}, which is ambiguous for x of shape {x.shape}; pass a tuple or a layout")
    if not 1 <= len(window) <= rank:
        raise ValueError(f"window is {window}, but must have 1 to {rank} entries for x of shape {x.shape}")
    return Layout("", None, None, tuple(range(rank - len(window), rank)))


def _check_not_empty(x: Spec, layout: Layout) -> None:
    if 0 in x.pick(layout.spatial).shape:
        raise ValueError(f"x has shape {x.shape}, but each pooled axis needs at least one element")


def _pooled_last(x: Spec, layout: Layout) -> list[int | None]:
    return [*(axis for axis in range(len(x.shape)) if axis not in layout.spatial), *layout.three_spatial]


def _pool_rule(x: Spec, out: Spec | None, settings: PoolSettings) -> Outcome:
    dtype = _pooled_dtype(x, settings.mode)
    layout = pooled_axes(x, settings.window, settings.layout)
    check_choice("ties", settings.ties, ("first", "all"))
    _check_not_empty(x, layout)
    window = per_axis("window", settings.window, len(layout.spatial))
    stride = window if settings.stride is None else settings.stride
    sizes = x.pick(layout.spatial).shape
    axes = sliding(sizes, window, stride, settings.dilation, settings.padding, what="window", ceil=settings.ceil_mode)
    if any(max(axis.before, axis.after) >= axis.reach for axis in axes):
        spans = tuple(axis.reach for axis in axes)
        raise ValueError(f"padding is {settings.padding}, but must be less than the window, which spans {spans}")
    # With ceil_mode a window may be far larger than the padded input. Its taps out there change nothing.
    axes = tuple(a._replace(taps=min(a.taps, -(-(a.before + a.size + a.after) // a.dilation))) for a in axes)
    check_taps(axes, "window")
    y = result_spec(layout.resized(x.shape, [axis.outputs for axis in axes]), dtype, out, like=x)
    order = _pooled_last(x, layout)
    problem = Pool(x.pick(order), y.pick(order), three(axes), settings.mode, settings.count_include_pad)
    return Outcome(y, problem, layout.letters or None)


def _pool_grad_rule(dy: Spec, x: Spec, out: Spec | None, settings: PoolGradSettings) -> Outcome:
    dtype, forward = promote(dy=dy, x=x), _pool_rule(x, None, settings.pool)
    if dy.shape != forward.result.shape:
        raise ValueError(
            f"dy has shape {dy.shape}, but must have the shape of the pooled result, {forward.result.shape}"
        )
    epilogue_of(None, 1, settings.beta, dtype, out)
    dx = result_spec(x.shape, dtype, out, like=x)
    order = _pooled_last(x, pooled_axes(x, settings.pool.window, settings.pool.layout))
    pool = forward.problem._replace(y=dy.pick(order))
    return Outcome(dx, PoolGrad(pool, dx.pick(order), settings.pool.ties == "all", settings.beta), forward.layout)


def _global_pool_rule(x: Spec, out: Spec | None, settings: GlobalPoolSettings) -> Outcome:
    dtype, layout = _pooled_dtype(x, settings.mode), layout_of(x.shape, settings.layout)
    _check_not_empty(x, layout)
    kept = [axis for axis in (layout.batch, layout.channel) if axis is not None]
    y = result_spec(x.pick(kept).shape, dtype, out)
    letters = "".join(layout.letters[axis] for axis in kept)
    return Outcome(y, Reduce(x.pick([*kept, *layout.spatial]), y, settings.mode), letters)


def _three_axes(call: Call) -> str | None:
    axes = len(getattr(call.problem, "pool", call.problem).axes)
    return None if axes == 3 else f"pools up to 3 axes, got {axes}"


def _exact_in_floats(call: Call) -> str | None:
    """A dilated window may hold nothing but padding, and no integer stands for its infinity."""
    fits = call.dtype.itemsize <= 4 and all(axis.dilation == 1 for axis in call.problem.axes)
    return None if call.dtype.kind == "f" or fits else "takes integers of up to 32 bits, and those without dilation"


def _window_fits(call: Call) -> str | None:
    if wide_gradient.takes(call.problem):
        return None
    pixels, most = gradient.pixels_in_task(call.problem), gradient.MOST_PIXELS
    return (
        None if pixels <= most else f"holds at most {most} elements of a plane at once, but these windows need {pixels}"
    )


POOL = Op("pool", ("x",), _pool_rule)
POOL.add_tuned("simd", pooling.prepare, requires=(_exact_in_floats, _three_axes))
add_cuda(POOL, "pool.cuda.prepare", requires=(floating, _three_axes))
POOL.add_reference(reference.prepare)

POOL_GRAD = Op("pool_grad", ("dy", "x"), _pool_grad_rule, accumulates=True)
POOL_GRAD.add_tuned("simd", gradient.prepare, requires=(_three_axes, _window_fits))
add_cuda(POOL_GRAD, "pool.cuda.prepare_grad", requires=(_three_axes,))
POOL_GRAD.add_reference(reference.prepare_grad)

GLOBAL_POOL = Op("global_pool", ("x",), _global_pool_rule)
GLOBAL_POOL.add_tuned("simd", reduce.prepare, requires=(floating,))
add_cuda(GLOBAL_POOL, "mapreduce.cuda.reduce.prepare", requires=(floating,))
GLOBAL_POOL.add_reference(prepare_reduce)
