"""Finds the outputs whose windows hold nothing but zeros.

Winograd would leave the rounding error of their neighbours in them, so they are cleared. The guard passes over all
*blanks*: those outputs, and the ones by which a box's tiles hang over its edge.
"""

from typing import NamedTuple

from numkern.kernels.blocks.cpu.boxes import Box, Strides
from numkern.kernels.blocks.cpu.matrix import fill
from numkern.kernels.compiler.simd import Floats, Table, any_lane, inline, lanes, load, routine
from numkern.kernels.conv.cpu.winograd.tiling import Tilings

_ORDINARY, _DARK, _OUTSIDE = range(3)


class Slab(NamedTuple):
    """The padded pixels of one image in a patch. `row` and `plane` count pixels."""

    planes: int
    height: int
    width: int
    plane: int
    row: int


@routine
def note_lit(patch: Floats, pitch: int, channels: int, slab: Slab, lit: Table, afresh: bool) -> None:
    """Marks each pixel that has a value other than 0, in these channels or in those that were seen before."""
    for d in range(slab.planes):
        for h in range(slab.height):
            first = d * slab.plane + h * slab.row
            for pixel in range(first, first + slab.width):
                if afresh or not lit[pixel]:
                    lit[pixel] = _has_value(patch + pixel * pitch, channels)


@inline
def _has_value(values: Floats, channels: int) -> int:
    for c in range(0, channels, lanes(values)):
        if any_lane(load(values + c) != 0.0):
            return 1
    return 0


@routine
def note_blanks(lit: Table, slab: Slab, tilings: Tilings, box: Box, tiles: Box, blanks: Table, pitch: Strides) -> int:
    """Sets a flag for each output of one image's tiles. Returns how many have a window of zeros."""
    deep, high, wide = tilings.d, tilings.h, tilings.w
    steps = deep.dilation * slab.plane, high.dilation * slab.row, wide.dilation
    taps = deep.window, high.window, wide.window
    middle = taps[0] // 2 * steps[0] + taps[1] // 2 * steps[1] + taps[2] // 2 * steps[2]  # it is seldom padding
    dark = 0
    for d in range(tiles.d.length * deep.outputs):
        for h in range(tiles.h.length * high.outputs):
            windows = lit + (d * deep.stride * slab.plane + h * high.stride * slab.row)
            row = blanks + (d * pitch.d + h * pitch.h)
            inside = box.w.length if d < box.d.length and h < box.h.length else 0
            for w in range(inside):
                window = windows + w * wide.stride
                is_dark = not window[middle] and _is_dark(window, steps, taps)
                row[w] = _DARK if is_dark else _ORDINARY
                dark += is_dark
            for w in range(inside, tiles.w.length * wide.outputs):
                row[w] = _OUTSIDE
    return dark


@routine
def _is_dark(window: Table, steps: tuple[int, int, int], taps: tuple[int, int, int]) -> bool:
    for d in range(taps[0]):
        for h in range(taps[1]):
            for w in range(taps[2]):
                if window[d * steps[0] + h * steps[1] + w * steps[2]]:
                    return False
    return True


@routine
def clear_dark(blanks: Table, pitch: Strides, box: Box, results: Floats, filters: int) -> None:
    """`results` has that many filters for each of the flags."""
    for n in range(box.n.length):
        for d in range(box.d.length):
            for h in range(box.h.length):
                row = n * pitch.n + d * pitch.d + h * pitch.h
                for pixel in range(row, row + box.w.length):
                    if blanks[pixel] == _DARK:
                        fill(results + pixel * filters, filters, 0.0)
