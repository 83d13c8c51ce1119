"""Corners of ONNX's specification: scopes, functions, omitted values, empty tensors and integers."""

import numpy as np
import pytest
from onnx import helper
from support import assert_close, random
from support.onnx_models import check_against_onnx_runtime, one_node, parsed

import numkern as nk

X, YES = np.float32([-1, 2]), np.array(True)
OWN = '<domain: "own", opset_import: ["": 21, "own": 1]>'
CALL = "g (float[2] x) => (float[2] y)"
LEAKY = f"{OWN} F <a: float = 0.5> (x) => (y) {{ y = LeakyRelu <alpha: float = @a> (x) }}"
BRANCHES = """<then_branch = a () => (float[2] p) { t = Neg (x) p = Abs (t) },
               else_branch = b () => (float[2] q) { t = Constant <value = float[2] {7, 7}> () q = Identity (t) }>"""
HUNDREDS = "t = Constant <value = float[2] {100, 100}> ()"
CHOOSING = "c = Constant <value = bool {1}> ()"

GRAPHS = {
    "default": (f"{CALL} {{ y = own.F (x) }} {LEAKY}", [-0.5, 2]),
    "default_and_given": (f"{CALL} {{ t = own.F <a = 0.25> (x) y = own.F (t) }} {LEAKY}", [-0.125, 2]),
    "default_in_a_constant": (
        f"""{CALL} {{ y = own.F (x) }}
        {OWN} F <a: float = 0.5> (x) => (y) {{ c = Constant <value_float: float = @a> () y = Mul (x, c) }}""",
        [-0.5, 1],
    ),
    "default_of_an_inner_call": (
        f"{CALL} {{ y = own.G (x) }} {OWN} G <b> (x) => (y) {{ y = own.F <a: float = @b> (x) }} {LEAKY}",
        [-0.5, 2],
    ),
    "default_in_a_branch": (
        f"""{CALL} {{ y = own.F (x) }} {OWN} F <a: float = 0.5> (x) => (y) {{ {CHOOSING}
        y = If (c) <then_branch = a () => (float[2] p) {{ p = LeakyRelu <alpha: float = @a> (x) }},
                    else_branch = b () => (float[2] q) {{ q = Neg (x) }}> }}""",
        [-0.5, 2],
    ),
    "omitted_in_a_call": (
        f"""{CALL} <float one = {{1}}> {{ t = own.F (x, "", one) "", y = own.F (t) }}
        {OWN} F (x, low, high) => (y, z) {{ y = Clip (x, low, high) z = Neg (y) }}""",
        [1, -1],
    ),
    "input_as_output": (f"{CALL} {{ y = own.F (x) }} {OWN} F (a) => (a) {{ }}", [-1, 2]),
    "later_constant": (f"{CALL} {{ {CHOOSING} r = If (c) {BRANCHES} {HUNDREDS} y = Add (r, t) }}", [101, 102]),
    "later_constant_in_a_function": (
        f"""{CALL} {{ t = Neg (x) y = own.F (t) }}
        {OWN} F (x) => (y) {{ {CHOOSING} r = If (c) {BRANCHES} {HUNDREDS} y = Add (r, t) }}""",
        [101, 102],
    ),
    "body_input_hides_a_constant": (
        f"""{CALL} <float[2] a = {{9, 9}}, int64 n = {{2}}> {{ {CHOOSING}
        r = Loop (n, c, x) <body = b (int64 i, bool d, float[2] a) => (bool e, float[2] p) {{
            e = Identity (d) p = Add (a, a) }}>
        y = Add (r, a) }}""",
        [5, 17],
    ),
    "initializer_among_a_bodys_inputs": (
        f"""{CALL} <int64 n = {{2}}> {{ {CHOOSING}
        y = Loop (n, c, x) <body = b (int64 i, bool d, float[2] a, float[2] w = {{1, 1}}) => (bool e, float[2] z) {{
            e = Identity (d) z = Add (a, w) }}> }}""",
        [1, 4],
    ),
}


@pytest.mark.parametrize("text, expected", GRAPHS.values(), ids=GRAPHS)
def test_scopes_and_functions(text, expected):
    model = nk.onnx.load(parsed(text))
    assert model(X).tolist() == nk.fuse(lambda x: model(x))(X).tolist() == expected


def test_only_a_function_imports_the_standard_domain():
    proto = parsed(GRAPHS["default"][0])
    del proto.opset_import[0]
    assert nk.onnx.load(proto)(X).tolist() == [-0.5, 2]


@pytest.mark.parametrize("omitted", [1, 4])
def test_batch_norm_with_omitted_outputs_does_not_train(omitted):
    one, zero = np.float32([1]), np.float32([0])
    proto, feeds = one_node("BatchNormalization", [X[:, None], one, zero, zero, one], opset=9, epsilon=0.0)
    proto.graph.node[0].output.extend([""] * omitted)
    assert_close(nk.onnx.load(proto)(**feeds), X[:, None])


def test_a_scan_of_no_steps_keeps_the_other_sizes():
    text = """g (float[T, N] x) => (float[T, N] y) {
        y = Scan (x) <num_scan_inputs = 1, body = b (float[N] a) => (float[N] p) { p = Neg (a) }> }"""
    model, x = nk.onnx.load(parsed(text)), np.zeros((0, 3), "f")
    assert model(x).shape == nk.fuse(lambda x: model(x))(x).shape == (0, 3)


def test_a_loops_counter_has_the_rank_that_its_body_declares():
    text = """g (int64[1] n, bool[1] t) => (int64[N, 1] y, bool[N, 1] u) { y, u = Loop (n, t) <body =
        b (int64[1] i, bool[1] c) => (bool[1] d, int64[1] z, bool[1] e) {
            d = Identity (c) z = Identity (i) e = Identity (c) }> }"""
    y, u = nk.onnx.load(parsed(text))([3], [True])
    assert y.tolist() == [[0], [1], [2]] and u.tolist() == [[True]] * 3


@pytest.mark.parametrize(
    "failing, error",
    [("p = Squeeze (w, axes)", ValueError), ("i = Cast <to = 7> (x) j = Add (i, far) p = Gather (x, j)", IndexError)],
)
def test_a_branch_fails_only_if_it_is_taken(failing, error):
    model = nk.onnx.load(
        parsed(f"""g (bool c, float[2] x) => (float[2] y)
        <float[2, 1] w = {{1, 2}}, int64[1] axes = {{0}}, int64 far = {{50}}> {{
        y = If (c) <then_branch = a () => (float[?] p) {{ {failing} }},
                    else_branch = b () => (float[?] q) {{ q = Neg (x) }}> }}""")
    )
    for f in (model, nk.fuse(lambda c, x: model(c, x))):
        for _ in range(3):
            assert f(np.array(False), X).tolist() == [1, -2]
        with pytest.raises(error, match=r"node 'p'"):
            f(YES, X)


IMAGE, LABELS = random((2, 4, 6, 6)), np.array([1, 3, -7, 0])
NO_IMAGES, SCORES = IMAGE[:0], random((4, 5))
LIKE_ONNX_RUNTIME = {
    "affine_grid_of_one": ("AffineGrid", [random((1, 2, 3)), [1, 1, 2, 3]], {}),
    "affine_grid_in_3d": ("AffineGrid", [random((1, 3, 4)), [1, 1, 2, 4, 3]], {"align_corners": 1}),
    "group_norm_18": ("GroupNormalization", [IMAGE, X, X], {"num_groups": 2, "opset": 18}),
    "hamming_window": ("HammingWindow", [np.array(9)], {"output_datatype": 11}),
    "ignored_label": ("SoftmaxCrossEntropyLoss", [SCORES, LABELS, abs(SCORES[0])], {"ignore_index": -7}),
    "loss_of_nothing": ("NegativeLogLikelihoodLoss", [SCORES[:0], LABELS[:0]], {"reduction": "sum"}),
    "resize_of_nothing": ("Resize", [NO_IMAGES, None, None, [0, 4, 9, 9]], {}),
    "resize_to_nothing": ("Resize", [IMAGE, None, np.float32([1, 1, 0.1, 1])], {}),
    "hardmax_of_nothing": ("Hardmax", [SCORES[:, :0]], {}),
    "columns_of_nothing": ("Col2Im", [np.zeros((0, 5, 5), "f"), [5, 5], [1, 5]], {}),
    "range_of_nothing": ("DynamicQuantizeLinear", [NO_IMAGES], {"outputs": 3}),
    "no_window": ("MaxPool", [IMAGE], {"kernel_shape": [7, 1], "outputs": 2}),
    "transposed_nothing": ("ConvTranspose", [IMAGE[:, :, :0], random((4, 2, 3, 3)), X], {}),
    "no_indices": ("GatherND", [SCORES, np.zeros((2, 0), int)], {}),
    "beside_an_infinite_edge": (
        "GridSample",
        [np.full((1, 1, 2, 2), np.inf, "f"), np.full((1, 1, 1, 2), 9, "f")],
        {},
    ),
    "regions": (
        "MaxRoiPool",
        [IMAGE, np.float32([[1, 1, 1, 9, 5], [0, -7, -5, 3, 20], [0, 5, 5, 2, 2]])],
        {"pooled_shape": [3, 2], "spatial_scale": 0.5},
    ),
    "no_steps": (
        "GRU",
        [IMAGE[0, :, :2], random((1, 9, 6)), random((1, 9, 3)), None, np.int32([0, 2]), random((1, 2, 3))],
        {"hidden_size": 3, "outputs": 2},
    ),
    "odd_exponent": ("Pow", [np.float32([-1, -1, 2]), [2**24 + 1, 2**24 + 2, -3]], {}),
}


@pytest.mark.parametrize("name", LIKE_ONNX_RUNTIME)
@pytest.mark.parametrize("constant", [(), range(9)], ids=["traced", "constant"])
def test_corners_of_operators(name, constant):
    op, inputs, more = LIKE_ONNX_RUNTIME[name]
    check_against_onnx_runtime(*one_node(op, inputs, constant=constant, **more))


BIG = 2**60 + 1
EXACT = {
    "gemm": ("Gemm", [[[BIG, 1]], [[1], [2]], [1]], {"alpha": 2.0}, [[2 * BIG + 5]]),
    "mean": ("ReduceMean", [[[BIG] * 9, [-BIG] * 8 + [1 - BIG]], [1]], {"keepdims": 0}, [BIG, 1 - BIG]),
    "power": ("Pow", [[3, 2], np.float32([39, -1])], {}, [3**39, 0]),
    "narrow_power": ("Pow", [np.int32([-1]), [2**31 + 1]], {}, [-1]),
    "huge_exponent": ("Pow", [[-1.0], [BIG]], {}, [-1]),
    "shrink": ("Shrink", [[BIG, -BIG, 1]], {"bias": 1.5}, [BIG - 2, 2 - BIG, 0]),
    "resize": (
        "Resize",
        [[BIG, BIG], np.float32([0, 2]), None, [2]],
        {"coordinate_transformation_mode": "tf_crop_and_resize"},
        [BIG, 0],
    ),
    "standardised": (
        "MeanVarianceNormalization",
        [np.float32([[9999, 10001], [5, 5]])],
        {"axes": [1]},
        [[-1, 1], [0, 0]],
    ),
}


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("constant", [(), range(9)], ids=["traced", "constant"])
def test_no_digit_is_lost(name, constant):
    op, inputs, attributes, expected = EXACT[name]
    proto, feeds = one_node(op, inputs, constant=constant, **attributes)
    assert nk.onnx.load(proto)(**feeds).tolist() == expected


def test_a_dilated_mean_starts_at_the_first_pixel_however_far_it_overhangs():
    settings = {"kernel_shape": [2], "dilations": [2], "strides": [3], "ceil_mode": 1, "count_include_pad": 1}
    proto, feeds = one_node("AveragePool", [np.arange(7.0)[None, None]], **settings)
    assert nk.onnx.load(proto)(**feeds).ravel().tolist() == [1, 4, 3]


def test_an_n_grams_weight_has_its_place_in_the_pool():
    lengths = {"min_gram_length": 1, "max_gram_length": 1, "max_skip_count": 0, "ngram_counts": [0]}
    pool = {"pool_int64s": [2, 3], "ngram_indexes": [1, 0], "weights": [1.0, 10.0]}
    proto, feeds = one_node("TfIdfVectorizer", [[2, 3, 3]], mode="TFIDF", **lengths, **pool)
    assert nk.onnx.load(proto)(**feeds).tolist() == [20, 1]


def test_bfloat16_is_summed_in_float32():
    proto, feeds = one_node("ReduceSum", [np.ones((1024, 2), helper.tensor_dtype_to_np_dtype(16)), [0]])
    y = nk.onnx.load(proto)(**feeds)
    assert y.dtype == feeds["x0"].dtype and y.tolist() == [[1024, 1024]]


def test_an_opset_23_attention_mask_broadcasts_along_the_keys():
    masked, feeds = one_node("Attention", [IMAGE, IMAGE, IMAGE, np.zeros((6, 1), "f")], opset=23)
    assert_close(nk.onnx.load(masked)(**feeds), nk.attention(IMAGE, IMAGE, IMAGE))


@pytest.mark.parametrize("coordinates", ["half_pixel_symmetric", "asymmetric"])
@pytest.mark.parametrize("size, scale", [(7, 0.6), (12, 0.7), (12, 1.2), (12, 1.7), (20, 0.3)])
def test_resizing_picks_onnx_runtimes_neighbour_at_a_tie(coordinates, size, scale):
    for rounding in ("floor", "round_prefer_floor", "round_prefer_ceil"):
        settings = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
        check_against_onnx_runtime(*one_node("Resize", [random(size), None, np.float32([scale])], **settings))


@pytest.mark.parametrize(
    "op, x, attributes, expected",
    [
        ("Cast", ["0", "2"], {"to": 9}, [False, True]),
        ("Cast", [str(BIG), "100.5"], {"to": 7}, [BIG, 100]),
        ("Cast", [1.0, -np.inf, 0.25], {"to": 8}, ["1", "-INF", "0.25"]),
        (
            "StringNormalizer",
            ["It is", "É", "Is"],
            {"stopwords": ["is"], "case_change_action": "LOWER"},
            ["it is", "é"],
        ),
        ("RegexFullMatch", ["e", "é"], {"pattern": r"\w"}, [True, False]),
    ],
)
def test_text(op, x, attributes, expected):
    proto, feeds = one_node(op, [x], **attributes)
    assert nk.onnx.load(proto)(**feeds).tolist() == expected
