"""Randomly drawn shapes, settings, dtypes and memory forms, against the oracles."""

import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, mutually_broadcastable_shapes
from op_table import ACTIVATIONS, PADDING_MODES, POOL_MODES, TAKE_BETA
from oracles import padding_pairs
from support import FORMS, check_every_kernel, expected_of, random

import numkern as nk

WORDS = st.sampled_from(["valid", "same", "half", "full"])
FLOATS = st.sampled_from(["float32", "float64"])
THREADS = st.sampled_from([1, 2, 7])


def array(draw, shape, dtype):
    return FORMS[draw(st.sampled_from(list(FORMS)))](random(shape, dtype, draw(st.integers(0, 9))))


def each(rank, low, high):
    return st.tuples(*[st.integers(low, high)] * rank)


def images(draw, batch, channels, sizes):
    """A layout, and x's shape in it."""
    letters = "".join(draw(st.permutations("NC" + "DHW"[-len(sizes) :])))
    remaining = iter(sizes)
    return letters, [batch if letter == "N" else channels if letter == "C" else next(remaining) for letter in letters]


def fits(sizes, taps, stride, dilation, padding):
    pairs = padding_pairs(padding, sizes, taps, stride, dilation)
    return all(
        gap * (k - 1) < size + sum(pair) for size, k, gap, pair in zip(sizes, taps, dilation, pairs, strict=True)
    )


def check(draw, op, *args, takes_out=True, **kwargs):
    if takes_out and draw(st.booleans()):
        dtype = np.result_type(*(arg for arg in args if isinstance(arg, np.ndarray))).newbyteorder("=")
        kwargs["out"] = array(draw, expected_of(op, *args, **kwargs).shape, dtype)
        if op in TAKE_BETA:
            kwargs["beta"] = draw(st.sampled_from([0, 1, 0.5 - 2j if dtype.kind == "c" else -0.5]))
    with nk.options(threads=draw(THREADS)):
        check_every_kernel(op, *args, **kwargs)


def check_conv(draw, sizes, taps, stride, dilation):
    """One of the five ops of a convolution."""
    rank, dtype, groups = len(sizes), draw(FLOATS), draw(st.sampled_from([1, 1, 2, 3, 20]))
    channels, filters = draw(st.tuples(*[st.sampled_from([1, 2] if groups == 20 else [1, 3, 16, 33, 70])] * 2))
    padding = draw(WORDS | st.tuples(*[each(2, 0, 6)] * rank))
    assume(fits(sizes, taps, stride, dilation, padding))
    layout, shape = images(draw, draw(st.integers(1, 3)), groups * channels, sizes)
    geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups, "layout": layout}
    geometry |= {"padding_mode": draw(st.sampled_from(PADDING_MODES)), "flip": draw(st.booleans())}
    x = array(draw, shape, draw(st.sampled_from([dtype, "float16", "uint8"])))
    w = array(draw, (groups * filters, channels, *taps), dtype)
    dy = array(draw, expected_of("conv", x, w, **geometry).shape, dtype)
    alpha, activation = draw(st.sampled_from([1, -0.25])), draw(st.sampled_from([None, ("relu", 0.5)]))
    match draw(st.integers(0, 4)):
        case 0:
            b = array(draw, [groups * filters], dtype) if draw(st.booleans()) else None
            check(draw, "conv", x, w, b, activation=activation, alpha=alpha, **geometry)
        case 1:
            check(draw, "conv_grad_input", dy, w, x.shape, alpha=alpha, **geometry)
        case 2:
            check(draw, "conv_grad_weight", dy, x, w.shape, alpha=alpha, **geometry)
        case 3:
            check(draw, "conv_backward", dy, x, w, takes_out=False, **geometry)
        case 4:
            size = None if padding == "same" else tuple(size + draw(st.integers(0, 4)) for size in sizes)
            b = array(draw, [groups * channels], dtype)
            check(draw, "conv_transpose", dy, w, b, output_size=size, activation=activation, **geometry)


@given(st.data(), st.integers(1, 3))
def test_conv(data, rank):
    draw = data.draw
    sizes = draw(each(rank, 1, [400, 24, 7][rank - 1]))
    check_conv(draw, sizes, draw(each(rank, 1, 6 - rank)), draw(each(rank, 1, 3)), draw(each(rank, 1, 4)))


@given(st.data(), st.integers(2, 3))
def test_conv_3x3(data, rank):
    sizes = data.draw(each(rank, 1, 40 if rank == 2 else 8))
    check_conv(data.draw, sizes, data.draw(each(rank - 2, 1, 3)) + (3, 3), (1,) * rank, (1,) * rank)


@given(st.data(), each(3, 0, 90), mutually_broadcastable_shapes(num_shapes=2, max_dims=4, max_side=3))
def test_gemm(data, sizes, batch):
    draw, (rows, depth, columns), dtypes = data.draw, sizes, FLOATS | st.just("complex128")
    dtype = draw(dtypes)
    a = array(draw, (*batch.input_shapes[0], rows, depth), draw(st.sampled_from([dtype, "float32", "int16"])))
    b = array(draw, (*batch.input_shapes[1], depth, columns), dtype)
    bias = array(draw, draw(st.sampled_from([(), (columns,), (rows, 1), (*batch.result_shape, rows, columns)])), dtype)
    check(draw, "gemm", a, b, draw(st.sampled_from([None, bias])), alpha=1 + 2j if dtype == "complex128" else 1)


@given(st.data(), st.integers(1, 3), st.sampled_from(POOL_MODES), st.booleans(), st.booleans())
def test_pool(data, rank, mode, ceil_mode, count_include_pad):
    draw = data.draw
    sizes, window = draw(each(rank, 1, [500, 45, 9][rank - 1])), draw(each(rank, 1, 5))
    stride, dilation = draw(each(rank, 1, 4)), draw(each(rank, 1, 2))
    padding = draw(WORDS | st.tuples(*(each(2, 0, k - 1) for k in window)))
    assume(ceil_mode or fits(sizes, window, stride, dilation, padding))
    layout, shape = images(draw, draw(st.integers(1, 3)), draw(st.sampled_from([1, 3, 16, 37])), sizes)
    geometry = {"stride": stride, "padding": padding, "dilation": dilation, "ceil_mode": ceil_mode, "layout": layout}
    settings = geometry | {
        "mode": mode,
        "count_include_pad": count_include_pad,
        "ties": draw(st.sampled_from(["first", "all"])),
    }
    x = array(draw, shape, draw(FLOATS))
    x[...] = np.round(2 * x)  # for ties
    check(draw, "pool", x, window, **settings)
    check(
        draw, "pool_grad", array(draw, expected_of("pool", x, window, **settings).shape, x.dtype), x, window, **settings
    )


@given(st.data(), st.integers(1, 3), st.sampled_from(POOL_MODES))
def test_global_pool(data, rank, mode):
    draw = data.draw
    layout, shape = images(
        draw, draw(st.integers(1, 3)), draw(st.integers(1, 90)), draw(each(rank, 1, [6000, 70, 12][rank - 1]))
    )
    check(draw, "global_pool", array(draw, shape, draw(FLOATS)), mode=mode, layout=layout, takes_out=False)


@given(st.data(), st.integers(1, 2), st.booleans())
def test_batch_norm(data, rank, spatial):
    draw, dtype, channels = data.draw, data.draw(FLOATS), data.draw(st.integers(1, 40))
    layout, shape = images(draw, draw(st.integers(1, 3)), channels, draw(each(rank, 1, 30)))
    each_of = [channels] if spatial else [size for size, letter in zip(shape, layout, strict=True) if letter != "N"]
    scale, shift, mean, var = (array(draw, each_of, dtype) for _ in range(4))
    var[...] = abs(var) + 0.5
    mode = "spatial" if spatial else "per-activation"
    x, dy, settings = array(draw, shape, dtype), array(draw, shape, dtype), {"mode": mode, "layout": layout, "eps": 0.1}
    check(draw, "batch_norm", x, scale, shift, mean, var, **settings)
    check(draw, "batch_norm_train", x, scale, shift, takes_out=False, **settings)
    check(draw, "batch_norm_grad", dy, x, scale, mean, var, takes_out=False, **settings)


@given(st.data(), st.integers(1, 3), st.integers(1, 8), st.sampled_from([0.75, 0.5, 2.0, -0.3]))
def test_lrn(data, rank, size, beta):
    draw, dtype = data.draw, data.draw(FLOATS)
    layout, shape = images(draw, draw(st.integers(1, 3)), draw(st.integers(1, 40)), draw(each(rank, 1, 12)))
    x = array(draw, shape, dtype)
    settings = {"alpha": 0.7, "beta": beta, "k": 1.5, "layout": layout, "takes_out": False}
    check(draw, "lrn", x, size, **settings)
    check(draw, "lrn_grad", array(draw, shape, dtype), x, size, **settings)


@given(st.data(), mutually_broadcastable_shapes(num_shapes=2, max_dims=3, max_side=40), FLOATS)
def test_add(data, shapes, dtype):
    a, b = shapes.input_shapes
    check(
        data.draw, "add", array(data.draw, a, dtype), array(data.draw, b, data.draw(st.sampled_from([dtype, "int8"])))
    )


@given(st.data(), array_shapes(min_dims=0, max_dims=3, max_side=30), FLOATS, st.sampled_from(ACTIVATIONS))
def test_activations(data, shape, dtype, op):
    check(data.draw, op, array(data.draw, shape, dtype))


@given(
    st.data(),
    array_shapes(max_dims=3, max_side=50),
    FLOATS | st.just("float16"),
    st.sampled_from(["softmax", "log_softmax"]),
)
def test_softmax(data, shape, dtype, op):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    x, labels = array(data.draw, shape, dtype), random(np.delete(shape, axis), int) % shape[axis]
    check(data.draw, op, x, axis, takes_out=False)
    check(data.draw, "cross_entropy", x, labels, axis=axis, reduction="none", takes_out=False)
