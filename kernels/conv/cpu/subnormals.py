"""Keeps subnormal weights from the multipliers. Many processors take over a hundred times as long for one.

Training leaves them in filters that have died, and folding batch norm makes more. They count as zeros if the largest
weight is so much larger that no sum beside it could show them.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.matrix import storage_of
from numkern.kernels.blocks.cpu.walk import ceil_div
from numkern.kernels.compiler.simd import (
    VECTOR_BYTES,
    Bytes,
    Floats,
    Table,
    any_lane,
    decode_vector,
    splat,
    tiny,
    where,
)
from numkern.kernels.conv.cpu.fft import largest_magnitude
from numkern.kernels.core.sizes import larger, smaller
from numkern.kernels.core.specs import Prepared, Spec, compact, working_dtype
from numkern.kernels.mapreduce.cpu import tiling
from numkern.kernels.mapreduce.problem import Formula, Instruction, MapReduce
from numkern.kernels.runtime.cpu.job import Job, Kernel
from numkern.kernels.runtime.cpu.recording import if_raised, lowered_flags
from numkern.kernels.runtime.cpu.tasks import Tasks

_FEWEST_CYCLES = 20_000  # in a call that is worth a search
_CYCLES_PER_LOOK = 4096  # so that the search takes under 1% of a call, even if each look goes to memory
_FEWEST_LOOKS = 64
_GOLDEN = 40503  # of 2 ** 16: its multiples spread evenly, and keep in step with no filter size


class Plan(NamedTuple):
    storage: int
    first: int  # the lowest byte, from the first element
    places: int  # at which a vector can start
    looks: int
    itemsize: int


@Kernel
def _search(tasks: Tasks, scratch: Floats, plan: Plan, w: Bytes, found: Table) -> None:
    """One vector from each of `looks` stretches of the weights' memory."""
    stretch = plan.places // plan.looks
    for _ in tasks:
        least = splat(1.0, scratch)
        for look in range(plan.looks):
            place = look * stretch + ((look * _GOLDEN & 0xFFFF) * stretch >> 16)
            size = abs(decode_vector(w + (plan.first + place * plan.itemsize), plan.storage, scratch))
            size = where(size > 0.0, size, 1.0)
            least = where(size < least, size, least)
        found[0] = int(any_lane(least < tiny(least)))


def _dwarfs_subnormals(w: np.ndarray) -> bool:
    info = np.finfo(w.dtype)
    return largest_magnitude(w) >= float(info.tiny) / float(info.eps) ** 2


def _may_have_subnormals(w: np.ndarray) -> bool:
    """A quick look that makes no temporary array, and that takes zeros for subnormal values.

    As unsigned integers the least is the positive value nearest to zero, and as signed ones the negative value.
    """
    if not (w.size and w.dtype in (np.float32, np.float64)):
        return True
    least = np.array([w.view(f"{kind}{w.itemsize}").min().view(w.dtype) for kind in "ui"])
    return bool((abs(least) < np.finfo(w.dtype).tiny).any())


def flushed(w: np.ndarray) -> np.ndarray:
    """For frozen weights of the dtype that they are multiplied in. It is w itself if nothing changes."""
    values = compact(w)
    if not _may_have_subnormals(values):
        return w
    is_subnormal = (abs(values) < np.finfo(w.dtype).tiny) & (values != 0)
    if not (is_subnormal.any() and _dwarfs_subnormals(values)):
        return w
    values = values.copy("K")
    values[is_subnormal] = 0
    return np.broadcast_to(values, w.shape)


def _prepare_flush(w: Spec, threads: int) -> Callable[[np.ndarray], np.ndarray]:
    """A function that gives a flushed copy with the same strides, for which the plans still hold."""
    dtype, truth, (low, high) = w.dtype.newbyteorder("="), np.dtype(bool), w.byte_bounds()
    w = w.compact()
    instructions = (  # where(abs(w) < tiny, 0, w)
        Instruction("absolute", (0,), (dtype, dtype)),
        Instruction("less", (3, 1), (dtype, dtype, truth)),
        Instruction("where", (4, 2, 0), (truth, dtype, dtype, dtype)),
    )
    formula = Formula((np.finfo(dtype).tiny, dtype.type(0)), instructions)
    copy = tiling.prepare(MapReduce((w,), (w,), (), formula), threads)

    def flush(weights: np.ndarray) -> np.ndarray:
        result = np.ndarray(weights.shape, w.dtype, np.empty(high - low, np.uint8), -low, weights.strides)
        copy.run(result, weights)
        return result

    return flush


def without_subnormals(product: Prepared, problem: Any, w: Spec, cycles: float, threads: int) -> Prepared:
    """For a convolution or a product whose run takes `(y, x, w, ...)`. Frozen weights have been `flushed` already.

    Reading all the weights would slow the calls that use each only a few times, so those search a sample.
    """
    dtype = working_dtype(problem.y.dtype)
    (low, high), size = w.byte_bounds(), dtype.itemsize
    places = (high - low - VECTOR_BYTES) // size + 1
    is_searchable = w.dtype.newbyteorder("=") == dtype and dtype.kind == "f" and not any(s % size for s in w.strides)
    if problem.frozen or not (w.size and is_searchable) or cycles < _FEWEST_CYCLES:
        return product
    flush = functools.cache(lambda: _prepare_flush(w, threads))
    looks = larger(math.floor(cycles / _CYCLES_PER_LOOK), _FEWEST_LOOKS)
    looks = smaller(looks, min(ceil_div(4 * places * size, VECTOR_BYTES), places))
    plan = Plan(storage_of(w.dtype, dtype), low, places, looks, size)
    search = Job(_search, dtype, plan, tasks=1, cycles=0, threads=1) if places > 0 else None

    def with_care(y: np.ndarray, x: np.ndarray, weights: np.ndarray, *rest: np.ndarray | None) -> None:
        found = _dwarfs_subnormals(compact(weights)) if search else flushed(weights) is not weights
        product.run(y, x, flush()(weights) if found else weights, *rest)

    def run(*arrays: np.ndarray | None) -> None:
        assert search
        search(arrays[2], found := lowered_flags(1))
        if_raised(found, with_care, arrays, otherwise=product.run)

    return Prepared(run if search else with_care, product.nbytes)  # there is none if they do not fill a vector
