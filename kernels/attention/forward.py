"""The forward pass. A task takes a chunk of one head's queries through all the keys."""

import math
from typing import Any, NamedTuple

from numkern.kernels.attention import blocks
from numkern.kernels.attention.blocks import (
    ADDED,
    STATISTICS,
    Place,
    Y,
    apply_mask,
    keys_seen,
    panel_width,
    product,
    rows_of,
    score,
    take_keys,
    take_queries,
    unpack,
)
from numkern.kernels.attention.problem import Attention
from numkern.kernels.blocks.cpu.lookahead import clear
from numkern.kernels.blocks.cpu.matrix import copy, fill, matrix_of
from numkern.kernels.blocks.cpu.microkernel import Gathered
from numkern.kernels.blocks.cpu.walk import ceil_div
from numkern.kernels.compiler.simd import Bytes, Floats, Vector, any_lane, inline, lanes, load, splat, store, where
from numkern.kernels.compiler.simd.exponential import exp_of_negative
from numkern.kernels.core.sizes import larger, smaller
from numkern.kernels.core.specs import Prepared, working_dtype
from numkern.kernels.runtime.cpu.interrupts import is_interrupted
from numkern.kernels.runtime.cpu.job import Job, Kernel
from numkern.kernels.runtime.cpu.scratch import Layout, Region, floats_at, table_at
from numkern.kernels.runtime.cpu.tasks import Tasks

_CHUNK = 256


class Plan(NamedTuple):
    common: blocks.Plan
    saves: bool
    adds: bool
    empty_row: float
    invalid_row: float
    scores: Region
    sums: Region  # of the weighted values, in panels
    peaks: Region
    totals: Region


@inline
def _finite(peak: Vector) -> Vector:
    """A query that has met only masked keys must get weights of 0, not NaN."""
    return where(peak == -math.inf, 0.0, peak)


@inline
def _without_nan(weight: Vector) -> Vector:
    """Only the total keeps a NaN, so that the end of the row can decide what becomes of it."""
    return where(weight > 0.0, weight, 0.0)


@inline
def _scale_lanes(panel: Floats, rows: int, factor: Vector) -> None:
    for i in range(0, rows * panel_width(panel), panel_width(panel)):
        store(panel + i, load(panel + i) * factor)


@inline
def _weigh(scores: Floats, keys: int, peaks: Floats, totals: Floats, sums: Floats, values: int) -> None:
    """For one vector of queries: turns scores into weights, and brings the earlier sums to the new peak."""
    width, old = panel_width(scores), load(peaks)
    peak = other = old
    for key in range(0, keys, 2):  # a NaN is passed over here, and reaches everything through the total
        a, b = load(scores + key * width), load(scores + min(key + 1, keys - 1) * width)
        peak, other = where(a > peak, a, peak), where(b > other, b, other)
    peak = where(other > peak, other, peak)
    store(peaks, peak)
    base, total = _finite(peak), splat(0.0, scores)
    for i in range(0, keys * width, width):
        weight = exp_of_negative(load(scores + i) - base)
        store(scores + i, _without_nan(weight))
        total += weight
    fading = exp_of_negative(old - base)
    store(totals, load(totals) * fading + total)
    if any_lane(peak > old):
        _scale_lanes(sums, values, _without_nan(fading))


@Kernel
def _attend(
    tasks: Tasks,
    scratch: Floats,
    own: Plan,
    y: Bytes,
    peaks_out: Bytes,
    shares_out: Bytes,
    q: Bytes,
    k: Bytes,
    v: Bytes,
    mask: Bytes,
    added: Bytes,
) -> None:
    plan, width = own.common, panel_width(scratch)
    scores, sums = floats_at(scratch, own.scores), floats_at(scratch, own.sums)
    peaks, totals = floats_at(scratch, own.peaks), floats_at(scratch, own.totals)
    values, chunks = (
        Gathered(floats_at(scratch, plan.v), plan.ramp, plan.value_rows),
        ceil_div(plan.queries, plan.chunk),
    )
    clear(table_at(scratch, plan.queue))
    for task in tasks:
        head, first = task // chunks, task % chunks * plan.chunk
        count = min(plan.chunk, plan.queries - first)
        take_queries(plan, scratch, q, head, first, count)
        fill(peaks, plan.chunk, -math.inf)
        fill(totals, plan.chunk, 0.0)
        end = keys_seen(plan, first + count - 1)
        for key in range(0, end, plan.block):
            if is_interrupted(scratch):
                return
            take_keys(plan, scratch, k, v, head, key, min(plan.block, end - key))
            for i in range(0, count, width):
                queries, panel = min(width, count - i), sums + i * plan.values
                keys = min(plan.block, keys_seen(plan, first + i + queries - 1) - key)
                if keys > 0:
                    at = Place(head, first + i, queries, key, keys)
                    score(plan, scratch, mask, at, floats_at(scratch, plan.q) + i * plan.features, scores)
                    if own.adds:
                        apply_mask(plan, scratch, ADDED, added, at, scores)
                    for j in range(0, queries, lanes(scratch)):
                        _weigh(
                            scores + j, keys, peaks + (i + j), totals + (i + j), panel + j, plan.values if key else 0
                        )
                    product(plan, scratch, values, plan.values, scores, keys, queries, panel, key > 0)
        for i in range(0, count, lanes(scratch)):
            total = load(totals + i)
            lost = where(total == 0.0, splat(own.empty_row, total), own.invalid_row)
            share = where(total > 0.0, 1.0 / total, lost)
            _scale_lanes(sums + (i - i % width) * plan.values + i % width, plan.values, share)
            store(totals + i, share)
            store(peaks + i, _finite(load(peaks + i)))
        unpack(sums, count, plan.values, rows_of(plan, Y, y, head, first))
        if own.saves:
            copy(matrix_of(peaks, 1), rows_of(plan, STATISTICS, peaks_out, head, first), count, 1, scratch)
            copy(matrix_of(totals, 1), rows_of(plan, STATISTICS, shares_out, head, first), count, 1, scratch)


def prepare(problem: Attention, threads: int) -> Prepared:
    dtype = working_dtype(problem.y.dtype)
    scratch, heads, queries = Layout(dtype), math.prod(problem.y.shape[:-2]), problem.y.shape[-2]
    common = blocks.plan_for(problem, dtype, smaller(_CHUNK, larger(heads * queries // (4 * threads), 32)), scratch)
    sizes = (common.block * blocks.width_for(dtype), common.chunk * common.values, common.chunk, common.chunk)
    options = bool(problem.statistics), bool(problem.added), problem.empty_row, problem.invalid_row
    plan, tasks = Plan(common, *options, *map(scratch.floats, sizes)), heads * ceil_div(queries, common.chunk)
    job = Job(
        _attend, dtype, plan, tasks=tasks, cycles=blocks.cycles_of(common, 1), threads=threads, scratch=scratch.size
    )

    def run(y: Any, q: Any, k: Any, v: Any, mask: Any, added: Any = None) -> None:
        job(y, None, None, q, k, v, mask, added)

    return Prepared((lambda *arrays: job(*arrays, None)) if problem.statistics else run, job.nbytes)
