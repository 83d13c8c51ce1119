"""Attention, and rotary position embeddings."""

import numpy as np

import numkern as nk
from numkern.fusion.rewrites.attention import FEWEST_QUERIES
from numkern.onnx.operators.checks import rows_at
from numkern.onnx.operators.table import Array, Indices, like, operator, positions, wide


def in_heads(x: Array, heads: int | None) -> Array:
    if x.ndim == 4:
        return x
    if x.ndim != 3 or not heads:
        raise ValueError(f"an input has shape {x.shape}, but must have four axes, or three and a number of heads")
    if x.shape[2] % heads:
        raise ValueError(f"an input has {x.shape[2]} features, which its number of heads, {heads}, does not divide")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def joined_heads(x: Array) -> Array:
    return x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], x.shape[1] * x.shape[3])


def both(mask: Array, is_allowed: Array) -> Array:
    if mask is None:
        return is_allowed
    return mask & is_allowed if mask.dtype == bool else np.where(is_allowed, mask, -np.inf)


def _for_each_head(x: Array, shared: Array) -> Array:
    """Returns `x @ shared`. The heads of x that share one of the other's are rows of one product."""
    batch, heads, steps, features = x.shape
    groups = shared.shape[1]
    if not groups or heads % groups:
        raise ValueError(f"there are {heads} heads of queries, which {groups} heads of keys do not divide")
    y = x.reshape(batch, groups, heads // groups * steps, features) @ shared
    return y.reshape(batch, heads, steps, shared.shape[3])


def spelt_out(
    q: Array, k: Array, v: Array, mask: Array, scale: float, softcap: float = 0.0, sinks: Array = None
) -> tuple[Array, list[Array]]:
    """Returns the result, and the scores after each step. A head's sink is the score of a key that has no value."""
    raw = _for_each_head(wide(q) * scale, wide(k).mT)
    capped = softcap * np.tanh(raw / softcap) if softcap else raw
    biased = capped if mask is None else np.where(mask, capped, -np.inf) if mask.dtype == bool else capped + mask
    if sinks is None:
        is_empty = biased.max(-1, keepdims=True) == -np.inf
        weights = np.where(is_empty, 0, nk.softmax(np.where(is_empty, 0, biased)))
    else:
        column = np.broadcast_to(like(sinks, biased).reshape(-1, 1, 1), (*biased.shape[:3], 1))
        weights = nk.softmax(np.concatenate([biased, column], -1))[..., :-1]
    return _for_each_head(weights, wide(v)), [raw, capped, biased, weights]


def attended(q: Array, k: Array, v: Array, mask: Array, is_causal: bool, scale: float) -> Array:
    """The kernel has a query in each lane, so a decoder's step is faster as two products."""
    if q.shape[2] < FEWEST_QUERIES and not is_causal and k.shape[2] and q.shape[0] == k.shape[0] == v.shape[0]:
        return like(spelt_out(q, k, v, mask, scale)[0], q)
    return like(nk.attention(q, k, v, mask, causal=is_causal, scale=scale), q)


@operator("Attention")
def _attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array = None,
    past_k: Array = None,
    past_v: Array = None,
    lengths: Array = None,
    *,
    is_causal: int,
    opset: int,
    outputs: int,
    qk_matmul_output_mode: int,
    softcap: float,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    right_window_size: int = -1,
    scale: float | None = None,
    softmax_precision: int | None = None,
) -> tuple[Array, ...]:
    is_joined, q, k, v = q.ndim == 3, in_heads(q, q_num_heads), in_heads(k, kv_num_heads), in_heads(v, kv_num_heads)
    earlier: Array = 0  # the keys that come before the first query
    if past_k is not None:
        earlier, k, v = past_k.shape[2], np.concatenate([past_k, k], 2), np.concatenate([past_v, v], 2)
    if mask is not None:
        is_shared = mask.ndim == 0 or (opset < 24 and mask.shape[-1] == 1)  # by all keys. Later opsets pad it
        missing = 0 if is_shared else k.shape[2] - mask.shape[-1]
        if missing < 0:
            raise ValueError(f"the mask has shape {mask.shape}, but there are only {k.shape[2]} keys")
        mask = np.atleast_1d(mask if mask.dtype.kind in "bf" else like(mask, q))
        widths, hidden = [(0, 0)] * (mask.ndim - 1) + [(0, missing)], False if mask.dtype == bool else -np.inf
        mask = np.pad(mask, widths, constant_values=hidden) if missing else mask
    keys = positions(q, k.shape[2])
    if lengths is not None:
        mask = both(mask, keys < lengths.reshape(-1, 1, 1, 1))
        earlier = lengths.reshape(-1, 1, 1, 1) - q.shape[2] if past_k is None else earlier
    is_plain = not softcap and outputs < 4
    causal = bool(is_causal) and is_plain and past_k is None and lengths is None
    own, ahead = positions(q, q.shape[2], 1) + earlier, -1 if causal else 0 if is_causal else right_window_size
    mask = both(mask, keys <= own + ahead) if ahead >= 0 else mask
    mask = both(mask, keys >= own - left_window_size) if left_window_size >= 0 else mask
    scale = max(q.shape[3], 1) ** -0.5 if scale is None else scale
    y, scores = (attended(q, k, v, mask, causal, scale), []) if is_plain else spelt_out(q, k, v, mask, scale, softcap)
    shown = [like(each, q) for each in scores[qk_matmul_output_mode : qk_matmul_output_mode + 1]]
    return like(joined_heads(y) if is_joined else y, q), k, v, *shown


def rotated(heads: Array, cos: Array, sin: Array, interleaved: int) -> Array:
    """The tables are (batch, steps, pairs). Features beyond those pairs stay as they are."""
    turned = 2 * cos.shape[-1]
    if turned > heads.shape[3]:
        raise ValueError(f"cos and sin turn {turned} features, but a head has only {heads.shape[3]}")
    cos, sin = cos[:, None], sin[:, None]
    a, b = (
        (heads[..., 0:turned:2], heads[..., 1:turned:2])
        if interleaved
        else (heads[..., : turned // 2], heads[..., turned // 2 : turned])
    )
    pairs = np.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2)
    pairs = pairs.reshape(*heads.shape[:3], turned)
    return np.concatenate([pairs, heads[..., turned:]], -1) if turned < heads.shape[3] else pairs


def _leading_pairs(table: Array, features: int) -> Array:
    """Returns the part of cos or sin that turns so many features."""
    if features % 2 or table.shape[-1] < features // 2:
        raise ValueError(f"cos or sin has shape {table.shape}, which cannot turn {features} features in pairs")
    return table[..., : features // 2]


@operator("RotaryEmbedding")
def _rotary_embedding(
    x: Array,
    cos: Array,
    sin: Array,
    position_ids: Indices = None,
    *,
    interleaved: int,
    rotary_embedding_dim: int,
    num_heads: int | None = None,
) -> Array:
    heads = in_heads(x, num_heads)
    tables = (each if position_ids is None else rows_at(each, position_ids, "a position") for each in (cos, sin))
    cos, sin = (_leading_pairs(each, rotary_embedding_dim or heads.shape[3]) for each in tables)
    y = rotated(heads, cos, sin, interleaved)
    return joined_heads(y) if x.ndim == 3 else y
