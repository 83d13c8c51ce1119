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


def conv_reads(
    sizes, taps, stride=1, padding=0, padding_mode="zeros", dilation=1, flip=False, outputs=None, pairs=None
):
    """For each tap: its index in w, and the index of what each output reads, in which -1 is a zero."""
    rank = len(sizes)
    strides, dilations = per_axis(stride, rank), per_axis(dilation, rank)
    pairs = pairs or padding_pairs(padding, sizes, taps, strides, dilations)
    outputs = outputs or [
        (sizes[i] + sum(pairs[i]) - dilations[i] * (taps[i] - 1) - 1) // strides[i] + 1 for i in range(rank)
    ]
    for tap in np.ndindex(*taps):
        at = [
            [
                source_index(o * strides[i] + tap[i] * dilations[i] - pairs[i][0], sizes[i], padding_mode)
                for o in range(outputs[i])
            ]
            for i in range(rank)
        ]
        weight = [k - 1 - t if flip else t for t, k in zip(tap, taps, strict=True)]
        yield (..., *weight), (..., *np.ix_(*([-1 if i is None else i for i in each] for each in at)))


def with_a_zero(x):
    return np.pad(x, [(0, 0), (0, 0)] + [(0, 1)] * (x.ndim - 2))


def in_groups(array, groups, axis):
    return array.reshape(*array.shape[:axis], groups, array.shape[axis] // groups, *array.shape[axis + 1 :])


def as_one_group(y):
    return y.reshape(y.shape[0], y.shape[1] * y.shape[2], *y.shape[3:])


def full_weights(w, rank):
    return wide(w) if np.ndim(w) > rank else wide(w)[None, None]


def channel_bias(b, y, back):
    return None if b is None else back(wide(b).reshape(1, y.shape[1], *[1] * (y.ndim - 2)))


def conv(x, w, b=None, *, groups=1, layout=None, activation=None, alpha=1, beta=0, out=None, **geometry):
    x, back = to_standard(wide(x), layout)
    w, padded = in_groups(full_weights(w, x.ndim - 2), groups, 0), in_groups(with_a_zero(x), groups, 1)
    reads = conv_reads(x.shape[2:], w.shape[3:], **geometry)
    y = as_one_group(sum(np.einsum("ngc...,gkc->ngk...", padded[seen], w[tap]) for tap, seen in reads))
    return finish(back(y), channel_bias(b, y, back), activation, alpha, beta, out)


def scattered(dy, w, sizes, groups, geometry):
    w, dy = in_groups(w, groups, 0), in_groups(dy, groups, 1)
    dx = np.zeros((len(dy), groups, w.shape[2], *(size + 1 for size in sizes)), np.result_type(dy, w))
    for tap, seen in conv_reads(sizes, w.shape[3:], **geometry):
        np.add.at(dx, seen, np.einsum("ngk...,gkc->ngc...", dy, w[tap]))
    return as_one_group(dx[..., *map(slice, sizes)])


def conv_grad_input(dy, w, x_shape, *, groups=1, layout=None, alpha=1, beta=0, out=None, **geometry):
    (dy, back), sizes = to_standard(wide(dy), layout), to_standard(np.empty(x_shape), layout)[0].shape[2:]
    return finish(
        back(scattered(dy, full_weights(w, len(sizes)).conj(), sizes, groups, geometry)), None, None, alpha, beta, out
    )


def conv_grad_weight(dy, x, w_shape, *, groups=1, layout=None, alpha=1, beta=0, out=None, **geometry):
    dy, x = in_groups(to_standard(wide(dy), layout)[0], groups, 1), to_standard(wide(x), layout)[0]
    rank, padded = x.ndim - 2, in_groups(with_a_zero(x.conj()), groups, 1)
    dw, pixels = np.zeros((groups, dy.shape[2], padded.shape[2], *w_shape[-rank:]), np.result_type(dy, x)), "dhw"[:rank]
    for tap, seen in conv_reads(x.shape[2:], w_shape[-rank:], **geometry):
        dw[tap] = np.einsum(f"ngk{pixels},ngc{pixels}->gkc", dy, padded[seen])
    return finish(dw.reshape(w_shape), None, None, alpha, beta, out)


def conv_backward(dy, x, w, **geometry):
    channel = (geometry.get("layout") or "NC").find("C")
    db = wide(dy).sum(tuple(axis for axis in range(dy.ndim) if axis != channel))
    return conv_grad_input(dy, w, x.shape, **geometry), conv_grad_weight(dy, x, w.shape, **geometry), db


def conv_transpose(
    x, w, b=None, *, groups=1, layout=None, output_padding=0, output_size=None, activation=None, **geometry
):
    x, back = to_standard(wide(x), layout)
    rank, inputs, padding = x.ndim - 2, x.shape[2:], geometry.get("padding", 0)
    w, (stride, dilation) = (
        full_weights(w, rank),
        (np.array(per_axis(geometry.get(key, 1), rank)) for key in ("stride", "dilation")),
    )
    pairs = padding_pairs(padding, inputs * stride, w.shape[2:], stride, dilation)
    natural = (np.array(inputs) - 1) * stride + dilation * (np.array(w.shape[2:]) - 1) + 1 - np.sum(pairs, 1)
    sizes = output_size or tuple((inputs * stride if padding == "same" else natural) + output_padding)
    y = scattered(x, w, sizes, groups, geometry | {"outputs": inputs, "pairs": pairs})
    return finish(back(y), channel_bias(b, y, back), activation, 1, 0, None)


def pool_windows(x, window, stride=None, padding=0, dilation=1, ceil_mode=False, count_include_pad=True, layout=None):
    """x with the pooled axes last, the way back, the output sizes, and each window's place, inputs and divisor."""
    plain = layout is None and isinstance(window, tuple)
    x, back = (wide(x), lambda y: y) if plain else to_standard(wide(x), layout)
    rank = len(window) if plain else x.ndim - 2
    sizes, taps, dilations = x.shape[-rank:], per_axis(window, rank), per_axis(dilation, rank)
    strides = per_axis(window if stride is None else stride, rank)
    pairs, reads = padding_pairs(padding, sizes, taps, strides, dilations), []
    for size, k, step, gap, (before, after) in zip(sizes, taps, strides, dilations, pairs, strict=True):
        count = (math.ceil if ceil_mode else math.floor)((size + before + after - gap * (k - 1) - 1) / step) + 1
        count = max(1, count - (ceil_mode and (count - 1) * step - before >= size))
        spans = [range(o * step - before, min(o * step - before + k * gap, size + after), gap) for o in range(count)]
        reads.append([([i for i in at if 0 <= i < size], sum(i < size + after for i in at)) for at in spans])
    outputs = tuple(map(len, reads))
    windows = [
        (
            (..., *index),
            (..., *np.ix_(*(np.array(inside, int) for inside, _ in parts))),
            math.prod(padded if count_include_pad else len(inside) for inside, padded in parts),
        )
        for index, parts in zip(np.ndindex(outputs), itertools.product(*reads), strict=True)
    ]
    return x, back, outputs, windows


def extreme(values, mode, axes):
    return values.max(axes, initial=-np.inf) if mode == "max" else values.min(axes, initial=np.inf)


def pool(x, window, *, mode="max", ties="first", **geometry):
    x, back, outputs, windows = pool_windows(x, window, **geometry)
    y, axes = np.empty(x.shape[: -len(outputs)] + outputs), tuple(range(-len(outputs), 0))
    for place, inputs, count in windows:
        total = x[inputs].sum(axes) / (count if mode == "mean" else 1)
        y[place] = extreme(x[inputs], mode, axes) if mode in ("max", "min") else total
    return back(y)


def pool_grad(dy, x, window, *, mode="max", ties="first", beta=0, out=None, **geometry):
    x, back, outputs, windows = pool_windows(x, window, **geometry)
    dy, dx = pool_windows(dy, window, **geometry | {"ceil_mode": True})[0], np.zeros(x.shape)
    for place, inputs, count in windows:
        values = x[inputs].reshape(*x.shape[: -len(outputs)], math.prod(x[inputs].shape[-len(outputs) :]))
        wins = np.ones(values.shape, bool)
        if mode in ("max", "min"):
            wins = np.isnan(values) | (values == extreme(values, mode, -1)[..., None])
            wins &= (wins.cumsum(-1) == 1) | (ties == "all")
        dx[inputs] += np.where(wins, dy[place][..., None] / (count if mode == "mean" else 1), 0).reshape(
            x[inputs].shape
        )
    return finish(back(dx), None, None, 1, beta, out)


def global_pool(x, *, mode="mean", layout=None):
    x, _ = to_standard(wide(x), layout)
    y = getattr(np, mode)(x, tuple(range(2, x.ndim)))
    return y[tuple(slice(None) if letter in (layout or "NC") else 0 for letter in "NC")]


def sample_axes(x, mode="spatial", layout=None):
    letters = layout or "NC"
    return tuple(a for a in range(x.ndim) if (a != letters.index("C") if mode == "spatial" else a == letters.find("N")))


def batch_norm(x, scale, shift, mean, var, *, eps=1e-5, **axes):
    scale, shift, mean, var = (np.expand_dims(wide(each), sample_axes(x, **axes)) for each in (scale, shift, mean, var))
    return (wide(x) - mean) / np.sqrt(var + eps) * scale + shift


def batch_norm_train(x, scale, shift, running_mean=None, running_var=None, *, momentum=0.1, eps=1e-5, **axes):
    """NumPy sums across rows one by one, which in float64 loses more than the kernels may."""
    mean, var, unbiased = (
        f(wide(x), sample_axes(x, **axes), np.longdouble, **k).astype(np.float64)
        for f, k in ((np.mean, {}), (np.var, {}), (np.var, {"ddof": running_var is not None}))
    )
    running = [
        None if old is None else (1 - momentum) * wide(old) + momentum * new
        for old, new in ((running_mean, mean), (running_var, unbiased))
    ]
    return batch_norm(x, scale, shift, mean, var, eps=eps, **axes), mean, var, *running


def batch_norm_grad(dy, x, scale, mean, var, *, eps=1e-5, **axes):
    dy, over, ones = wide(dy), sample_axes(x, **axes), np.ones(np.shape(scale))
    normal = batch_norm(x, ones, 0 * ones, mean, var, eps=eps, **axes)
    centred = dy - dy.mean(over, keepdims=True) - normal * (dy * normal).mean(over, keepdims=True)
    return batch_norm(centred, scale, 0 * ones, 0 * ones, var, eps=eps, **axes), (dy * normal).sum(over), dy.sum(over)


def _standardised(x, axes, eps):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps) if x.size else x


def _affine(y, scale, shift, others):
    y = y if scale is None else y * np.expand_dims(wide(scale), others)
    return y if shift is None else y + np.expand_dims(wide(shift), others)


def layer_norm(x, scale=None, shift=None, *, axis=-1, eps=1e-5):
    axes = tuple(np.ravel(axis) % x.ndim)
    return _affine(_standardised(wide(x), axes, eps), scale, shift, [a for a in range(x.ndim) if a not in axes])


def group_norm(x, groups, scale=None, shift=None, *, eps=1e-5, layout=None):
    channel, batch = (layout or "NC").index("C"), (layout or "NC").find("N")
    axes = tuple(axis for axis in range(x.ndim) if axis != batch)
    y = np.concatenate([_standardised(group, axes, eps) for group in np.split(wide(x), groups, channel)], channel)
    return _affine(y, scale, shift, sample_axes(x, layout=layout))


def lrn_windows(x, size=5, alpha=1e-4, beta=0.75, k=1.0, layout=None):
    axis = (layout or "NC").index("C")
    x = np.moveaxis(wide(x), axis, 0)
    windows = [slice(max(0, c - size // 2), c + (size + 1) // 2) for c in range(len(x))]
    return x, axis, windows, [k + alpha / size * (x[window] ** 2).sum(0) for window in windows], beta, alpha / size


def lrn(x, *args, **settings):
    x, axis, _, bases, beta, _ = lrn_windows(x, *args, **settings)
    return np.moveaxis(x / np.array(bases) ** beta, 0, axis)


def lrn_grad(dy, x, *args, **settings):
    x, axis, windows, bases, beta, weight = lrn_windows(x, *args, **settings)
    dy, dx = np.moveaxis(wide(dy), axis, 0), np.zeros(x.shape)
    for c, (window, base) in enumerate(zip(windows, bases, strict=True)):
        dx[c] += dy[c] / base**beta
        dx[window] -= dy[c] * x[c] * beta / base ** (beta + 1) * 2 * weight * x[window]
    return np.moveaxis(dx, 0, axis)


def relu_grad(dy, x, slope=0.0):
    return np.where(wide(x) <= 0, slope * wide(dy) if slope else 0, wide(dy))


def concat(arrays, axis):
    return np.concatenate([wide(array) for array in arrays], axis)


def split(x, sizes, axis):
    return tuple(
        np.split(wide(x), range(sizes, x.shape[axis], sizes) if isinstance(sizes, int) else np.cumsum(sizes)[:-1], axis)
    )


def gemm(a, b, bias=None, *, activation=None, alpha=1, beta=0, out=None):
    return finish(wide(a) @ wide(b), None if bias is None else wide(bias), activation, alpha, beta, out)


def linear(x, w, b=None, *, activation=None):
    return gemm(x, wide(w).T, b, activation=activation)


def block_gemv(o, w, h, in_idx, out_idx):
    y = wide(o)
    for b, i, j in np.ndindex(*in_idx.shape, out_idx.shape[1]):
        y[b, j] += wide(h[b, i]) @ wide(w[in_idx[b, i], out_idx[b, j]])
    return y


def block_ger(w, x, y, x_idx, y_idx, *, alpha=1):
    result = wide(w)
    for b, i, j in np.ndindex(*x_idx.shape, y_idx.shape[1]):
        result[x_idx[b, i], y_idx[b, j]] += alpha * np.outer(wide(x[b, i]), wide(y[b, j]))
    return result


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
    return np.add(a, b) if np.result_type(a, b) in (np.int64, np.uint64) else wide(a) + wide(b)


def log_softmax(x, axis=-1):
    x = wide(x) - wide(x).max(axis, keepdims=True, initial=-np.inf)
    return x - np.log(np.exp(x).sum(axis, keepdims=True))


def softmax(x, axis=-1):
    return np.exp(log_softmax(x, axis))


def logistic(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def lstm_step(projected, state, w_hh):
    i, f, g, o = np.split(projected + w_hh @ state[0], 4)
    c = logistic(f) * state[1] + logistic(i) * np.tanh(g)
    return logistic(o) * np.tanh(c), c


def over_sequences(step, x, w_ih, w_hh, b, initial, lengths, mask, reverse):
    """One sequence and one direction at a time. `step` takes the direction, the projected input and the states."""
    x, stack, units = wide(x), np.shape(w_hh)[:-2], np.shape(w_hh)[-1]
    (steps, batch, _), directions, rows = x.shape, math.prod(stack), np.shape(w_hh)[-2]
    states = [np.zeros((*stack, batch, units)) if each is None else wide(each) for each in initial]
    states = [each.reshape(directions, batch, units) for each in states]
    y = np.zeros((steps, batch, directions, units))
    for d, s in itertools.product(range(directions), range(batch)):
        real = [t for t in range(steps) if (lengths is None or t < lengths[s]) and (mask is None or mask[t][s])]
        for t in reversed(real) if d or reverse else real:
            if w_ih is None:
                projected = x[t, s] if x.shape[2] == rows else x[t, s, d * rows : (d + 1) * rows]
            else:
                projected = of_direction(w_ih, d, 2) @ x[t, s]
            projected = projected + (0 if b is None else of_direction(b, d, 1))
            for state, new in zip(states, step(d, projected, [each[d, s].copy() for each in states]), strict=True):
                state[d, s] = new
            y[t, s, d] = states[0][d, s]
    return y.reshape(steps, batch, directions * units), *(each.reshape(*stack, batch, units) for each in states)


def of_direction(array, direction, rank):
    return wide(array[direction] if np.ndim(array) > rank else array)


def lstm(x, w_ih, w_hh, b=None, *, h0=None, c0=None, lengths=None, mask=None, reverse=False):
    def step(d, projected, state):
        return lstm_step(projected, state, of_direction(w_hh, d, 2))

    return over_sequences(step, x, w_ih, w_hh, b, (h0, c0), lengths, mask, reverse)


def lstm_cell(x, h, c, w_ih, w_hh, b=None):
    return lstm(x[None], w_ih, w_hh, b, h0=h, c0=c)[1:]


def gru(x, w_ih, w_hh, b_ih=None, b_hh=None, *, h0=None, lengths=None, mask=None, reverse=False, reset_after=True):
    def step(d, projected, state):
        (h,), (x_r, x_z, x_n) = state, np.split(projected, 3)
        w_r, w_z, w_n = np.split(of_direction(w_hh, d, 2), 3)
        b_r, b_z, b_n = (0, 0, 0) if b_hh is None else np.split(of_direction(b_hh, d, 1), 3)
        r, z = logistic(x_r + w_r @ h + b_r), logistic(x_z + w_z @ h + b_z)
        n = np.tanh(x_n + (r * (w_n @ h + b_n) if reset_after else w_n @ (r * h) + b_n))
        return [(1 - z) * n + z * h]

    return over_sequences(step, x, w_ih, w_hh, b_ih, [h0], lengths, mask, reverse)


def mdlstm(x, w_x, w_h, w_v, b, *, sizes=None):
    """Each image is cut out, turned so that it starts top left, and scanned pixel by pixel."""
    x, w_x, w_h, w_v = map(wide, (x, w_x, w_h, w_v))
    y = np.zeros((len(w_x), *x.shape[:3], w_h.shape[2]))
    turns = {1: [(1, 1)], 2: [(1, 1), (1, -1)], 4: [(1, 1), (-1, 1), (1, -1), (-1, -1)]}[len(w_x)]
    for (d, (down, across)), s in itertools.product(enumerate(turns), range(x.shape[2])):
        height, width = map(int, x.shape[:2] if sizes is None else sizes[s])
        image = x[:height, :width, s][::down, ::across]
        h, c = np.zeros((2, height + 1, width + 1, y.shape[-1]))
        for r, k in np.ndindex(height, width):
            total = w_x[d] @ image[r, k] + w_h[d] @ h[r + 1, k] + w_v[d] @ h[r, k + 1] + (0 if b is None else b[d])
            (i, f, share, o), g = np.split(logistic(total), 5)[:4], np.tanh(np.split(total, 5)[4])
            c[r + 1, k + 1] = i * g + f * (share * c[r, k + 1] + (1 - share) * c[r + 1, k])
            h[r + 1, k + 1] = o * np.tanh(c[r + 1, k + 1])
        y[d, :height, :width, s] = h[1:, 1:][::down, ::across]
    return y
