"""The backward pass, which computes each block of weights again. A task takes one head, so no sum is shared."""

from typing import NamedTuple

import numpy as np

from numkern.kernels.attention import blocks
from numkern.kernels.attention.blocks import (
    DK,
    DQ,
    DV,
    DY,
    STATISTICS,
    Place,
    Q,
    Y,
    keys_seen,
    pack,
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
from numkern.kernels.blocks.cpu.matrix import Matrix, copy, fill, matrix_of, shifted
from numkern.kernels.blocks.cpu.microkernel import Gathered
from numkern.kernels.blocks.cpu.packing import pack_panel
from numkern.kernels.blocks.cpu.walk import round_up
from numkern.kernels.compiler.simd import Bytes, Floats, Table, inline, lanes, load, routine, splat, store
from numkern.kernels.compiler.simd.exponential import exp_of_negative
from numkern.kernels.core.specs import Prepared, working_dtype
from numkern.kernels.runtime.cpu.interrupts import is_interrupted
from numkern.kernels.runtime.cpu.job import Job, Kernel
from numkern.kernels.runtime.cpu.scratch import Layout, Region, floats_at, table_at
from numkern.kernels.runtime.cpu.tasks import Tasks

_CHUNK = 128


class Plan(NamedTuple):
    common: blocks.Plan
    query_columns: Table  # where each query of a chunk lies in a row of `weights`
    weights: Region  # of a chunk against a block, in panels
    changes: Region  # the gradients of those scores
    dy: Region  # these two are in panels of queries
    dq: Region
    q_rows: Region  # and these four in panels of features
    dy_rows: Region
    dk: Region
    dv: Region
    peaks: Region
    shares: Region
    means: Region  # of the weights' gradients under the weights, which is y · dy


@routine
def _pack_features(rows: Matrix, count: int, features: int, panels: Floats) -> None:
    width = panel_width(panels)
    for first in range(0, features, width):
        pack_panel(
            shifted(rows, first * rows.column), count, min(width, features - first), panels + first * count, width
        )


@routine
def _unpack_features(panels: Floats, count: int, features: int, rows: Matrix) -> None:
    width = panel_width(panels)
    for first in range(0, features, width):
        panel = matrix_of(panels + first * count, width)
        copy(panel, shifted(rows, first * rows.column), count, min(width, features - first), panels)


@inline
def _take_means(dy: Floats, y: Floats, count: int, values: int, means: Floats) -> None:
    width = panel_width(dy)
    for query in range(0, count, lanes(dy)):
        start, total = (query - query % width) * values + query % width, splat(0.0, dy)
        for i in range(start, start + values * width, width):
            total += load(dy + i) * load(y + i)
        store(means + query, total)


@inline
def _through_panel(own: Plan, scratch: Floats, mask: Bytes, at: Place, i: int) -> None:
    """For the queries from the i-th of the chunk on: their weights, their scores' gradients, and a term of dq."""
    plan, width = own.common, panel_width(scratch)
    weights, changes = (
        floats_at(scratch, own.weights) + i * plan.block,
        floats_at(scratch, own.changes) + i * plan.block,
    )
    score(plan, scratch, mask, at, floats_at(scratch, plan.q) + i * plan.features, weights)
    values, dy = Gathered(floats_at(scratch, plan.v), plan.value_rows, plan.ramp), floats_at(scratch, own.dy)
    product(plan, scratch, values, at.keys, dy + i * plan.values, plan.values, at.queries, changes, False)
    scale = splat(plan.scale, scratch)
    for lane in range(0, at.queries, lanes(scratch)):
        left = at.queries - lane
        peak, share = (
            load(floats_at(scratch, own.peaks) + (i + lane), left),
            load(floats_at(scratch, own.shares) + (i + lane), left),
        )
        mean = load(floats_at(scratch, own.means) + (i + lane))
        for j in range(lane, at.keys * width, width):
            weight = exp_of_negative(load(weights + j) - peak) * share
            store(weights + j, weight)
            store(changes + j, (load(changes + j) - mean) * scale * weight)
    keys, dq = Gathered(floats_at(scratch, plan.k), plan.ramp, plan.key_rows), floats_at(scratch, own.dq)
    product(plan, scratch, keys, plan.features, changes, at.keys, at.queries, dq + i * plan.features, at.key > 0)


@routine
def _add_to_keys(
    own: Plan, scratch: Floats, factors: Floats, at: Place, skipped: int, rows: Floats, features: int, sums: Floats
) -> None:
    """Adds `factors` times the chunk's `rows` to the keys' sums, but for the queries that come before the keys."""
    plan, width = own.common, panel_width(scratch)
    left = Gathered(factors, plan.panel_rows, own.query_columns + skipped)
    for first in range(0, features, width):
        right, result = rows + (first * at.queries + skipped * width), sums + (first * plan.keys + at.key * width)
        product(plan, scratch, left, at.keys, right, at.queries - skipped, min(width, features - first), result, True)


@inline
def _through_block(own: Plan, scratch: Floats, mask: Bytes, at: Place) -> None:
    plan, width = own.common, panel_width(scratch)
    weights, changes, skipped = floats_at(scratch, own.weights), floats_at(scratch, own.changes), 0
    for i in range(0, at.queries, width):
        queries = min(width, at.queries - i)
        keys = min(at.keys, keys_seen(plan, at.query + i + queries - 1) - at.key)
        if keys > 0:
            _through_panel(own, scratch, mask, Place(at.head, at.query + i, queries, at.key, keys), i)
            fill(weights + (i * plan.block + keys * width), (at.keys - keys) * width, 0.0)
            fill(changes + (i * plan.block + keys * width), (at.keys - keys) * width, 0.0)
        else:
            skipped = i + width
    _add_to_keys(
        own, scratch, weights, at, skipped, floats_at(scratch, own.dy_rows), plan.values, floats_at(scratch, own.dv)
    )
    _add_to_keys(
        own, scratch, changes, at, skipped, floats_at(scratch, own.q_rows), plan.features, floats_at(scratch, own.dk)
    )


@Kernel
def _attend_back(
    tasks: Tasks,
    scratch: Floats,
    own: Plan,
    dq: Bytes,
    dk: Bytes,
    dv: Bytes,
    dy: Bytes,
    y: Bytes,
    peaks: Bytes,
    shares: Bytes,
    q: Bytes,
    k: Bytes,
    v: Bytes,
    mask: Bytes,
) -> None:
    plan, width = own.common, panel_width(scratch)
    dk_sums, dv_sums, dq_sums = floats_at(scratch, own.dk), floats_at(scratch, own.dv), floats_at(scratch, own.dq)
    spare = floats_at(scratch, own.dy_rows)
    clear(table_at(scratch, plan.queue))
    for head in tasks:
        fill(dk_sums, plan.keys * round_up(plan.features, width), 0.0)
        fill(dv_sums, plan.keys * round_up(plan.values, width), 0.0)
        for first in range(0, plan.queries, plan.chunk):
            count, given = min(plan.chunk, plan.queries - first), rows_of(plan, DY, dy, head, first)
            take_queries(plan, scratch, q, head, first, count)
            _pack_features(rows_of(plan, Q, q, head, first), count, plan.features, floats_at(scratch, own.q_rows))
            pack(given, count, plan.values, floats_at(scratch, own.dy))
            pack(rows_of(plan, Y, y, head, first), count, plan.values, spare)
            _take_means(floats_at(scratch, own.dy), spare, count, plan.values, floats_at(scratch, own.means))
            _pack_features(given, count, plan.values, spare)
            copy(
                rows_of(plan, STATISTICS, peaks, head, first),
                matrix_of(floats_at(scratch, own.peaks), 1),
                count,
                1,
                scratch,
            )
            copy(
                rows_of(plan, STATISTICS, shares, head, first),
                matrix_of(floats_at(scratch, own.shares), 1),
                count,
                1,
                scratch,
            )
            end = keys_seen(plan, first + count - 1)
            for key in range(0, end, plan.block):
                if is_interrupted(scratch):
                    return
                take_keys(plan, scratch, k, v, head, key, min(plan.block, end - key))
                _through_block(own, scratch, mask, Place(head, first, count, key, min(plan.block, end - key)))
            unpack(dq_sums, count, plan.features, rows_of(plan, DQ, dq, head, first))
        _unpack_features(dk_sums, plan.keys, plan.features, rows_of(plan, DK, dk, head, 0))
        _unpack_features(dv_sums, plan.keys, plan.values, rows_of(plan, DV, dv, head, 0))


def prepare(problem: Attention, threads: int) -> Prepared:
    dtype = working_dtype(problem.y.dtype)
    scratch, width = Layout(dtype), blocks.width_for(dtype)
    common = blocks.plan_for(problem, dtype, _CHUNK, scratch)
    chunk, block, keys = common.chunk, common.block, common.keys
    features, values = round_up(common.features, width), round_up(common.values, width)
    panels, lane = np.divmod(np.arange(chunk), width)
    sizes = [chunk * each for each in (block, block, values, features, features, values)]
    regions = map(scratch.floats, (*sizes, keys * features, keys * values, chunk, chunk, chunk))
    plan, cycles = Plan(common, panels * block * width + lane, *regions), blocks.cycles_of(common, 3)
    job = Job(_attend_back, dtype, plan, tasks=common.heads.steps, cycles=cycles, threads=threads, scratch=scratch.size)
    return Prepared(job, job.nbytes)
