"""Cuts a batch of output images into boxes, one for each task."""

import functools
import math
from typing import NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.matrix import storage_of
from numkern.kernels.blocks.cpu.walk import ceil_div
from numkern.kernels.compiler.simd import Table, inline
from numkern.kernels.core.sizes import larger
from numkern.kernels.core.specs import Spec


class Cut(NamedTuple):
    """One axis in nearly equal parts, which start at multiples of `unit`."""

    size: int
    parts: int
    unit: int

    @property
    def longest(self) -> int:
        """The units in the longest part."""
        return ceil_div(ceil_div(self.size, self.unit), self.parts)


class Blocks(NamedTuple):
    n: Cut
    d: Cut
    h: Cut
    w: Cut

    @property
    def total(self) -> int:
        return math.prod(cut.parts for cut in self)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the largest box, in units."""
        return tuple(cut.longest for cut in self)


class Span(NamedTuple):
    first: int
    length: int


class Box(NamedTuple):
    n: Span
    d: Span
    h: Span
    w: Span


@functools.lru_cache(4096)
def cut_into(sizes: tuple[int, ...], most: int, units: tuple[int, ...] = (1, 1, 1, 1), depth: int = 1) -> Blocks:
    """Boxes of no more than `most` units. Whole rows come first, being contiguous, once there is room for `depth`."""
    cuts = []
    kept_back = (1, 1, depth, depth)
    for size, unit, later in zip(reversed(sizes), reversed(units), reversed(kept_back), strict=True):
        cuts.append(Cut(size, ceil_div(ceil_div(size, unit), larger(most // later, 1)), unit))
        most //= cuts[-1].longest
    return Blocks(*reversed(cuts))


@inline
def _span(cut: Cut, index: int) -> tuple[Span, int]:
    part, units = index % cut.parts, ceil_div(cut.size, cut.unit)
    first, end = part * units // cut.parts * cut.unit, (part + 1) * units // cut.parts * cut.unit
    return Span(first, min(end, cut.size) - first), index // cut.parts


@inline
def box_at(blocks: Blocks, index: int) -> Box:
    w, index = _span(blocks.w, index)
    h, index = _span(blocks.h, index)
    d, index = _span(blocks.d, index)
    return Box(_span(blocks.n, index)[0], d, h, w)


@inline
def volume(box: Box) -> int:
    return box.n.length * box.d.length * box.h.length * box.w.length


class Strides(NamedTuple):
    """The steps of an array, or of a buffer, along the axes of a box and along its channels."""

    n: int
    c: int
    d: int
    h: int
    w: int


class Stored(NamedTuple):
    """How an array of images lies in memory."""

    storage: int
    strides: Strides  # in bytes


def stored(array: Spec, dtype: np.dtype) -> Stored:
    return Stored(storage_of(array.dtype, dtype), Strides(*array.strides[-5:]))


def in_elements(array: Spec, dtype: np.dtype) -> Strides | None:
    """The array's strides, if a pointer to `dtype` can address it."""
    if array.dtype != dtype or any(stride % dtype.itemsize for stride in array.strides):
        return None
    return Strides(*(stride // dtype.itemsize for stride in array.strides[-5:]))


@inline
def dense_pitch(box: Box, pixel: int) -> Strides:
    """Of a buffer that holds just this box, with channels last and `pixel` elements for each pixel."""
    row = box.w.length * pixel
    return Strides(box.d.length * box.h.length * row, 1, box.h.length * row, row, pixel)


@inline
def by_value(strides: Strides) -> Strides:
    """Strides out of a plan, as the same compiled type as those that a kernel works out."""
    return Strides(strides.n, strides.c, strides.d, strides.h, strides.w)


@inline
def corner(strides: Strides, box: Box) -> int:
    return box.n.first * strides.n + box.d.first * strides.d + box.h.first * strides.h + box.w.first * strides.w


@inline
def list_offsets(strides: Strides, box: Box, offsets: Table) -> None:
    """Write the distance of each of the box's pixels from its corner."""
    for n in range(box.n.length):
        for d in range(box.d.length):
            for h in range(box.h.length):
                for w in range(box.w.length):
                    offsets[w] = n * strides.n + d * strides.d + h * strides.h + w * strides.w
                offsets += box.w.length
