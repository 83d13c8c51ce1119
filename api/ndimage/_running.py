"""Takes a filter's stages to the dispatcher: into any `output`, and for complex numbers a part at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numkern import _arguments as check
from numkern.dispatch.arrays import is_dask_array
from numkern.dispatch.ops.filters import FILTER, FILTER_SUM, RANK_FILTER, FilterSettings, FilterSumSettings
from numkern.dispatch.registry import Op
from numkern.fusion.composites import filters  # noqa: F401  (it gives the op its other kernels)
from numkern.fusion.tracing.tracer import Tracer
from numkern.kernels.core.specs import quietly
from numkern.kernels.filters.folding import folded, is_too_long, may_be_too_long
from numkern.kernels.filters.precision import are_long_integers, ends_of, widened
from numkern.kernels.filters.problem import CONSTANT, Side, Stage, shape_after
from numkern.ndimage._arguments import Array, check_dtype, known, real_cval, warn
from numkern.ndimage._long_means import long_mean
from numkern.ndimage._recipes import allows_any_kernel, dispatched

_DOUBLE = np.dtype(np.float64)
_STORING = Stage("mean", (Side(0, 1, 0, 0, "replicate"),))  # it only gives a mean the result's dtype


class Target(NamedTuple):
    dtype: np.dtype
    array: Array | None = None

    def holding(self, values: Array) -> Array:
        """A result with those values, which are not needed any more."""
        if self.array is None:
            return values.astype(self.dtype, copy=False)
        self.array[...] = values
        return self.array


def target_of(output: Any, x: Array, *, is_complex: bool = False) -> Target:
    is_complex, array = is_complex or x.dtype.kind == "c", None
    if output is None:
        return Target(np.result_type(x.dtype.newbyteorder("="), *[np.complex64] * is_complex))
    if isinstance(output, type | np.dtype | str):
        dtype = np.dtype(output)
        if is_complex and dtype.kind in "biuf" and not isinstance(output, str):
            warn("promoting specified output dtype to complex")
            dtype = np.promote_types(dtype, np.complex64)
    else:
        if is_dask_array(x) or is_dask_array(output):
            raise TypeError("with Dask arrays the result is lazy, so output must be a dtype; use result.store(output)")
        if isinstance(output, np.ndarray) and not output.flags.writeable:
            raise ValueError("output is read-only, but must be writable")
        check.arrays(("input",), (x,), array := output)
        if array.shape != x.shape:
            raise RuntimeError(f"output has shape {array.shape}, but must have the input's, {x.shape}")
        dtype = array.dtype
    check_dtype("output", dtype)
    if is_complex != (dtype.kind == "c"):
        raise RuntimeError(f"output must have {'complex' if is_complex else 'a real'} dtype here, but has {dtype}")
    return Target(dtype.newbyteorder("="), array)


def op_for(stages: Sequence[Stage]) -> Op:
    return RANK_FILTER if stages[0].kind == "rank" else FILTER


def _padding(cval: float, stages: Sequence[Stage], x: np.dtype, y: np.dtype) -> float:
    """The number that stands for `cval`. Where it is only compared, a dtype's end can stand for all beyond it."""
    stage = stages[0]
    if not any(side.mode == CONSTANT for each in stages for side in each.sides):
        return 0.0
    if y.kind == "f":
        return float(cval)
    heights = stage.values() if stage.kind in ("max", "min") else np.zeros(0)
    spoils = stage.is_sum or (heights.size and (cval > 0) == (stage.kind == "max"))
    if math.isnan(cval) or (math.isinf(cval) and spoils):
        raise ValueError(f"cval is {cval}, which a result of {y} cannot hold; pass a floating output")
    if stage.is_sum or not (are_long_integers(x) or (math.isinf(cval) and not heights.size)):
        return float(cval)
    least, count = ends_of(y if x.kind == "f" or np.can_cast(x, y) else x)
    if least <= cval < least + count:
        return int(cval)
    room = int(abs(heights).max(initial=0))  # so that adding a height does not wrap it
    return least + room if cval < least else least + count - 1 - room


def _with_long_means(x: Array, stages: Sequence[Stage], cval: float, target: Target) -> Array:
    """One axis at a time. What lies between has the result's dtype, as in SciPy."""

    def mean(values: Array, side: Side) -> Array:
        return filtered(values, [Stage("mean", (side,))], cval, Target(_DOUBLE))

    between = Target(widened(target.dtype))
    for stage in stages:
        to = target if stage is stages[-1] else between
        if is_too_long(stage, x.shape):
            x = filtered(long_mean(x, stage.sides[0], cval, mean), [_STORING], cval, to)
        else:
            x = filtered(x, [stage], cval, to)
    return x


def filtered(x: Array, stages: Sequence[Stage], cval: complex, target: Target, weights: Array = None) -> Array:
    if x.dtype.kind == "c":
        cval = check.number("cval", known("cval", cval))
        return joined(x, stages, target, lambda part, to: filtered(part(x), stages, part(cval), to, weights))
    if not stages and isinstance(x, Tracer):  # its copy would not be in C order
        return target.holding(x.flatten().reshape(x.shape))
    if not stages:
        return target.holding(x.copy() if target.array is None else x)
    op, cval = op_for(stages), _padding(real_cval(cval), stages, x.dtype, target.dtype)
    if stages[0].kind == "mean" and any(is_too_long(stage, x.shape) for stage in stages):
        return _with_long_means(x, stages, cval, target)
    settings = FilterSettings(tuple(folded(stage, x.shape) for stage in stages), cval, target.dtype)
    arrays = check.arrays(op.arrays, (x, weights), target.array, optional=1)
    return dispatched(op, arrays, settings, target.array, stages)


def summed_at_once(x: Array, terms: Sequence[Sequence[Stage]], cval: complex, target: Target) -> Array | None:
    """Returns the sum of these filters of x, if one call of the CPU's kernels can give it."""
    stages = [stage for term in terms for stage in term]
    is_plain = type(x) is np.ndarray and x.size and target.array is None and allows_any_kernel()
    is_real = x.dtype.kind != "c" and target.dtype.kind in "iuf" and target.dtype != np.float16
    if not (is_plain and is_real and len(terms) > 1 and all(terms)) or any(map(may_be_too_long, stages)):
        return None
    paddings = (_padding(real_cval(cval), term, x.dtype, target.dtype) for term in terms)
    settings = tuple(
        FilterSettings(tuple(term), each, target.dtype) for term, each in zip(terms, paddings, strict=True)
    )
    return dispatched(FILTER_SUM, (x,), FilterSumSettings(settings), None, stages)


def real(value: Any) -> Any:
    return value.real


def imag(value: Any) -> Any:
    return value.imag


def _complex(first: Array, second: Array) -> Array:
    """A sum would spread an infinity in the imaginary part to the real one."""
    both = np.empty_like(first, np.promote_types(first.dtype, np.complex64))
    both.real[...], both.imag[...] = first, second
    return both


def _traced_complex(first: Array, second: Array) -> Array:
    """Multiplying an infinity by 1j would give NaN in the real part."""
    rises, falls, unknown = (complex(0, each) for each in (math.inf, -math.inf, math.nan))
    special = np.where(second > 0, rises, np.where(second < 0, falls, unknown))
    imaginary = np.where(np.isfinite(second), second, 0) * 1j
    return first + np.where(np.isfinite(second), imaginary, special.astype(imaginary.dtype))


@quietly
def joined(
    x: Array, stages: Sequence[Stage], target: Target, compute: Callable[[Callable[[Any], Any], Target], Array]
) -> Array:
    """`compute` takes `real` or `imag`, and a target for that part of the result."""
    half = np.finfo(target.dtype).dtype
    if isinstance(x, np.ndarray) and not np.may_share_memory(x, x[:0] if target.array is None else target.array):
        y = np.empty(shape_after(stages, x.shape), target.dtype) if target.array is None else target.array
        for part in (real, imag):
            compute(part, Target(half, part(y)))
        return y
    first, second = (compute(part, Target(half)) for part in (real, imag))
    if isinstance(first, Tracer):
        return target.holding(_traced_complex(first, second))
    return (
        first.map_blocks(_complex, second, dtype=target.dtype)
        if is_dask_array(first)
        else target.holding(_complex(first, second))
    )
