"""Convolution."""

import functools
from typing import NamedTuple

from numkern.dispatch.ops.epilogue import Activation, epilogue_of
from numkern.dispatch.ops.rules import Layout, check_choice, layout_of, promote, result_spec
from numkern.dispatch.ops.windows import Padding, PerAxis, sliding, three
from numkern.dispatch.registry import SPECIAL, Call, Op, Outcome
from numkern.kernels.cpu import conv_gemm, conv_winograd
from numkern.kernels.cpu.complex_parts import also_complex
from numkern.kernels.cpu.schedule import simplified
from numkern.kernels.problems import PADDING_MODES, Conv, Spec, working_dtype
from numkern.kernels.reference import conv as reference


class ConvSettings(NamedTuple):
    stride: PerAxis
    padding: Padding
    padding_mode: str
    dilation: PerAxis
    groups: int
    flip: bool
    layout: str | None
    activation: Activation
    alpha: complex
    beta: complex


def _filters(x: Spec, w: Spec, groups: int, layout: Layout) -> Spec:
    """w as (out, in / groups, *kernel)."""
    rank = len(layout.spatial)
    bare = layout.channel is None and len(w.shape) == rank
    if layout.channel is None and not bare:
        raise ValueError(f"w has shape {w.shape}, but layout {layout.letters!r} needs a bare {rank}-D kernel")
    if not bare and len(w.shape) != rank + 2:
        raise ValueError(
            f"w has shape {w.shape}, but layout {layout.letters!r} needs (out, in / groups) and {rank} kernel axes"
        )
    if 0 in w.shape[-rank:]:
        raise ValueError(f"w has shape {w.shape}, but each kernel axis needs at least one tap")
    filters = w.pick((None, None, *range(rank))) if bare else w
    channels = 1 if layout.channel is None else x.shape[layout.channel]
    if groups < 1 or channels % groups or filters.shape[0] % groups:
        raise ValueError(
            f"groups is {groups}, but must divide both x's {channels} channels and w's {filters.shape[0]} filters"
        )
    if filters.shape[1] * groups != channels:
        fit = (w.shape[0], channels // groups, *w.shape[2:])
        raise ValueError(
            f"x has {channels} channels (shape {x.shape}, layout {layout.letters}), but w of shape {w.shape} with "
            f"groups={groups} expects {w.shape[1] * groups}; w of shape {fit} would fit"
        )
    return filters


def _rule(x: Spec, w: Spec, b: Spec | None, out: Spec | None, settings: ConvSettings) -> Outcome:
    dtype = promote(x=x, w=w, b=b, allow_complex=True)
    layout, groups = layout_of(x, settings.layout), settings.groups
    w = _filters(x, w, groups, layout)
    if b is not None and b.shape != w.shape[:1] and (b.shape or layout.channel is not None):
        raise ValueError(f"b has shape {b.shape}, but must have one value for each filter: {w.shape[:1]}")
    sizes = [x.shape[axis] for axis in layout.spatial]
    axes = sliding(sizes, w.shape[2:], settings.stride, settings.dilation, settings.padding, what="w's kernel")
    check_choice("padding_mode", settings.padding_mode, PADDING_MODES)
    if settings.padding_mode != "zeros" and 0 in sizes:
        raise ValueError(f"padding_mode is {settings.padding_mode!r}, but x of shape {x.shape} has nothing to pad with")
    epilogue = epilogue_of(settings.activation, settings.alpha, settings.beta, dtype, out)
    y = result_spec(layout.resized(x.shape, [axis.outputs for axis in axes], w.shape[0]), dtype, out, like=x)

    images = (layout.batch, layout.channel, *layout.three_spatial)
    bias = b and b.pick((None, 0 if b.shape else None, None, None, None)).broadcast(y.pick(images).shape)
    problem = Conv(
        x.pick(images).grouped(1, groups),
        w.pick((0, 1, *[None] * (3 - len(axes)), *range(2, len(w.shape)))).grouped(0, groups),
        bias and bias.grouped(1, groups),
        y.pick(images).grouped(1, groups),
        three(axes),
        epilogue,
        settings.padding_mode,
        settings.flip,
    )
    return Outcome(y, problem, layout.letters)


def _three_by_three(call: Call) -> str | None:
    taps = tuple(axis.taps for axis in simplified(call.problem).axes[1:])
    return (
        None if taps == (3, 3) else f"needs a 3x3 kernel over the two innermost axes, got w of shape {call.shapes[1]}"
    )


def _unit_steps(call: Call) -> str | None:
    for name in ("stride", "dilation"):
        if any(getattr(axis, name) != 1 for axis in call.problem.axes):
            return f"needs {name} 1, got {call.attrs[name]}"
    return None


def _real(call: Call) -> str | None:
    return f"needs real values, got {call.dtype}" if call.dtype.kind == "c" else None


def _channels_fit(call: Call) -> str | None:
    channels, taps = simplified(call.problem).w.shape[-4:-2]
    most = conv_winograd.MOST_CHANNELS // taps
    return None if 1 <= channels <= most else f"needs 1 to {most} channels in a group, got {channels}"


def _single_precision(call: Call) -> str | None:
    exact = working_dtype(call.dtype).itemsize > 4
    return "float64 keeps the plain sum, which is exact on whole numbers" if exact else None


def _saves_work(call: Call) -> str | None:
    conv = simplified(call.problem)
    if conv_winograd.estimated_cycles(conv) < conv_gemm.estimated_cycles(conv):
        return None
    return "too few channels or pixels to pay for its transforms"


CONV = Op("conv", ("x", "w", "b"), _rule)
CONV.add_tuned(
    "winograd",
    conv_winograd.prepare,
    priority=SPECIAL,
    requires=(_three_by_three, _unit_steps, _real, _channels_fit),
    pays_off=(_single_precision, _saves_work),
)
CONV.add_tuned("gemm", functools.partial(also_complex, conv_gemm.prepare))
CONV.add_reference(reference.prepare)
