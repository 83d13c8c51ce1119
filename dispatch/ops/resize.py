"""The rule and the tuned kernel of `resize`. `fusion/composites/` has its body."""

import math
from dataclasses import replace
from typing import NamedTuple

from numkern.dispatch.ops.rules import check_choice, has_elements, layout_of, promote, result_spec
from numkern.dispatch.ops.windows import PerAxis, per_axis
from numkern.dispatch.registry import Op, Outcome
from numkern.kernels.core.specs import Spec
from numkern.kernels.resize import cpu, reference
from numkern.kernels.resize.problem import Resize, Stretch


class ResizeSettings(NamedTuple):
    size: PerAxis | None
    scale: float | tuple[float, ...] | None
    mode: str
    align_corners: bool
    layout: str | None


class ResampleSettings(NamedTuple):
    stretches: tuple[Stretch, ...]
    mode: str = ""
    align_corners: bool = False
    transposed: bool = False


def _stretches(shape: tuple[int, ...], settings: ResizeSettings) -> tuple[Stretch, ...]:
    axes, (size, scale) = layout_of(shape, settings.layout).spatial, settings[:2]
    before = [shape[axis] for axis in axes]
    if (size is None) == (scale is None):
        raise ValueError("give either size or scale")
    if 0 in before:
        raise ValueError(f"x has shape {shape}, but needs at least one pixel")
    if scale is None:
        assert size is not None
        after = per_axis("size", size, len(axes))
        return tuple(Stretch(axis, a, b, a / b) for axis, a, b in zip(axes, before, after, strict=True))
    factors = scale if isinstance(scale, tuple) else (scale,) * len(axes)
    if len(factors) != len(axes):
        raise ValueError(f"scale is {scale}, but x has {len(axes)} spatial axes")
    if not all(1 <= a * factor < math.inf for a, factor in zip(before, factors, strict=True)):
        raise ValueError(f"scale is {scale}, but must be finite, and leave at least one of the {tuple(before)} pixels")
    return tuple(Stretch(axis, a, int(a * f), 1 / f) for axis, a, f in zip(axes, before, factors, strict=True))


def _rule(x: Spec, out: Spec | None, settings: ResizeSettings) -> Outcome:
    stretches, mode = _stretches(x.shape, settings), settings.mode
    check_choice("mode", mode, ("nearest", "linear", "cubic"))
    if settings.align_corners and mode == "nearest":
        raise ValueError("align_corners is True, but that needs the mode 'linear' or 'cubic'")
    return replace(
        _resample_rule(x, out, ResampleSettings(stretches, mode, settings.align_corners)), layout=settings.layout
    )


def _resample_rule(x: Spec, out: Spec | None, settings: ResampleSettings) -> Outcome:
    sizes = {each.axis: each.before if settings.transposed else each.after for each in settings.stretches}
    y = result_spec(tuple(sizes.get(axis, size) for axis, size in enumerate(x.shape)), promote(x=x), out, like=x)
    return Outcome(y, Resize(x, y, *settings))


def _picking_rule(x: Spec, out: Spec | None, settings: ResizeSettings) -> Outcome:
    outcome = _rule(x, None, settings)
    y = result_spec(outcome.result.shape, x.dtype.newbyteorder("="), out, like=x)
    return replace(outcome, result=y, problem=outcome.problem._replace(y=y))


PICK_NEAREST = Op("resize", ("x",), _picking_rule, public=False)  # for integers that the others would round
PICK_NEAREST.add_reference(reference.prepare_nearest)

RESIZE = Op("resize", ("x",), _rule)
RESAMPLE = Op("resample", ("x",), _resample_rule, public=False)  # along any axes, and for the gradient
for _op in (RESIZE, RESAMPLE):
    _op.add_tuned("simd", cpu.prepare, requires=(has_elements,))
