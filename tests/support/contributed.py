"""Nodes of ONNX Runtime's contributed operators, which the CPU's and the GPU's tests share."""

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper

from support import random
from support.onnx_models import one_node

CASES = {}


def node(op, inputs, outputs=1, constant=(), domain="com.microsoft", default_opset=21, **attributes):
    """The model, and its feeds. `opset` is an attribute here, as QLinearSoftmax has it."""
    own = [helper.make_attribute("opset", attributes.pop("opset"))] if "opset" in attributes else []
    model, feeds = one_node(op, inputs, outputs, default_opset, constant, domain, **attributes)
    model.graph.node[0].attribute.extend(own)
    if (op, outputs) == ("MultiHeadAttention", 4):  # ONNX Runtime cannot infer the type of its scores.
        model.graph.output[3].type.tensor_type.elem_type = TensorProto.FLOAT
    return model, feeds


def case(label, op, inputs, outputs=1, tolerance=1e-5, **more):
    name = f"{op}-{label}"
    assert name not in CASES
    CASES[name] = lambda: (*node(op, inputs, outputs, **more), tolerance)


_seeds = iter(range(10**6))


def real(*shape):
    return random(shape, seed=next(_seeds))


def whole(dtype, *shape):
    """They span the dtype, but for signed weights, whose pairs ONNX Runtime's sums can saturate on without VNNI."""
    low, high = (-63, 64) if dtype == np.int8 else (0, np.iinfo(dtype).max + 1)
    return np.random.default_rng(next(_seeds)).integers(low, high, shape).astype(dtype)


def scales(*shape):
    return (0.01 + 0.01 * abs(real(*shape))).astype(np.float32)


f32, i32, u8, i8 = np.float32, np.int32, np.uint8, np.int8
LOWEST = float(np.finfo(f32).min)
X = real(2, 5, 16)
HARD = f32([0, -0.0, 1, -1, 3, -3, 20, -20, 1e-20, 1e4, -1e4, np.nan])

for op in ("Gelu", "FastGelu", "QuickGelu"):
    case("plain", op, [X])
    case("hard", op, [HARD])
    case("empty", op, [real(0, 3)])
case("bias", "BiasGelu", [X, real(16)])
case("bias", "FastGelu", [X, real(16)])
case("silu", "QuickGelu", [X], alpha=1.0)

MAPS, FILTERS = real(2, 4, 7, 6), real(6, 4, 3, 3)
for name, numbers in {"Relu": [], "Tanh": [], "Sigmoid": [], "LeakyRelu": [0.2], "HardSigmoid": [0.3, 0.4]}.items():
    listed = {"activation_params": numbers} if numbers else {}
    case(name, "FusedConv", [MAPS, FILTERS, real(6)], activation=name, **listed)
    named = dict(zip(("activation_alpha", "activation_beta"), numbers, strict=False))
    case(name, "FusedGemm", [real(3, 5), real(5, 4), real(4)], activation=name, **named)
case("Clip", "FusedConv", [MAPS, FILTERS], activation="Clip", activation_params=[-1.0, 2.0])
case("relu6", "FusedConv", [MAPS, FILTERS], activation="Clip", activation_params=[0.0, 6.0])
case("sum", "FusedConv", [MAPS, FILTERS, real(6), real(2, 6, 7, 6)], activation="Relu", pads=[1] * 4)
case("geometry", "FusedConv", [MAPS, FILTERS[:, :2]], group=2, strides=[2, 1], dilations=[1, 2], kernel_shape=[3, 3])
case("same", "FusedConv", [MAPS, FILTERS], auto_pad="SAME_LOWER", strides=[2, 2], activation="Relu")
for name, numbers in {
    "Softplus": {},
    "Softsign": {},
    "Elu": {"activation_alpha": 0.7},
    "ThresholdedRelu": {"activation_alpha": 0.7},
    "Selu": {"activation_alpha": 1.5, "activation_gamma": 1.1},
    "ScaledTanh": {"activation_alpha": 1.5, "activation_beta": 0.4},
    "ParametricSoftplus": {"activation_alpha": 1.5, "activation_beta": 0.4},
}.items():
    case(name, "FusedGemm", [real(3, 5), real(5, 4)], activation=name, **numbers)
case(
    "all", "FusedGemm", [real(5, 3), real(4, 5), real(3, 1)], alpha=0.5, beta=2.0, transA=1, transB=1, activation="Relu"
)
case("plain", "FusedMatMul", [real(2, 3, 4, 5), real(5, 6)], alpha=0.3)
case("transposed", "FusedMatMul", [real(2, 5, 4), real(1, 6, 5)], transA=1, transB=1)
case("batches", "FusedMatMul", [real(4, 2, 3, 5), real(5, 2, 3, 6)], transBatchA=1, transBatchB=1)
case("both", "FusedMatMul", [real(5, 2, 3, 4), real(6, 2, 3, 5)], transBatchA=1, transBatchB=1, transA=1, transB=1)
case("vectors", "FusedMatMul", [real(5), real(5)], transA=1, transB=1)
case("plain", "TransposeMatMul", [real(4, 5), real(6, 5)], transB=1)

OLD = {"domain": "", "default_opset": 12}
case("plain", "LayerNormalization", [X, real(16)], **OLD)
case("all", "LayerNormalization", [X, real(5, 16), real(5, 16)], 3, axis=1, epsilon=0.1, stash_type=1, **OLD)
case("plain", "SimplifiedLayerNormalization", [X, real(16)], domain="")
case("all", "SimplifiedLayerNormalization", [X, real(5, 16)], 2, axis=-2, epsilon=0.1, stash_type=1, domain="")
for op, weights in (("SkipLayerNormalization", 3), ("SkipSimplifiedLayerNormalization", 2)):
    case("plain", op, [X, real(2, 5, 16), real(16)])
    case("all", op, [X, real(2, 5, 16), *real(weights, 16)], 4, epsilon=0.1)
    case("one_sample", op, [X, real(1, 5, 16), real(16)])
    case("rows", op, [X, real(5, 16), real(16)])
    case("matrix", op, [real(5, 16), real(5, 16), real(16)])
    case("flat", op, [np.zeros_like(X), np.zeros_like(X), *real(2, 16)])
    case("halves", op, [each.astype("f2") for each in (X, X[::-1], real(16))], tolerance=2e-3)

IDS, SEGMENTS = i32([[1, 8, 0, 3, 3], [2, 2, 7, 0, 0]]), i32([[0, 0, 1, 1, 1], [0, 1, 0, 0, 0]])
MASK = i32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
WORDS, PLACES, KINDS, NORM = real(9, 16), real(7, 16), real(2, 16), real(2, 16)
case("plain", "EmbedLayerNormalization", [IDS, None, WORDS, PLACES, None, *NORM], 2)
case("all", "EmbedLayerNormalization", [IDS, SEGMENTS, WORDS, PLACES, KINDS, *NORM, MASK, IDS % 7], 3, epsilon=0.1)
case("shared", "EmbedLayerNormalization", [IDS, None, WORDS, PLACES, None, *NORM, None, IDS[1:] % 7], mask_index_type=0)
STEPS = [whole(u8, *each) for each in ((9, 16), (7, 16), (2, 16), (16,), (16,))]
case("all", "QEmbedLayerNormalization", [IDS, SEGMENTS, *STEPS, MASK, *scales(5), *whole(u8, 5)], 2, epsilon=0.1)
UNSEGMENTED = [[*each[:2], None, *each[3:]] for each in (STEPS, scales(5), whole(u8, 5))]
case("plain", "QEmbedLayerNormalization", [IDS, None, *UNSEGMENTED[0], None, *UNSEGMENTED[1], *UNSEGMENTED[2]], 2)


def masks(keys):
    raw = (np.arange(keys) < [[keys], [3]]).astype(i32)
    return {
        "ends": i32([keys, 3]),
        "starts": i32([keys, 4, 1, 2]),
        "raw": raw,
        "hidden": raw * i32([[1], [0]]),
        "square": i32(real(2, 5, keys) > -0.5) | i32(np.arange(keys) == 0),
    }


HEADS = {"num_heads": 2}
PROJECTION = [X, real(16, 48) / 4, real(48)]
case("plain", "Attention", PROJECTION, **HEADS)
case("scale", "Attention", PROJECTION, scale=0.1, **HEADS)
case("widths", "Attention", [X, real(16, 28) / 4, real(28)], qkv_hidden_sizes=[8, 8, 12], **HEADS)
case("present", "Attention", [*PROJECTION, None, real(2, 2, 2, 0, 8)], 2, unidirectional=1, **HEADS)
case("step", "Attention", [X[:, :1], *PROJECTION[1:], None, real(2, 2, 2, 3, 8)], 2, unidirectional=1, **HEADS)
for label, mask in masks(5).items():
    tolerance = 1e-3 if label == "hidden" else 1e-5  # Scores beside -10000 keep three digits.
    case(label, "Attention", [*PROJECTION, mask], tolerance=tolerance, **HEADS)
    case(f"{label}_lowest", "Attention", [*PROJECTION, mask], mask_filter_value=LOWEST, **HEADS)
    case(f"{label}_mild", "Attention", [*PROJECTION, mask], mask_filter_value=-1.0, unidirectional=1, **HEADS)
    if label != "starts":
        case(label, "MultiHeadAttention", [*real(3, 2, 5, 16), None, mask], mask_filter_value=-2.0, **HEADS)
for label, mask in masks(8).items():
    inputs = [*PROJECTION, mask, real(2, 2, 2, 3, 8)]
    case(f"{label}_past", "Attention", inputs, 2, mask_filter_value=-3.0, unidirectional=1, **HEADS)
for shape in ((2, 2, 5, 5), (1, 2, 5, 5), (2, 1, 5, 5)):
    case(f"bias{shape}", "Attention", [*PROJECTION, MASK, None, real(*shape)], **HEADS)
for kind in (u8, i8):
    start = [whole(u8, 2, 5, 16), whole(kind, 16, 48), real(48), scales()]
    case(f"plain_{kind.__name__}", "QAttention", [*start, scales() / 8], **HEADS)
    rest = [scales(48) / 8, i32([8, 6]), u8(120), whole(kind, 48), real(2, 2, 2, 3, 8)]
    case(
        f"all_{kind.__name__}",
        "QAttention",
        [*start, *rest],
        2,
        unidirectional=1,
        scale=0.2,
        mask_filter_value=-2.0,
        **HEADS,
    )

CROSS = [X, real(2, 7, 16), real(2, 7, 12)]
PASTS = real(2, 2, 2, 3, 8)
case("plain", "MultiHeadAttention", list(real(3, 2, 5, 16)), **HEADS)
case("cross", "MultiHeadAttention", [*CROSS, real(44), i32([7, 2]), real(1, 2, 5, 7)], scale=0.2, **HEADS)
case("in_heads", "MultiHeadAttention", [X, *real(2, 2, 2, 7, 8), real(48)], **HEADS)
case("causal", "MultiHeadAttention", list(real(3, 2, 5, 16)), 3, unidirectional=1, **HEADS)
case(
    "past",
    "MultiHeadAttention",
    [*real(3, 2, 5, 16), real(48), masks(8)["raw"], None, *PASTS],
    3,
    unidirectional=1,
    **HEADS,
)
case("step", "MultiHeadAttention", [*real(3, 2, 1, 16), None, None, real(2, 1, 1, 4), *PASTS], 3, **HEADS)
case(
    "scores",
    "MultiHeadAttention",
    [*real(3, 2, 5, 16), None, MASK, real(2, 2, 5, 5)],
    4,
    mask_filter_value=-2.0,
    **HEADS,
)
case("buffer", "MultiHeadAttention", [*real(3, 2, 1, 16), *[None] * 3, *real(2, 2, 2, 9, 8), i32([3])], 3, **HEADS)
inputs = [*real(3, 4, 1, 16), *[None] * 3, *real(2, 4, 2, 9, 8), i32([5]), i32(real(2, 2, 9) > 0)]
case("beams", "MultiHeadAttention", inputs, 3, unidirectional=1, **HEADS)
case("sums", "MultiHeadAttention", [*real(3, 2, 5, 16), None, i32([5, 3, 0, 5, 10, 0, 5, 10])], **HEADS)

ANGLES = real(12, 8)
COS, SIN = np.cos(ANGLES), np.sin(ANGLES)
PLACED = np.array([[0, 1, 2, 3, 11], [4, 4, 9, 0, 1]])
for interleaved in (0, 1):
    how = {"interleaved": interleaved}
    case(f"joined{interleaved}", "RotaryEmbedding", [real(2, 5, 32), PLACED, COS, SIN], **how)
    case(f"heads{interleaved}", "RotaryEmbedding", [real(2, 3, 5, 16), np.array([7]), COS, SIN], scale=1.0, **how)
    case(
        f"part{interleaved}",
        "RotaryEmbedding",
        [real(2, 5, 48), PLACED, COS, SIN],
        rotary_embedding_dim=16,
        **HEADS,
        **how,
    )
case("packed", "RotaryEmbedding", [real(1, 20, 16), np.arange(20)[None] % 7, COS, SIN], is_packed_batching=1)

GROUPS = {"num_heads": 4, "kv_num_heads": 2}


def grouped(lengths, steps, cached, total=None, width=16):
    batch = len(lengths)
    past = [None, None] if cached is None else real(2, batch, 2, cached, width)
    new = real(batch, steps, 4 * width), *real(2, batch, steps, 2 * width)
    return [*new, *past, i32(lengths) - 1, i32(total or max(lengths))]


PHASES = {
    "prompt": ([5, 5], 5, None),
    "empty_past": ([5], 5, 0),
    "step": ([7, 7], 1, 6),
    "ragged": ([7, 3], 1, 6),
    "buffer": ([7, 3], 1, 10),
    "chunk": ([9], 4, 5),
    "long": ([11], 9, 2),
}
for label, phase in PHASES.items():
    batch, steps, total = len(phase[0]), phase[1], max(phase[0])
    case(label, "GroupQueryAttention", grouped(*phase), 3, **GROUPS)
    case(f"{label}_rotary", "GroupQueryAttention", [*grouped(*phase), COS, SIN], 3, do_rotary=1, **GROUPS)
    case(f"{label}_window", "GroupQueryAttention", grouped(*phase), 3, local_window_size=2, scale=0.1, **GROUPS)
    case(f"{label}_both_ways", "GroupQueryAttention", grouped(*phase), 3, causal=0, **GROUPS)
    inputs = [*grouped(*phase), None, None, None, real(batch, 1, steps, total), real(4)]
    case(f"{label}_sink", "GroupQueryAttention", inputs, 3, softcap=1.5, **GROUPS)
case("padded", "GroupQueryAttention", [*grouped([5, 2], 5, None), COS, SIN], 3, do_rotary=1, **GROUPS)
case("padded_buffer", "GroupQueryAttention", grouped([5, 2], 5, 8), 3, local_window_size=2, **GROUPS)
case("smooth", "GroupQueryAttention", grouped([7], 1, 6), 3, smooth_softmax=1, **GROUPS)
case(
    "packed",
    "GroupQueryAttention",
    [real(1, 4, 128), None, None, *grouped([9], 4, 5)[3:], COS, SIN],
    3,
    do_rotary=1,
    **GROUPS,
)
inputs = [*grouped([7, 3], 1, 6, width=32), COS, SIN, np.array([[11], [4]])]
case("positions", "GroupQueryAttention", inputs, 3, do_rotary=1, rotary_interleaved=1, **GROUPS)
case("prompt_positions", "GroupQueryAttention", [*grouped([5, 5], 5, None), COS, SIN, PLACED], 3, do_rotary=1, **GROUPS)
case(
    "chunks",
    "GroupQueryAttention",
    [*grouped([6, 5], 3, 10, 10), COS, SIN, *[None] * 7, i32([3, 3])],
    3,
    do_rotary=1,
    **GROUPS,
)
case("shared", "GroupQueryAttention", [real(1, 2, 64), *real(2, 1, 0, 32), *grouped([6], 2, 6)[3:]], 3, **GROUPS)
for mode in (1, 2):
    case(f"scores{mode}", "GroupQueryAttention", grouped([9], 4, 5), 4, qk_output=mode, softcap=2.0, **GROUPS)

for bits in (2, 4, 8):
    for k in (64, 40):
        blocks, sizes = -(-k // 16), {"K": k, "N": 5, "bits": bits, "block_size": 16}
        start = [real(2, 3, k), whole(u8, 5, blocks, 2 * bits), scales(5, blocks)]
        zeros = whole(u8, 5, -(-blocks * bits // 8))
        case(f"{bits}_{k}", "MatMulNBits", start, constant=(1, 2), **sizes)
        case(f"{bits}_{k}_zeros", "MatMulNBits", [*start, zeros, None, real(5)], constant=(1, 2, 3), **sizes)
        case(f"{bits}_{k}_given", "MatMulNBits", [*start, zeros], constant=(1,), accuracy_level=1, **sizes)
sizes = {"K": 64, "N": 5, "block_size": 32}
start = [real(3, 64), whole(u8, 5, 2, 16), scales(5, 2)]
case("flat", "MatMulNBits", [*start[:2], scales(10), whole(u8, 5)], constant=(1, 2, 3), **sizes)
case("float_zeros", "MatMulNBits", [*start, 8 + real(5, 2)], constant=(1, 2, 3), **sizes)
case("groups", "MatMulNBits", [*start, None, i32(real(64) > 0)], constant=(1, 2, 4), **sizes)
case("coarse", "MatMulNBits", start, constant=(1, 2), accuracy_level=4, tolerance=2e-2, **sizes)
case(
    "halves",
    "MatMulNBits",
    [start[0].astype("f2"), start[1], start[2].astype("f2")],
    constant=(1, 2),
    tolerance=2e-3,
    **sizes,
)
case("omitted", "MatMulNBits", [start[0], whole(u8, 5, 0, 16), start[2], None, None, real(5)], **sizes)

ROWS = np.array([[0, 5, -1], [2, 2, -6]])
for kind, low in ((ml_dtypes.int4, -8), (ml_dtypes.uint4, 0)):

    def nibbles(*shape, kind=kind, low=low):
        return (whole(u8, *shape).astype(int) % 16 + low).astype(kind)

    for label, (shape, blocks, axes) in {
        "rows": ((6, 40), (6, 3), (0, 1)),
        "columns": ((40, 6), (3, 6), (1, 0)),
        "along": ((40, 3), (3, 3), (0, 0)),
        "deep": ((6, 33, 2), (6, 3, 2), (-3, -2)),
    }.items():
        how = {"block_size": 16, "gather_axis": axes[0], "quantize_axis": axes[1], "constant": (0, 2, 3)}
        case(f"{kind.__name__}_{label}", "GatherBlockQuantized", [nibbles(*shape), ROWS, scales(*blocks)], **how)
        inputs = [nibbles(*shape), i32(ROWS), scales(*blocks), nibbles(*blocks)]
        case(f"{kind.__name__}_{label}_zeros", "GatherBlockQuantized", inputs, **how)
for bits in (2, 4, 8):
    start, how = [whole(u8, 6, 6 * bits), ROWS, scales(6, 3)], {"block_size": 16, "bits": bits, "constant": (0, 2, 3)}
    case(f"bytes{bits}", "GatherBlockQuantized", start, **how)
    case(f"bytes{bits}_zeros", "GatherBlockQuantized", [*start, whole(u8, 6, -(-3 * bits // 8))], **how)
inputs = [real(6, 8).astype(ml_dtypes.float8_e4m3fn), ROWS, scales(1, 1)]
case("floats", "GatherBlockQuantized", inputs, block_size=0, constant=(0, 2))

for kind in (u8, i8):
    name, weights = kind.__name__, whole(kind, 16, 6)
    case(name, "DynamicQuantizeMatMul", [X, weights, scales()])
    case(f"{name}_all", "DynamicQuantizeMatMul", [X, weights, scales(6), whole(kind, 6), real(6)], constant=(1, 2, 3))
    case(f"{name}_zeros", "DynamicQuantizeMatMul", [0 * X, weights, scales(1), None, real(6)])
    case(name, "MatMulIntegerToFloat", [whole(kind, 2, 5, 16), weights, scales(), scales()])
    inputs = [whole(u8, 2, 5, 16), weights, scales(1), scales(6), u8(7), whole(kind, 6), real(6)]
    case(f"{name}_all", "MatMulIntegerToFloat", inputs)
    case(f"{name}_swapped", "MatMulIntegerToFloat", [whole(u8, 5, 16), weights, scales(6), scales()])
    inputs = [whole(u8, 2, 5, 16), whole(kind, 2, 16, 6), scales(), scales(2, 1, 6), u8(7), whole(kind, 2, 1, 6)]
    case(f"{name}_stack", "MatMulIntegerToFloat", inputs)

    def recurrent(directions, shape, states, kind=kind):
        zeros = np.full((directions, *shape), 128 * (kind == u8), kind)
        matrices = whole(kind, directions, 16, 12), whole(kind, directions, 3, 12)
        return [
            X.swapaxes(0, 1),
            *matrices,
            *states,
            scales(directions, *shape) / 4,
            zeros,
            scales(directions, *shape),
            zeros,
        ]

    case(name, "DynamicQuantizeLSTM", recurrent(1, (), [None] * 5), 3, hidden_size=3)
    inputs = recurrent(2, (12,), [real(2, 24), i32([5, 5]), *real(2, 2, 2, 3), real(2, 9)])
    case(f"{name}_all", "DynamicQuantizeLSTM", inputs, 3, hidden_size=3, direction="bidirectional", clip=1.5)
    inputs = recurrent(1, (), [real(1, 24), i32([5, 2]), None, None, None])
    inputs[0] = np.where(np.arange(5)[:, None, None] < [[5], [2]], inputs[0], 0)
    how = {"activations": ["HardSigmoid", "Tanh", "Relu"], "activation_alpha": [0.3], "activation_beta": [0.4]}
    case(
        f"{name}_lengths",
        "DynamicQuantizeLSTM",
        inputs,
        3,
        2e-2,
        hidden_size=3,
        direction="reverse",
        input_forget=1,
        **how,
    )

    def steps(*shape, kind=kind):
        return [whole(kind, *shape), scales(), whole(kind)]

    def result(scale=0.03, kind=kind):
        return [f32(scale), kind(100 if kind == u8 else -10)]

    for op in ("QLinearAdd", "QLinearMul"):
        case(name, op, [*steps(2, 5, 16), *steps(5, 1), *result()])
    case(name, "QLinearSigmoid", [*steps(5, 16), *result(0.005)])
    case(f"{name}_no_zeros", "QLinearSigmoid", [*steps(5, 16)[:2], None, f32(0.005), None])
    case(name, "QLinearLeakyRelu", [*steps(5, 16), *result()], alpha=0.3)
    case(f"{name}_default", "QLinearLeakyRelu", [*steps(5, 16), *result(0.001)])
    for opset in (11, 13):
        inputs = [*steps(2, 4, 3), f32(1 / 256), kind(np.iinfo(kind).min)]
        case(f"{name}{opset}", "QLinearSoftmax", inputs, constant=(1, 2, 3, 4), opset=opset, axis=1)
    for last in (0, 1):
        case(f"{name}{last}", "QLinearGlobalAveragePool", [*steps(2, 4, 7, 6), *result(0.01)], channels_last=last)
        how = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 1], "channels_last": last}
        case(f"{name}{last}", "QLinearAveragePool", [*steps(2, 4, 7, 6), *result()], count_include_pad=last, **how)
        inputs = [*steps(2, 4, 7, 4), whole(i8, 6, 2, 3, 3), scales(6), np.zeros(6, i8), *result(), i32(99 * real(6))]
        case(f"{name}{last}", "QLinearConv", inputs, channels_last=last, group=2, pads=[1] * 4, strides=[1, 2])
    case(f"{name}_ceil", "QLinearAveragePool", [*steps(2, 4, 7), *result()], kernel_shape=[2], strides=[2], ceil_mode=1)
    case(f"{name}_same", "QLinearAveragePool", [*steps(2, 4, 7), *result()], kernel_shape=[3], auto_pad="SAME_UPPER")
    case(name, "NhwcMaxPool", [whole(kind, 2, 7, 6, 4)], kernel_shape=[3, 2], strides=[2, 1], pads=[1, 0, 1, 0])
    how = {"kernel_shape": [2, 2], "dilations": [2, 1], "auto_pad": "VALID"}
    case(f"{name}_dilated", "NhwcMaxPool", [whole(kind, 2, 7, 5, 4)], ceil_mode=1, strides=[2, 2], **how)
    case(
        f"{name}_dilated", "QLinearConv", [*steps(2, 4, 7, 4), whole(i8, 6, 4, 2, 2), scales(), i8(0), *result()], **how
    )
    case(name, "QLinearConcat", [*result(), *steps(2, 3), *steps(2, 1), whole(kind, 2, 4), *result()], axis=-1)
    case(name, "QLinearWhere", [real(5, 1) > 0, *steps(5, 16), *steps(16), *result()])
    case(name, "QGemm", [*steps(5, 16), whole(i8, 16, 6), scales(), i8(0)])
    inputs = [*steps(16, 5), whole(i8, 6, 16), scales(6), whole(i8, 6), i32(999 * real(5, 1)), *result(0.05)]
    case(f"{name}_all", "QGemm", inputs, alpha=0.5, transA=1, transB=1)

for kind in (u8, i8, np.uint16, np.int16):
    case(kind.__name__, "QuantizeLinear", [np.r_[HARD[:-1], np.arange(9, dtype=f32) / 4], f32(0.5), kind(3)])
    case(f"{kind.__name__}_axis", "QuantizeLinear", [X, scales(16), whole(kind, 16)], axis=2)
    case(f"{kind.__name__}_axis", "DequantizeLinear", [whole(kind, 3, 4), scales(3), whole(kind, 3)], axis=0)
case("no_zero", "QuantizeLinear", [X, scales()])
case("no_axis", "DequantizeLinear", [whole(u8, 3, 4), scales(4)])
case("int32", "DequantizeLinear", [i32([-70000, 5]), scales()])
case("int4", "DequantizeLinear", [np.array([-8, 7, 0]).astype(ml_dtypes.int4), scales()], constant=(0, 1))
