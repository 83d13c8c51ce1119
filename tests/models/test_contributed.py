"""ONNX Runtime's contributed operators, beside that package."""

import inspect

import ml_dtypes
import numpy as np
import onnx
import pytest
from support import assert_close, ops_of, random
from support.contributed import CASES, COS, GROUPS, HEADS, IDS, NORM, PLACES, SIN, WORDS, X, grouped, node, real, whole
from support.onnx_models import in_onnx_runtime, parsed, reference_steps

import numkern as nk
from numkern.onnx.operators.microsoft.table import CONTRIBUTED

f32, i32, u8 = np.float32, np.int32, np.uint8
PROJECTION = [X, random((16, 48)) / 4, random(48)]


def run(op, inputs, outputs=1, **attributes):
    proto, feeds = node(op, inputs, outputs, **attributes)
    return nk.onnx.load(proto).run(None, feeds)


def check(results, expected, tolerance):
    for ours, theirs in zip(results, expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert_close(ours, theirs, tolerance * (ours.dtype.kind == "f"))


@pytest.mark.parametrize("name", CASES)
def test_results_are_onnx_runtimes(name):
    proto, feeds, tolerance = CASES[name]()
    model, expected = nk.onnx.load(proto), in_onnx_runtime(proto, feeds)
    for _ in range(3):  # The third is replayed.
        check(model.run(None, feeds), expected, tolerance)
    assert not reference_steps(model, feeds)


@pytest.mark.parametrize("name", CASES)
def test_constant_inputs_and_open_axes_change_nothing(name):
    """NumPy computes the one, and the other is traced on symbolic sizes."""
    proto, feeds, tolerance = CASES[name]()
    expected = nk.onnx.load(proto).run(None, feeds)
    for each in proto.graph.input:
        for axis in each.type.tensor_type.shape.dim:
            axis.Clear()
    check(nk.onnx.load(proto).run(None, feeds), expected, tolerance)
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in feeds.items())
    check(nk.onnx.load(proto).run(None, {}), expected, tolerance)


# ONNX Runtime cannot run these on a CPU. Each is either refused or has a test of its own below.
UNCOMPARED = {
    "Attention": {"past_sequence_length", "do_rotary", "past_present_share_buffer", "rotary_embedding_dim"},
    "QAttention": {"do_rotary", "past_present_share_buffer"},
    "GroupQueryAttention": {
        *("k_scale", "v_scale", "k_quant_type", "v_quant_type", "kv_cache_bit_width", "sliding_window_cache"),
        *("q_norm_weight", "k_norm_weight", "q_norm_epsilon", "k_norm_epsilon", "qk_norm_epsilon"),
    },
    "MatMulNBits": {"weight_prepacked"},
}


@pytest.mark.parametrize("op", sorted(CONTRIBUTED.keys() - {"QLinearReduceMean", "TransposeMatMul"}))
def test_each_input_and_attribute_of_the_schema_is_known_and_has_a_case(op):
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

    schema = next(
        s
        for s in get_all_operator_schema()
        if (s.name, s.since_version) == (op, 1) and s.domain in ("", "com.microsoft") and (s.domain or "Norm" in op)
    )
    parameters = CONTRIBUTED[op].parameters
    inputs = [name for name, each in parameters.items() if each.kind is not inspect.Parameter.KEYWORD_ONLY]
    assert len(inputs) == len(schema.inputs) and schema.attributes.keys() <= parameters.keys()
    assert CONTRIBUTED[op].most_outputs == len(schema.outputs)
    nodes = [make()[0].graph.node[0] for name, make in CASES.items() if name.startswith(f"{op}-")]
    used = {inputs[place] for each in nodes for place, name in enumerate(each.input[: len(inputs)]) if name}
    used |= {attribute.name for each in nodes for attribute in each.attribute}
    assert {*inputs, *schema.attributes} - used == UNCOMPARED.get(op, set())


def test_packed_inputs_are_the_unpacked_ones():
    q, k, v = real(3, 2, 5, 2, 8)
    joined = [each.reshape(2, 5, 16) for each in (q, k, v)]
    bias = real(48)
    expected = in_onnx_runtime(*node("MultiHeadAttention", [*joined, bias], **HEADS))
    check(run("MultiHeadAttention", [np.stack([q, k, v], 3), None, None, bias], **HEADS), expected, 1e-5)
    check(run("MultiHeadAttention", [joined[0], np.stack([k, v], 3), None, bias], **HEADS), expected, 1e-5)


def test_the_norms_of_queries_and_keys_come_before_their_rotation():
    (q, k, *rest), weights = [*grouped([7], 1, 6), COS, SIN], real(2, 16)

    def normed(x, weight, eps):
        return nk.rms_norm(x.reshape(-1, 16), weight, eps=eps).reshape(x.shape)

    inputs = [normed(q, weights[0], 0.1), normed(k, weights[1], 0.5), *rest]
    expected = in_onnx_runtime(*node("GroupQueryAttention", inputs, 3, do_rotary=1, **GROUPS))
    for epsilons in ({"qk_norm_epsilon": 0.1, "k_norm_epsilon": 0.5}, {"qk_norm_epsilon": 0.5, "q_norm_epsilon": 0.1}):
        inputs = [q, k, *rest, *[None] * 5, *weights]
        check(run("GroupQueryAttention", inputs, 3, do_rotary=1, **epsilons, **GROUPS), expected, 1e-5)


def test_what_lies_beyond_a_sequence_in_its_buffer_is_never_read():
    inputs = grouped([7, 3], 1, 10)
    expected = run("GroupQueryAttention", inputs, 3, **GROUPS)
    for past in inputs[3:5]:
        past[0, :, 6:] = past[1, :, 2:] = np.nan
    check(run("GroupQueryAttention", inputs, 3, **GROUPS), expected, 0)


def test_padding_changes_nothing():
    inputs = grouped([5, 2], 5, None)
    (expected,) = run("GroupQueryAttention", inputs, **GROUPS)
    inputs[1][1, 2:] = inputs[2][1, 2:] = np.nan
    assert_close(run("GroupQueryAttention", inputs, **GROUPS)[0], expected, 0)
    proto, feeds, _ = CASES["DynamicQuantizeLSTM-uint8_lengths"]()
    model, padded = nk.onnx.load(proto), feeds["x0"].copy()
    padded[2:, 1] = [[100], [np.nan], [np.inf]]
    check(model.run(None, feeds | {"x0": padded}), model.run(None, feeds), 0)


def test_weights_may_be_rounded_to_four_bits_in_the_file():
    text = """g (float[3] x) => (float[3] y) <float[3] w = {-20, 1.2, 3}, float s = {0.5}> {
        steps = com.microsoft.QuantizeLinear (w, s, z)
        rounded = com.microsoft.DequantizeLinear (steps, s, z)
        y = Mul (x, rounded)
    }"""
    proto = parsed(text, 17)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.array(1, ml_dtypes.int4), "z"))
    model, feeds = nk.onnx.load(proto), {"x": np.ones(3, f32)}
    assert model(**feeds).tolist() == [-4.5, 1, 3] and not reference_steps(model, feeds)


def test_a_decoder_needs_few_templates_as_its_cache_grows():
    proto, _ = node("GroupQueryAttention", [*grouped([3], 1, 2), *real(2, 64, 8)], 3, (7, 8), do_rotary=1, **GROUPS)
    for past in proto.graph.input[3:5]:
        past.type.tensor_type.shape.dim[2].dim_param = "past"
    model = nk.onnx.load(proto)
    for length in range(1, 40):
        feeds = {f"x{i}": np.asarray(each) for i, each in enumerate(grouped([length], 1, length - 1))}
        check(model.run(None, feeds), in_onnx_runtime(proto, feeds), 1e-5)
    (sizes,) = nk.explain(model, **feeds).templates
    assert len(sizes.symbolic) == 2 and not sizes.pinned


def test_what_onnx_runtime_leaves_out_follows_its_documentation():
    steps = whole(u8, 3, 40)
    (mean,) = run("QLinearReduceMean", [steps, f32(0.5), u8(3), f32(0.5), u8(3)], axes=[1], keepdims=0)
    np.testing.assert_array_equal(mean, np.rint(steps.mean(1) - 3) + 3)
    (total,) = run("QLinearAdd", [np.int8([100, -3]), f32(1), None, np.int8([100, 1]), f32(2), None, f32(1)])
    assert total.dtype == np.int8 and total.tolist() == [127, -1]
    inputs = [np.eye(32, dtype=f32), np.full((1, 2, 8), 0x99, u8), f32([[1, 10]]), u8([[0x21]]), i32([1, 0] * 16)]
    assert run("MatMulNBits", inputs, K=32, N=1, block_size=16)[0].ravel().tolist() == [70, 8] * 16


ROTARY = [real(1, 3, 16), np.array([0]), COS, SIN]
BLOCKS = [real(2, 32), whole(u8, 4, 2, 8), real(4, 2)]
SIZES = {"K": 32, "N": 4, "block_size": 16}


@pytest.mark.parametrize(
    "op, inputs, attributes, message",
    [
        ("Gelu", [X], {"approximate": "tanh"}, "does not support its attribute 'approximate'"),
        ("Gelu", [X], {"x": 1}, "does not support its attribute 'x'"),
        ("Gelu", [X, X], {}, "2 inputs"),
        ("Gelu", [X], {"outputs": 2}, "2 outputs"),
        ("Gelu", [X.astype(ml_dtypes.bfloat16)], {}, "bfloat16"),
        ("BiasGelu", [X], {}, "lacks its input 1, bias"),
        ("EmbedLayerNormalization", [IDS, None, WORDS, None, None, *NORM], {}, "lacks its input 3"),
        ("QuickGelu", [X], {"alpha": "big"}, "must be of type float"),
        ("Attention", PROJECTION, {}, "lacks the attribute num_heads"),
        ("Attention", PROJECTION, {"num_heads": 0}, "above 0"),
        ("Attention", PROJECTION, {"do_rotary": 1, **HEADS}, "do_rotary is 1, but must be 0"),
        ("Attention", PROJECTION, {"past_present_share_buffer": 1, **HEADS}, "past_present_share_buffer"),
        ("Attention", [*PROJECTION, None, None, None, i32(2)], HEADS, "input 6, past_sequence_length"),
        ("GroupQueryAttention", grouped([7], 1, 6), {"sliding_window_cache": 1, **GROUPS}, "sliding_window_cache"),
        ("GroupQueryAttention", grouped([7], 1, 6), {"k_quant_type": "PER_TENSOR", **GROUPS}, "must be 'NONE'"),
        ("GroupQueryAttention", [*grouped([7], 1, 6), *[None] * 5, f32([1])], GROUPS, "k_scale"),
        ("GroupQueryAttention", grouped([7], 1, 6), {"num_heads": 4, "kv_num_heads": 3}, "divide"),
        ("GroupQueryAttention", grouped([7], 1, 6), {"local_window_size": 0, **GROUPS}, "local_window_size"),
        ("RotaryEmbedding", ROTARY, {"scale": 2.0}, "scale is 2.0"),
        ("FusedConv", [X, X], {"activation": "Exp"}, "activation is 'Exp'"),
        ("FusedConv", [X, X], {"activation": "Clip"}, "takes 2 numbers"),
        ("FusedGemm", [X, X], {"activation": "Relu", "activation_alpha": 1.0}, "takes the numbers"),
        ("MatMulNBits", BLOCKS, SIZES | {"bits": 3}, "must be 2 or 4 or 8"),
        ("MatMulNBits", BLOCKS, SIZES | {"block_size": 24}, "power of two"),
        ("MatMulNBits", BLOCKS, SIZES | {"weight_prepacked": 1}, "weight_prepacked"),
        ("BeamSearch", [X], {}, "com.microsoft.BeamSearch.*operators="),
        ("Conv", [X, X], {"domain": "com.microsoft.nchwc"}, "load the original file.*ORT_ENABLE_EXTENDED"),
    ],
)
def test_what_is_not_honoured_is_refused_at_load(op, inputs, attributes, message):
    with pytest.raises(ValueError, match=message):
        nk.onnx.load(node(op, inputs, **attributes)[0])


def with_lengths(lengths, total, cached=6, steps=1):
    return [*grouped([7], steps, cached)[:5], i32([lengths]) - 1, i32(total)]


@pytest.mark.parametrize(
    "op, inputs, attributes",
    [
        *(("Attention", [*PROJECTION, i32(mask)], HEADS) for mask in ([6, 1], [-1, 1], [5, 5, 6, 0])),
        *(
            ("RotaryEmbedding", [ROTARY[0], np.array(at), COS, SIN], {})
            for at in ([10], [-1], [[0, -1, 1]], [[0, 12, 1]])
        ),
        *(("EmbedLayerNormalization", [IDS + k, None, WORDS, PLACES, None, *NORM], {}) for k in (-1, 1)),
        ("EmbedLayerNormalization", [IDS, None, WORDS, PLACES[:4], None, *NORM], {}),
        *(("GroupQueryAttention", with_lengths(*each), GROUPS) for each in ((8, 7), (0, 7), (9, 9), (2, 8, 8, 5))),
        ("GroupQueryAttention", [*with_lengths(7, 7), COS[:6], SIN[:6]], {"do_rotary": 1, **GROUPS}),
        ("GroupQueryAttention", [*with_lengths(7, 7), *[None] * 9, i32([2])], GROUPS),
        ("MultiHeadAttention", [*real(3, 2, 1, 16), *[None] * 3, *real(2, 2, 2, 4, 8), i32([4])], HEADS),
        (
            "MultiHeadAttention",
            [*real(3, 2, 1, 16), *[None] * 3, *real(2, 2, 2, 4, 8), i32([2]), i32([[[2] * 4] * 2])],
            HEADS,
        ),
        ("GatherBlockQuantized", [whole(u8, 6, 8), np.array([6]), real(6, 1)], {"block_size": 16}),
        (
            "DynamicQuantizeLSTM",
            [X, whole(u8, 1, 16, 4), whole(u8, 1, 1, 4), None, i32([3] * 5), *[None] * 3, *[f32([1]), u8([0])] * 2],
            {},
        ),
        (
            "RotaryEmbedding",
            [ROTARY[0][:, None], COS, SIN, np.array([[0, -1, 1]])],
            {"domain": "", "default_opset": 23},
        ),
    ],
)
def test_lengths_and_positions_out_of_range_are_errors(op, inputs, attributes):
    with pytest.raises((IndexError, ValueError), match=r"node 'it'.*(length|position|negative|bounds|range)"):
        run(op, inputs, **attributes)


@pytest.mark.parametrize(
    "op, inputs, attributes, message",
    [
        ("BiasGelu", [X, real(1)], {}, "the bias has shape"),
        ("SkipLayerNormalization", [X, X[:, :1], real(16)], {}, "skip has shape"),
        ("MultiHeadAttention", [X, X, X], {"num_heads": 3}, "number of heads, 3, does not divide"),
        ("Attention", [*PROJECTION, np.ones((1, 5), i32)], HEADS, "the mask has shape"),
        ("MultiHeadAttention", [X, *real(2, 2, 7, 16)], {"unidirectional": 1, **HEADS}, "a new key for each query"),
        ("RotaryEmbedding", ROTARY, {"num_heads": 1, "rotary_embedding_dim": 8}, "a column for each pair"),
        ("MatMulNBits", BLOCKS, SIZES | {"N": 5}, "B has shape"),
        ("QLinearSigmoid", [whole(u8, 2, 2), f32([1, 2]), None, f32(1)], {}, "a scale has shape"),
    ],
)
def test_shapes_that_do_not_fit_are_errors(op, inputs, attributes, message):
    with pytest.raises(ValueError, match=message):
        run(op, inputs, **attributes)


SMOOTH = """
    BiasGelu-bias FastGelu-bias QuickGelu-plain FusedConv-Tanh FusedGemm-Selu FusedMatMul-both LayerNormalization-all
    SimplifiedLayerNormalization-all SkipLayerNormalization-all SkipSimplifiedLayerNormalization-all
    EmbedLayerNormalization-all Attention-raw_past MultiHeadAttention-past MultiHeadAttention-beams
    GroupQueryAttention-long_rotary GroupQueryAttention-ragged_window GroupQueryAttention-chunk_sink
    RotaryEmbedding-part1 MatMulNBits-4_40_given
"""


@pytest.mark.parametrize("name", SMOOTH.split())
def test_gradients_are_the_slopes_in_onnx_runtime(name):
    proto, feeds, _ = CASES[name]()
    model = nk.onnx.load(proto)
    floats = {name: each for name, each in feeds.items() if each.dtype == f32}
    dy = random(model.run(None, feeds)[0].shape, seed=5)
    _, gradients = nk.value_and_grad(lambda given: (model.run(None, feeds | given)[0] * dy).sum())(floats)
    for key, x in floats.items():
        step = 2e-3 * abs(x).max() * random(x.shape, seed=6)
        after, before = (in_onnx_runtime(proto, feeds | {key: x + sign * step})[0] for sign in (1, -1))
        terms = gradients[key] * step
        assert abs(terms.sum() - ((after - before) * dy).sum() / 2) <= 0.02 * np.linalg.norm(terms) + 2e-5, key


def test_the_gradient_passes_through_quantised_operators_and_trains_no_scale():
    text = """g (float[N, 2] x) => (float[N, 2] y)
    <float a = {0.01}, float b = {0.02}, float[2] c = {0.5, 0.25}, int8 z = {0}, int8[2, 2] w = {2, 0, 4, 8},
     float[2] bias = {1, 2}> {
        q = com.microsoft.QuantizeLinear (x, a, z)
        twice = com.microsoft.QLinearAdd (q, a, z, q, a, z, b, z)
        back = com.microsoft.DequantizeLinear (twice, b, z)
        y = com.microsoft.DynamicQuantizeMatMul (back, w, c, z, bias)
    }"""
    model = nk.onnx.load(parsed(text))
    assert list(model.weights) == ["bias"]
    assert_close(nk.value_and_grad(lambda x: model(x).sum())(f32([[0.3, -0.2]]))[1], f32([[2, 8]]))


def test_fused_nodes_are_one_step_again():
    text = """g (float[N, 16] x, float[16, 16] w, float[16] b) => (float[N, 16] y) {
        first = MatMul (x, w)
        hidden = com.microsoft.BiasGelu (first, b)
        second = MatMul (hidden, w)
        y = com.microsoft.SkipLayerNormalization (second, x, b, b, b)
    }"""
    steps = ops_of(nk.explain(nk.onnx.load(parsed(text)), *map(random, [(9, 16), (16, 16), 16])))
    assert steps == ["gemm", "gemm", "layer_norm"]
