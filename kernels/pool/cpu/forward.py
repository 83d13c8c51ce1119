"""Picks the kernel for a pool, and the way that its vectors run."""

import functools

import numpy as np

from numkern.kernels.blocks.cpu.patch import is_planar
from numkern.kernels.compiler.simd import VECTOR_BYTES
from numkern.kernels.core.slabs import in_slabs
from numkern.kernels.core.specs import Prepared, Spec, working_dtype
from numkern.kernels.core.windows import Axis
from numkern.kernels.mapreduce.cpu import reduce
from numkern.kernels.mapreduce.problem import Reduce
from numkern.kernels.pointwise.cpu import pointwise
from numkern.kernels.pool.cpu import channels_last, planar, running
from numkern.kernels.pool.cpu.halving import halves
from numkern.kernels.pool.cpu.windows import as_images
from numkern.kernels.pool.problem import Pool

_LONG_ROW = 32  # taps


def _as_reduction(pool: Pool) -> Reduce:
    """Of a view with axes for the windows and for their taps."""
    x, steps = pool.x, list(zip(pool.axes, pool.x.strides[-3:], strict=True))
    strides = (*(axis.stride * step for axis, step in steps), *(axis.dilation * step for axis, step in steps))
    return Reduce(
        Spec((*pool.y.shape, *(axis.taps for axis in pool.axes)), x.strides[:-3] + strides, x.dtype), pool.y, pool.mode
    )


def _of_integers(pool: Pool, threads: int) -> Prepared:
    """Their extremes are exact in a wider float."""
    wide = Spec.dense(pool.y.shape, working_dtype(pool.y.dtype), pool.y.memory_order())
    extremes = prepare(pool._replace(y=wide), threads)

    def run(y: np.ndarray, x: np.ndarray) -> None:
        extremes.run(values := wide.empty(), x)
        pool.y.view(y)[...] = values

    return Prepared(run, extremes.nbytes)


def prepare(pool: Pool, threads: int) -> Prepared:
    if pool.y.dtype.kind != "f":
        itemsize = working_dtype(pool.y.dtype).itemsize
        whole = functools.partial(_of_integers, threads=threads)
        return in_slabs(pool, whole, lambda part: part.y.size * itemsize, halves)
    order = sorted((-3, -2, -1), key=lambda i: (pool.axes[i] != Axis(), -abs(pool.x.strides[i])))
    images, (x, y), axes = as_images([pool.x, pool.y], pool.axes, order)
    dtype, row = working_dtype(y.dtype), axes[-1]
    along_rows = is_planar(x) or 4 * x.shape[1] * dtype.itemsize <= VECTOR_BYTES
    are_apart = all(not a.before and not a.overhang and (a.outputs == 1 or a.stride >= a.reach) for a in axes)
    if are_apart and all(axis.taps == 1 for axis in axes):
        return pointwise.prepare_copy(_as_reduction(pool).x.pick(range(len(pool.y.shape))), pool.y, threads)
    if along_rows and are_apart and (row.outputs == 1 or row.taps >= _LONG_ROW):
        return reduce.prepare(_as_reduction(pool), threads)
    if running.pays_off(pool, along_rows):
        return running.prepare(pool, threads)
    return (planar if along_rows else channels_last).prepare(pool, images, x, y, axes, dtype, threads)
