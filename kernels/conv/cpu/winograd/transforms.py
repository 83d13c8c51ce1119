"""Winograd's transforms on vectors of channels. Each is a small program, compiled when a plan first needs it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from numkern.kernels.compiler.simd import Floats, inline, lanes, load, pass_on, splat, store
from numkern.kernels.compiler.simd.linear import Factors, linear_map
from numkern.kernels.compiler.simd.threads import call_address, peek
from numkern.kernels.conv.cpu.winograd.tiling import ONE_AXIS, TWO_AXES, Tiling
from numkern.kernels.conv.cpu.winograd.toom_cook import F2_3, F4_4, PLAIN, Scheme, factored, transposed
from numkern.kernels.runtime.cpu.routines import Routine

KINDS: dict[str, Callable[[Scheme], Factors]] = {
    "input": lambda scheme: factored(scheme.input, scaled=True),
    "filter": lambda scheme: factored(scheme.filter),
    "output": lambda scheme: transposed(factored(scheme.output_grad)),
    "output_grad": lambda scheme: factored(scheme.output_grad),
    "filter_grad": lambda scheme: transposed(factored(scheme.filter)),
}


class Steps(NamedTuple):
    """The distances, in elements, between the vectors of a row of tiles."""

    down: int
    across: int
    tile: int
    channel: int = 1
    start: int = 0


class Transform(NamedTuple):
    cell: int  # 0 if there is nothing to do
    source: Steps
    target: Steps


def _routine(kind: str, down: Scheme, across: Scheme) -> Routine:
    on_tile = linear_map(lambda: (KINDS[kind](down), KINDS[kind](across)))
    checks = kind == "output"

    def transform(plan: Transform, source: Floats, target: Floats, tiles: int, channels: int, check: Floats) -> None:
        a, b, total = plan.source, plan.target, splat(0.0, source)
        a_down, a_across, b_down, b_across = a.down, a.across, b.down, b.across
        for tile in range(tiles):
            x, y = source + (a.start + tile * a.tile), target + tile * b.tile
            for _ in range(0, channels, lanes(x)):
                total += 0.0 * on_tile(x, a_down, a_across, y, b_down, b_across)
                x, y = x + lanes(x) * a.channel, y + lanes(x) * b.channel
        if checks:
            store(check, load(check) + total)

    transform.__name__ = f"{kind}_{down.outputs}x{across.outputs}_{down.taps}x{across.taps}"
    return Routine(transform, rare=True)


_PAIRS = [(PLAIN, each) for each in (F2_3, F4_4, *ONE_AXIS.values())] + [(s, s) for s in (F4_4, *TWO_AXES.values())]
_ROUTINES = {(kind, *pair): _routine(kind, *pair) for kind in KINDS for pair in _PAIRS}


def plan_transform(kind: str, down: Tiling, across: Tiling, source: Steps, target: Steps, dtype: np.dtype) -> Transform:
    if across.side == 1:
        return plan_line(kind, down, source._replace(across=source.down), target._replace(across=target.down), dtype)
    return Transform(_ROUTINES[kind, down.scheme, across.scheme].cell(dtype), source, target)


def plan_line(kind: str, across: Tiling, source: Steps, target: Steps, dtype: np.dtype) -> Transform:
    """Along one axis."""
    return Transform(_ROUTINES[kind, PLAIN, across.scheme].cell(dtype) if across.side > 1 else 0, source, target)


@inline
def transform_and_check(
    plan: Transform, source: Floats, target: Floats, tiles: int, channels: int, check: Floats
) -> None:
    """An output transform leaves a NaN in the vector `check` if a result is not finite."""
    pass_on(call_address(peek(plan.cell), plan, source, target, tiles, channels, check))


@inline
def transform(plan: Transform, source: Floats, target: Floats, tiles: int, channels: int) -> None:
    transform_and_check(plan, source, target, tiles, channels, target)
