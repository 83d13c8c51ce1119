"""Pooling."""

import functools

import numpy as np

from numkern.kernels.problems import Axis, Pool, Prepared, Reduce
from numkern.kernels.reference.pointwise import quietly
from numkern.kernels.reference.windows import each_tap, padded

_FOLDS = {"max": np.maximum, "min": np.minimum, "sum": np.add, "mean": np.add}


def _neutral(mode: str, dtype: np.dtype) -> float:
    if mode in ("sum", "mean"):
        return 0
    low, high = (
        (-np.inf, np.inf)
        if dtype.kind == "f"
        else (0, 1)
        if dtype.kind == "b"
        else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )
    return low if mode == "max" else high


def _counts(axis: Axis, with_padding: bool) -> np.ndarray:
    first, end = (-axis.before, axis.size + axis.after) if with_padding else (0, axis.size)
    reads = np.add.outer(np.arange(axis.outputs) * axis.stride - axis.before, np.arange(axis.taps) * axis.dilation)
    return ((first <= reads) & (reads < end)).sum(1)


def prepare(pool: Pool) -> Prepared:
    dtype, fold = pool.x.dtype if pool.mode in ("max", "min") else np.dtype(np.float64), _FOLDS[pool.mode]

    @quietly
    def run(y: np.ndarray, x: np.ndarray) -> None:
        x = padded(
            pool.x.view(x).astype(dtype, copy=False),
            pool.axes,
            constant_values=np.array(_neutral(pool.mode, dtype), dtype),
        )
        total = functools.reduce(fold, (inputs for _, inputs in each_tap(x, pool.axes)))
        if pool.mode == "mean":
            total = total / functools.reduce(
                np.multiply.outer, (_counts(axis, pool.count_include_pad) for axis in pool.axes)
            )
        pool.y.view(y)[...] = total

    return Prepared(run)


def prepare_reduce(problem: Reduce) -> Prepared:
    axes = tuple(range(len(problem.y.shape), len(problem.x.shape)))
    precision = {} if problem.mode in ("max", "min") else {"dtype": np.float64}

    @quietly
    def run(y: np.ndarray, x: np.ndarray) -> None:
        y[...] = getattr(np, problem.mode)(problem.x.view(x), axes, **precision)

    return Prepared(run)
