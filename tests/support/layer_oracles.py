"""The oracles of the layers and losses."""

import itertools
import math

import numpy as np
import scipy.special

from support import oracles
from support.oracles import DEFAULT_LAYOUTS, group_norm, log_softmax, per_axis, wide


def rms_norm(x, scale=None, *, axis=-1, eps=1e-6):
    axes = tuple(np.ravel(axis) % x.ndim)
    y = wide(x) / np.sqrt((wide(x) ** 2).mean(axes, keepdims=True) + eps) if x.size else wide(x)
    return y if scale is None else y * np.expand_dims(wide(scale), [a for a in range(x.ndim) if a not in axes])


def instance_norm(x, scale=None, shift=None, *, eps=1e-5, layout=None):
    return group_norm(x, x.shape[(layout or "NC").index("C")], scale, shift, eps=eps, layout=layout)


def erf(x):
    return scipy.special.erf(wide(x))


def softplus(x):
    return np.where(wide(x) > 20, wide(x), np.logaddexp(0, wide(x)))


def elu(x):
    return np.where(wide(x) > 0, wide(x), np.expm1(wide(x)))


def hardsigmoid(x):
    return np.clip(wide(x) / 6 + 0.5, 0, 1)


def mish(x):
    return wide(x) * np.tanh(np.logaddexp(0, wide(x)))


def gelu(x, *, approximate=False):
    if not approximate:
        return oracles.gelu(x)
    x = wide(x)
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


def take(x, indices, axis=0):
    return np.take(wide(x), indices, axis)


def _keys_cubic(d, a=-0.75):
    return (a + 2) * d**3 - (a + 3) * d**2 + 1 if d <= 1 else a * (d - 1) * (d - 2) ** 2


def _interpolated(x, j, after, step, mode, align_corners):
    """The j-th output along the first axis."""
    if mode == "nearest":
        return x[min(int(np.float32(j) * np.float32(step)), len(x) - 1)]
    place = j * ((len(x) - 1) / max(after - 1, 1)) if align_corners else (j + 0.5) * step - 0.5
    place, reach = (max(place, 0), 1) if mode == "linear" else (place, 2)
    near = [i for i in range(math.floor(place) - 1, math.floor(place) + 3) if abs(i - place) < reach]
    weights = {i: 1 - abs(i - place) if mode == "linear" else _keys_cubic(abs(i - place)) for i in near}
    return sum(weight * x[min(max(i, 0), len(x) - 1)] for i, weight in weights.items() if weight)


def resize(x, size=None, *, scale=None, mode="nearest", align_corners=False, layout=None):
    axes, x = [i for i, letter in enumerate(layout or DEFAULT_LAYOUTS[x.ndim]) if letter in "DHW"], wide(x)
    for axis, after, factor in zip(axes, per_axis(size, len(axes)), per_axis(scale, len(axes)), strict=True):
        lines, before = np.moveaxis(x, axis, 0), x.shape[axis]
        after, step = (after, before / after) if after else (int(before * factor), 1 / factor)
        x = np.stack([_interpolated(lines, j, after, step, mode, align_corners) for j in range(after)], axis)
    return x


def attention(q, k, v, mask=None, *, causal=False, scale=None):
    q, k, v = map(wide, (q, k, v))
    k, v = (
        x.repeat(q.shape[-3] // x.shape[-3], -3) if x.ndim > 2 and 1 < x.shape[-3] < q.shape[-3] else x for x in (k, v)
    )
    scores = (q * (q.shape[-1] ** -0.5 if scale is None else scale)) @ k.mT
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    scores = np.where(np.tri(*scores.shape[-2:], dtype=bool) | (not causal), scores, -np.inf)
    weights = scipy.special.softmax(scores, -1) if scores.size else scores
    return np.where((scores == -np.inf).all(-1, keepdims=True), 0, weights) @ v


def _mixed(bits, shift, factor, width):
    return (bits ^ bits >> shift) * factor % 2**width


def dropout(x, p, seed):
    """In Python's integers. It pins the stream, so that a seed keeps its mask from release to release."""
    z = _mixed(_mixed((int(seed) + 0x9E3779B97F4A7C15) % 2**64, 30, 0xBF58476D1CE4E5B9, 64), 27, 0x94D049BB133111EB, 64)
    high, low = divmod(z ^ z >> 31, 2**32)
    bits = _mixed((np.arange(x.size).astype(object) + low) % 2**32, 16, 0x85EBCA6B, 32)
    bits = _mixed(((bits ^ bits >> 13) + high) * 0xC2B2AE35 % 2**32, 16, 0x9E3779B1, 32)
    return np.where((bits >= round(p * 2**32)).reshape(x.shape), wide(x) / np.float64(1 - p), 0)


def _reduced(losses, reduction, count):
    return losses if reduction == "none" else losses.sum() / np.float64(count if reduction == "mean" else 1)


def binary_cross_entropy(logits, targets, *, pos_weight=None, reduction="mean"):
    logits, targets, log = wide(logits), wide(targets), scipy.special.log_expit
    losses = -(1 if pos_weight is None else wide(pos_weight)) * targets * log(logits) - (1 - targets) * log(-logits)
    return _reduced(losses, reduction, losses.size)


def cross_entropy(logits, labels, *, axis=-1, ignore_index=-100, reduction="mean", weight=None, label_smoothing=0):
    logs, classes = np.moveaxis(log_softmax(logits, axis), axis, -1), logits.shape[axis]
    weight = np.ones(classes) if weight is None else wide(weight)
    if labels.shape == logits.shape:
        shares, counted = np.moveaxis(wide(labels), axis, -1), True
        count = labels.size // classes
    else:
        counted = (labels != ignore_index)[..., None]
        shares = (labels[..., None] == np.arange(classes)) & counted
        count = (shares * weight).sum()
    shares = shares * (1 - label_smoothing) + label_smoothing / classes
    terms = np.where(counted & ((shares != 0) | np.isnan(logs)), -shares * weight * logs, 0)
    return _reduced(terms.sum(-1), reduction, count)


def ctc_loss(log_probs, targets, input_lengths, target_lengths, *, blank=0, reduction="mean", zero_infinity=False):
    losses = np.empty(len(targets))
    for b, (steps, count) in enumerate(zip(input_lengths, target_lengths, strict=True)):
        states = [blank, *(each for label in targets[b, :count] for each in (label, blank))]
        paths = np.array([0.0, *[-np.inf] * (len(states) - 1)])
        for frame in wide(log_probs[:steps, b]):
            firsts = [max(s - 1 - (s > 1 and states[s] != states[s - 2]), 0) for s in range(len(states))]
            paths = np.array([np.logaddexp.reduce(paths[a : s + 1]) for s, a in enumerate(firsts)]) + frame[states]
        losses[b] = -np.logaddexp.reduce(paths[-2:])
    losses[(losses == np.inf) & zero_infinity] = 0
    return _reduced(losses / np.maximum(target_lengths, 1) if reduction == "mean" else losses, reduction, len(losses))


def ctc_decode(log_probs, lengths=None, *, blank=0):
    labels = np.full(log_probs.shape[1::-1], -1)
    for b, row in enumerate(labels):
        path = log_probs[: None if lengths is None else lengths[b], b].argmax(1)
        kept = [label for label, _ in itertools.groupby(path) if label != blank]
        row[: len(kept)] = kept
    return labels, (labels >= 0).sum(1)
