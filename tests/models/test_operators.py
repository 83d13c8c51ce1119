"""Operators with drawn attributes, against ONNX Runtime, and their gradients."""

import itertools

import numpy as np
import pytest
from support import check_gradients, random
from support.onnx_models import check_against_onnx_runtime, in_onnx_runtime, one_node, parsed, reference_steps

import numkern as nk

seeds = pytest.mark.parametrize("seed", range(24))


def geometry(rng, rank, taps, dilates=True):
    drawn = {"strides": rng.integers(1, 4, rank).tolist()}
    if rng.random() < 0.4:
        return drawn | {"auto_pad": str(rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]))}
    pads = {"pads": rng.integers(0, np.tile(taps, 2)).tolist()}
    return drawn | pads | ({"dilations": rng.integers(1, 3, rank).tolist()} if dilates else {})


@seeds
@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_convolutions(op, seed):
    rng, rank, group = np.random.default_rng(seed), 1 + seed % 3, 1 + seed % 2
    taps = rng.integers(3, 5, rank).tolist()
    x, w = random((2, 4, *rng.integers(8, 12, rank))), random((4, 4 // group, *taps), seed=1)
    attributes = geometry(rng, rank, taps)
    if op == "ConvTranspose" and "pads" in attributes:
        attributes["output_padding"] = [stride - 1 for stride in attributes["strides"]]
    check_against_onnx_runtime(*one_node(op, [x, w, random(4)], constant=[1] * (seed % 2), group=group, **attributes))


@seeds
@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
def test_pools(op, seed):
    rng, rank = np.random.default_rng(seed), 1 + seed % 3
    taps = rng.integers(3, 5, rank).tolist()
    own = {"MaxPool": {"storage_order": seed % 2}, "AveragePool": {"count_include_pad": seed % 2}, "LpPool": {"p": 3}}[
        op
    ]
    attributes = own | geometry(rng, rank, taps, op == "MaxPool")
    attributes |= {"ceil_mode": seed // 3 % 2} if "pads" in attributes else {}
    x = random((2, 3, *rng.integers(8, 12, rank))).round(1)
    check_against_onnx_runtime(*one_node(op, [x], 1 + (op == "MaxPool"), kernel_shape=taps, **attributes))


COORDINATES = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
]
MODES = [
    *(
        {"mode": "nearest", "nearest_mode": each}
        for each in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    ),
    {"mode": "linear"},
    {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1},
]


@pytest.mark.parametrize("coordinates, mode", list(itertools.product(COORDINATES, MODES)), ids=str)
@pytest.mark.parametrize("scales, sizes", [(np.float32([1, 1, 2, 0.65]), None), (None, [2, 3, 5, 23])])
def test_resize(coordinates, mode, scales, sizes):
    roi = np.float32([0, 0, 0.1, 0.3, 1, 1, 0.93, 1.2]) if "crop" in coordinates else None
    inputs = [random((2, 3, 7, 10)), roi, scales, sizes]
    check_against_onnx_runtime(*one_node("Resize", inputs, coordinate_transformation_mode=coordinates, **mode))


X = random((2, 4, 5, 6))
OLD = {
    "upsample_7": ("Upsample", [X], 7, {"scales": [1.0, 1.0, 2.0, 1.5]}),
    "upsample_9": ("Upsample", [X, np.float32([1, 1, 2, 3])], 9, {"mode": "linear"}),
    "resize_10": ("Resize", [X, np.float32([1, 1, 0.6, 1.7])], 10, {}),
    "resize_for_tensorflow": (
        "Resize",
        [X, np.float32([]), np.float32([]), [2, 4, 9, 4]],
        11,
        {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "floor"},
    ),
    "bytes_resized": ("Resize", [random(X.shape, "u1"), None, np.float32([1, 1, 2, 2])], 13, {}),
    "softmax_11": ("Softmax", [X], 11, {}),
    "hardmax_11": ("Hardmax", [X], 11, {"axis": 2}),
    "clip_6": ("Clip", [X], 9, {"min": 0.0}),
    "relu6": ("Clip", [9 * X], 9, {"min": 0.0, "max": 6.0}),
    "pad_2": ("Pad", [X], 10, {"pads": [0, 0, 1, -2, 0, 0, 2, 1], "value": 1.5}),
    "slice_1": ("Slice", [X], 9, {"starts": [1, -3], "ends": [999, -1], "axes": [1, 3]}),
    "slice_backwards": ("Slice", [X, [-99, 2], [-999, -(2**63)], [1, 3], [-1, -2]], 13, {}),
    "squeeze_1": ("Unsqueeze", [X], 11, {"axes": [0, -1]}),
    "reduce_1": ("ReduceSum", [X], 11, {"axes": [1], "keepdims": 0}),
    "top_k_1": ("TopK", [X.round()], 9, {"k": 3}),
    "split_2": ("Split", [X], 11, {"split": [1, 3], "axis": 1}),
    "lrn": ("LRN", [X], 13, {"size": 3, "alpha": 0.5}),
    "integer_division": ("Div", [np.arange(-9, 9), np.array([[2], [-4]])], 14, {}),
    "integer_product": ("MatMul", [random((2, 3, 4), "i8"), random(4, "i8")], 13, {}),
    "batch_norm_7": ("BatchNormalization", [X, *abs(random((4, 4, 5, 6)))], 7, {"spatial": 0}),
}


@pytest.mark.parametrize("name", OLD)
def test_old_opsets_and_corners(name):
    op, inputs, opset, attributes = OLD[name]
    check_against_onnx_runtime(*one_node(op, inputs, 1 + (op in ("TopK", "Split")), opset, **attributes))


def test_an_even_lrn_has_its_extra_channel_after():
    model, feeds = one_node("LRN", [np.float32([3, 4]).reshape(1, 2, 1, 1)], size=2, alpha=2.0, beta=0.5, bias=0.0)
    assert np.allclose(nk.onnx.load(model)(**feeds).ravel(), [0.6, 1])


def recurrent(op, seed, dtype="float32"):
    gates, directions = {"LSTM": 4, "GRU": 3, "RNN": 1}[op], 1 + (seed % 3 == 2)
    shapes = [
        (6, 3, 5),
        *((directions, 4 * gates, n) for n in (5, 4)),
        (directions, 8 * gates),
        *[(directions, 3, 4)] * 2,
    ]
    x, w, r, b, h, c = (random(shape, dtype, i) / 2 for i, shape in enumerate(shapes))
    inputs = [x, w, r, b if seed % 5 else None, np.int32([6, 2, 4]) if seed % 2 else None, h]
    attributes = {"direction": ["forward", "reverse", "bidirectional"][seed % 3], "hidden_size": 4}
    if seed >= 6:
        names = {
            "LSTM": ["HardSigmoid", "Softsign", "Tanh"],
            "GRU": ["HardSigmoid", "Softsign"],
            "RNN": ["HardSigmoid"],
        }[op]
        numbers = {"activation_alpha": [0.25] * directions, "activation_beta": [0.4] * directions}
        attributes |= {"clip": 0.7} if seed >= 9 else {"activations": names * directions, **numbers}
    if op == "LSTM":
        inputs += [c, random((directions, 12), dtype, 9) if seed > 3 else None]
    own = {"LSTM": {"input_forget": int(seed == 7)}, "GRU": {"linear_before_reset": seed % 2}, "RNN": {}}[op]
    return one_node(op, inputs, 2 + (op == "LSTM"), **attributes, **own)


@pytest.mark.parametrize("op", ["LSTM", "GRU", "RNN"])
@pytest.mark.parametrize("seed", range(12))
def test_recurrent_layers(op, seed):
    check_against_onnx_runtime(*recurrent(op, seed))


D, GRID = X.astype(np.float64), random((2, 3, 4, 2), "float64", 1)
DIFFERENTIATED = {
    **{f"{op}_{seed}": recurrent(op, seed, "float64") for op in ("LSTM", "GRU", "RNN") for seed in (1, 8)},
    "resize": one_node("Resize", [D, None, None, [2, 4, 3, 9]], constant=[3], mode="cubic", antialias=1),
    "grid_sample": one_node("GridSample", [D, GRID], padding_mode="reflection"),
    "scatter": one_node("ScatterND", [D, [[1, 0], [0, 2]], D[0, :2]]),
    "scatter_add": one_node("ScatterElements", [D[0, 0], [[1, 1, 0]], D[1, 1, :1, :3]], reduction="add"),
    "top_k": one_node("TopK", [D, [2]], 2, constant=[1]),
    "stft": one_node("STFT", [D.reshape(2, -1, 1), np.array(7), D[0, 0].ravel()], constant=[1]),
    "inverse_dft": one_node("DFT", [GRID], inverse=1),
    "running_product": one_node("CumProd", [D, np.array(2)], opset=26, constant=[1], exclusive=1),
    "attention": one_node("Attention", [D, D[:, :2], D[:, 2:]], opset=23, is_causal=1),
    "loss": one_node("SoftmaxCrossEntropyLoss", [D[0, 0], [1, 0, 5, 5, 2]]),
}


@pytest.mark.parametrize("name", DIFFERENTIATED)
def test_gradients(name):
    proto, feeds = DIFFERENTIATED[name]
    check_gradients(nk.onnx.load(proto), *feeds.values())


def test_random_draws_are_new_in_each_call_and_repeat_with_a_seed():
    proto = parsed("""g (float[N] x) => (float[N] a, float[N] b, float[N] c, float[N] d, int32[1, 9000] e) {
        a = RandomNormalLike <mean = 2.0, scale = 3.0> (x)
        b = RandomNormalLike <mean = 2.0, scale = 3.0> (x)
        c = RandomUniformLike <low = -1.0, seed = 5.0> (x)
        d = Bernoulli (x)
        logits = Constant <value = float[1, 2] {0, 1.0986}> ()
        e = Multinomial <sample_size = 9000> (logits)
    }""")
    model, x = nk.onnx.load(proto), np.full(9000, 0.2, np.float32)
    frozen = nk.fuse(lambda x: model(x), freeze=True)
    (a, b, c, d, e), *later = (each(x) for each in (model, model, model, frozen, frozen, frozen))
    assert np.allclose([a.mean(), a.std(), c.mean(), c.max(), d.mean(), e.mean()], [2, 3, 0, 1, 0.2, 0.75], 0.08, 0.03)
    assert len({each.tobytes() for each in (a, b, c, *(y for run in later for y in run[:3]))}) == 18
    assert (nk.onnx.load(proto)(x)[2] == c).all()


def test_another_operator_is_a_step_of_its_own_without_a_gradient():
    proto = parsed("""g (float[3, 2] x) => (float[3, 2] y) <int64[1, 1] i = {1}, float[1, 2] u = {0.5, 0.5}> {
        doubled = Add (x, x)
        [odd] scattered = ScatterND <reduction = "max"> (doubled, i, u)
        y = Neg (scattered)
    }""")
    model, x = nk.onnx.load(proto), random((3, 2))
    for f in (model, nk.fuse(lambda x: model(x))):
        assert (f(x) == in_onnx_runtime(proto, {"x": x})[0]).all()
        assert reference_steps(f, {"x": x}) == ["ScatterND"] and "'odd'" in nk.explain(f, x).steps[1].source
    with pytest.raises(TypeError, match=r"'odd'.*onnx.reference, so it has no gradient"):
        nk.vjp(model, x)


@pytest.mark.parametrize("opset", [11, 16])
def test_roi_align_keeps_the_pixel_centres_of_its_opset(opset):
    proto, feeds = one_node("RoiAlign", [random((2, 3, 5, 5)), np.float32([[1, 1, 3, 3]]), [1]], opset=opset)
    model = nk.onnx.load(proto)
    np.testing.assert_allclose(model(**feeds), in_onnx_runtime(proto, feeds)[0], atol=1e-6)
    with pytest.raises(IndexError, match=r"RoiAlign.*from 0 to 1"):
        model(**feeds | {"x2": [-1]})


def test_weights_may_be_constants_beside_a_few_initializers():
    text = """g (float[3] x) => (float[3] y) <float[1] k = {2}> {
        w = Constant <value = float[3] {1, 2, 3}> () product = Mul (x, w) y = Mul (product, k) }"""
    assert nk.onnx.load(parsed(text)).weights.keys() == {"k", "w"}
