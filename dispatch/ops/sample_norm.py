"""The rules and tuned kernels of the norms that take each sample alone. `fusion/composites/` has their bodies."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numkern.dispatch.ops.norm import batch_and_channel
from numkern.dispatch.ops.rules import axis_of, check_eps, has_elements, promote, result_spec
from numkern.dispatch.registry import Call, Op, Outcome
from numkern.kernels.core.specs import Prepared, Spec, working_dtype
from numkern.kernels.norm.cpu import sample_norm
from numkern.kernels.norm.problem import SampleNorm, Sets


class AxisSettings(NamedTuple):
    axis: int | tuple[int, ...]
    eps: float


class GroupSettings(NamedTuple):
    groups: int | None  # None for one to each channel
    eps: float
    layout: str | None


def _over_axes(x: Spec, settings: AxisSettings, centred: bool = True) -> Sets:
    given = settings.axis if isinstance(settings.axis, tuple) else (settings.axis,)
    axes = tuple(sorted({axis_of(axis, x.shape, "x") for axis in given}))
    if not axes or len(axes) < len(given):
        raise ValueError(f"axis is {settings.axis}, but must name at least one axis, and each only once")
    return Sets(axes, settings.eps, centred)


def _over_groups(x: Spec, settings: GroupSettings) -> Sets:
    batch, channel = batch_and_channel(x, settings.layout, needs_channel=True)
    assert channel is not None
    groups, channels = settings.groups, x.shape[channel]
    if groups is None and len(x.shape) < 2 + (batch is not None):
        raise ValueError(f"x has shape {x.shape}, but needs an axis of pixels to normalise over")
    if groups is not None and (groups < 1 or channels % groups):
        raise ValueError(f"groups is {groups}, but must divide the {channels} channels of x, of shape {x.shape}")
    return Sets((channel,), settings.eps, True, groups or max(channels, 1), batch)


def _rule(
    sets_of: Callable[[Spec, Any], Sets],
    x: Spec,
    scale: Spec | None,
    shift: Spec | None,
    out: Spec | None,
    settings: Any,
) -> Outcome:
    promoted, sets = promote(x=x, scale=scale, shift=shift), sets_of(x, settings)
    check_eps(sets.eps)
    for name, given in (("scale", scale), ("shift", shift)):
        if given and given.shape != (shape := x.pick(sets.along).shape):
            raise ValueError(f"{name} has shape {given.shape}, but must have {shape} for x of shape {x.shape}")
    y = result_spec(x.shape, promote(x=x) if x.dtype.kind == "f" else promoted, out, like=x)
    return Outcome(y, SampleNorm(sets, x, y, scale, shift), getattr(settings, "layout", None))


def _rms_rule(x: Spec, scale: Spec | None, out: Spec | None, settings: AxisSettings) -> Outcome:
    return _rule(functools.partial(_over_axes, centred=False), x, scale, None, out, settings)


def _prepare_rms(problem: SampleNorm, threads: int) -> Prepared:
    run, nbytes = sample_norm.prepare(problem, threads)
    return Prepared(lambda y, x, scale: run(y, x, scale, None), nbytes)


def _grad_rule(dy: Spec, x: Spec, scale: Spec | None, out: Spec | None, sets: Sets) -> Outcome:
    dx = result_spec(x.shape, promote(dy=dy), out, like=x)
    weights = Spec.dense(x.pick(sets.along).shape, working_dtype(dx.dtype))
    return Outcome(dx, SampleNorm(sets, x, dx, scale, None, dy), None, (weights, weights))


def _small_sets(call: Call) -> str | None:
    """The composite needs no copies. That of the gradient would need larger ones."""
    fits = has_elements(call) or call.problem.dy or sample_norm.fits_a_slab(call.problem)
    return None if fits else "would need large temporary arrays for a single set of values"


_ARRAYS = ("x", "scale", "shift")
LAYER_NORM = Op("layer_norm", _ARRAYS, functools.partial(_rule, _over_axes))
RMS_NORM = Op("rms_norm", _ARRAYS[:2], _rms_rule)
GROUP_NORM, INSTANCE_NORM = (
    Op(name, _ARRAYS, functools.partial(_rule, _over_groups)) for name in ("group_norm", "instance_norm")
)
NORM_GRAD = Op("norm_grad", ("dy", "x", "scale"), _grad_rule, bundle=tuple, rigid_from=1, public=False)
for _op in (LAYER_NORM, RMS_NORM, GROUP_NORM, INSTANCE_NORM, NORM_GRAD):
    _op.add_tuned(
        "simd", _prepare_rms if _op is RMS_NORM else sample_norm.prepare, requires=(has_elements, _small_sets)
    )
