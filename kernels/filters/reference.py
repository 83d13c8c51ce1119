"""Rank filters by sorting each window, with NumPy or CuPy. The other filters' reference is their composite."""

from typing import Any

import numpy as np

from numkern.kernels.core.conversions import assign, unflushed
from numkern.kernels.core.padding import pad_with_copies
from numkern.kernels.core.specs import Prepared, Spec, quietly, xp_of
from numkern.kernels.filters.precision import lanes_of
from numkern.kernels.filters.problem import CONSTANT, Filter, Stage

_MOST_VALUES = 1 << 22  # that are sorted at once


def _padded(problem: Filter, x: Any) -> Any:
    for axis, _, before, after, mode in problem.stages[0].sides:
        widths = [(before, after) if i == axis else (0, 0) for i in range(x.ndim)]
        x = (
            xp_of(x).pad(x, widths, constant_values=x.dtype.type(problem.cval))
            if mode == CONSTANT
            else pad_with_copies(x, widths, mode)
        )
    return x


def _ranked(windows: Any, stage: Stage) -> Any:
    """A NaN is looked for apart, since a GPU's sort may put one first if its sign is set."""
    xp = xp_of(windows)
    if stage.numbers is None:
        values = xp.sort(windows)[:, stage.rank]
    else:
        order, rows = xp.argsort(windows), xp.arange(len(windows))
        places = (xp.asarray(stage.values())[order].cumsum(axis=1) <= stage.rank).sum(axis=1)
        values = windows[rows, order[rows, places]]
    return xp.where((windows != windows).any(axis=1), np.nan, values) if windows.dtype.kind == "f" else values


def prepare_rank(problem: Filter) -> Prepared:
    (stage,), shape, lanes = problem.stages, problem.y.shape, lanes_of(problem)

    @quietly
    def run(y: Any, x: Any, weights: None = None) -> None:
        xp, padded = xp_of(x), _padded(problem, unflushed(x if x.dtype == lanes else x.astype(lanes)))
        flat, pitches = padded.ravel(), Spec.dense(padded.shape, np.dtype(np.uint8)).strides
        taps = xp.asarray(np.argwhere(stage.mask()) @ [pitches[side.axis] for side in stage.sides])
        results, count = xp.empty(y.size, flat.dtype), max(_MOST_VALUES // stage.terms, 1)
        for first in range(0, y.size, count):
            rest = xp.arange(first, min(first + count, y.size))
            corners = xp.zeros_like(rest)
            for size, pitch in zip(shape[::-1], pitches[::-1], strict=True):
                rest, corners = rest // size, corners + rest % size * pitch
            results[first : first + count] = _ranked(flat[corners[:, None] + taps], stage)
        is_truncated = flat.dtype.kind == "f" and y.dtype.kind != "f"
        assign(y, (results.astype(np.int64) if is_truncated else results).reshape(shape))

    return Prepared(run)
