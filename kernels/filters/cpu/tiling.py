"""Chooses the axes of a filter's tiles, and their size."""

import math
from typing import NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.walk import ceil_div, even_part, round_up
from numkern.kernels.compiler.simd.wide import WIDE_BYTES
from numkern.kernels.core.loops import loops_over
from numkern.kernels.core.sizes import chosen, is_less, larger, smaller
from numkern.kernels.core.windows import PADDING_MODES
from numkern.kernels.filters.cpu.tiles import Side
from numkern.kernels.filters.problem import Filter
from numkern.kernels.runtime.cpu.scratch import LINE

MOST_BYTES = 8 << 20
# A tile stops growing once it has so many bytes, and its halo multiplies the work by no more than so much.
_ENOUGH = ((96 << 10, 1.1), (256 << 10, 1.2), (2 << 20, 1.6), (MOST_BYTES, math.inf))
_SHORT_ROW, _LONG_WINDOW = 24, 4096
_SMALL, _SHORT_ROW_IF_SMALL = 4096, 8  # Turning so few values gains less than a second plan costs.
_CACHED_BYTES = 640 << 10
_QUICK_VALUES = 1 << 20  # Fewer take no longer to filter than to plan, so similar shapes share a search.
_SLAB_HALOS = 6  # A slab is at least so many times as long as its halo.
_ROW_COST = 16 << 10  # in bytes of halo. Memory is far quicker to stream in whole rows than in parts of them
_STRIDED_ROW_COST = 128  # a row across the input's memory stays short, so that the next finds its lines in the cache


class Tiling(NamedTuple):
    sides: list[Side]
    axes: list[int | None]  # for each side, if a stage goes along it
    members: int
    x_step: int
    y_step: int
    is_sorted: bool = False

    @property
    def values(self) -> int:
        return (self.sides[0].tile + self.sides[0].halo) * self.sides[0].pitch

    def overhead(self, axis: int) -> float:
        """What the halo multiplies a tile's length by."""
        side = self.sides[self.axes.index(axis)]
        return 1 + side.halo / side.tile


def _sides(problem: Filter) -> list[tuple[int | None, Side]]:
    """As y has them in memory. Each is one tile, for now."""
    x, y, found = problem.x, problem.y, list[tuple[int | None, Side]]()
    for axis, taps, before, _, mode in (side for stage in problem.stages for side in stage.sides):
        size, outputs = x.shape[axis], y.shape[axis]
        side = Side(
            size, outputs, before, taps - 1, PADDING_MODES.index(mode), outputs, 1, 0, x.strides[axis], y.strides[axis]
        )
        found.append((axis, side))
    others = set(range(len(y.shape))) - {axis for axis, _ in found}
    for size, (y_stride, x_stride) in loops_over([y, x], list(others), at_least=not found):
        found.append((None, Side(size, size, 0, 0, 0, size, 1, 0, x_stride, y_stride)))
    return sorted(found, key=lambda each: (each[1].outputs > 1, -abs(each[1].y)))


def _arranged(problem: Filter, itemsize: int, row_axis: int | None) -> Tiling:
    found = _sides(problem)
    (axis, inner), members = found[-1], 1
    if row_axis is not None:
        found.sort(key=lambda each: each[0] == row_axis)
    else:
        outer = found[-2][1] if len(found) > 1 else inner
        is_dense = (outer.x, outer.y) == (inner.size * inner.x, inner.size * inner.y)
        if len(found) > 1 and axis is None and is_dense and inner.size * itemsize < 4 * WIDE_BYTES:
            members = found.pop()[1].size
        longest = max(reversed(found), key=lambda each: each[1].halo if each[1].halo > _LONG_WINDOW else 0)
        shortest = chosen(is_less(problem.y.size, _SMALL), _SHORT_ROW_IF_SMALL, _SHORT_ROW)
        if longest is found[-1] and longest[1].outputs * members < shortest:
            longest = max(reversed(found), key=lambda each: min(each[1].outputs // _SHORT_ROW, 4))
        if members == 1:
            found.sort(key=lambda each: each is longest)
    step = inner if members > 1 else found[-1][1]
    return Tiling([side for _, side in found], [axis for axis, _ in found], members, step.x, step.y)


def _in_slabs(sides: list[Side], sizes: list[int], whole: list[int]) -> list[int] | None:
    """An array that fits the cache is cut along its outermost side alone, if at all. That needs no search."""
    position, slack = sizes
    lengths = [side.outputs for side in sides]
    *outer, row = (side.outputs + side.halo for side in sides)
    nbytes = math.prod(outer) * (row * position + slack)
    if nbytes > _CACHED_BYTES:
        return None
    first = next((i for i, side in enumerate(sides[:-1]) if side.outputs > 1), None)
    if first is None or first in whole or not slack:
        return lengths if nbytes < _ENOUGH[0][0] else None
    most_parts = lengths[first] // max(_SLAB_HALOS * sides[first].halo, 1)
    parts = smaller(ceil_div(nbytes, _ENOUGH[0][0]), most_parts)
    parts = larger(parts // 2 * 2, 1)  # An odd slab would leave one of two threads waiting.
    lengths[first] = ceil_div(lengths[first], parts)
    return lengths if nbytes <= parts * _CACHED_BYTES // 2 else None


def _power_of_two_from(size: int) -> int:
    power = 1
    while power < size:
        power *= 2
    return power


def _lengths(sides: list[Side], sizes: list[int], whole: list[int]) -> list[int]:
    """`sizes` are the bytes of a position and of a row's slack."""
    if (slabs := _in_slabs(sides, sizes, whole)) is not None:
        return slabs
    searched = sides
    if math.prod(side.outputs for side in sides) < _QUICK_VALUES:
        searched = [side._replace(outputs=_power_of_two_from(side.outputs)) for side in sides]
    return [even_part(side.outputs, length) for length, side in zip(_grown(searched, sizes, whole), sides, strict=True)]


def _grown(sides: list[Side], sizes: list[int], whole: list[int]) -> list[int]:
    """The side whose halo costs most is the one to grow."""
    position, slack = sizes
    row_cost = _STRIDED_ROW_COST if abs(sides[-1].x) > max(LINE, position) else _ROW_COST
    costs = [side.halo + 0.25 for side in sides[:-1]] + [sides[-1].halo + row_cost / position]
    lengths = [side.outputs if i in whole else 1 for i, side in enumerate(sides)]
    while growing := [i for i, side in enumerate(sides) if lengths[i] < side.outputs]:
        *outer, row = (length + side.halo for length, side in zip(lengths, sides, strict=True))
        size, overhead = (
            math.prod(outer) * (row * position + slack),
            math.prod(1 + costs[i] / lengths[i] for i in growing),
        )
        if any(size >= least and overhead <= most for least, most in _ENOUGH):
            break
        i = max(growing, key=lambda i: costs[i] / lengths[i])
        lengths[i] = min(max(lengths[i] * 5 // 4 + 1, math.floor(costs[i]) // 16), sides[i].outputs)
    return lengths


def _odd_lines(size: int) -> int:
    """So that the rows of a strip fall into all sets of the cache."""
    return (ceil_div(size, LINE) // 2 * 2 + 1) * LINE


def tiling_of(problem: Filter, lanes: np.dtype, *, in_place: bool = False, sorted_along: int | None = None) -> Tiling:
    """To work `in_place`, a tile spans all that is filtered.

    One that is sorted has its rows along that axis, no slack, and two words beside each value.
    """
    tiling, size, is_sorted = _arranged(problem, lanes.itemsize, sorted_along), lanes.itemsize, sorted_along is not None
    sizes = [size + 16, 0] if is_sorted else [size * tiling.members, LINE]
    lengths = _lengths(tiling.sides, sizes, [i for i, axis in enumerate(tiling.axes) if in_place and axis is not None])
    sides, pitch = list[Side](), tiling.members
    for side, length in zip(reversed(tiling.sides), reversed(lengths), strict=True):
        sides.insert(0, side._replace(tile=length, tiles=ceil_div(side.outputs, length), pitch=pitch))
        pitch *= length + side.halo
        pitch = pitch if is_sorted else _odd_lines(round_up(pitch * size, WIDE_BYTES)) // size
    return tiling._replace(sides=sides, is_sorted=is_sorted)
