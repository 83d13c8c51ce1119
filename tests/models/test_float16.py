"""Norms that are spelt out in float16, on values whose squares lie beyond it. ONNX Runtime keeps those in float32."""

import numpy as np
import onnx.parser
import pytest
from onnx import helper, numpy_helper
from support import ops_of, random
from support.onnx_models import in_onnx_runtime

import numkern as nk
from numkern.onnx import load

CONSTANTS = {
    "two": np.float16(2),
    "single_two": np.float32(2),
    "whole_two": np.int64(2),
    "twos": np.float16([2]),
    "minus_half": np.float16(-0.5),
    "eps": np.float16(1e-5),
    "count": np.float16(64),
    "last": np.array([-1]),
    "groups": np.array([2, 2, -1]),
    "shape": np.array([2, 8, 4, 64]),
}
SQUARES = {
    "Mul": "s = Mul(c, c)",
    **{f"Pow_{name}": f"s = Pow(c, {name})" for name in ("two", "single_two", "whole_two", "twos")},
}
CENTRED = "m = ReduceMean<axes=[{0}]>(x) c = Sub(x, m)"
DIVIDED = "e = Add(v, eps) r = Sqrt(e) y = Div(c, r)"
NORMS = {
    "layer": f"{CENTRED.format(-1)} SQUARE v = ReduceMean<axes=[-1]>(s) {DIVIDED}",
    "channels": f"{CENTRED.format(1)} SQUARE v = ReduceMean<axes=[1]>(s) {DIVIDED}",
    "short_rows": f"{CENTRED.format(2)} SQUARE v = ReduceMean<axes=[2]>(s) {DIVIDED}",
    "instance": f"{CENTRED.format('2, 3')} SQUARE v = ReduceMean<axes=[2, 3]>(s) {DIVIDED}",
    "pooled": f"m = GlobalAveragePool(x) c = Sub(x, m) SQUARE v = GlobalAveragePool(s) {DIVIDED}",
    "rms": f"c = Identity(x) SQUARE v = ReduceMean<axes=[-1]>(s) {DIVIDED}",
    "by_power": "c = Identity(x) SQUARE v = ReduceMean<axes=[-1]>(s) e = Add(v, eps)"
    " r = Pow(e, minus_half) y = Mul(c, r)",
    "by_sum": f"c = Identity(x) SQUARE t = ReduceSum(s, last) v = Div(t, count) {DIVIDED}",
    "unsqueezed": f"c = Identity(x) SQUARE t = ReduceMean<axes=[-1], keepdims=0>(s) v = Unsqueeze(t, last) {DIVIDED}",
    "sum_of_squares": f"c = Identity(x) t = ReduceSumSquare<axes=[-1]>(c) v = Div(t, count) {DIVIDED}",
    "grouped_after_squaring": "c = Identity(x) SQUARE g = Reshape(s, groups) v = ReduceMean<axes=[-1]>(g) r = Sqrt(v)"
    " h = Reshape(c, groups) n = Div(h, r) y = Reshape(n, shape)",
    "mean_of_squares": "c = Identity(x) SQUARE m = ReduceMean<axes=[-1]>(x) t = ReduceMean<axes=[-1]>(s) u = Mul(m, m)"
    " v = Sub(t, u) e = Add(v, eps) r = Sqrt(e) d = Sub(x, m) y = Div(d, r)",
}


def model_of(nodes):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 17]> g () => () {{ {nodes} }}')
    model.graph.input.append(helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT16, [2, 8, 4, 64]))
    model.graph.output.append(onnx.ValueInfoProto(name="y"))
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(each), name) for name, each in CONSTANTS.items())
    return model


@pytest.mark.parametrize("square", SQUARES.values(), ids=SQUARES)
@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_an_outlier_does_not_collapse_a_norm(norm, square):
    x, model = random((2, 8, 4, 64), np.float16), model_of(norm.replace("SQUARE", square))
    x[0, :, 1, 3], x[1, 2, 3, 60] = 600, -9000
    (right,) = in_onnx_runtime(model, {"x": x})
    assert np.isfinite(right).all() and abs(right[1, 2, 3, 60]) > 1
    np.testing.assert_allclose(load(model)(x), right, 2e-3, 5e-3, strict=True)


@pytest.mark.parametrize("square", ["Mul", "Pow_two"])
def test_the_norm_is_still_found(square):
    model = load(model_of(NORMS["layer"].replace("SQUARE", SQUARES[square])))
    assert ops_of(nk.explain(model, np.ones((2, 8, 4, 64), np.float16))) == ["layer_norm"]


def test_a_square_that_is_an_output_overflows():
    y = load(model_of("y = Pow(x, two)"))(np.full((2, 8, 4, 64), 256, np.float16))
    assert y.dtype == np.float16 and np.isinf(y).all()
