"""Divides a convolution among threads: a task is one box of outputs of one group, for a share of the filters."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.boxes import Blocks, cut_into
from numkern.kernels.blocks.cpu.walk import Walk, ceil_div, round_up, walk_of
from numkern.kernels.compiler.simd import TILE_VECTORS, VECTOR_BYTES, inline
from numkern.kernels.conv.problem import Conv
from numkern.kernels.core.loops import Loop, loops_over
from numkern.kernels.core.sizes import Size, chosen, example, is_less, larger, smaller
from numkern.kernels.core.specs import Spec
from numkern.kernels.core.windows import Axis

X, W, BIAS, Y = range(4)  # the arrays of `Schedule.groups`
_FEWEST_PIXELS = 48  # fewer, and fetching the weights takes longer than using them
_PATCH_BYTES = 320 << 10  # with a piece of the weights and the sums, it stays in the second-level cache
_LARGEST_PATCH_BYTES = 2 << 20
_MOST_TRIES = 6
_EXPECTED_FILTERS = 64
_TASKS_PER_THREAD = 8  # enough that a thread which is held up leaves the others little to wait for


class Schedule(NamedTuple):
    groups: Walk
    blocks: Blocks
    boxes: int
    filters: int  # in a group
    width: int  # the filters in a panel
    panels: int
    shares: int

    @property
    def tasks(self) -> int:
        return self.groups.steps * self.boxes * self.shares

    def rounds(self, threads: int) -> float:
        """The time it takes, counted in one panel of one unit of a box."""
        share = self.panels / self.shares
        return (ceil_div(self.tasks, threads) - 1) * share * self._mean_box + math.ceil(share) * math.prod(
            self.blocks.shape
        )

    @property
    def _mean_box(self) -> float:
        return math.prod(ceil_div(cut.size, cut.unit) for cut in self.blocks) / self.boxes


class Task(NamedTuple):
    group: int
    box: int
    first_panel: int
    end_panel: int


@functools.lru_cache(64)  # each kernel's preconditions ask
def simplified(conv: Conv) -> Conv:
    """The same problem with W as x's innermost spatial axis, and as few axes as windows of one pixel allow."""
    arrays, groups = [conv.x, conv.bias, conv.y], range(len(conv.x.shape) - 5)
    if all(axis.taps == axis.stride == 1 and axis.before == 0 and axis.outputs == axis.size for axis in conv.axes):
        n, *spatial = loops_over(arrays, [len(groups) + axis for axis in (0, 2, 3, 4)], at_least=4)

        def joined(array: Spec, which: int) -> Spec:
            loops = [n, Loop(array.shape[-4], (array.strides[-4],) * 3), *spatial]
            shape, strides = zip(*((loop.size, loop.strides[which]) for loop in loops), strict=True)
            return Spec(array.shape[:-5] + shape, array.strides[:-5] + strides, array.dtype)

        axes = tuple(Axis(loop.size, loop.size) for loop in spatial)
        return conv._replace(
            x=joined(conv.x, 0), bias=conv.bias and joined(conv.bias, 1), y=joined(conv.y, 2), axes=axes
        )
    spatial_order = sorted((-3, -2, -1), key=lambda i: (conv.axes[i] != Axis(), -abs(conv.x.strides[i])))
    order = [*groups, -5, -4, *spatial_order]
    return conv._replace(
        x=conv.x.pick(order),
        w=conv.w.pick(order),
        bias=conv.bias and conv.bias.pick(order),
        y=conv.y.pick(order),
        axes=tuple(conv.axes[i] for i in spatial_order),
    )


def weight_order(w: Spec) -> list[int]:
    """The order in which one filter's (channel, d, h, w) lie in memory."""
    return w.pick(range(-4, 0)).memory_order()


def box_sizes(conv: Conv) -> tuple[int, ...]:
    """The output's axes that boxes cut up."""
    return (conv.y.shape[-5], *conv.y.shape[-3:])


def fitting_pixels(conv: Conv, pixels: int, patch_bytes: Callable[[tuple[int, ...]], int]) -> int:
    """The most outputs in a box, up to `pixels`, for which its patch stays in the cache.

    If one window alone does not, a box may have a quarter more.
    """
    least = 1.25 * patch_bytes((1, 1, 1, 1))
    tried: list[tuple[int, int]] = []
    while pixels > 1:
        needed = patch_bytes(cut_into(box_sizes(conv), pixels).shape)
        is_too_large = is_less(larger(_PATCH_BYTES if pixels > _FEWEST_PIXELS else _LARGEST_PATCH_BYTES, least), needed)
        # With sizes it goes on until a patch fits with room to spare, so that other sizes seldom need more tries.
        has_room = type(is_too_large) is not Size or 3 * example(needed) <= 2 * _PATCH_BYTES or len(tried) > _MOST_TRIES
        if has_room and not is_too_large:
            break
        tried.append((is_too_large, pixels))
        pixels = pixels * 3 // 4
    for is_too_large, more in reversed(tried):
        pixels = chosen(is_too_large, pixels, more)
    return pixels


def group_walk(conv: Conv) -> Walk:
    return walk_of(loops_over([conv.x, conv.w, conv.bias, conv.y], range(len(conv.y.shape) - 5)))


def panel_width(filters: int, dtype: np.dtype) -> int:
    lanes = VECTOR_BYTES // dtype.itemsize
    return min(round_up(filters, lanes), TILE_VECTORS * lanes)


def _schedule_of(groups: Walk, filters: int, blocks: Blocks, width: int, threads: int, band: int) -> Schedule:
    panels, boxes = ceil_div(filters, width), blocks.total
    wanted = chosen(is_less(1, threads), ceil_div(_TASKS_PER_THREAD * threads, groups.steps * boxes), 1)
    most = larger(panels // band, smaller(panels, ceil_div(threads, groups.steps * boxes)))
    return Schedule(groups, blocks, boxes, filters, width, panels, smaller(most, wanted))


def quickest(
    conv: Conv,
    most: int,
    units: tuple[int, ...],
    width: int,
    threads: int,
    box_overhead: float,
    depth: int = 1,
    band: int = 1,
) -> Schedule:
    """The schedule with boxes of up to `most` units that the threads share most evenly.

    `box_overhead` is what each panel of each box costs beyond its arithmetic, in units. A task has at least `band`
    panels if that leaves one for each thread.
    """
    sizes, groups, filters = box_sizes(conv), group_walk(conv), conv.y.shape[-4]
    most = math.prod(cut_into(sizes, most, units, depth).shape)
    best, least = None, math.inf
    for blocks in dict.fromkeys(cut_into(sizes, ceil_div(most * n, 8), units, depth) for n in range(8, 3, -1)):
        schedule = _schedule_of(groups, filters, blocks, width, threads, band)
        time = schedule.rounds(threads) + box_overhead * groups.steps * schedule.boxes * schedule.panels / threads
        best = schedule if best is None else chosen(is_less(time, least), schedule, best)
        least = smaller(time, least)
    assert best is not None
    return best


@inline
def task_at(schedule: Schedule, index: int) -> Task:
    share, box = index % schedule.shares, index // schedule.shares
    first, end = share * schedule.panels // schedule.shares, (share + 1) * schedule.panels // schedule.shares
    return Task(box // schedule.boxes, box % schedule.boxes, first, end)


@inline
def task_after(schedule: Schedule, index: int) -> Task:
    """The task that the same thread will most likely run next. After the last one, the first."""
    return task_at(schedule, (index + 1) % (schedule.groups.steps * schedule.boxes * schedule.shares))


@inline
def filters_in(schedule: Schedule, panel: int) -> int:
    return min(schedule.width, schedule.filters - panel * schedule.width)


@inline
def flag_index(schedule: Schedule, task: Task, panel: int) -> int:
    return (task.group * schedule.boxes + task.box) * schedule.panels + panel


@inline
def filters_to_expect(schedule: Schedule, task: Task, panel: int) -> int:
    """How many filters' outputs to queue for prefetching at this panel. Narrow panels go in runs."""
    run = ceil_div(_EXPECTED_FILTERS, schedule.width)
    if (panel - task.first_panel) % run:
        return 0
    return min(min(panel + run, task.end_panel) * schedule.width, schedule.filters) - panel * schedule.width
