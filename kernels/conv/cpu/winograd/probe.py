"""Finds cancelling that the finished products do not show: between the segments of a long or strided filter.

For a few tiles, each segment's own sum is made again, in the plane that a flat level lights most.
"""

from typing import NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.microkernel import Gathered, Panel, multiply
from numkern.kernels.compiler.simd import Floats, Table, Vector, inline, lanes, load, routine, splat, store
from numkern.kernels.conv.cpu.winograd.guard import peak_of
from numkern.kernels.conv.cpu.winograd.tiling import Tilings, segments_of
from numkern.kernels.conv.cpu.winograd.toom_cook import level_plane
from numkern.kernels.runtime.cpu.scratch import Layout, Region, floats_at, table_at

_TILES = 4


class Probe(NamedTuple):
    plane: int  # -1 if there is only one segment
    gain: float  # the segments' errors add up as a random walk does
    channels: int
    sums_rows: Table
    tile_rows: Region
    sums_room: Region
    peak_room: Region


def plan_probe(tilings: Tilings, channels: int, width: int, layout: Layout) -> Probe:
    plane = np.ravel_multi_index([level_plane(axis.scheme) for axis in tilings], [axis.side for axis in tilings])
    rooms = layout.table(_TILES), layout.floats(_TILES * width), layout.floats(width)
    segments = len(segments_of(tilings).taps)
    return Probe(int(plane) if segments > 1 else -1, segments**0.5, channels, np.arange(_TILES) * width, *rooms)


@inline
def start_probe(probe: Probe, tile_rows: Table, tiles: int, scratch: Floats) -> None:
    store(floats_at(scratch, probe.peak_room), splat(0.0, scratch))
    for i in range(_TILES):
        table_at(scratch, probe.tile_rows)[i] = tile_rows[(2 * i + 1) * tiles // (2 * _TILES)]


@inline
def probed(probe: Probe, scratch: Floats) -> Vector:
    """The size of product that has as much error as those sums together."""
    return probe.gain * load(floats_at(scratch, probe.peak_room))


@routine
def probe_segments(probe: Probe, a: Gathered, first: int, b: Panel, ahead: Table, scratch: Floats) -> None:
    """For a piece that starts at that term."""
    sums, peak, k = floats_at(scratch, probe.sums_room), load(floats_at(scratch, probe.peak_room)), 0
    while k < b.depth:
        terms = min(b.depth - k, probe.channels - (first + k) % probe.channels)
        tiles = Gathered(a.data, table_at(scratch, probe.tile_rows), a.columns + k)
        multiply(
            tiles, _TILES, Panel(b.data + k * b.pitch, b.pitch, terms, b.columns), sums, probe.sums_rows, False, ahead
        )
        for f in range(0, b.columns, lanes(sums)):
            peak = peak_of(peak, sums + f, _TILES, b.pitch)
        k += terms
    store(floats_at(scratch, probe.peak_room), peak)
