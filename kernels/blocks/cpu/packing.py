"""Packs weights into panels: a few vectors of filters side by side, for each step of the sum."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.matrix import Matrix, copy, matrix_of
from numkern.kernels.compiler.simd import Floats, lanes, routine, splat, store
from numkern.kernels.core.sharing import made_once
from numkern.kernels.core.sizes import pinned, replaced
from numkern.kernels.runtime.cpu.job import Job
from numkern.kernels.runtime.cpu.recording import at_once
from numkern.kernels.runtime.cpu.scratch import borrow, give_back, lasting_bytes


@routine
def pack_panel(weights: Matrix, depth: int, filters: int, panel: Floats, pitch: int) -> None:
    """Copy a (depth, filters) matrix into rows `pitch` apart, and fill each row's last vector up with zeros."""
    ragged = filters % lanes(panel)
    if ragged:
        for k in range(depth):
            store(panel + (k * pitch + filters - ragged), splat(0.0, panel))
    copy(weights, matrix_of(panel, pitch), depth, filters, panel)


class Packing(NamedTuple):
    run: Callable[[np.ndarray, np.ndarray], None]  # takes the weights and room for the result
    nbytes: int
    form: Hashable  # equal wherever the same memory gives the same result


def after_packing(packing: Packing | None, convolve: Job, frozen: bool) -> Callable[..., None]:
    """A function of `(x, w, *rest)` that runs `convolve(x, w, packed, *rest)`. Without `packing`, tasks pack their own.

    Frozen weights are packed once, for all the programs that need them in this form.
    """
    kept: dict[int, np.ndarray] = {}  # by the weights' address, since steps that are alike share a plan

    def run(x: np.ndarray, w: np.ndarray, *rest: np.ndarray | None) -> None:
        if packing is None:
            convolve(x, w, None, *rest)
        elif frozen:
            if (address := w.ctypes.data) not in kept:
                kept[address] = made_once((replaced(packing.form, pinned), address), w, lambda: _packed(packing, w))
            convolve(x, w, kept[address], *rest)
        else:
            packing.run(w, packed := borrow(packing.nbytes))
            convolve(x, w, packed, *rest)
            give_back(packed)

    return run


def _packed(packing: Packing, w: np.ndarray) -> np.ndarray:
    at_once(packing.run, w, packed := lasting_bytes(pinned(packing.nbytes)))
    return packed
