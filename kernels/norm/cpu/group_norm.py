"""Group norm and instance norm, forward and backward. A task takes some whole groups of one sample.

It sums each channel about a centre of its own, combines a group's channels in float64, and then writes
`(x - centre) * slope + level`, to which the gradient adds `dy * gain`.
"""

import math
from typing import NamedTuple

from numkern.kernels.blocks.cpu.matrix import fill
from numkern.kernels.blocks.cpu.walk import ceil_div, round_up
from numkern.kernels.compiler.simd import Floats, Vector, any_lane, inline, lanes, load, routine, splat, store, where
from numkern.kernels.norm.cpu.lines import moments_of, near, summing
from numkern.kernels.runtime.cpu.job import Kernel
from numkern.kernels.runtime.cpu.tasks import Tasks

ROWS = 12  # of the scratch, each with a value for each of a task's channels
_PIXELS = 16  # that are summed in registers


class Plan(NamedTuple):
    channels: int
    pixels: int
    members: int  # of a group
    task_channels: int
    planar: bool  # otherwise the channels come last
    eps: float


class Channels(NamedTuple):
    size: int
    centre: Floats
    off: Floats  # the mean of x - centre
    var: Floats
    change: Floats  # the mean of dy
    product: Floats  # and that of dy * (x - centre)
    slope: Floats
    level: Floats
    gain: Floats
    spare: Floats  # the other rows


@inline
def _channels_in(scratch: Floats, count: int) -> Channels:
    s, n = scratch, round_up(count, lanes(scratch))
    return Channels(count, s, s + n, s + 2 * n, s + 3 * n, s + 4 * n, s + 5 * n, s + 6 * n, s + 7 * n, s + 8 * n)


@inline
def _changes(operands: tuple[Floats, Floats, Vector], i: int, count: int) -> tuple[Vector, Vector]:
    return load(operands[0] + i, count), near(operands[1] + i, count, operands[2])


_change_sums = summing(_changes)


@inline
def _measure_planes(plan: Plan, own: Channels, x: Floats, dy: Floats, backward: bool) -> None:
    for c in range(own.size):
        values = x + c * plan.pixels
        own.centre[c], own.off[c], own.var[c] = moments_of(values, plan.pixels, True)
        if backward:
            total, product = _change_sums((dy + c * plan.pixels, values, splat(own.centre[c], x)), plan.pixels, x)
            own.change[c], own.product[c] = total / plan.pixels, product / plan.pixels


@inline
def _add(total: Floats, lost: Floats, term: Vector) -> None:
    """Kahan's sum."""
    term, old = term + load(lost), load(total)
    new = old + term
    store(total, new)
    store(lost, term - (new - old))


@inline
def _sum_pixels(plan: Plan, own: Channels, x: Floats, dy: Floats, backward: bool) -> None:
    width, share = round_up(own.size, lanes(x)), 1 / plan.pixels
    fill(own.off, (ROWS - 1) * width, 0.0)
    for first in range(0, plan.pixels, _PIXELS):
        for c in range(0, own.size, lanes(x)):
            centre, left = load(own.centre + c), own.size - c
            total = squares = changes = products = splat(0.0, x)
            for pixel in range(first, min(first + _PIXELS, plan.pixels)):
                values = load(x + (pixel * plan.channels + c), left) - centre
                total, squares = total + values, squares + values * values
                if backward:
                    change = load(dy + (pixel * plan.channels + c), left)
                    changes, products = changes + change, products + change * values
            _add(own.off + c, own.spare + c, total)
            _add(own.var + c, own.spare + (width + c), squares)
            if backward:
                _add(own.change + c, own.spare + (2 * width + c), changes)
                _add(own.product + c, own.spare + (3 * width + c), products)
    for i in range(0, 4 * width, lanes(x)):
        store(own.off + i, load(own.off + i) * share)


@inline
def _measure_pixels(plan: Plan, own: Channels, x: Floats, dy: Floats, backward: bool) -> None:
    """The centres are the means of a sample of pixels. If one proves to be far off, all is summed again."""
    samples = min(plan.pixels, _PIXELS)
    for c in range(0, own.size, lanes(x)):
        first, total = load(x + c, own.size - c), splat(0.0, x)
        for i in range(1, samples):
            total += load(x + (i * (plan.pixels - 1) // (samples - 1) * plan.channels + c), own.size - c) - first
        store(own.centre + c, first + total * (1 / samples))
    for attempt in range(2):
        _sum_pixels(plan, own, x, dy, backward)
        is_far = False
        for c in range(0, own.size, lanes(x)):
            off = load(own.off + c)
            var = load(own.var + c) - off * off
            store(own.var + c, where(var < 0.0, 0.0, var))
            is_far |= any_lane(off * off > 6.0 * var)
        if attempt or not is_far:
            break
        for c in range(0, own.size, lanes(x)):
            store(own.centre + c, load(own.centre + c) + load(own.off + c))


@routine
def _combine(own: Channels, first: int, members: int, eps: float) -> float:
    """Makes a group's `off` the distance from each centre to the group's mean. Returns 1 / sqrt(var + eps)."""
    base, mean, var = float(own.centre[first]), 0.0, 0.0
    for c in range(first, first + members):
        mean += (float(own.centre[c]) - base + own.off[c]) / members
    for c in range(first, first + members):
        off = mean - (float(own.centre[c]) - base)
        var += (own.var[c] + (own.off[c] - off) * (own.off[c] - off)) / members
        own.off[c] = off
    return 1 / math.sqrt(var + eps)


@inline
def _write(plan: Plan, own: Channels, y: Floats, x: Floats, dy: Floats, backward: bool) -> None:
    if plan.planar:
        for c in range(own.size):
            centre, slope, level = splat(own.centre[c], x), splat(own.slope[c], x), splat(own.level[c], x)
            gain, end = splat(own.gain[c] if backward else 0.0, x), (c + 1) * plan.pixels
            for i in range(c * plan.pixels, end, lanes(x)):
                result = (load(x + i, end - i) - centre) * slope + level
                store(y + i, result + load(dy + i, end - i) * gain if backward else result, end - i)
    else:
        count = own.size
        for first in range(0, plan.pixels * plan.channels, plan.channels):
            for c in range(0, count, lanes(x)):
                i, left = first + c, count - c
                result = (load(x + i, left) - load(own.centre + c)) * load(own.slope + c) + load(own.level + c)
                store(y + i, result + load(dy + i, left) * load(own.gain + c) if backward else result, left)


@inline
def _measured(
    plan: Plan, task: int, scratch: Floats, x: Floats, dy: Floats, backward: bool
) -> tuple[Channels, int, int, int]:
    """Also the task's sample, its first channel, and where its values start."""
    parts = ceil_div(plan.channels, plan.task_channels)
    sample, first = task // parts, task % parts * plan.task_channels
    own = _channels_in(scratch, min(plan.task_channels, plan.channels - first))
    start = sample * plan.channels * plan.pixels + first * (plan.pixels if plan.planar else 1)
    if plan.planar:
        _measure_planes(plan, own, x + start, dy + start, backward)
    else:
        _measure_pixels(plan, own, x + start, dy + start, backward)
    return own, sample, first, start


@Kernel
def forward(tasks: Tasks, scratch: Floats, plan: Plan, y: Floats, x: Floats, scale: Floats, shift: Floats) -> None:
    for task in tasks:
        own, _, first, start = _measured(plan, task, scratch, x, x, False)
        for group in range(0, own.size, plan.members):
            inverse = _combine(own, group, plan.members, plan.eps)
            for c in range(group, group + plan.members):
                own.slope[c] = scale[first + c] * inverse
                own.level[c] = shift[first + c] - own.off[c] * own.slope[c]
        _write(plan, own, y + start, x + start, x, False)


@Kernel
def backward(
    tasks: Tasks,
    scratch: Floats,
    plan: Plan,
    dx: Floats,
    dscale: Floats,
    dshift: Floats,
    dy: Floats,
    x: Floats,
    scale: Floats,
) -> None:
    """dscale and dshift get a row of partial sums from each sample."""
    for task in tasks:
        own, sample, first, start = _measured(plan, task, scratch, x, dy, True)
        row = sample * plan.channels + first
        for group in range(0, own.size, plan.members):
            inverse, mean, slope = _combine(own, group, plan.members, plan.eps), 0.0, 0.0
            for c in range(group, group + plan.members):
                product = (own.product[c] - float(own.off[c]) * own.change[c]) * inverse
                dscale[row + c], dshift[row + c] = product * plan.pixels, float(own.change[c]) * plan.pixels
                mean += float(own.change[c]) * scale[first + c] / plan.members
                slope += product * scale[first + c] / plan.members
            for c in range(group, group + plan.members):
                own.gain[c], own.slope[c] = scale[first + c] * inverse, -slope * inverse * inverse
                own.level[c] = -mean * inverse - own.off[c] * own.slope[c]
        _write(plan, own, dx + start, x + start, dy + start, True)
