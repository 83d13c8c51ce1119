"""Losses. ONNX's functions for them fail on empty tensors."""

import numpy as np

import numkern as nk
from numkern.dispatch.ops.rules import check_choice
from numkern.onnx.operators.table import Array, Indices, filled, like, operator, wide


@operator("NegativeLogLikelihoodLoss")
def _likelihood_loss(
    x: Array, labels: Indices, weights: Array = None, *, reduction: str, ignore_index: int | None = None
) -> Array:
    check_choice("reduction", reduction, ("none", "sum", "mean"))
    if x.ndim < 2 or labels.shape != (x.shape[0], *x.shape[2:]):
        raise ValueError(f"the labels have shape {labels.shape}, which does not fit scores of shape {x.shape}")
    counts = filled(labels, labels.shape) == 0 if ignore_index is None else labels != ignore_index
    labels = np.where(counts, labels, 0)
    picked = wide(np.take_along_axis(x, labels[:, None], 1)[:, 0])
    shares = like(counts, picked) if weights is None else np.where(counts, wide(weights.take(labels)), 0)
    losses = np.where(counts, -picked, 0) * shares
    if reduction == "none":
        return like(losses, x)
    return like(losses.sum() if reduction == "sum" else losses.sum() / shares.sum(), x)


@operator("SoftmaxCrossEntropyLoss")
def _cross_entropy_loss(
    x: Array, labels: Indices, weights: Array = None, *, reduction: str, ignore_index: int | None = None
) -> tuple[Array, Array]:
    logs = nk.log_softmax(wide(x), 1)
    loss = _likelihood_loss(logs, labels, weights, reduction=reduction, ignore_index=ignore_index)
    return like(loss, x), like(logs, x)
