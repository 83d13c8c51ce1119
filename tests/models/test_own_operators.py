"""`load(..., operators=)`."""

import pickle

import numpy as np
import pytest
from support import assert_close, ops_of, random
from support.onnx_models import parsed

import numkern as nk

TEXT = """g (float[N, 4] x) => (float[N, 4] y, float[N] total)
<float[4, 4] w = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}, float[4] b = {1, 2, 3, 4}> {
    product = MatMul (x, w)
    y, total = own.Shift <gain = 2.0, how = "up", sizes = [1, 2]> (product, "", b)
}"""
ONE = "g (float[N] x) => (float[N] y) { y = own.F (x) }"
W, B = np.arange(16.0).reshape(4, 4), np.arange(1.0, 5)


def shift(x, absent, b, *, gain, how, sizes):
    assert (absent, how, sizes) == (None, "up", [1, 2])
    y = nk.relu(gain * x + b)
    return y, y.sum(1)


def with_function(function, text=ONE, name=("own", "F")):
    return nk.onnx.load(parsed(text), operators={name: function})


def test_it_is_fused_differentiated_and_pickled():
    model, x = with_function(shift, TEXT, ("own", "Shift")), random((5, 4))
    y = np.maximum(2 * x @ W + B, 0)
    assert_close(pickle.loads(pickle.dumps(model))(x), (y, y.sum(1)))
    assert_close(model.run(["product"], {"x": x})[0], x @ W)
    explanation = nk.explain(model, x)
    assert ops_of(explanation) == ["gemm", "sum"] and not explanation.templates[0].pinned
    gradients = nk.value_and_grad(lambda weights: model.apply(weights, x)[1].sum())(model.weights)[1]
    assert_close(gradients["b"], (y > 0).sum(0) * 1.0)
    assert_close(gradients["w"], 2.0 * x.T @ (y > 0))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * {3: 10.0}.get(x.shape[0], 1.0),
        lambda x: x * (x.shape in {(4,)}),
        lambda x: x * (f"{x.shape[0]}" == "3"),
        lambda x: x + np.arange(len(x), dtype="f") / x.size,
        lambda x: np.ones(x.shape, "f"),
        lambda x: [x[::-1]],
    ],
)
def test_it_may_do_anything_with_a_size(function):
    model = with_function(function)
    for size in (5, 3, 4, 6, 3):
        x = random(size)
        assert_close(model(x), np.ravel(function(x)))


def test_what_it_writes_stays_its_own():
    def in_place(x, c):
        x += 1
        c[0] = 9
        return x * c

    text = """g (float[2] x) => (float[2] y) <float[2] c = {1, 2}> {
        a = Neg (x) b = own.F (a, c) d = own.F (c, c) y = Sum (a, b, c, d)
    }"""
    assert with_function(in_place, text)(np.float32([3, 3])).tolist() == [-3 - 18 + 1 + 18, -3 - 4 + 2 + 6]


def test_it_takes_the_place_of_any_other_operator():
    x = np.float32([1, -2])
    for name in (("", "Relu"), ("ai.onnx", "Relu"), ("", "Mish"), ("com.microsoft", "Gelu")):
        op = ".".join(name) if "micro" in name[0] else name[1]
        assert with_function(np.negative, ONE.replace("own.F", op), name)(x).tolist() == [-1, 2]
    local = ONE + '<domain: "own", opset_import: ["": 21]> F (a) => (b) { b = Abs (a) }'
    assert with_function(np.negative, local)(x).tolist() == [-1, 2]


def test_it_runs_in_a_subgraph_and_on_sizes():
    text = """g (float[N] x, bool c) => (float[M] y) {
        y = If (c) <then_branch = a () => (float[M] z) {
            shape = Shape (x) twice = own.F (shape) z = ConstantOfShape (twice)
        }, else_branch = b () => (float[M] z) { z = own.F (x) }>
    }"""
    model = with_function(lambda x: 2 * x, text)
    for size in (2, 3, 4):
        assert model(np.ones(size, "f"), True).shape == (2 * size,)
        assert model(np.ones(size, "f"), False).tolist() == [2] * size


def test_mistakes_are_named():
    with pytest.raises(ValueError, match=r"own\.F.*operators="):
        nk.onnx.load(parsed(ONE))
    for operators in ({"F": abs}, {("own", "F"): 3}, [abs]):
        with pytest.raises(TypeError, match="operators must be a dict"):
            nk.onnx.load(parsed(ONE), operators=operators)
    with pytest.raises(ValueError, match=r"node 'y'.*cannot take.*gain"):
        with_function(lambda x, absent, b: x, TEXT, ("own", "Shift"))
    with pytest.raises(TypeError, match=r"node 'y'.*returned a NoneType"):
        with_function(lambda x: None)(random(2))
    assert with_function(lambda x: x * np.ones(2))(random(2)).dtype == np.float32
    with pytest.raises(ValueError, match="must give 1 axes"):
        with_function(np.sum)(random(2))
    with pytest.raises(TypeError, match="must give float32"):
        with_function(lambda x: 1j * x)(random(2))
    with pytest.raises(ValueError, match=r"node 'y'.*KeyError\('k'\)"):
        with_function(lambda x: {}["k"])(random(2))
    with pytest.raises(ValueError, match="2 outputs, but gives only 1"):
        with_function(lambda x, *_, **__: x, TEXT, ("own", "Shift"))(random((2, 4)))
    with pytest.raises(TypeError, match="node 'y'"):
        with_function(lambda x: x if x[0] > 0 else -x)(random(2))
