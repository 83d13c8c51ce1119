"""Computes single outputs by the plain sum, where the guard has found nothing but rounding noise.

That happens to a few in a million by chance, and to those whose only inputs other than zeros meet weights of 0.
"""

from numkern.kernels.blocks.cpu.boxes import Box, Strides
from numkern.kernels.blocks.cpu.patch import CONSTANT, Patch, PatchAxis, source_index
from numkern.kernels.compiler.simd import Bytes, Floats, any_lane, decode_one, inline, lanes, load, routine
from numkern.kernels.conv.cpu.winograd.tiling import Tiling
from numkern.kernels.conv.cpu.winograd.weights import Filters

_PADDING = -1


@routine
def mend(
    weights: Filters, patch: Patch, x: Bytes, w: Bytes, box: Box, filters: int, results: Floats, pitch: Strides
) -> None:
    """Replaces each NaN among the box's results. `w` points to the first of its filters."""
    for n in range(box.n.length):
        image = x + (box.n.first + n) * patch.source.n
        for d in range(box.d.length):
            for h in range(box.h.length):
                for column in range(box.w.length):
                    pixel = results + (n * pitch.n + d * pitch.d + h * pitch.h + column * pitch.w)
                    place = box.d.first + d, box.h.first + h, box.w.first + column
                    for f in range(filters if _has_nan(pixel, filters) else 0):
                        if pixel[f] != pixel[f]:
                            pixel[f] = _plain_sum(weights, patch, image, w + f * weights.w.n, place, results)


@inline
def _has_nan(values: Floats, count: int) -> bool:
    total = load(values)
    for i in range(lanes(values), count, lanes(values)):
        total += 0.0 * load(values + i)
    return any_lane(total != total)


@inline
def _input_index(tiling: Tiling, axis: PatchAxis, mode: int, output: int, tap: int) -> int:
    index = output * tiling.stride + tap * tiling.dilation - axis.before
    if mode == CONSTANT and not 0 <= index < axis.size:
        return _PADDING
    return source_index(index, axis.size, mode)


@routine
def _plain_sum(
    weights: Filters, patch: Patch, image: Bytes, w: Bytes, place: tuple[int, int, int], like: Floats
) -> float:
    deep, high, wide = weights.tilings.d, weights.tilings.h, weights.tilings.w
    total = 0.0
    for tap in range(deep.window * high.window * wide.window):
        d = _input_index(deep, patch.d, patch.mode, place[0], tap // wide.window // high.window)
        h = _input_index(high, patch.h, patch.mode, place[1], tap // wide.window % high.window)
        column = _input_index(wide, patch.w, patch.mode, place[2], tap % wide.window)
        if min(d, h, column) != _PADDING:
            pixel = image + (d * patch.source.d + h * patch.source.h + column * patch.source.w)
            for c in range(weights.channels):
                weight = decode_one(w + (weights.tap_offsets[tap] + c * weights.w.c), weights.storage, like)
                value = decode_one(pixel + c * patch.source.c, patch.storage, like)
                total += 1.0 * weight * value  # the first factor makes it a float64 product
    return total
