"""Batch norm and softmax."""

import functools
from typing import NamedTuple

from numkern.dispatch.ops.rules import check_choice, layout_of, promote, result_spec
from numkern.dispatch.registry import Op, Outcome
from numkern.kernels.cpu import batch_norm, softmax
from numkern.kernels.problems import BatchNorm, Softmax, Spec
from numkern.kernels.reference import pointwise as reference


class BatchNormSettings(NamedTuple):
    eps: float
    mode: str
    layout: str | None


class SoftmaxSettings(NamedTuple):
    axis: int


def _statistics_axes(x: Spec, settings: BatchNormSettings) -> list[int]:
    check_choice("mode", settings.mode, ("spatial", "per-activation"))
    batch: int | None
    channel: int | None
    if settings.layout is not None:
        _, batch, channel, _ = layout_of(x, settings.layout, needs_spatial=False)
    elif len(x.shape) >= 2:
        batch, channel = 0, 1
    else:
        raise ValueError(f"x has shape {x.shape}, but without a layout it needs a batch and a channel axis")
    if settings.mode == "per-activation":
        return [axis for axis in range(len(x.shape)) if axis != batch]
    if channel is None:
        raise ValueError(f"layout is {settings.layout!r}, but mode 'spatial' needs one with a C")
    return [channel]


def _batch_norm_rule(
    x: Spec, scale: Spec, shift: Spec, mean: Spec, var: Spec, out: Spec | None, settings: BatchNormSettings
) -> Outcome:
    statistics = {"scale": scale, "shift": shift, "mean": mean, "var": var}
    promoted = promote(x=x, scale=scale, shift=shift, mean=mean, var=var)
    axes = _statistics_axes(x, settings)
    for name, statistic in statistics.items():
        if statistic.shape != x.pick(axes).shape:
            fit = f"mode {settings.mode!r} needs {x.pick(axes).shape} for x of shape {x.shape}"
            raise ValueError(f"{name} has shape {statistic.shape}, but {fit}")
    if not settings.eps >= 0:
        raise ValueError(f"eps is {settings.eps}, but must be 0 or more")
    y = result_spec(x.shape, promote(x=x) if x.dtype.kind == "f" else promoted, out, like=x)
    shape = tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))
    return Outcome(y, BatchNorm(x, y, shape, settings.eps), settings.layout)


def _softmax_rule(log: bool, x: Spec, out: None, settings: SoftmaxSettings) -> Outcome:
    rank = max(len(x.shape), 1)
    if not -rank <= settings.axis < rank:
        raise ValueError(f"axis is {settings.axis}, but must be from {-rank} to {rank - 1} for x of shape {x.shape}")
    y, axis = result_spec(x.shape, promote(x=x), out, like=x), settings.axis % rank
    order = [*(other for other in range(rank) if other != axis), axis if x.shape else None]
    return Outcome(y, Softmax(x.pick(order), y.pick(order), log))


BATCH_NORM = Op("batch_norm", ("x", "scale", "shift", "mean", "var"), _batch_norm_rule, elementwise=True)
BATCH_NORM.add_tuned("simd", batch_norm.prepare)
BATCH_NORM.add_reference(reference.prepare_batch_norm)

SOFTMAX = Op("softmax", ("x",), functools.partial(_softmax_rule, False))
LOG_SOFTMAX = Op("log_softmax", ("x",), functools.partial(_softmax_rule, True))
for _op in (SOFTMAX, LOG_SOFTMAX):
    _op.add_tuned("simd", softmax.prepare)
    _op.add_reference(reference.prepare_softmax)
