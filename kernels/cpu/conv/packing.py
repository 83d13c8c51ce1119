"""Packs weights into panels: a few vectors of filters side by side, for each step of the sum."""

from numkern.kernels.cpu.matrix import Matrix, copy, matrix_of
from numkern.kernels.cpu.simd import Floats, lanes, routine, splat, store


@routine
def pack_panel(weights: Matrix, depth: int, filters: int, panel: Floats, pitch: int) -> None:
    """Copy a (depth, filters) matrix into rows `pitch` apart, and fill each row's last vector up with zeros."""
    ragged = filters % lanes(panel)
    if ragged:
        for k in range(depth):
            store(panel + (k * pitch + filters - ragged), splat(0.0, panel))
    copy(weights, matrix_of(panel, pitch), depth, filters, panel)
