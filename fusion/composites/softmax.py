"""Softmax, its logarithm and cross entropy, with gradients that keep a confident prediction's digits."""

from typing import Any

import numpy as np

from numkern.dispatch.ops.softmax import (
    CHECKED_LABELS,
    CROSS_ENTROPY,
    LOG_SOFTMAX,
    SOFTMAX,
    CrossEntropySettings,
    SoftmaxSettings,
)
from numkern.fusion.composites.composite import Array, AsGiven, body_of, picked
from numkern.fusion.gradients.rules import Forward, apply, gradient_of, wide
from numkern.fusion.rewrites.matching import nan_guard
from numkern.fusion.tracing.tracer import Tracer


def _peak(x: Array, axis: int) -> Array:
    return x.max(axis if x.ndim else None, keepdims=True)


def _log_total(shifted: Array, axis: int) -> Array:
    """Of the exponentials. The peak's own 1 would round a small sum of the others away."""
    terms = np.exp(shifted)
    ones = (terms == 1).astype(terms.dtype)
    return np.log1p(_total(terms - ones, axis) + (_total(ones, axis) - 1))


@body_of(SOFTMAX)
def _softmax(x: Array, settings: SoftmaxSettings) -> Array:
    terms = np.exp(x - _peak(x, settings.axis))
    return terms * (1 / _total(terms, settings.axis))


@body_of(LOG_SOFTMAX)
def _log_softmax(x: Array, settings: SoftmaxSettings) -> Array:
    shifted = x - _peak(x, settings.axis)
    return shifted - _log_total(shifted, settings.axis)


@body_of(CROSS_ENTROPY)
def _cross_entropy(logits: Array, labels: AsGiven, settings: CrossEntropySettings) -> Array:
    axis, peak = settings.axis % logits.ndim, _peak(logits, settings.axis)
    classes: Array = np.expand_dims(labels.astype(np.int64), axis)
    chosen = picked(logits, classes, axis)
    counted = classes != settings.ignore_index
    losses = np.where(counted, peak - chosen + _log_total(logits - peak, axis), 0)
    if settings.reduction == "none":
        return losses.reshape(labels.shape)
    return losses.sum() / counted.sum(dtype=losses.dtype) if settings.reduction == "mean" else losses.sum()


@body_of(CHECKED_LABELS)
def _checked_labels(logits: AsGiven, labels: AsGiven, settings: CrossEntropySettings) -> Array:
    return labels.astype(np.int64)


def _total(array: Array, axis: int) -> Array:
    return array.sum(axis if array.ndim else None, keepdims=True)


def _balanced(gradient: Any, probabilities: Tracer, axis: int) -> Any:
    """Logits' gradients add up to 0. That of a near-certain class has lost its digits, but follows from the rest."""
    others = _total(np.where(probabilities > 0.75, 0, gradient), axis)
    return np.where(probabilities <= 0.75, gradient, -others)  # a comparison of its own joins the chain


def _clears_nan(f: Forward) -> bool:
    """Whether all that reads y is `where(isnan(y), ..., y)`, as in PyTorch's attention. Such a row has no gradient."""
    tested, _ = nan_guard(f.dy.value) or (None, None)
    return tested == f.y.value


@gradient_of(SOFTMAX)
def _softmax_gradient(f: Forward) -> list[Any]:
    dy, axis = wide(f.dy), f.settings.axis
    y: Array = _probabilities(f) if f.y.dtype == np.float16 else f.y
    if _clears_nan(f):
        y = np.where(np.isnan(y), 0, y)
    return [_balanced(y * (dy - _total(dy * y, axis)), y, axis)]


def _probabilities(f: Forward) -> Tracer:
    return apply(SOFTMAX, [wide(f.inputs[0])], SoftmaxSettings(f.settings.axis))


@gradient_of(LOG_SOFTMAX)
def _log_softmax_gradient(f: Forward) -> list[Any]:
    dy, probabilities, axis = wide(f.dy), _probabilities(f), f.settings.axis
    return [_balanced(dy - probabilities * _total(dy, axis), probabilities, axis)]


@gradient_of(CROSS_ENTROPY)
def _cross_entropy_gradient(f: Forward) -> list[Any]:
    (logits, labels), (axis, ignore_index, reduction), dloss = f.inputs, f.settings, wide(f.dy)
    axis %= logits.ndim
    labels = apply(CHECKED_LABELS, f.inputs, f.settings)
    counted = labels != ignore_index
    weights = np.broadcast_to(dloss / counted.sum(dtype=dloss.dtype) if reduction == "mean" else dloss, labels.shape)
    with logits.tracing.device.selected():
        classes = logits.tracing.device.xp.arange(logits.shape[axis]).reshape(-1, *[1] * (labels.ndim - axis))
        if len(classes) <= 1 << 24:  # as floats, they are compared in vector code
            classes, labels = classes.astype(dloss.dtype), labels.astype(dloss.dtype)
    # A label's probability less 1 would lose its digits. It is minus the sum of the others.
    labels, probabilities = np.expand_dims(labels, axis), _probabilities(f)
    errors = np.where(labels != classes, probabilities, -_total(np.where(labels == classes, 0, probabilities), axis))
    return [np.where(np.expand_dims(counted, axis), errors * np.expand_dims(weights, axis), 0), None]
