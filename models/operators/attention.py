"""Attention, and rotary position embeddings."""

import numpy as np

import numkern as nk
from numkern.onnx.operators.table import Array, Indices, like, operator, positions, wide


def _in_heads(x: Array, heads: int | None) -> Array:
    if x.ndim == 4:
        return x
    if x.ndim != 3 or not heads:
        raise ValueError(f"an input has shape {x.shape}, but must have four axes, or three and a number of heads")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def _joined_heads(x: Array) -> Array:
    return x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], x.shape[1] * x.shape[3])


def _both(mask: Array, is_allowed: Array) -> Array:
    if mask is None:
        return is_allowed
    return mask & is_allowed if mask.dtype == bool else np.where(is_allowed, mask, -np.inf)


def _spelt_out(q: Array, k: Array, v: Array, mask: Array, scale: float, softcap: float) -> tuple[Array, list[Array]]:
    """And the scores after each step."""
    k, v = (wide(each).repeat(q.shape[1] // each.shape[1], 1) for each in (k, v))
    raw = (wide(q) * scale) @ k.mT
    capped = softcap * np.tanh(raw / softcap) if softcap else raw
    biased = capped if mask is None else np.where(mask, capped, -np.inf) if mask.dtype == bool else capped + mask
    is_empty = biased.max(-1, keepdims=True) == -np.inf
    weights = np.where(is_empty, 0, nk.softmax(np.where(is_empty, 0, biased)))
    return weights @ v, [raw, capped, biased, weights]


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
    is_joined, q, k, v = q.ndim == 3, _in_heads(q, q_num_heads), _in_heads(k, kv_num_heads), _in_heads(v, kv_num_heads)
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
        mask = _both(mask, keys < lengths.reshape(-1, 1, 1, 1))
        earlier = lengths.reshape(-1, 1, 1, 1) - q.shape[2] if past_k is None else earlier
    is_plain = not softcap and outputs < 4
    causal = bool(is_causal) and is_plain and past_k is None and lengths is None
    own, ahead = positions(q, q.shape[2], 1) + earlier, -1 if causal else 0 if is_causal else right_window_size
    mask = _both(mask, keys <= own + ahead) if ahead >= 0 else mask
    mask = _both(mask, keys >= own - left_window_size) if left_window_size >= 0 else mask
    scale = max(q.shape[3], 1) ** -0.5 if scale is None else scale
    y, scores = (
        (nk.attention(q, k, v, mask, causal=causal, scale=scale), [])
        if is_plain
        else _spelt_out(q, k, v, mask, scale, softcap)
    )
    shown = [like(each, q) for each in scores[qk_matmul_output_mode : qk_matmul_output_mode + 1]]
    return like(_joined_heads(y) if is_joined else y, q), k, v, *shown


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
    heads = _in_heads(x, num_heads)
    turned = rotary_embedding_dim or heads.shape[3]
    cos, sin = (
        (each if position_ids is None else each.take(position_ids, 0))[:, None, :, : turned // 2] for each in (cos, sin)
    )
    a, b = (
        (heads[..., 0:turned:2], heads[..., 1:turned:2])
        if interleaved
        else (heads[..., : turned // 2], heads[..., turned // 2 : turned])
    )
    pairs = np.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2).reshape(
        *heads.shape[:3], turned
    )
    y = np.concatenate([pairs, heads[..., turned:]], -1) if turned < heads.shape[3] else pairs
    return _joined_heads(y) if x.ndim == 3 else y
