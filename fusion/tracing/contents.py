"""Copies of arrays, and comparisons of all their bits, so that NaN is equal to itself and -0.0 is not 0.0."""

import ctypes
import math
import sys
import weakref
import zlib
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from numkern.dispatch.arrays import device_of
from numkern.kernels.core.devices import CPU
from numkern.kernels.core.specs import compact, read_only

SMALL_BYTES = 16 << 10  # up to here, an array is quickest to compare as a string of bytes

_STRETCH_BYTES = 256 << 10
_HINTS = 128  # the elements that say where to look for a copy
_MOST_ALIKE = 8  # copies that differ although those elements are equal

_shared: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()

# It takes under half the time of NumPy's `==`, which writes a bool for each word.
_memcmp = ctypes.CDLL("msvcrt" if sys.platform == "win32" else None).memcmp
_memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


def snapshot(array: np.ndarray) -> np.ndarray:
    with device_of(array).selected():
        return np.broadcast_to(compact(array).copy("K"), array.shape) if 0 in array.strides else array.copy("K")


def shared_snapshot(array: np.ndarray) -> np.ndarray:
    """Returns a read-only copy. That is an earlier one if something still holds it and all its bits are equal."""
    device = device_of(array)
    if device is CPU:
        hint = hash((array if array.nbytes <= SMALL_BYTES else array.flat[:: array.size // _HINTS | 1]).tobytes())
    else:
        hint = device.address(array)
    for number in range(_MOST_ALIKE):
        key = (device, array.shape, array.strides, array.dtype, hint, number)
        known = _shared.get(key)
        if known is None:
            break
        if are_equal(known, array):
            return known
    copy = _shared[key] = read_only(snapshot(array))
    return copy


def are_equal(a: np.ndarray, b: np.ndarray) -> bool:
    """They must have one shape and dtype. On a GPU this waits for the answer."""
    if 0 in a.strides and 0 in b.strides:
        a, b = compact(a), compact(b)
    if not isinstance(a, np.ndarray):
        with device_of(a).selected():
            if a.dtype.kind == "c":
                return are_equal(a.real, b.real) and are_equal(a.imag, b.imag)
            return bool((a.view(f"u{a.itemsize}") == b.view(f"u{b.itemsize}")).all())
    if a.nbytes <= SMALL_BYTES:
        return a.tobytes() == b.tobytes()
    if _are_dense_alike(a, b):
        return not _memcmp(a.ctypes.data, b.ctypes.data, a.nbytes)
    bits = f"u{math.gcd(a.itemsize, 8)}"
    return all((ours.view(bits) == theirs.view(bits)).all() for ours, theirs in _stretches(a, b))


def _are_dense_alike(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether each fills one stretch of memory from its first element on, and both in the same order."""
    if a.shape != b.shape or a.itemsize != b.itemsize:
        return False
    order = sorted(range(a.ndim), key=a.strides.__getitem__)
    return a.transpose(order).flags.f_contiguous and b.transpose(order).flags.f_contiguous


def checksum(array: np.ndarray) -> int:
    """Reads every element of an array that is too large to copy."""
    total = 0
    for stretch in _stretches(compact(array)):
        total = zlib.crc32(stretch.view(np.uint8), total)
    return total


def _stretches(*arrays: np.ndarray) -> Iterator[Any]:
    """Goes through arrays of any strides in dense pieces that fit the cache."""
    flags: Any = [["readonly", "contig"]] * len(arrays)
    length = _STRETCH_BYTES // arrays[0].itemsize
    return np.nditer(arrays, ["external_loop", "buffered", "zerosize_ok"], flags, buffersize=length)
