"""Working memory: laid out while planning, and kept between calls because fresh pages are slow to touch."""

import weakref
from typing import NamedTuple

import numpy as np

from numkern.kernels.compiler.simd import Bytes, Floats, Table, as_bytes, as_table, cast, inline, narrow
from numkern.kernels.core.places import recorder
from numkern.kernels.core.specs import Spec

LINE = 64
_KEPT_BUFFERS, _KEPT_BYTES = 4, 48 << 20
_spare: list[np.ndarray] = []
_LEAST_CARVED, _HUGE_PAGE, _BLOCK_BYTES = 256 << 10, 2 << 20, 16 << 20
_open_blocks: list[tuple[weakref.ref[np.ndarray], int]] = []  # each with the start of its unused rest


def whole_lines(nbytes: int) -> int:
    return (nbytes + LINE - 1) // LINE * LINE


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
        self.size += whole_lines(size)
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


def lasting_bytes(size: int) -> np.ndarray:
    """Returns memory for packed weights. Those of a middling size share a block, which then gets huge pages.

    Such pages are several times as quick to touch first, and spare a product with one row its misses of the TLB.
    """
    if not _LEAST_CARVED <= size <= _BLOCK_BYTES // 2:
        return aligned_bytes(size)
    try:
        held, start = _open_blocks.pop()
        block = held()
    except IndexError:
        block = None
    if block is None or start + size > block.size:
        block = np.empty(_BLOCK_BYTES + _HUGE_PAGE, np.uint8)
        start = -block.ctypes.data % _HUGE_PAGE
    _open_blocks.append((weakref.ref(block), start + whole_lines(size)))
    return block[start : start + size]


def give_back(buffer: np.ndarray) -> None:
    if type(buffer) is np.ndarray and buffer.size <= _KEPT_BYTES and len(_spare) < _KEPT_BUFFERS:
        _spare.append(buffer)
