"""Attention, on a chunk of the queries at a time, so that the scores never take memory all at once."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from numkern.dispatch.ops.attention import (
    ATTENTION,
    ATTENTION_FORMULA,
    ATTENTION_GRAD,
    AttentionSettings,
    FormulaSettings,
    stack_of,
)
from numkern.dispatch.ops.softmax import SOFTMAX, SoftmaxSettings
from numkern.dispatch.registry import SAVING
from numkern.fusion.composites.composite import Array, AsGiven, body_of
from numkern.fusion.gradients.rules import Forward, apply, gradient_of, wide, with_saved
from numkern.fusion.tracing.functions.table import positions

_CHUNK = 256


class _Chunk(NamedTuple):
    rows: tuple[Any, ...]  # its index
    scores: Array


def _scale(q: Array, settings: AttentionSettings) -> float:
    return 1 / math.sqrt(max(q.shape[-1], 1)) if settings.scale is None else settings.scale


def _for_each_head(q: Array, k: Array, v: Array) -> list[Array]:
    stack, members = stack_of(q, k, v)
    k, v = (x.repeat(members, -3) if members > 1 and x.shape[-3:-2] not in ((), (1,)) else x for x in (k, v))
    return [np.broadcast_to(x, (*stack, *x.shape[-2:])) for x in (q, k, v)]


def _masked(scores: Array, mask: Array, rows: tuple[Any, ...], hidden: float) -> Array:
    if mask is None:
        return scores
    part = mask[rows] if mask.ndim > 1 and mask.shape[-2] > 1 else mask
    return np.where(part, scores, hidden) if mask.dtype == bool else scores + part.astype(scores.dtype)


def _chunks(q: Array, k: Array, mask: Array, settings: AttentionSettings, hidden: float = -np.inf) -> Iterator[_Chunk]:
    queries, keys = q.shape[-2], k.shape[-2]
    for first in range(0, max(queries, 1), _CHUNK):
        rows = (..., slice(first, first + _CHUNK), slice(None))
        scores = _masked((q[rows] * _scale(q, settings)) @ k.mT, mask, rows, hidden)
        if settings.causal:
            scores = np.where(
                positions(q, keys, 0, np.int32) <= positions(q, queries, 1, np.int32)[rows], scores, -np.inf
            )
        yield _Chunk(rows, scores)


def _joined(chunks: Any) -> Array:
    return np.concatenate(chunks, -2) if len(chunks) > 1 else chunks[0]


@body_of(SAVING[ATTENTION])
def _saving(q: Array, k: Array, v: Array, mask: AsGiven, settings: AttentionSettings) -> tuple[Array, ...]:
    """Vaswani and others (2017). Also each row's largest score, and 1 over its sum of exponentials."""
    (q, k, v), results = _for_each_head(q, k, v), []
    for _, scores in _chunks(q, k, mask, settings):
        peak = (scores.max if k.shape[-2] else scores.sum)(-1, keepdims=True)
        peak = np.where(peak == -np.inf, 0, peak)
        terms = np.exp(scores - peak)
        total = terms.sum(-1, keepdims=True)
        share = np.where(total == 0, 0, 1 / total)
        results.append(((terms @ v) * share, peak, share))
    return tuple(map(_joined, zip(*results, strict=True)))


@body_of(ATTENTION)
def _attention(q: Array, k: Array, v: Array, mask: AsGiven, settings: AttentionSettings) -> Array:
    return _saving(q, k, v, mask, settings)[0]


@body_of(ATTENTION_FORMULA)
def _formula(q: Array, k: Array, v: Array, mask: AsGiven, added: AsGiven, settings: FormulaSettings) -> Array:
    (q, k, v), results = _for_each_head(q, k, v), []
    for rows, scores in _chunks(q, k, mask, AttentionSettings(False, settings.scale), settings.hidden):
        weights = apply(SOFTMAX, [_masked(scores, added, rows, settings.hidden)], SoftmaxSettings(-1))
        results.append((np.where(np.isnan(weights), 0, weights) if settings.clears_nan else weights) @ v)
    return _joined(results)


def _through_softmax(chunk: _Chunk, dy: Array, y: Array, peaks: Array, shares: Array, v: Array) -> tuple[Array, Array]:
    """The weights, and the gradient of the scores."""
    dy, y, peaks, shares = (each[chunk.rows] for each in (dy, y, peaks, shares))
    weights = np.exp(chunk.scores - peaks) * shares
    return weights, weights * (dy @ v.mT - (dy * y).sum(-1, keepdims=True))


@body_of(ATTENTION_GRAD)
def _attention_grad(
    dy: Array,
    y: Array,
    peaks: Array,
    shares: Array,
    q: Array,
    k: Array,
    v: Array,
    mask: AsGiven,
    settings: AttentionSettings,
) -> tuple[Array, ...]:
    (q, k, v), scale, dq = _for_each_head(q, k, v), _scale(q, settings), []
    dk: Array = None
    dv: Array = None
    for chunk in _chunks(q, k, mask, settings):
        weights, changes = _through_softmax(chunk, dy, y, peaks, shares, v)
        dq.append(changes @ k * scale)
        to_k, to_v = changes.mT @ q[chunk.rows] * scale, weights.mT @ dy[chunk.rows]
        dk, dv = (to_k, to_v) if dk is None else (dk + to_k, dv + to_v)
    return _joined(dq), dk, dv


def _mask_gradient(dy: Array, saved: list[Array], inputs: list[Array], settings: AttentionSettings) -> Array:
    """It is left out of the program unless something reads it."""
    dy, y, peaks, shares, *arrays = (
        wide(each).astype(saved[1].dtype, copy=False) for each in (dy, *saved, *inputs[:3])
    )
    (q, k, v), mask = _for_each_head(*arrays), inputs[3]
    shape = (1,) * (dy.ndim - mask.ndim) + mask.shape
    axes = tuple(axis for axis, size in enumerate(shape) if size == 1)
    changes = (_through_softmax(chunk, dy, y, peaks, shares, v)[1] for chunk in _chunks(q, k, mask, settings))
    return _joined([each.sum(axes, keepdims=True) for each in changes])


@gradient_of(ATTENTION, SAVING[ATTENTION])
def _attention_gradient(f: Forward) -> list[Any]:
    saved = with_saved(f)
    dq, *shared = apply(ATTENTION_GRAD, (f.dy, *saved, *f.inputs), f.settings)
    if (members := stack_of(*f.inputs[:3])[1]) > 1:
        shared = [
            wide(x).reshape(*x.shape[:-3], x.shape[-3] // members, members, *x.shape[-2:]).sum(-3) for x in shared
        ]
    is_added = f.inputs[3] is not None and f.inputs[3].dtype != bool
    return [dq, *shared, _mask_gradient(f.dy, saved, f.inputs, f.settings) if is_added else None]
