"""`GroupQueryAttention`: a decoder's attention, with its rotary embedding and its cache of keys and values."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

import numkern as nk
from numkern.kernels.core.sizes import larger
from numkern.onnx.operators.attention import attended, both, in_heads, joined_heads, rotated, spelt_out
from numkern.onnx.operators.checks import check_shape, unless
from numkern.onnx.operators.microsoft.attention import angles_at, check_bias
from numkern.onnx.operators.microsoft.table import Count, Flag, contributed
from numkern.onnx.operators.shapes import pieces
from numkern.onnx.operators.table import Array, Indices, Known, filled, like, number, positions


def _check(attributes: Mapping[str, Any]) -> None:
    if attributes["num_heads"] % attributes["kv_num_heads"]:
        raise ValueError("kv_num_heads must divide num_heads")
    window = attributes["local_window_size"]
    if window != -1 and (window < 1 or not attributes["causal"]):
        raise ValueError(f"local_window_size is {window}, but must be -1, or above 0 in causal attention")


def _heads_of(q: Array, k: Array, v: Array, heads: int, kv_heads: int) -> tuple[Array, Array, Array]:
    if q.ndim != 3 or (k is None) != (v is None):
        raise ValueError("the query must be (batch, steps, features), and have both a key and a value or neither")
    if k is None:
        q, k, v = pieces(in_heads(q, heads + 2 * kv_heads), [heads, kv_heads, kv_heads], 1)
        return q, k, v
    q, k, v = in_heads(q, heads), in_heads(k, kv_heads), in_heads(v, kv_heads)
    check_shape("the key, in heads,", k, *((q.shape[0], kv_heads, steps, q.shape[3]) for steps in (q.shape[2], 0)))
    check_shape("the value, in heads,", v, k.shape)
    return q, k, v


def _cached(past: Array, new: Array, kept: Array, ends: Array, room: int) -> Array:
    """Returns each sequence's first `kept` rows of the past, then the new rows up to its end, and then zeros."""
    batch, heads, steps, features = new.shape
    parts = [new, filled(new, (batch, heads, 1, features))]
    cached = 0
    if past is not None:
        check_shape("a past state", past, (batch, heads, *past.shape[2:3], features))
        cached = past.shape[2]
        parts.insert(0, past)
    rows = positions(new, room, 1)
    sources = np.where(rows < kept, rows, np.where(rows < ends, rows - kept + cached, cached + steps))
    return np.take_along_axis(np.concatenate(parts, 2), sources, 2)


def _positions_of(own: Array, total: int, position_ids: Array, is_prompt: bool) -> Array:
    """As ONNX Runtime documents it, a prompt counts on from the first of all position_ids."""
    batch, _, steps, _ = own.shape
    if position_ids is None:
        return np.minimum(own, total - 1).reshape(batch, steps)  # Only padding can lie beyond.
    if position_ids.ndim != 2 or position_ids.shape[0] != batch or position_ids.shape[1] < steps:
        raise ValueError(f"position_ids has shape {position_ids.shape}, but must have {(batch, steps)}")
    return position_ids[:1, :1] + positions(own, steps) if is_prompt else position_ids[:, :steps]


@contributed("GroupQueryAttention", most_outputs=4, check=_check)
def _group_query_attention(
    q: Array,
    k: Array = None,
    v: Array = None,
    past_k: Array = None,
    past_v: Array = None,
    seqlens_k: Indices = ...,
    total_sequence_length: Known = ...,
    cos: Array = None,
    sin: Array = None,
    position_ids: Indices = None,
    attention_bias: Array = None,
    head_sink: Array = None,
    k_scale: None = None,
    v_scale: None = None,
    q_norm_weight: Array = None,
    k_norm_weight: Array = None,
    query_seqlens: Indices = None,
    *,
    num_heads: Count,
    kv_num_heads: Count,
    causal: Flag = 1,
    do_rotary: Flag = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: Literal["NONE"] = "NONE",
    kv_cache_bit_width: Literal[0] = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: Literal[0, 1, 2] = 0,
    rotary_interleaved: Flag = 0,
    scale: float = 0.0,
    sliding_window_cache: Literal[0] = 0,
    smooth_softmax: Literal[-1, 0, 1] = -1,
    softcap: float = 0.0,
    v_quant_type: Literal["NONE"] = "NONE",
) -> tuple[Array, ...]:
    q, k, v = _heads_of(q, k, v, num_heads, kv_num_heads)
    batch, _, steps, features = q.shape
    total = number(total_sequence_length)
    if total < larger(steps, 1):
        raise ValueError(f"total_sequence_length is {total}, but must be above 0 and cover the {steps} new tokens")
    if (past_k is None) != (past_v is None):
        raise ValueError("it must have both past_key and past_value, or neither")
    cached = 0 if past_k is None else past_k.shape[2]
    check_shape("seqlens_k", seqlens_k, (batch,), (batch, 1), *[()] * (batch == 1))
    check_shape("query_seqlens", query_seqlens, (batch,))

    # A sequence that is shorter than the query is a prompt with padding at its end.
    ends = seqlens_k.astype(np.int64).reshape(batch, 1, 1, 1) + 1
    is_prompt = query_seqlens is None and steps == total
    if query_seqlens is None:
        counts = np.minimum(ends, steps) if is_prompt else 0 * ends + steps
    else:
        counts = query_seqlens.reshape(ends.shape)
    starts = ends - counts
    kept = starts if k.shape[2] else ends
    is_bad = (ends < 1) | (ends > total) | (counts < 0) | (counts > steps) | (starts < 0) | (kept > cached)
    error = IndexError("a length in seqlens_k or query_seqlens does not fit total_sequence_length and the past state")
    ends, starts, kept = (unless(is_bad, error, each) for each in (ends, starts, kept))
    own = starts + positions(q, steps, 1)

    if q_norm_weight is not None:
        q = nk.rms_norm(q, q_norm_weight, eps=q_norm_epsilon or qk_norm_epsilon)
    if k_norm_weight is not None:
        k = nk.rms_norm(k, k_norm_weight, eps=k_norm_epsilon or qk_norm_epsilon)
    if do_rotary:
        if cos is None or sin is None:
            raise ValueError("do_rotary needs cos_cache and sin_cache")
        cos, sin = angles_at(cos, sin, _positions_of(own, total, position_ids, is_prompt))
        q = rotated(q, cos, sin, rotary_interleaved)
        k = rotated(k, cos, sin, rotary_interleaved) if k.shape[2] else k
    written = kept + k.shape[2] if is_prompt else ends
    present = [_cached(*pair, kept, written, larger(total, cached)) for pair in ((past_k, k), (past_v, v))]

    keys = positions(q, total)
    is_plain = head_sink is None and smooth_softmax != 1 and not softcap and not qk_output
    skips_half = bool(causal) and is_plain and is_prompt  # The kernel then hides the later keys itself.
    is_visible = keys < (np.minimum(own + 1, ends) if causal and not skips_half else ends)
    if local_window_size > 0:
        is_visible = is_visible & (keys > own - local_window_size)
    check_bias(attention_bias, q, total)
    check_shape("head_sink", head_sink, (num_heads,))
    mask = both(attention_bias, is_visible)
    k = present[0][:, :, :total]
    # A weight of 0 would not hide a NaN in a prompt's padding.
    v = _cached(None, v, kept, ends, total) if is_prompt and v.shape[2] else present[1][:, :, :total]
    scale = scale or max(features, 1) ** -0.5
    if is_plain:
        return joined_heads(attended(q, k, v, mask, skips_half, scale)), *present
    sinks = filled(q, (num_heads,)) if head_sink is None and smooth_softmax == 1 else head_sink
    y, (_, _, biased, weights) = spelt_out(q, k, v, mask, scale, softcap, sinks)
    shown = [like(np.where(is_visible, biased, 0) if qk_output == 1 else weights, q)] if qk_output else []
    return joined_heads(like(y, q)), *present, *shown
