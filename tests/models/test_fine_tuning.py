"""Which tensors are weights, and the gradient through quantisation."""

import io
import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support import assert_close, random
from support.onnx_models import in_onnx_runtime, parsed

import numkern as nk

X = random((6, 4))
TENSORS = {
    **{name: 1 + abs(random(4, seed=seed)) for seed, name in enumerate(["gain", "shift", "m", "v"])},
    **{name: np.float32(value) for name, value in {"two": 2, "half": -0.5, "scale": 0.125}.items()},
    "w": random((4, 4)),
    "eps": np.float32([1e-5]),
    "bias": np.float32([0.5]),
    "additive": np.float32([0, 0, -1e9, 0]),
    "kept": np.float32([1, 0, 1, 1]),
    "zero": np.zeros(4, np.int8),
    "steps": np.arange(16, dtype=np.int8).reshape(4, 4),
    "yes": np.array(True),
    "count": np.array(2),
}


def model_of(nodes):
    proto = parsed(f"g (float[N, 4] x) => (float[N, 4] y) {{ {nodes} }}")
    proto.graph.initializer.extend(numpy_helper.from_array(each, name) for name, each in TENSORS.items())
    return nk.onnx.load(proto)


SCALE = "e = Add (v, eps) r = Sqrt (e) s = Div (gain, r)"
WEIGHTS = {
    "batch_norm": ("y = BatchNormalization (x, gain, shift, m, v)", "gain shift"),
    "statistics_through_nodes": (
        "a = Identity (m) b = Cast <to = 1> (v) c = Mul (b, two) y = BatchNormalization (x, gain, shift, a, c)",
        "gain shift",
    ),
    "statistics_that_the_data_chooses": (
        """t = ReduceSum <keepdims = 0> (x) c = Greater (t, two) a = Where (c, m, v)
        y = BatchNormalization (x, gain, shift, a, a)""",
        "gain shift",
    ),
    "shared_statistics": ("a = Identity (gain) y = BatchNormalization (x, gain, shift, m, a)", "shift"),
    "statistics_in_a_branch": (
        """y = If (yes) <then_branch = a () => (float[N, 4] p) { p = BatchNormalization (x, gain, shift, m, v) },
                         else_branch = b () => (float[N, 4] q) { q = MatMul (x, w) }>""",
        "gain shift w",
    ),
    "statistics_through_a_loop": (
        """y, last = Loop (count, yes, x, v) <body = b (int64 i, bool c, float[N, 4] a, float[4] u)
            => (bool d, float[N, 4] p, float[4] t) {
            d = Identity (c) t = Identity (u) p = BatchNormalization (a, gain, shift, m, u) }>""",
        "gain shift",
    ),
    "spelt_out": (
        "c = Sub (x, m) e = Add (v, eps) r = Sqrt (e) n = Div (c, r) t = Mul (n, gain) y = Add (t, shift)",
        "gain shift",
    ),
    "spelt_with_a_power": (
        "c = Sub (x, m) e = Add (v, eps) r = Pow (e, half) s = Mul (r, gain) t = Mul (s, c) y = Add (t, shift)",
        "gain shift",
    ),
    "frozen": (f"{SCALE} a = Mul (m, s) b = Sub (shift, a) t = Mul (x, s) y = Add (t, b)", "gain shift"),
    "standardised_input": ("c = Sub (x, m) n = Div (c, v) y = MatMul (n, w)", "w"),
    "rms_norm": (
        "p = Pow (x, two) a = ReduceMean (p) e = Add (a, eps) r = Sqrt (e) n = Div (x, r) y = Mul (n, gain)",
        "gain",
    ),
    "weight_norm": ("n = ReduceL2 (w) u = Div (w, n) k = Mul (u, gain) y = MatMul (x, k)", "w gain"),
    "snake": ("a = Mul (x, gain) s = Sin (a) e = Add (gain, eps) r = Div (s, e) y = Add (x, r)", "gain"),
    "masks": ("p = MatMul (x, w) s = Mul (p, scale) a = Add (s, additive) y = Mul (a, kept)", "w"),
    "thresholds": ("c = Greater (x, m) p = Where (c, x, bias) y = Add (p, shift)", "shift"),
    "one_bias": ("p = MatMul (x, w) y = Add (p, bias)", "w bias"),
    "bias_of_a_divisor": ("p = MatMul (x, w) d = Add (p, shift) y = Div (x, d)", "w shift"),
    "dynamically_quantised": (
        """q, s, z = DynamicQuantizeLinear (x) p = MatMulInteger (q, steps, z) f = Cast <to = 1> (p)
        both = Mul (s, v) t = Mul (f, both) y = Add (t, shift)""",
        "shift",
    ),
    "spelt_out_dequantisation": (
        "f = Cast <to = 1> (steps) k = Mul (f, v) p = MatMul (x, k) y = Mul (p, gain)",
        "gain",
    ),
    "quantised": ("q = QuantizeLinear (w, v, zero) d = DequantizeLinear (q, v, zero) y = MatMul (x, d)", "w"),
}


@pytest.mark.parametrize("nodes, names", WEIGHTS.values(), ids=WEIGHTS)
def test_weights_are_what_should_be_trained(nodes, names):
    assert model_of(nodes).weights.keys() == set(names.split())


def test_any_floating_initializer_can_be_replaced(tmp_path):
    model, changed = model_of(WEIGHTS["spelt_out"][0]), {"v": np.full(4, 3.0), "eps": [1.0]}
    expected = (X - TENSORS["m"]) / 2 * TENSORS["gain"] + TENSORS["shift"]
    model.save(path := tmp_path / "model.onnx", changed)
    for y in (model.apply(changed, X), nk.fuse(model.apply)(changed, X), nk.onnx.load(path)(X)):
        assert_close(y, expected)


def test_pytorchs_parameters_are_the_weights():
    torch = pytest.importorskip("torch")

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.norm = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)
            self.temperature = torch.nn.Parameter(torch.tensor(0.3))

        def forward(self, x):
            return self.norm(self.linear(x).relu() * 0.5) * self.temperature.exp() + 1

    module, file = Net(), io.BytesIO()
    module(torch.tensor(X))  # so that no statistic equals a weight, which the exporter would share
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module.eval(), (torch.tensor(X),), file, dynamo=False, do_constant_folding=False)
    assert nk.onnx.load(file.getvalue()).weights.keys() == dict(module.named_parameters()).keys()


def test_the_newer_exporters_marks_decide():
    proto = parsed("""g (float[2] x) => (float[2] y) <float[2] table = {1, 2}, float t = {3}, float[2] table, float t> {
        a = Add (x, table) y = Mul (a, t) }""")
    for info, kind in zip(proto.graph.value_info[-2:], ("BUFFER", "PARAMETER"), strict=True):
        info.metadata_props.add(key="pkg.torch.export.graph_signature.InputSpec.kind", value=kind)
    assert list(nk.onnx.load(proto).weights) == ["t"]


BODIES = {
    "If": """y = If (c) <then_branch = a () => (float[1, 2] p) <float[2] w = {2, 3}> { p = Mul (x, w) },
                         else_branch = b () => (float[1, 2] q) <float[2] w = {4, 5}> { q = Add (x, w) }>""",
    "Loop": """y = Loop (n, c, x) <body = b (int64 i, bool d, float[1, 2] a) => (bool e, float[1, 2] p) {
                   w = Constant <value = float[2] {2, 3}> () e = Identity (d) p = Mul (a, w) }>""",
    "Scan": """y = Scan (x) <num_scan_inputs = 1,
                   body = b (float[2] a) => (float[2] p) <float[2] w = {2, 3}> { p = Mul (a, w) }>""",
}


@pytest.mark.parametrize("name", BODIES)
def test_weights_inside_a_body(name, tmp_path):
    proto = parsed(f"g (bool c, float[1, 2] x) => (float[1, 2] y) <int64 n = {{1}}> {{ {BODIES[name]} }}")
    model, x, yes = nk.onnx.load(proto), np.float32([[7, 11]]), np.array(True)
    assert list(model.weights) == ["w", "w#2"][: 1 + (name == "If")]
    gradients = nk.value_and_grad(lambda weights: model.apply(weights, yes, x).sum())(model.weights)[1]
    assert gradients["w"].tolist() == [7, 11]
    tuned = {name: -each for name, each in model.weights.items()}
    model.save(path := tmp_path / "tuned.onnx", tuned)
    for condition in (yes, ~yes):
        assert_close(model.apply(tuned, condition, x), in_onnx_runtime(path, {"c": condition, "x": x})[0])
    assert model.apply(tuned, yes, x).tolist() == [[-14, -33]]
    model.save(path)
    assert onnx.load(path) == proto


def quantised(nodes):
    tensors = "float s = {0.01}, uint8 z = {128}, float[4] scales = {0.01, 0.02, 0.03, 0.04}"
    proto = parsed(f"g (float[6, 4] x) => (float[6, 4] y) <{tensors}, int64[4] image = {{6, 4, 1, 1}}> {{ {nodes} }}")
    tensors = {"k": K, "filters": K.T.reshape(4, 4, 1, 1), "o": np.uint8(0), "big": np.float32(0.2)}
    proto.graph.initializer.extend(numpy_helper.from_array(each, name) for name, each in tensors.items())
    return nk.onnx.load(proto)


K, DY = np.arange(16, dtype=np.uint8).reshape(4, 4), random((6, 4), seed=1)
STEPS = np.rint(X / np.float32(0.01))
INSIDE, Q = (STEPS >= -128) & (STEPS <= 127), "q = QuantizeLinear (x, s, z)"
THROUGH = {
    "pair": (f"{Q} y = DequantizeLinear (q, s, z)", DY * INSIDE),
    "views": (f"{Q} t = Transpose (q) d = DequantizeLinear (t, s, z) y = Transpose (d)", DY * INSIDE),
    "cast": (f"{Q} y = Cast <to = 1> (q)", 100 * DY * INSIDE),
    "dynamic": ("q, a, b = DynamicQuantizeLinear (x) y = DequantizeLinear (q, a, b)", DY),
    "integer_product": (
        "q, a, b = DynamicQuantizeLinear (x) p = MatMulInteger (q, k, b) f = Cast <to = 1> (p) y = Mul (f, a)",
        DY @ K.T,
    ),
    "linear_product": (
        f"{Q} p = QLinearMatMul (q, s, z, k, s, o, big, z) y = DequantizeLinear (p, big, z)",
        0.01 * DY @ K.T * INSIDE,
    ),
    "linear_convolution": (
        f"""{Q} r = Reshape (q, image) p = QLinearConv (r, s, z, filters, s, o, big, z)
        f = Flatten (p) y = DequantizeLinear (f, big, z)""",
        0.01 * DY @ K.T * INSIDE,
    ),
}


@pytest.mark.parametrize("nodes, expected", THROUGH.values(), ids=THROUGH)
def test_the_gradient_passes_straight_through_quantisation(nodes, expected):
    model = quantised(nodes)
    y, pull_back = nk.vjp(model, X)
    assert (y == model(X)).all() and not INSIDE.all()
    assert_close(pull_back(DY)[0], expected)


def test_a_gradient_through_arithmetic_on_quantised_values_is_refused():
    model = quantised(f"{Q} m = Max (q, z) [back] d = DequantizeLinear (m, s, z) y = Mul (d, scales)")
    with pytest.raises(TypeError, match=r"'back'.*before it was quantised"):
        nk.value_and_grad(lambda x: model(x).sum())(X)
    later = nk.fuse(nk.value_and_grad(lambda weights, x: model.apply(weights, x).sum()))(model.weights, X)[1]
    assert_close(later["scales"], (model(X) / model.weights["scales"]).sum(0))


def gradients_beside_pytorch(module, *inputs):
    """Returns the model and its gradients, which must be those of the module's parameters."""
    torch = pytest.importorskip("torch")
    tensors = tuple(map(torch.tensor, inputs))
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module.eval(), tensors, file := io.BytesIO(), dynamo=False, do_constant_folding=False)
    model = nk.onnx.load(file.getvalue())
    (module(*tensors) ** 3).sum().backward()
    gradients = nk.value_and_grad(lambda w: (model.apply(w, *inputs) ** 3).sum())(model.weights)[1]
    assert gradients.keys() == dict(module.named_parameters()).keys()
    for name, parameter in module.named_parameters():
        assert_close(gradients[name], parameter.grad.numpy(), 1e-4)
    return model, gradients


def test_parameters_that_start_equal_are_trained_apart(tmp_path):
    nn = pytest.importorskip("torch").nn
    module = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.LayerNorm(8))
    module[3].weight = module[1].weight  # these two are really shared
    model, gradients = gradients_beside_pytorch(module, x := random((5, 8)))
    weights = {name: w - 0.01 * gradients[name] for name, w in model.weights.items()}
    model.save(tmp_path / "tuned.onnx", weights)
    assert_close(in_onnx_runtime(tmp_path / "tuned.onnx", {model.inputs[0].name: x})[0], model.apply(weights, x))


def test_attention_with_rows_that_are_masked_whole_has_a_gradient():
    torch = pytest.importorskip("torch")

    class Attention(torch.nn.Linear):
        def forward(self, x, mask):
            return torch.nn.functional.scaled_dot_product_attention(*super().forward(x)[:, None].chunk(3, -1), mask)

    is_real = np.arange(7) >= np.array([0, 2])[:, None, None, None]
    gradients_beside_pytorch(Attention(16, 48), random((2, 7, 16)), is_real & np.tri(7, dtype=bool))
