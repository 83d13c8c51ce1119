"""Layer norms, joined with the sum or the embeddings before them."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from numkern.onnx.operators.checks import check_shape, rows_at
from numkern.onnx.operators.microsoft.table import Flag, contributed
from numkern.onnx.operators.norms import layer_norm, rms_norm
from numkern.onnx.operators.quantised import dequantised
from numkern.onnx.operators.table import Array, Indices, dtype_of, filled, like, positions, wide

contributed("LayerNormalization", most_outputs=3)(layer_norm)


@contributed("SimplifiedLayerNormalization", most_outputs=2)
def _simplified_layer_norm(
    x: Array, scale: Array, *, outputs: int, axis: int = -1, epsilon: float = 1e-5, stash_type: Literal[1, 11] = 1
) -> Any:
    y = rms_norm(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    if outputs == 1:
        return y
    squares = np.square(wide(x)).mean(tuple(range(axis % x.ndim, x.ndim)), keepdims=True)
    return y, (1 / np.sqrt(squares + epsilon)).astype(dtype_of(stash_type))


def _skip_sum(x: Array, skip: Array, bias: Array, **weights: Array) -> Array:
    """The bias comes first, so that both terms join the epilogue of the product that made x."""
    check_shape("skip", skip, x.shape, (1, *x.shape[-2:]), x.shape[-2:])
    for name, array in {"bias": bias, **weights}.items():
        check_shape(name, array, x.shape[-1:])
    total = wide(x) if bias is None else wide(x) + bias
    return total + (skip if skip.ndim <= x.ndim else skip[0])


@contributed("SkipLayerNormalization", most_outputs=4)
def _skip_layer_norm(
    x: Array, skip: Array, gamma: Array, beta: Array = None, bias: Array = None, *, epsilon: float = 1e-12
) -> tuple[Array, ...]:
    total = _skip_sum(x, skip, bias, gamma=gamma, beta=beta)
    y, mean, inverse = layer_norm(total, gamma, beta, outputs=3, epsilon=epsilon)
    return like(y, x), mean, inverse, like(total, x)


@contributed("SkipSimplifiedLayerNormalization", most_outputs=4)
def _skip_simplified_layer_norm(
    x: Array, skip: Array, gamma: Array, bias: Array = None, *, epsilon: float = 1e-12
) -> tuple[Array, ...]:
    total = _skip_sum(x, skip, bias, gamma=gamma)
    y, inverse = _simplified_layer_norm(total, gamma, outputs=2, epsilon=epsilon)
    return like(y, x), filled(inverse, inverse.shape), inverse, like(total, x)


_LookUp = Callable[[Array, str], Array]


def _embedded(
    ids: Array, position_ids: Array, segment_ids: Array, words: _LookUp, places: _LookUp, segments: _LookUp | None
) -> Array:
    if ids.ndim != 2:
        raise ValueError(f"input_ids has shape {ids.shape}, but must be (batch, steps)")
    check_shape("position_ids", position_ids, ids.shape, (1, ids.shape[1]))
    check_shape("segment_ids", segment_ids, ids.shape)
    if (segment_ids is None) != (segments is None):
        raise ValueError("it must have both segment_ids and their embedding, or neither")
    position_ids = positions(ids, ids.shape[1]) if position_ids is None else position_ids
    total = wide(words(ids, "a token's number")) + places(position_ids, "a position")
    return total if segments is None else total + segments(segment_ids, "a segment's number")


def _mask_index(ids: Array, mask: Array) -> Array:
    """Returns each sequence's count of tokens, or zeros without a mask. Only sums of floats have a tuned kernel."""
    check_shape("mask", mask, ids.shape)
    return filled(ids, ids.shape[:1]) if mask is None else (mask == 1).astype(np.float64).sum(1).astype(np.int32)


@contributed("EmbedLayerNormalization", most_outputs=3)
def _embed_layer_norm(
    ids: Indices,
    segment_ids: Indices = None,
    words: Array = ...,
    places: Array = ...,
    segments: Array = None,
    gamma: Array = ...,
    beta: Array = ...,
    mask: Array = None,
    position_ids: Indices = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: Flag = 1,
) -> tuple[Array, ...]:
    look_ups: list[Any] = [
        None if each is None else functools.partial(rows_at, each) for each in (words, places, segments)
    ]
    total = _embedded(ids, position_ids, segment_ids, *look_ups)
    y = layer_norm(total, gamma, beta, outputs=1, epsilon=epsilon)
    return like(y, words), _mask_index(ids, mask), like(total, words)


@contributed("QEmbedLayerNormalization", most_outputs=2)
def _quantised_embed_layer_norm(
    ids: Indices,
    segment_ids: Indices = None,
    words: Array = ...,
    places: Array = ...,
    segments: Array = None,
    gamma: Array = ...,
    beta: Array = ...,
    mask: Array = None,
    word_scale: Array = ...,
    place_scale: Array = ...,
    segment_scale: Array = None,
    gamma_scale: Array = ...,
    beta_scale: Array = ...,
    word_zero: Array = ...,
    place_zero: Array = ...,
    segment_zero: Array = None,
    gamma_zero: Array = ...,
    beta_zero: Array = ...,
    *,
    epsilon: float = 1e-12,
) -> tuple[Array, ...]:
    def look_up(table: Array, scale: Array, zero: Array) -> _LookUp:
        return lambda numbers, what: dequantised(rows_at(table, numbers, what), scale, zero)

    total = _embedded(
        ids,
        None,
        segment_ids,
        look_up(words, word_scale, word_zero),
        look_up(places, place_scale, place_zero),
        None if segments is None else look_up(segments, segment_scale, segment_zero),
    )
    gamma, beta = dequantised(gamma, gamma_scale, gamma_zero), dequantised(beta, beta_scale, beta_zero)
    return layer_norm(total, gamma, beta, outputs=1, epsilon=epsilon), _mask_index(ids, mask)
