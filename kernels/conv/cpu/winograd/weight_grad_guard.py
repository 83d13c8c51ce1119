"""Finds the weight gradients on which Winograd has lost its accuracy.

A gradient's rounding error follows the *sums* of its channel and filter, which cancel as they are transformed back.
The sums are compared with the gradients for the whole array, and more loosely for each channel and each filter, since
one in large units would hide the others.
"""

import math
from typing import NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.matrix import fill
from numkern.kernels.compiler.simd import (
    Floats,
    any_lane,
    epsilon,
    inline,
    lane_max,
    lane_sum,
    lanes,
    load,
    maximum,
    routine,
    splat,
    store,
    where,
)
from numkern.kernels.conv.cpu.winograd.guard import most_cancelling, peak_of
from numkern.kernels.conv.cpu.winograd.tiling import Tilings
from numkern.kernels.runtime.cpu.scratch import Layout, Region, floats_at

_LOOSENESS = 8  # a channel that is seldom active has few terms, and cancels further by chance
_NOISE = 4  # epsilons of the sums: a gradient that is no larger may really be 0
_HARMLESS = 16  # epsilons of the largest gradient: setting this much to 0 keeps the bound on the error
_NOISE_BY_CHANCE = 1e-4  # of the gradients. Random data has 2e-5

REPORT = 2  # the numbers that a task reports. An infinite sum stands for any failure
_LARGEST_SUM, _LARGEST_GRADIENT = range(REPORT)


class GradientGuard(NamedTuple):
    most_cancelling: float
    taps: int
    pitch: int  # the filters in a row of the gradients, and in one of `sums`
    sums: Region  # the largest for each channel and filter, which the kernel notes
    filter_sums: Region  # the largest so far for each filter
    filter_gradients: Region


def plan_gradient_guard(tilings: Tilings, channels: int, taps: int, filters: int, layout: Layout) -> GradientGuard:
    rooms = map(layout.floats, (channels * filters, filters, filters))
    return GradientGuard(most_cancelling(tilings, of_weight_grad=True), taps, filters, *rooms)


@inline
def start_report(guard: GradientGuard, report: Floats, scratch: Floats) -> None:
    fill(report, REPORT, 0.0)
    fill(floats_at(scratch, guard.filter_sums), guard.pitch, 0.0)
    fill(floats_at(scratch, guard.filter_gradients), guard.pitch, 0.0)


@routine
def check_channels(
    guard: GradientGuard, dw: Floats, channels: int, filters: int, report: Floats, scratch: Floats
) -> None:
    """`dw` is (channels, taps, filters). Its noise becomes 0."""
    filter_sums, filter_gradients = floats_at(scratch, guard.filter_sums), floats_at(scratch, guard.filter_gradients)
    for c in range(channels):
        sums, gradients = floats_at(scratch, guard.sums) + c * guard.pitch, dw + c * guard.taps * guard.pitch
        before = after = splat(0.0, dw)
        for f in range(0, filters, lanes(dw)):
            largest = peak_of(splat(0.0, dw), gradients + f, guard.taps, guard.pitch)
            before, after = maximum(load(sums + f), before), maximum(largest, after)
            store(filter_sums + f, maximum(load(sums + f), load(filter_sums + f)))
            store(filter_gradients + f, maximum(largest, load(filter_gradients + f)))
        largest_sum, largest_gradient = lane_max(before), lane_max(after)
        is_safe = largest_sum <= _LOOSENESS * guard.most_cancelling * largest_gradient < math.inf
        report[_LARGEST_SUM] = max(report[_LARGEST_SUM], largest_sum) if is_safe else math.inf
        report[_LARGEST_GRADIENT] = max(report[_LARGEST_GRADIENT], largest_gradient)
    _clear_noise(guard, dw, channels, filters, report, floats_at(scratch, guard.sums))


@inline
def _count_noise(guard: GradientGuard, dw: Floats, channels: int, filters: int, sums: Floats, harmless: float) -> float:
    """Sets the noise to 0 as far as it is `harmless`, and returns how much is left."""
    left = splat(0.0, dw)
    for c in range(channels):
        for f in range(0, filters, lanes(dw)):
            noise = _NOISE * epsilon(left) * load(sums + (c * guard.pitch + f))
            for tap in range(c * guard.taps, (c + 1) * guard.taps):
                place = dw + (tap * guard.pitch + f)
                size = abs(load(place))
                left += where((size < noise) & (size > harmless), splat(1.0, dw), 0.0)
                if harmless > 0:
                    store(place, where((size < noise) & (size <= harmless), 0.0, load(place)))
    return lane_sum(left)


@inline
def _clear_noise(guard: GradientGuard, dw: Floats, channels: int, filters: int, report: Floats, sums: Floats) -> None:
    """After a relu, many a weight meets only zeros. Optimisers such as Adam would blow its noise up to a full step."""
    if _count_noise(guard, dw, channels, filters, sums, 0.0) > 3 + _NOISE_BY_CHANCE * channels * guard.taps * filters:
        harmless = _HARMLESS * lane_max(epsilon(load(dw))) * report[_LARGEST_GRADIENT]
        if _count_noise(guard, dw, channels, filters, sums, harmless) > 0:
            report[_LARGEST_SUM] = math.inf


@inline
def check_filters(guard: GradientGuard, filters: int, report: Floats, scratch: Floats) -> None:
    sums, gradients = floats_at(scratch, guard.filter_sums), floats_at(scratch, guard.filter_gradients)
    for f in range(0, filters, lanes(sums)):
        if any_lane(load(sums + f) > _LOOSENESS * guard.most_cancelling * load(gradients + f)):
            report[_LARGEST_SUM] = math.inf


def is_accurate(guard: GradientGuard, reports: np.ndarray) -> bool:
    largest_sum, largest_gradient = reports.max(0).tolist()
    return largest_sum <= guard.most_cancelling * largest_gradient < math.inf
