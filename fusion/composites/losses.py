"""Binary cross entropy, and cross entropy with weights, smoothing or probabilities for labels."""

import functools
from typing import NamedTuple

import numpy as np

from numkern.dispatch.ops.rules import axis_of, broadcasts_to, check_choice, promote
from numkern.dispatch.ops.softmax import (
    CHECKED_LABELS,
    CROSS_ENTROPY,
    LOG_SOFTMAX,
    CrossEntropySettings,
    SoftmaxSettings,
)
from numkern.dispatch.registry import Op, Outcome
from numkern.fusion.composites.composite import Array, AsGiven, body_of, composite, picked
from numkern.fusion.gradients.rules import apply
from numkern.kernels.core.specs import Spec


class BinarySettings(NamedTuple):
    reduction: str


@functools.partial(composite, inlined=True)
def binary_cross_entropy(logits: Array, targets: Array, pos_weight: Array, settings: BinarySettings) -> Array:
    check_choice("reduction", settings.reduction, ("mean", "sum", "none"))
    if targets.shape != logits.shape:
        raise ValueError(f"targets has shape {targets.shape}, but must have that of logits, {logits.shape}")
    if pos_weight is not None and not broadcasts_to(pos_weight.shape, logits.shape):
        raise ValueError(f"pos_weight has shape {pos_weight.shape}, but must broadcast to logits, {logits.shape}")
    positive = targets if pos_weight is None else targets * pos_weight
    # Neither term is a difference, so a confident prediction keeps its digits.
    losses = positive * np.logaddexp(0, -logits) + (1 - targets) * np.logaddexp(0, logits)
    return losses if settings.reduction == "none" else getattr(losses, settings.reduction)()


class WeightedSettings(NamedTuple):
    plain: CrossEntropySettings
    label_smoothing: float


def _weighted_rule(
    logits: Spec, labels: Spec, weight: Spec | None, out: Spec | None, settings: WeightedSettings
) -> Outcome:
    axis = axis_of(settings.plain.axis, logits.shape, "logits")
    promote(weight=weight, labels=labels)
    if labels.shape == logits.shape:
        labels = Spec.dense(logits.shape[:axis] + logits.shape[axis + 1 :], np.dtype(np.int64))
    if weight and weight.shape != (shape := logits.shape[axis : axis + 1]):
        raise ValueError(f"weight has shape {weight.shape}, but needs a value for each class: {shape}")
    if not 0 <= settings.label_smoothing <= 1:
        raise ValueError(f"label_smoothing is {settings.label_smoothing}, but must be from 0 to 1")
    return CROSS_ENTROPY.rule(logits, labels, out, settings.plain)


# Its body checks the labels, so that its gradient does too.
WEIGHTED = Op("cross_entropy", ("logits", "labels", "weight"), _weighted_rule, verdicts=(ValueError,), public=False)


@body_of(WEIGHTED, differentiable=True)
def _weighted(logits: Array, labels: AsGiven, weight: Array, settings: WeightedSettings) -> Array:
    (axis, ignore_index, reduction), smoothing = settings
    axis %= logits.ndim
    classes, softmax = logits.shape[axis], SoftmaxSettings(axis)
    weights = 1 if weight is None else weight.reshape(classes, *[1] * (logits.ndim - 1 - axis))
    if labels.shape == logits.shape:
        logs, shares = apply(LOG_SOFTMAX, [logits], softmax), labels.astype(logits.dtype)
        shares = shares * (1 - smoothing) + smoothing / classes if smoothing else shares
        losses = -(np.where((shares == 0) & (logs == -np.inf), 0, logs) * shares * weights).sum(axis)
        return losses if reduction == "none" else getattr(losses, reduction)()
    labels = np.expand_dims(apply(CHECKED_LABELS, (logits, labels), settings.plain), axis)
    counted = labels != ignore_index
    logs = apply(LOG_SOFTMAX, [np.where(counted, logits, 0)], softmax)  # an ignored row may hold anything
    own = (
        counted.astype(logs.dtype)
        if weight is None
        else np.where(counted, picked(weight, labels.ravel(), 0).reshape(labels.shape), 0)
    )
    losses = -picked(logs, labels, axis) * own
    if smoothing:
        losses = losses * (1 - smoothing) - np.where(counted, (logs * weights).mean(axis, keepdims=True), 0) * smoothing
    if reduction == "none":
        return losses.squeeze(axis)
    return losses.sum() / own.sum() if reduction == "mean" else losses.sum()
