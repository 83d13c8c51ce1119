"""Working memory: laid out while planning, and kept between calls because fresh pages are slow to touch."""

from typing import NamedTuple

import numpy as np

from numkern.kernels.compiler.simd import Bytes, Floats, Table, as_bytes, as_table, cast, inline, narrow
from numkern.kernels.core.places import recorder
from numkern.kernels.core.specs import Spec

LINE = 64
_KEPT_BUFFERS, _KEPT_BYTES = 4, 48 << 20
_spare: list[np.ndarray] = []


class Region(NamedTuple):
    start: int  # in bytes
    size: int


class Layout:
    """Places the regions of one thread's scratch."""

    def __init__(self, dtype: np.dtype) -> None:
        self._itemsize = dtype.itemsize
        self.size = 0

    def floats(self, count: int) -> Region:
        return self._take(count * self._itemsize)

    def table(self, count: int) -> Region:
        return self._take(count * 8)

    def _take(self, size: int) -> Region:
        region = Region(self.size, size)
        self.size += (size + LINE - 1) // LINE * LINE
        return region


@inline
def floats_at(scratch: Floats, region: Region) -> Floats:
    return cast(_bytes_at(scratch, region), scratch)


@inline
def table_at(scratch: Floats, region: Region) -> Table:
    return as_table(_bytes_at(scratch, region))


@inline
def _bytes_at(scratch: Floats, region: Region) -> Bytes:
    return narrow(as_bytes(scratch) + region.start, region.size)


def borrow(size: int) -> np.ndarray:
    """At least `size` bytes that start on a cache line and belong to the caller until `give_back`."""
    if tape := recorder.get():
        return tape.temporary(Spec.dense((size,), np.dtype(np.uint8)))
    try:
        buffer = _spare.pop()
        if buffer.size >= size:
            return buffer
    except IndexError:
        pass
    return aligned_bytes(size)


def aligned_bytes(size: int) -> np.ndarray:
    block = np.empty(size + LINE, np.uint8)
    return block[-block.ctypes.data % LINE :]


def give_back(buffer: np.ndarray) -> None:
    if type(buffer) is np.ndarray and buffer.size <= _KEPT_BYTES and len(_spare) < _KEPT_BUFFERS:
        _spare.append(buffer)
