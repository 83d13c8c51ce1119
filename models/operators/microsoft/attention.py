"""Attention as BERT and GPT-2 have it, and rotary embeddings."""

from typing import Any, Literal

import numpy as np

import numkern as nk
from numkern.onnx.operators.attention import attended, both, in_heads, joined_heads, rotated, spelt_out
from numkern.onnx.operators.checks import check_shape, rows_at, unless
from numkern.onnx.operators.microsoft.dynamic import integer_product
from numkern.onnx.operators.microsoft.table import Count, Flag, contributed
from numkern.onnx.operators.shapes import pieces
from numkern.onnx.operators.table import (
    Array,
    Indices,
    Known,
    beside,
    like,
    number,
    positions,
    wide,
    with_attributes_of,
)


def check_bias(bias: Array, q: Array, keys: int) -> None:
    batch, heads, steps = q.shape[:3]
    check_shape("attention_bias", bias, *((a, b, steps, keys) for a in (batch, 1) for b in (heads, 1)))


def _visible(mask: Array, batch: int, steps: int, keys: int) -> Array:
    """Returns which keys count, for the scores to broadcast with. A vector has where they end, and then where they
    start. A third form of it goes on with sums of the lengths, which say nothing new.
    """
    vectors = (batch,), (2 * batch,), (3 * batch + 2,)
    check_shape("the mask", mask, (batch, keys), (batch, steps, keys), *vectors, (batch, 1), (1, 1))
    if mask.ndim > 1:
        return (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0
    has_starts = mask.shape == (2 * batch,)
    bounds = mask if has_starts else mask[:batch]
    bounds = unless((bounds < 0) | (bounds > keys), IndexError("a length in its mask is out of range"), bounds)
    bounds, places = bounds.reshape(-1, 1, 1, 1), positions(mask, keys)
    return (places < bounds[:batch]) & (places >= bounds[batch:]) if has_starts else places < bounds


def _masked_attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array,
    bias: Array,
    earlier: int,
    shows_scores: bool = False,
    *,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: Flag = 0,
) -> tuple[Array, Array]:
    """Returns the joined heads, and the scores if they are asked for. So many keys come before the first query."""
    batch, _, steps, features = q.shape
    keys = k.shape[2]
    check_shape("the key", k, (*q.shape[:2], keys, features))
    check_shape("the value", v, (*k.shape[:3], v.shape[3]))
    check_bias(bias, q, keys)
    added = bias
    if mask is not None:
        hiding = np.where(_visible(mask, batch, steps, keys), 0, beside(q, mask_filter_value, wide(q).dtype))
        added = hiding if bias is None else hiding + bias
    is_causal = bool(unidirectional) and steps > 1
    if is_causal and keys != earlier + steps:
        raise ValueError(
            f"unidirectional attention needs a new key for each query, but has {keys - earlier} for {steps}"
        )
    if is_causal and (earlier or shows_scores):
        added = both(added, positions(q, keys) <= positions(q, steps, 1) + earlier)
        is_causal = False
    scale = scale or max(features, 1) ** -0.5
    if not shows_scores:
        return joined_heads(attended(q, k, v, added, is_causal, scale)), None
    y, (_, _, scores, _) = spelt_out(q, k, v, added, scale)
    return like(joined_heads(y), q), like(np.maximum(scores, np.finfo(scores.dtype).min), q)


def _after_past(past: Array, new: Array) -> Array:
    if past is None:
        return new
    if past.ndim != 4 or (*past.shape[:2], past.shape[3]) != (*new.shape[:2], new.shape[3]):
        raise ValueError(f"a past state has shape {past.shape}, which does not fit the new one's, {new.shape}")
    return np.concatenate([past, new], 2)


@with_attributes_of(_masked_attention)
def _self_attention(
    projected: Array,
    mask: Array,
    past: Array,
    bias: Array,
    *,
    num_heads: Count,
    outputs: int,
    do_rotary: Literal[0] = 0,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: list[Count] | None = None,
    rotary_embedding_dim: int = 0,
    **shared: Any,
) -> Any:
    """`projected` has the queries, the keys and the values side by side."""
    if projected.ndim != 3:
        raise ValueError(f"the input has {projected.ndim} axes, but must be (batch, steps, features)")
    q, k, v = (
        in_heads(each, num_heads) for each in pieces(projected, qkv_hidden_sizes or [projected.shape[2] // 3] * 3, 2)
    )
    if past is not None:
        if past.shape[:1] != (2,):
            raise ValueError(f"past has shape {past.shape}, but must have the keys and the values along its first axis")
        k, v = _after_past(past[0], k), _after_past(past[1], v)
    y, _ = _masked_attention(q, k, v, mask, bias, 0 if past is None else past.shape[3], **shared)
    return (y, np.stack([k, v])) if outputs > 1 else y


@contributed("Attention", most_outputs=2)
@with_attributes_of(_self_attention)
def _attention(
    x: Array,
    weights: Array,
    bias: Array = None,
    mask_index: Indices = None,
    past: Array = None,
    attention_bias: Array = None,
    past_sequence_length: None = None,
    **shared: Any,
) -> Any:
    check_shape("bias", bias, weights.shape[1:])
    return _self_attention(nk.gemm(x, weights, bias), mask_index, past, attention_bias, **shared)


@contributed("QAttention", most_outputs=2)
@with_attributes_of(_self_attention)
def _quantised_attention(
    x: Array,
    weights: Array,
    bias: Array,
    x_scale: Array,
    weight_scale: Array,
    mask_index: Indices = None,
    x_zero: Array = None,
    weight_zero: Array = None,
    past: Array = None,
    **shared: Any,
) -> Any:
    projected = integer_product(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _self_attention(projected, mask_index, past, None, **shared)


def _unpacked(packed: Array, count: int) -> list[Array]:
    if packed.ndim != 5 or packed.shape[3] != count:
        raise ValueError(
            f"a packed input has shape {packed.shape}, but must be (batch, steps, heads, {count}, features)"
        )
    batch, steps, heads, _, features = packed.shape
    return [packed[:, :, :, place].reshape(batch, steps, heads * features) for place in range(count)]


def _written_into(buffer: Array, new: Array, start: int) -> Array:
    end = start + new.shape[2]
    if start < 0 or end > buffer.shape[2]:
        raise IndexError(f"past_sequence_length is {start}, but must be from 0 to {buffer.shape[2] - new.shape[2]}")
    return np.concatenate([_after_past(buffer[:, :, :start], new), buffer[:, :, end:]], 2)


def _of_beams(past: Array, sources: Array) -> Array:
    """`sources` is (searches, beams, steps). It says from which beam of its search each earlier step comes."""
    if sources is None:
        return past
    batch, _, steps, _ = past.shape
    if sources.ndim != 3 or sources.shape[0] * sources.shape[1] != batch or sources.shape[2] < steps:
        raise ValueError(f"cache_indirection has shape {sources.shape}, which does not fit a past of {past.shape}")
    searches, beams, _ = sources.shape
    sources = sources[:, :, :steps]
    sources = unless((sources < 0) | (sources >= beams), IndexError("a beam's number is out of range"), sources)
    return np.take_along_axis(past, (sources + beams * positions(past, searches, 2)).reshape(batch, 1, steps, 1), 0)


@contributed("MultiHeadAttention", most_outputs=4)
@with_attributes_of(_masked_attention)
def _multi_head_attention(
    q: Array,
    k: Array = None,
    v: Array = None,
    bias: Array = None,
    key_padding_mask: Indices = None,
    attention_bias: Array = None,
    past_k: Array = None,
    past_v: Array = None,
    past_sequence_length: Known = None,
    cache_indirection: Indices = None,
    *,
    num_heads: Count,
    outputs: int,
    **shared: Any,
) -> tuple[Array, ...]:
    if k is None:
        q, k, v = _unpacked(q, 3)
    elif v is None:
        k, v = _unpacked(k, 2)
    if (past_k is None) != (past_v is None):
        raise ValueError("it must have both past_key and past_value, or neither")
    if bias is not None:
        widths = [each.shape[2] if each.ndim == 3 else num_heads * each.shape[-1] for each in (q, k, v)]
        # Keys and values that come in heads are an earlier step's, which has added their bias.
        q, k, v = (x + own if x.ndim == 3 else x for x, own in zip((q, k, v), pieces(bias, widths, 0), strict=True))
    q, k, v = (in_heads(each, num_heads) for each in (q, k, v))
    earlier = 0 if past_k is None else past_k.shape[2]
    if past_k is None or past_sequence_length is None:
        if cache_indirection is not None:
            raise ValueError("cache_indirection needs a past state and past_sequence_length")
        k, v = present = _after_past(past_k, k), _after_past(past_v, v)
    else:
        earlier = number(past_sequence_length)
        present = _written_into(past_k, k, earlier), _written_into(past_v, v, earlier)
        k = _after_past(_of_beams(past_k[:, :, :earlier], cache_indirection), k)
        v = _after_past(_of_beams(past_v[:, :, :earlier], cache_indirection), v)
    y, scores = _masked_attention(q, k, v, key_padding_mask, attention_bias, earlier, outputs > 3, **shared)
    return y, *present, scores


def angles_at(cos: Array, sin: Array, position_ids: Array) -> list[Array]:
    if cos.ndim != 2 or cos.shape != sin.shape:
        raise ValueError(f"cos has shape {cos.shape} and sin {sin.shape}, but both must be (positions, pairs)")
    return [rows_at(each, position_ids, "a position") for each in (cos, sin)]


@contributed("RotaryEmbedding")
def _rotary_embedding(
    x: Array,
    position_ids: Indices,
    cos: Array,
    sin: Array,
    *,
    interleaved: Flag = 0,
    is_packed_batching: Flag = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: Literal[1] = 1,
) -> Array:
    """A single position is that of the first step. Packed batches differ only in the positions that they pass."""
    heads = in_heads(x, num_heads or x.shape[-1] // (2 * cos.shape[-1]))
    batch, _, steps, features = heads.shape
    check_shape("position_ids", position_ids, (batch, steps), (1,), ())
    if position_ids.ndim < 2:
        position_ids = (position_ids + positions(x, steps))[None]
    tables = angles_at(cos, sin, position_ids)
    turned = rotary_embedding_dim or features
    if 2 * cos.shape[1] != turned:
        raise ValueError(f"cos has shape {cos.shape}, but must have a column for each pair of the {turned} features")
    y = rotated(heads, tables[0], tables[1], interleaved)
    return joined_heads(y) if x.ndim == 3 else y
