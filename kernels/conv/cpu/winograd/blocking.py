"""How Winograd's convolution is cut up for the caches, and in what form its weights wait."""

import math
from typing import NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.walk import ceil_div
from numkern.kernels.compiler.simd import VECTOR_BYTES
from numkern.kernels.compiler.simd.host import CPU_NAME
from numkern.kernels.conv.cpu.schedule import Schedule, panel_width, quickest
from numkern.kernels.conv.cpu.winograd.tiling import Tilings, segments_of
from numkern.kernels.conv.cpu.winograd.toom_cook import F4_3, PLAIN
from numkern.kernels.conv.cpu.winograd.weights import PACKED, RAW, TRANSFORMED
from numkern.kernels.conv.problem import Conv

# With more tiles, they and their products fall out of the second-level cache, which is larger beside wide vectors.
_SMALL_BOX = 28 if VECTOR_BYTES == 64 else 18
_LARGE_BOX = 32  # for weights that come from far, each of which should be used often enough to hide its fetching
_TRANSFORMING_BOX = 56  # for a task that transforms its own weights
_PLANES = 36  # for which those three are meant
_BOX_DEPTH = 6
_SMALL_BAND, _LIFTING_BAND = 32, 16  # filters
# A Xeon's third-level cache is slow, so its weights are prefetched sooner and a band's products stay in the second.
_IS_XEON = VECTOR_BYTES == 64 and not CPU_NAME.startswith("znver")
_LARGE_BAND, NEAR_BYTES = (64, 2 << 20) if _IS_XEON else (256, 4 << 20)
_SHARED_BYTES, _SPREAD_BYTES = 64 << 20, 4 << 20
_FEW_TILES = VECTOR_BYTES // 8  # with no more, transformed weights would wait for memory


class Blocking(NamedTuple):
    schedule: Schedule
    band: int  # the panels that are multiplied side by side
    stored: int
    streams: bool  # the weights come from far, so they are prefetched


def blocking_of(conv: Conv, tilings: Tilings, dtype: np.dtype, threads: int) -> Blocking:
    (filters, channels), deep = conv.w.shape[-5:-3], tilings.d
    tile_bytes = tilings.planes * len(segments_of(tilings).taps) * channels * dtype.itemsize
    far = tile_bytes * filters > NEAR_BYTES
    stored = _storage(conv, tilings, tile_bytes * filters * math.prod(conv.w.shape[:-5]))
    # A deep box stages and transforms each input plane once for all the taps that read it.
    depth = ceil_div(min(conv.axes[0].outputs, _BOX_DEPTH), deep.unit) if deep.window > 1 else 1
    if stored != TRANSFORMED:
        tiles, band, overhead = _TRANSFORMING_BOX, _LIFTING_BAND, 4
    else:
        tiles, band, overhead = (_LARGE_BOX, _LARGE_BAND, 4) if far else (_SMALL_BOX, _SMALL_BAND, 1)
    tiles = _TRANSFORMING_BOX if depth > 1 and deep.groups > 1 else max(tiles, tiles * _PLANES // tilings.planes)
    blocks = max(1, min(tiles, _SPREAD_BYTES // tile_bytes) // tilings.tiles_in_block)
    width = panel_width(filters, dtype)
    panels = ceil_div(min(band, filters), width)
    schedule = quickest(conv, blocks, tilings.units, width, threads, overhead / tilings.tiles_in_block, depth, panels)
    return Blocking(schedule, panels, stored, streams=far and stored == TRANSFORMED)


def may_stay_packed(tilings: Tilings) -> bool:
    return [axis.scheme for axis in tilings] == [PLAIN, F4_3, F4_3]


def _storage(conv: Conv, tilings: Tilings, transformed_bytes: int) -> int:
    tiles, far = tilings.tiles_in_group(conv), transformed_bytes > NEAR_BYTES
    if conv.frozen:
        return PACKED if far and tiles <= _FEW_TILES and may_stay_packed(tilings) else TRANSFORMED
    # Transformed weights are so large that a few boxes had better make their own.
    return TRANSFORMED if tiles > (2 if far else 1) * _TRANSFORMING_BOX and transformed_bytes <= _SHARED_BYTES else RAW
