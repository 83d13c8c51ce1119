"""Normalisation."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

import numkern as nk
from numkern.onnx.operators.reductions import root
from numkern.onnx.operators.table import Array, dtype_of, like, operator, wide


@operator("BatchNormalization")
def _batch_norm(
    x: Array,
    scale: Array,
    shift: Array,
    mean: Array,
    var: Array,
    *,
    epsilon: float,
    momentum: float,
    outputs: int,
    opset: int,
    spatial: int = 1,
    training_mode: int = 0,
) -> Any:
    settings: dict[str, Any] = {"eps": epsilon, "mode": "spatial" if spatial else "per-activation"}
    rows = x[:, None] if x.ndim == 1 else x
    if not (training_mode or (opset < 14 and outputs > 1)):
        return nk.batch_norm(rows, scale, shift, mean, var, **settings).reshape(x.shape)
    y, *own = nk.batch_norm_train(rows, scale, shift, **settings)[:3]
    running = (like(old * momentum + new * (1 - momentum), old) for old, new in zip((mean, var), own, strict=True))
    return y.reshape(x.shape), *running, *(like(each, x) for each in own)


@operator("InstanceNormalization")
def _instance_norm(x: Array, scale: Array, shift: Array, *, epsilon: float) -> Array:
    return nk.instance_norm(x, scale, shift, eps=epsilon)


@operator("GroupNormalization")
def _group_norm(
    x: Array, scale: Array, shift: Array, *, epsilon: float, num_groups: int, opset: int, stash_type: int = 1
) -> Array:
    """Before opset 21, each group has one scale."""
    weights = (each if opset >= 21 else each.repeat(x.shape[1] // num_groups) for each in (scale, shift))
    return nk.group_norm(x, num_groups, *weights, eps=epsilon)


def _over_last_axes(
    norm: Callable[..., Array], x: Array, axis: int, eps: float, scale: Array, shift: Array = None
) -> Array:
    axes = tuple(range(normalize_axis_index(axis, x.ndim), x.ndim))
    weights = [scale] if shift is None else [scale, shift]
    if all(each.shape == x.shape[axis:] for each in weights):
        return norm(x, *weights, axis=axes, eps=eps)
    y = norm(x, axis=axes, eps=eps) * scale
    return y if shift is None else y + shift


@operator("LayerNormalization")
def layer_norm(
    x: Array,
    scale: Array,
    shift: Array = None,
    *,
    outputs: int,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    y, axes = _over_last_axes(nk.layer_norm, x, axis, epsilon, scale, shift), tuple(range(axis % x.ndim, x.ndim))
    if outputs == 1:
        return y
    mean, inverse = wide(x).mean(axes, keepdims=True), 1 / np.sqrt(wide(x).var(axes, keepdims=True) + epsilon)
    return y, mean.astype(dtype_of(stash_type)), inverse.astype(dtype_of(stash_type))


@operator("RMSNormalization")
def rms_norm(x: Array, scale: Array, *, axis: int, epsilon: float, stash_type: int) -> Array:
    return like(_over_last_axes(nk.rms_norm, x, axis, epsilon, scale), scale)


@operator("MeanVarianceNormalization")
def _standardise(x: Array, *, axes: list[int], epsilon: float = 1e-9) -> Array:
    """ONNX's older functions for it subtract two large squares, which leaves no digits."""
    if not x.size:
        return x
    chosen = tuple(axes or range(x.ndim))
    centred = wide(x) - wide(x).mean(chosen, keepdims=True)
    return like(centred / (root(np.square(centred).mean(chosen, keepdims=True)) + epsilon), x)


@operator("LpNormalization")
def _lp_normalization(x: Array, *, axis: int, p: int) -> Array:
    norm = np.linalg.norm(wide(x), p, axis, keepdims=True)
    return like(x / np.where(norm == 0, 1, norm), x)


@operator("LRN")
def _lrn(x: Array, *, alpha: float, beta: float, bias: float, size: int) -> Array:
    """Here an even window has its extra channel after the centre."""
    order = slice(None, None, 1 if size % 2 else -1)
    return nk.lrn(x[:, order], size, alpha=alpha, beta=beta, k=bias)[:, order]
