"""Functions and models for calls whose sizes change."""

import numpy as np
from onnx import numpy_helper

import numkern as nk
from numkern import ndimage
from support import random
from support.onnx_models import parsed

# Each kernel's and each rewrite's thresholds have sizes on both sides here, and some pairs are equal by chance.
SIDES = (9, 40, 2, 3, 4, 5, 7, 8, 12, 13, 16, 17, 23, 24, 31, 32, 33, 48, 49, 64, 100, 129, 1)


def pairs_of_sizes(count, seed=0, most=200):
    rng = np.random.default_rng(seed)
    sides = [side for side in SIDES if side <= most]
    return [(9, 17), (17, 12), (12, 9), (16, 16), *map(tuple, rng.choice(sides, (count, 2)).tolist())]


W3, W1, DEPTHWISE = random((32, 32, 3, 3)) / 17, random((24, 32, 1, 1)) / 6, random((32, 1, 3, 3))
MATRIX, VECTOR = random((32, 160)) / 6, random(32, seed=1)


def holed(x):
    """Zeros and a spike send some of Winograd's boxes to the plain kernel, which is a pause on the tape."""
    x[..., : x.shape[-1] // 2] = 0
    x[..., -1, -1] = 1e6
    return x


# Each makes its arguments from two sizes.
CALLS = {
    "conv": (lambda x: nk.conv(x, W3, VECTOR, padding=1), lambda a, b: [random((1, 32, a, b))]),
    "conv, holes": (lambda x: nk.conv(x, W3, padding=1), lambda a, b: [holed(random((1, 32, a, b)))]),
    "conv, strided": (lambda x: nk.conv(x, W3, stride=2, padding=1), lambda a, b: [random((2, 32, a, b))]),
    "conv, 1x1": (lambda x: nk.conv(x, W1, activation="relu"), lambda a, b: [random((a % 3 + 1, 32, a, b))]),
    "conv, any taps": (
        lambda x, w: nk.conv(x, w, padding=2),
        lambda a, b: [holed(random((1, 32, a + 20, 26))), random((32, 32, a % 4 + 2, b % 4 + 2), seed=1)],
    ),
    "depthwise": (lambda x: nk.conv(x, DEPTHWISE, groups=32, padding=1), lambda a, b: [random((1, 32, a, b))]),
    "planar": (lambda x: nk.conv(x, W3[:2, :3], padding=2), lambda a, b: [random((1, 3, a, b))]),
    "transpose": (lambda x: nk.conv_transpose(x, W3, stride=2), lambda a, b: [random((1, 32, a, b))]),
    "gemm": (nk.gemm, lambda a, b: [random((a, b)), random((b, 130))]),
    "stacked gemm": (nk.gemm, lambda a, b: [random((a, 3, b)), random((a, b, 5))]),
    "linear": (lambda x: nk.linear(x, MATRIX.T), lambda a, b: [random((a, 32))]),
    "softmax": (nk.softmax, lambda a, b: [random((a, b))]),
    "layer_norm": (nk.layer_norm, lambda a, b: [random((a, b))]),
    "group_norm": (lambda x: nk.group_norm(x, 2), lambda a, b: [random((2, 4, a, b))]),
    "pool": (lambda x: nk.pool(x, 3, stride=2, padding=1), lambda a, b: [random((1, 16, a, b))]),
    "global_pool": (nk.global_pool, lambda a, b: [random((1, a, 4 * b, 16)).transpose(0, 3, 1, 2)]),
    "attention": (nk.attention, lambda a, b: [random((2, a, 8)), random((2, b, 8)), random((2, b, 4))]),
    "resize": (lambda x: nk.resize(x, scale=2, mode="linear"), lambda a, b: [random((1, 8, a, b))]),
    "concat": (lambda x, y: nk.concat([x, y], axis=1), lambda a, b: [random((a, b)), random((a, a))]),
    "take": (nk.take, lambda a, b: [random((a, 6)), np.arange(b) % a]),
    "gelu": (nk.gelu, lambda a, b: [random((2 * a, b))[::2].T]),
    "gaussian": (lambda x: ndimage.gaussian_filter(x, 1.5), lambda a, b: [random((a, b))]),
    "laplace": (ndimage.laplace, lambda a, b: [random((140, 140))[:a, :b]]),
    "sobel": (ndimage.sobel, lambda a, b: [(random((a, b, 3)) * 40).astype(np.int16)]),
    "median": (lambda x: ndimage.median_filter(x, 3), lambda a, b: [random((a, b, 5))]),
}


def _block(x):
    y = nk.relu(nk.conv(x, W3, VECTOR, padding=1) + x)
    both = np.concatenate([nk.conv(y, W1), y[:, :8]], 1)
    return nk.pool(both, 1).mean((2, 3)), both[..., 1:, ::2]


def _encoder(x, mask):
    heads = (x @ MATRIX[:, :32]).reshape(len(x), -1, 4, 8).swapaxes(1, 2)
    weights = nk.softmax(np.where(mask, heads @ heads.mT, -np.inf))
    y = (weights @ heads).swapaxes(1, 2).reshape(x.shape) + x
    return (y - y.mean(-1, keepdims=True)) / np.sqrt(y.var(-1, keepdims=True) + 1e-5)


def _loss(w, x):
    return nk.tanh(np.pad(x, 1)[1:] @ w).sum()


FUNCTIONS = {
    "block": (_block, lambda a, b: [random((1, 32, a, b))]),
    "encoder": (_encoder, lambda a, b: [random((b % 4 + 1, a, 32)), np.tri(a, dtype=bool)]),
    "gradient": (nk.value_and_grad(_loss), lambda a, b: [random((b + 2, 7)), random((a, b))]),
    "spread": (lambda x: x / (x.std(0) + 1), lambda a, b: [random((a, b))]),
    "gradient of a mean": (nk.value_and_grad(lambda x: nk.tanh(x).mean()), lambda a, b: [random((a, b))]),
    "zeros": (lambda x: x + np.broadcast_to(x[:1].sum(), x.shape) * 2, lambda a, b: [random((a, b))]),
}


def _with_weights(text, **weights):
    model = parsed(text, 18)
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(each), name) for name, each in weights.items())
    return model


def _ints(**values):
    return {name: np.array(each, np.int64) for name, each in values.items()}


# Each has its feeds for two sizes.
MODELS = {
    "images": (
        _with_weights(
            """g (float[N, 32, H, W] x) => (float[N, 24, A, B] y, float[N, 32, 1, 1] mean) {
                c = Conv <pads = [1, 1, 1, 1]> (x, w3)
                r = Relu(c)
                p = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]> (r)
                up = Resize <mode = "nearest", coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">
                    (p, , twice)
                shape = Shape(x)
                back = Resize <mode = "linear"> (up, , , shape)
                s = Add(back, x)
                y = Conv(s, w1)
                mean = GlobalAveragePool(s)
            }""",
            w3=W3,
            w1=W1,
            twice=np.float32([1, 1, 2, 2]),
        ),
        lambda a, b: {"x": random((a % 2 + 1, 32, a, b))},
    ),
    "cache": (
        _with_weights(
            """g (float[2, T, 32] x, float[2, P, 32] past) => (float[2, T, 32] y, float[2, S, 32] present) {
                present = Concat <axis = 1> (past, x)
                before = Shape <start = 1, end = 2> (past)
                all = Shape <start = 1, end = 2> (present)
                first = Squeeze(before)
                end = Squeeze(all)
                queries = Range(first, end, one)
                keys = Range(zero, end, one)
                column = Unsqueeze(queries, last)
                seen = LessOrEqual(keys, column)
                places = Slice(table, before, all)
                q = Add(x, places)
                k = Transpose <perm = [0, 2, 1]> (present)
                scores = MatMul(q, k)
                masked = Where(seen, scores, hidden)
                weights = Softmax(masked)
                y = MatMul(weights, present)
            }""",
            table=random((300, 32)),
            hidden=np.float32(-1e9),
            **_ints(zero=0, one=1, last=[-1]),
        ),
        lambda a, b: {"x": random((2, a, 32)) / 4, "past": random((2, b - 1, 32), seed=1)},
    ),
    "sizes from data": (
        _with_weights(
            """g (float[N, M] x, int64[K] lengths) => (float[N, A] y, int64[2, B] found, float[N, M] z) {
                total = ReduceSum <keepdims = 0> (lengths)
                steps = Range(zero, total, one)
                count = Shape <start = 1> (x)
                wrapped = Mod(steps, count)
                taken = Gather <axis = 1> (x, wrapped)
                real = Cast <to = 1> (total)
                y = Div(taken, real)
                positive = Greater(x, nought)
                found = NonZero(positive)
                places = Transpose(found)
                values = GatherND(x, places)
                doubled = Add(values, values)
                z = ScatterND(x, places, doubled)
            }""",
            nought=np.float32(0),
            **_ints(zero=0, one=1),
        ),
        lambda a, b: {"x": random((a, b)), "lengths": np.arange(b) % 3 + a % 2},
    ),
    "shapes": (
        _with_weights(
            """g (float[N, M] x) => (float[A] y, int64[2] half, float[B, C] filled) {
                shape = Shape(x)
                real = Cast <to = 1> (shape)
                scaled = Mul(real, factor)
                floored = Floor(scaled)
                half = Cast <to = 7> (floored)
                pads = Concat <axis = 0> (half, half)
                padded = Pad(x, pads)
                repeated = Tile(padded, two)
                y = Reshape(repeated, flat)
                ones = ConstantOfShape <value = float[1] {1.5}> (shape)
                filled = Mul(ones, x)
            }""",
            factor=np.float32(0.3),
            **_ints(two=[1, 2], flat=[-1]),
        ),
        lambda a, b: {"x": random((a - 1, b))},
    ),
    "loop": (
        _with_weights(
            """g (float[N, M] x) => (float[1, M] total) {
                rows = Shape <end = 1> (x)
                count = Squeeze(rows)
                start = Slice(x, zeros, ones)
                total = Loop(count, , start) <body = step (int64 i, bool on, float[1, M] before)
                    => (bool again, float[1, M] after) {
                    first = Unsqueeze(i, zeros)
                    end = Add(first, ones)
                    row = Slice(x, first, end)
                    squashed = Tanh(before)
                    after = Add(squashed, row)
                    again = Identity(on)
                }>
            }""",
            **_ints(zeros=[0], ones=[1]),
        ),
        lambda a, b: {"x": random((a, b))},
    ),
}


def assert_same_bits(actual, expected):
    actual, expected = (each if isinstance(each, tuple | list) else [each] for each in (actual, expected))
    for ours, theirs in zip(actual, expected, strict=True):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        np.testing.assert_array_equal(ours, theirs, strict=True)
        assert ours.strides == theirs.strides or not ours.size
