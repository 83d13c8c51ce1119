"""Rows on their way into a tile and out of it. Each stored dtype has small programs of its own."""

import functools
from collections.abc import Callable

import numpy as np

from numkern.kernels.compiler.simd import VECTOR_BYTES, Bytes, Floats, Table, inline, itemsize
from numkern.kernels.compiler.simd.casts import caster
from numkern.kernels.runtime.cpu.routines import REALS, Routine

LANES = (*REALS, np.dtype(np.uint8), np.dtype(np.uint16))  # the common ones
_STORED = tuple(map(np.dtype, ("uint8", "uint16", "int16")))  # likewise


def _named(function: Callable[..., None], stored: np.dtype | None) -> Routine:
    if stored is None:
        return Routine(function, rare=True, dtypes=LANES)
    function.__name__ += f"_{stored.name}{'' if stored.isnative else '_swapped'}"
    return Routine(function, rare=True, dtypes=REALS if stored in _STORED else ())


def _size_of(stored: np.dtype | None) -> Callable[[Floats], int]:
    size = 0 if stored is None else stored.itemsize
    return inline(lambda like: size or itemsize(like))


@functools.cache
def _reader(stored: np.dtype | None) -> Routine:
    one, many, size_of = caster(stored, 1, inward=True), caster(stored, VECTOR_BYTES, inward=True), _size_of(stored)

    def read(row: Bytes, columns: Table, target: Floats, low: int, first: int, end: int, high: int) -> None:
        """Sets target from `low` to `high`. From `first` to `end` the values lie together, and fill a vector."""
        for i in range(low, first):
            one(row + columns[i], target + i)
        for start in range(first, end, VECTOR_BYTES):
            i = min(start, end - VECTOR_BYTES)
            many(row + (columns[first] + (i - first) * size_of(target)), target + i)
        for i in range(end, high):
            one(row + columns[i], target + i)

    return _named(read, stored)


@functools.cache
def _writer(stored: np.dtype | None) -> Routine:
    one, many, size_of = caster(stored, 1, inward=False), caster(stored, VECTOR_BYTES, inward=False), _size_of(stored)

    def write(values: Floats, row: Bytes, step: int, count: int) -> None:
        if step == size_of(values) and count >= VECTOR_BYTES:
            for start in range(0, count, VECTOR_BYTES):
                i = min(start, count - VECTOR_BYTES)
                many(values + i, row + i * size_of(values))
        else:
            for i in range(count):
                one(values + i, row + i * step)

    return _named(write, stored)


def reader_of(stored: np.dtype, lanes: np.dtype) -> int:
    return _reader(None if stored == lanes else stored).cell(lanes)


def writer_of(stored: np.dtype, lanes: np.dtype) -> int:
    return _writer(None if stored == lanes else stored).cell(lanes)


for _stored in (None, *_STORED):  # so that `warm` and the wheel know of them
    _reader(_stored), _writer(_stored)
