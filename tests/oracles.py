"""Naive double-precision versions of the ops, written from their definitions. They share no code with numkern."""

import itertools
import math

import numpy as np

DEFAULT_LAYOUTS = {3: "NCW", 4: "NCHW", 5: "NCDHW"}


def wide(array):
    array = np.asarray(array)
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def per_axis(value, rank):
    return list(value) if isinstance(value, tuple | list) else [value] * rank


def to_standard(x, layout):
    """x as (N, C, *spatial), and the function that gives such an array x's layout again."""
    letters = layout or DEFAULT_LAYOUTS[x.ndim]
    missing = [letter for letter in "NC" if letter not in letters]
    full = missing + list(letters)
    order = [full.index(letter) for letter in ["N", "C", *(each for each in letters if each in "DHW")]]
    x = x.reshape((1,) * len(missing) + x.shape).transpose(order)
    return x, lambda y: y.transpose(np.argsort(order))[(0,) * len(missing)]


def padding_pairs(padding, sizes, taps, strides, dilations):
    pairs = []
    for each, size, k, stride, dilation in zip(
        per_axis(padding, len(sizes)), sizes, taps, strides, dilations, strict=True
    ):
        extent = dilation * (k - 1)
        if each == "same":
            total = max(0, (math.ceil(size / stride) - 1) * stride + extent + 1 - size)
            each = (total // 2, total - total // 2)
        elif isinstance(each, str):
            each = {"valid": 0, "full": extent, "half": (extent + 1) // 2}[each]
        pairs.append(tuple(per_axis(each, 2)))
    return pairs


def source_index(index, size, mode):
    """The input at an index of the padded axis, or None for a zero."""
    while not 0 <= index < size:
        if mode == "zeros":
            return None
        if mode == "replicate" or size == 1:
            return 0 if index < 0 else size - 1
        if mode == "circular":
            index += size if index < 0 else -size
        elif mode == "reflect":
            index = -index if index < 0 else 2 * size - 2 - index
        else:
            index = -index - 1 if index < 0 else 2 * size - 1 - index
    return index


def finish(y, bias, activation, alpha, beta, out):
    y = alpha * y + (0 if bias is None else bias) + (beta * wide(out) if beta else 0)
    if activation is None:
        return y
    return relu(y, activation[1]) if isinstance(activation, tuple) else globals()[activation](y)


def conv(x, w, b=None, *, stride=1, padding=0, padding_mode="zeros", dilation=1, groups=1, flip=False, layout=None,
         activation=None, alpha=1, beta=0, out=None):  # fmt: skip
    x, back = to_standard(wide(x), layout)
    rank = x.ndim - 2
    w = wide(w) if np.ndim(w) > rank else wide(w)[None, None]
    sizes, taps, strides, dilations = x.shape[2:], w.shape[2:], per_axis(stride, rank), per_axis(dilation, rank)
    pairs = padding_pairs(padding, sizes, taps, strides, dilations)
    outputs = [(sizes[i] + sum(pairs[i]) - dilations[i] * (taps[i] - 1) - 1) // strides[i] + 1 for i in range(rank)]
    x = np.pad(x, [(0, 0), (0, 0)] + [(0, 1)] * rank)  # index -1 is a zero
    y = np.zeros((len(x), len(w), *outputs), np.result_type(x, w))
    filters, channels = len(w) // groups, w.shape[1]
    for tap in np.ndindex(*taps):
        seen = x
        for i in range(rank):
            at = [
                source_index(o * strides[i] + tap[i] * dilations[i] - pairs[i][0], sizes[i], padding_mode)
                for o in range(outputs[i])
            ]
            seen = seen.take([-1 if index is None else index for index in at], axis=2 + i)
        weights = w[:, :, *(k - 1 - t if flip else t for t, k in zip(tap, taps, strict=True))]
        for g in range(groups):
            mine = slice(g * filters, (g + 1) * filters)
            y[:, mine] += np.einsum("nc...,kc->nk...", seen[:, g * channels : (g + 1) * channels], weights[mine])
    bias = None if b is None else back(wide(b).reshape(1, len(w), *[1] * rank))
    return finish(back(y), bias, activation, alpha, beta, out)


def pool(x, window, *, mode="max", stride=None, padding=0, dilation=1, ceil_mode=False, count_include_pad=True,
         ties="first", layout=None):  # fmt: skip
    plain = layout is None and isinstance(window, tuple)
    x, back = (wide(x), lambda y: y) if plain else to_standard(wide(x), layout)
    rank = len(window) if plain else x.ndim - 2
    sizes, taps, dilations = x.shape[-rank:], per_axis(window, rank), per_axis(dilation, rank)
    strides = per_axis(window if stride is None else stride, rank)
    pairs, reads = padding_pairs(padding, sizes, taps, strides, dilations), []
    for size, k, step, gap, (before, after) in zip(sizes, taps, strides, dilations, pairs, strict=True):
        count = (math.ceil if ceil_mode else math.floor)((size + before + after - gap * (k - 1) - 1) / step) + 1
        count = max(1, count - (ceil_mode and (count - 1) * step - before >= size))
        windows = [range(o * step - before, o * step - before + k * gap, gap) for o in range(count)]
        reads.append([([i for i in at if 0 <= i < size], sum(i < size + after for i in at)) for at in windows])
    y = np.empty(x.shape[:-rank] + tuple(map(len, reads)))
    for index, parts in zip(np.ndindex(y.shape[-rank:]), itertools.product(*reads), strict=True):
        values, axes = x[..., *np.ix_(*(np.array(inside, int) for inside, _ in parts))], tuple(range(-rank, 0))
        count = math.prod(padded if count_include_pad else len(inside) for inside, padded in parts)
        if mode in ("max", "min"):
            y[..., *index] = values.max(axes, initial=-np.inf) if mode == "max" else values.min(axes, initial=np.inf)
        else:
            y[..., *index] = values.sum(axes) / (count if mode == "mean" else 1)
    return back(y)


def global_pool(x, *, mode="mean", layout=None):
    x, _ = to_standard(wide(x), layout)
    y = getattr(np, mode)(x, tuple(range(2, x.ndim)))
    return y[tuple(slice(None) if letter in (layout or "NC") else 0 for letter in "NC")]


def batch_norm(x, scale, shift, mean, var, *, eps=1e-5, mode="spatial", layout=None):
    x, letters = wide(x), layout or "NC"
    others = [a for a in range(x.ndim) if (a != letters.index("C") if mode == "spatial" else a == letters.find("N"))]
    scale, shift, mean, var = (np.expand_dims(wide(each), others) for each in (scale, shift, mean, var))
    return (x - mean) / np.sqrt(var + eps) * scale + shift


def gemm(a, b, bias=None, *, activation=None, alpha=1, beta=0, out=None):
    return finish(wide(a) @ wide(b), None if bias is None else wide(bias), activation, alpha, beta, out)


def linear(x, w, b=None, *, activation=None):
    return gemm(x, wide(w).T, b, activation=activation)


def relu(x, slope=0.0):
    return np.maximum(wide(x), 0) + (slope * np.minimum(wide(x), 0) if slope else 0)


def relu6(x):
    return np.minimum(relu(x), 6)


def sigmoid(x):
    return 1 / (1 + np.exp(-wide(x)))


def tanh(x):
    return np.tanh(wide(x))


def gelu(x):
    return wide(x) * np.vectorize(math.erfc, [float])(-wide(x) / math.sqrt(2)) / 2


def silu(x):
    return wide(x) * sigmoid(x)


def hardswish(x):
    return wide(x) * relu6(wide(x) + 3) / 6


def add(a, b):
    return wide(a) + wide(b)


def log_softmax(x, axis=-1):
    x = wide(x) - wide(x).max(axis, keepdims=True, initial=-np.inf)
    return x - np.log(np.exp(x).sum(axis, keepdims=True))


def softmax(x, axis=-1):
    return np.exp(log_softmax(x, axis))
