"""Batch norm: with given statistics, with the batch's own, and the gradient of that."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.grid import Grid, cell_at, elementwise_grid, matrix_in
from numkern.kernels.blocks.cpu.matrix import Matrix, finish_writing, readable, row_of, with_rows, writable
from numkern.kernels.compiler.simd import Bytes, Floats, inline, lanes, load, splat, store
from numkern.kernels.core.slabs import Cut, Part, along, halves_of, in_slabs, outermost
from numkern.kernels.core.specs import Prepared, Spec, quietly, read_only, working_dtype
from numkern.kernels.mapreduce.cpu import reduce
from numkern.kernels.mapreduce.problem import Reduce
from numkern.kernels.norm.cpu import moments
from numkern.kernels.norm.problem import BatchNorm
from numkern.kernels.pointwise.activations import relu
from numkern.kernels.runtime.cpu.job import Job, Kernel
from numkern.kernels.runtime.cpu.tasks import Tasks

_Y, _X, _CENTRE, _FACTOR, _SHIFT, _DY, _GAIN = _ARRAYS = range(7)
_STATISTIC_BYTES = 256  # that NumPy needs for each

Prepare = Callable[[BatchNorm, int], Prepared]


class Plan(NamedTuple):
    grid: Grid
    has_dy: bool
    relu: bool


@Kernel
def _normalise(
    tasks: Tasks,
    scratch: Floats,
    plan: Plan,
    y: Bytes,
    x: Bytes,
    centre: Bytes,
    factor: Bytes,
    shift: Bytes,
    dy: Bytes,
    gain: Bytes,
) -> None:
    """y = (x - centre) * factor + shift + dy * gain, where a residual may stand for dy."""
    grid = plan.grid
    for task in tasks:
        cell = cell_at(grid, task)
        rows, columns, room = cell.rows, cell.columns, cell.rows * cell.columns
        values = with_rows(matrix_in(grid, cell, _X, x), rows, columns, scratch + _X * room)
        gradients = (
            with_rows(matrix_in(grid, cell, _DY, dy), rows, columns, scratch + _DY * room) if plan.has_dy else values
        )
        statistics = (
            readable(matrix_in(grid, cell, _CENTRE, centre), rows, columns, scratch + _CENTRE * room),
            readable(matrix_in(grid, cell, _FACTOR, factor), rows, columns, scratch + _FACTOR * room),
            readable(matrix_in(grid, cell, _SHIFT, shift), rows, columns, scratch + _SHIFT * room),
            readable(matrix_in(grid, cell, _GAIN, gain), rows, columns, scratch + _GAIN * room),
        )
        target = matrix_in(grid, cell, _Y, y)
        result = writable(target, columns, scratch)
        for row in range(rows):
            a, b, c = row_of(values, row, scratch), row_of(gradients, row, scratch), row_of(result, row, scratch)
            if statistics[0].column == 0:
                _normalise_row(True, plan, a, b, statistics, row, columns, c)
            else:
                _normalise_row(False, plan, a, b, statistics, row, columns, c)
        finish_writing(result, target, rows, columns, scratch)


@inline
def _normalise_row(
    one_channel: bool,
    plan: Plan,
    x: Floats,
    dy: Floats,
    statistics: tuple[Matrix, ...],
    row: int,
    columns: int,
    y: Floats,
) -> None:
    centres, factors = row_of(statistics[0], row, x), row_of(statistics[1], row, x)
    shifts, gains = row_of(statistics[2], row, x), row_of(statistics[3], row, x)
    centre, factor, shift, gain = splat(centres[0], x), splat(factors[0], x), splat(shifts[0], x), splat(gains[0], x)
    for i in range(0, columns, lanes(x)):
        count = columns - i
        if not one_channel:
            centre, factor, shift = load(centres + i, count), load(factors + i, count), load(shifts + i, count)
        # Centring first keeps the spread of values that lie far from zero.
        total = (load(x + i, count) - centre) * factor + shift
        if plan.has_dy:
            total += load(dy + i, count) * (gain if one_channel else load(gains + i, count))
        store(y + i, relu(total) if plan.relu else total, count)


def _normaliser(problem: BatchNorm, threads: int) -> Callable[..., None]:
    """A function of (y, x, mean, factor, shift, dy, gain). The statistics may be more precise than the kernel."""
    dtype = working_dtype(problem.y.dtype)
    statistic = Spec.dense(problem.statistics_shape, dtype).broadcast(problem.y.shape)
    addend, ones = problem.dy or problem.residual, np.ones(problem.statistics_shape, dtype)
    grid = elementwise_grid([problem.y, problem.x, statistic, statistic, statistic, addend, statistic], dtype)
    plan = Plan(grid, addend is not None, problem.relu)
    scratch = len(_ARRAYS) * grid.cell_values * dtype.itemsize
    job = Job(_normalise, dtype, plan, tasks=grid.cells, cycles=problem.y.size / 2, threads=threads, scratch=scratch)

    def normalise(
        y: np.ndarray,
        x: np.ndarray,
        mean: np.ndarray,
        factor: np.ndarray,
        shift: np.ndarray,
        dy: np.ndarray | None = None,
        gain: np.ndarray = ones,
    ) -> None:
        centre = np.asarray(mean, dtype, "C")
        if not np.can_cast(mean.dtype, dtype):
            lost_to_rounding = (centre - mean) * factor
            shift = shift + np.where(np.isfinite(centre), lost_to_rounding, 0)
        centre, factor, shift, gain = (
            read_only(np.array(each, dtype, order="C")) for each in (centre, factor, shift, gain)
        )
        job(y, x, centre, factor, shift, dy, gain)

    return normalise


def _inverse_deviation(var: np.ndarray, eps: float) -> np.ndarray:
    return 1 / np.sqrt(np.add(var, eps, dtype=np.float64))


def _halves(problem: BatchNorm) -> Iterator[tuple[BatchNorm, Cut]]:
    x, axis = problem.x, outermost(problem.x, problem.axes)
    if axis is None:
        return

    def cut(span: range, *arrays: np.ndarray | None) -> list[np.ndarray | None]:
        """An array has the shape of x or of the statistics, but for the residual, which comes last."""
        parts: list[np.ndarray | None] = []
        for position, array in enumerate(arrays):
            if array is None:
                parts.append(None)
            elif problem.residual and position == len(arrays) - 1:
                parts.append(Part(problem.residual, axis, span).of(array))
            else:
                parts.append(along(array, axis if array.shape == x.shape else problem.axes.index(axis), span))
        return parts

    for span in halves_of(range(x.shape[axis])):
        dy, residual = (each and Part(each, axis, span).spec for each in (problem.dy, problem.residual))
        part = problem._replace(
            x=Part(x, axis, span).spec, y=Part(problem.y, axis, span).spec, dy=dy, residual=residual
        )
        yield part, functools.partial(cut, span)


def _with_few_statistics(prepare: Prepare) -> Prepare:
    """Per activation, there are as many as a sample has values."""

    def needs(problem: BatchNorm) -> int:
        return problem.x.pick(problem.axes).size * _STATISTIC_BYTES

    return lambda problem, threads: in_slabs(problem, lambda part: prepare(part, threads), needs, _halves)


@_with_few_statistics
def prepare(problem: BatchNorm, threads: int) -> Prepared:
    normalise = _normaliser(problem, threads)

    @quietly
    def run(*arrays: np.ndarray) -> None:
        y, x, scale, shift, mean, var, *residual = arrays
        normalise(y, x, mean, scale * _inverse_deviation(var, problem.eps), shift, *residual)

    return Prepared(run)


@_with_few_statistics
def prepare_train(problem: BatchNorm, threads: int) -> Prepared:
    """The sums are taken about a first estimate of the mean, so that a large mean does not swamp the variance."""
    estimates = Spec.dense(problem.x.pick(problem.axes).shape, working_dtype(problem.y.dtype))
    estimate = reduce.prepare(Reduce(problem.x.pick(problem.axes + problem.other_axes), estimates, "mean"), threads)
    sums = moments.prepare(problem, threads)
    normalise = _normaliser(problem, threads)
    samples = problem.samples

    @quietly
    def run(y: np.ndarray, *arrays: np.ndarray) -> None:
        statistics, (x, scale, shift, running_mean, running_var, *residual) = arrays[:4], arrays[4:]
        centre = estimates.empty()
        estimate.run(centre, x)
        off, square = sums(x, None, centre) / samples
        mean = np.where(np.isfinite(centre), centre + off, centre)
        var = np.maximum(square - off * off, 0)
        normalise(y, x, mean, scale * _inverse_deviation(var, problem.eps), shift, *residual)
        _write_statistics(problem, statistics, mean, var, running_mean, running_var)

    return Prepared(run)


@_with_few_statistics
def prepare_grad(problem: BatchNorm, threads: int) -> Prepared:
    dtype = working_dtype(problem.y.dtype)
    sums = moments.prepare(problem, threads)
    normalise = _normaliser(problem, threads)
    samples = problem.samples

    @quietly
    def run(*arrays: np.ndarray) -> None:
        dx, dscale, dshift, dy, x, scale, mean, var = arrays
        centre, inverse = mean.astype(dtype), _inverse_deviation(var, problem.eps)
        total, product = sums(x, dy, centre)
        along_x, gain = (product + np.where(centre == mean, 0, (centre - mean) * total)) * inverse, scale * inverse
        dscale[...], dshift[...] = along_x, total
        normalise(dx, x, mean, gain * inverse * along_x / -samples, gain * total / -samples, dy, gain)

    return Prepared(run)


def _write_statistics(
    problem: BatchNorm, results: Sequence[np.ndarray], mean: np.ndarray, var: np.ndarray, *running: np.ndarray | None
) -> None:
    """`results` take the mean, the variance and their running values."""
    samples, momentum = problem.samples, problem.momentum
    results[0][...], results[1][...] = mean, var
    for result, old, new in zip(results[2:], running, (mean, var * samples / max(samples - 1, 1)), strict=True):
        if old is not None:
            result[...] = (1 - momentum) * old.astype(np.float64) + momentum * new
