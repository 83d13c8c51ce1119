"""What the forward and the backward pass share: a chunk of queries, and its scores against a block of keys.

The scores are held transposed, with a query in each lane. So the softmax needs no sums across lanes, and the keys and
values are the microkernel's left matrix, which needs no packing.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numkern.kernels.attention.problem import Attention
from numkern.kernels.blocks.cpu.lookahead import QUEUE_LENGTH
from numkern.kernels.blocks.cpu.matrix import Matrix, copy, fill, matrix_of, shifted, storage_of, transposed
from numkern.kernels.blocks.cpu.microkernel import Gathered, Panel, multiply
from numkern.kernels.blocks.cpu.walk import Walk, even_part, offset, round_up, walk_of
from numkern.kernels.compiler.simd import (
    NATIVE,
    TILE_ROWS,
    TILE_VECTORS,
    VECTOR_BYTES,
    Bytes,
    Floats,
    Table,
    first_lanes,
    inline,
    lanes,
    load,
    routine,
    splat,
    store,
    where,
)
from numkern.kernels.core.loops import Loop, merged
from numkern.kernels.core.sizes import larger, ramp, words_of
from numkern.kernels.core.specs import Spec
from numkern.kernels.runtime.cpu.scratch import Layout, Region, floats_at, table_at

Q, K, V, MASK, Y, STATISTICS, ADDED, DY, DQ, DK, DV = range(11)
_NO_MASK, _CHOOSING, _ADDING = range(3)
_MOST_KEYS = 16 * TILE_ROWS


class Plan(NamedTuple):
    heads: Walk
    arrays: Table  # for each: its storage, and its strides along rows and columns
    queries: int
    keys: int
    features: int
    values: int  # the features of v
    chunk: int  # queries, in whole panels
    block: int  # keys
    causal: bool
    masking: int
    hidden: float
    scale: float
    ramp: Table  # 0, 1, 2 and so on
    panel_rows: Table  # the same, times a panel's width
    key_rows: Table  # and times the features of k, and of v
    value_rows: Table
    queue: Region
    q: Region  # in panels
    k: Region
    v: Region
    mask: Region


class Place(NamedTuple):
    """Where a panel of scores lies among all."""

    head: int
    query: int
    queries: int
    key: int
    keys: int


@inline
def panel_width(like: Floats) -> int:
    return TILE_VECTORS * lanes(like)


@routine
def rows_of(plan: Plan, array: int, data: Bytes, head: int, first: int) -> Matrix:
    entry = plan.arrays + 3 * array
    return Matrix(data + (offset(plan.heads, head, array) + first * entry[1]), entry[0], entry[1], entry[2])


@routine
def pack(rows: Matrix, count: int, features: int, panels: Floats) -> None:
    """Transposes the rows into panels, each (features, width). Zeros fill the last one up."""
    width = panel_width(panels)
    for first in range(0, count, width):
        panel = panels + first * features
        if count - first < width:
            fill(panel, features * width, 0.0)
        copy(
            shifted(rows, first * rows.row),
            transposed(matrix_of(panel, width)),
            min(width, count - first),
            features,
            panels,
        )


@routine
def unpack(panels: Floats, count: int, features: int, rows: Matrix) -> None:
    width = panel_width(panels)
    for first in range(0, count, width):
        panel = transposed(matrix_of(panels + first * features, width))
        copy(panel, shifted(rows, first * rows.row), min(width, count - first), features, panels)


@inline
def take_queries(plan: Plan, scratch: Floats, q: Bytes, head: int, first: int, count: int) -> None:
    panels = floats_at(scratch, plan.q)
    pack(rows_of(plan, Q, q, head, first), count, plan.features, panels)
    for i in range(0, round_up(count, panel_width(panels)) * plan.features, lanes(panels)):
        store(panels + i, load(panels + i) * plan.scale)


@inline
def take_keys(plan: Plan, scratch: Floats, k: Bytes, v: Bytes, head: int, first: int, count: int) -> None:
    """A copy lies close together in the cache, however the heads are interleaved."""
    copy(
        rows_of(plan, K, k, head, first),
        matrix_of(floats_at(scratch, plan.k), plan.features),
        count,
        plan.features,
        scratch,
    )
    copy(
        rows_of(plan, V, v, head, first),
        matrix_of(floats_at(scratch, plan.v), plan.values),
        count,
        plan.values,
        scratch,
    )


@inline
def keys_seen(plan: Plan, last_query: int) -> int:
    return min(plan.keys, last_query + 1) if plan.causal else plan.keys


@inline
def product(
    plan: Plan, scratch: Floats, a: Gathered, rows: int, b: Floats, depth: int, columns: int, c: Floats, add: bool
) -> None:
    """b and c are panels."""
    multiply(a, rows, Panel(b, panel_width(b), depth, columns), c, plan.panel_rows, add, table_at(scratch, plan.queue))


@routine
def apply_mask(plan: Plan, scratch: Floats, array: int, mask: Bytes, at: Place, scores: Floats) -> None:
    width, given = panel_width(scores), rows_of(plan, array, mask, at.head, at.query)
    chooses, hidden = array == MASK and plan.masking == _CHOOSING, splat(plan.hidden, scores)
    given, turned = shifted(given, at.key * given.column), floats_at(scratch, plan.mask)
    is_shared = given.row == 0  # among the queries, as for padded keys
    if is_shared or given.storage != NATIVE:  # only rows are converted in vectors
        rows = matrix_of(turned + plan.block * width, at.keys)
        copy(given, rows, 1 if is_shared else at.queries, at.keys, scores)
        given = rows
    if not is_shared:
        copy(given, transposed(matrix_of(turned, width)), at.queries, at.keys, scores)
    for key in range(at.keys):
        for lane in range(0, at.queries, lanes(scores)):
            i = key * width + lane
            term = splat(turned[plan.block * width + key], scores) if is_shared else load(turned + i, at.queries - lane)
            old = load(scores + i)
            store(scores + i, where(term != 0.0, old, hidden) if chooses else old + term)


@routine
def score(plan: Plan, scratch: Floats, mask: Bytes, at: Place, queries: Floats, scores: Floats) -> None:
    width, keys = panel_width(scores), Gathered(floats_at(scratch, plan.k), plan.key_rows, plan.ramp)
    product(plan, scratch, keys, at.keys, queries, plan.features, at.queries, scores, False)
    if plan.masking != _NO_MASK:
        apply_mask(plan, scratch, MASK, mask, at, scores)
    if plan.causal:
        for key in range(max(at.query + 1 - at.key, 0), at.keys):
            earlier = min(at.key + key - at.query, at.queries)
            for lane in range(0, earlier, lanes(scores)):
                row = scores + (key * width + lane)
                is_earlier = first_lanes(splat(1.0, row), earlier - lane, 0.0) > 0.0
                store(row, where(is_earlier, -math.inf, load(row)))


def width_for(dtype: np.dtype) -> int:
    return TILE_VECTORS * VECTOR_BYTES // dtype.itemsize


def plan_for(problem: Attention, dtype: np.dtype, chunk: int, scratch: Layout) -> Plan:
    specs: Sequence[Spec | None] = (*problem[:5], problem.statistics, problem.added, *problem.gradients)
    *stack, queries, values = problem.y.shape
    (keys, features), width = problem.k.shape[-2:], width_for(dtype)
    loops = merged(
        Loop(size, tuple(each.strides[axis] if each else 0 for each in specs)) for axis, size in enumerate(stack)
    )
    rows = [(storage_of(each.dtype, dtype), *each.strides[-2:]) if each else (NATIVE, 0, 0) for each in specs]
    arrays = words_of([word for row in rows for word in row])
    chunk, block = round_up(even_part(queries, chunk), width), round_up(even_part(keys, _MOST_KEYS), TILE_ROWS)
    masking = _NO_MASK if not problem.mask else _CHOOSING if problem.mask.dtype == bool else _ADDING
    longest = larger(larger(features, values), block)
    sizes, tables = (
        (queries, keys, features, values, chunk, block),
        (ramp(longest), ramp(longest, width), ramp(longest, features), ramp(longest, values)),
    )
    q, k, v, mask = map(scratch.floats, (chunk * features, block * features, block * values, 2 * block * width))
    queue = scratch.table(QUEUE_LENGTH)
    settings = problem.causal, masking, problem.hidden, problem.scale
    return Plan(walk_of(loops), arrays, *sizes, *settings, *tables, queue, q, k, v, mask)


def cycles_of(plan: Plan, products: int) -> float:
    """For so many products with k, and as many with v."""
    pairs = plan.heads.steps * plan.queries * plan.keys
    return pairs * (products * (plan.features + plan.values) / 16 + 1) + 2000 * plan.heads.steps
