"""ONNX models, the layers' gradients and everyday NumPy on GPU arrays."""

import functools

import numpy as np
import onnx
import pytest
from support import assert_close, random
from support.changing import MODELS
from support.contributed import CASES
from support.gpu import check_fused_on_gpu, is_emulated, to_device, to_host, with_gradients
from support.numpy_cases import EVERYDAY, IDS
from support.onnx_models import check_node_test, node_tests, parsed

import numkern as nk
from numkern.kernels.core.devices import CPU


@pytest.mark.parametrize("name", [name for name in EVERYDAY if name != "special"])
def test_everyday_numpy(cp, name):
    arrays = random((4, 5, 6)), random((5, 6), seed=1), IDS
    check_fused_on_gpu(
        cp, lambda x, y, i: with_gradients(lambda x, y: EVERYDAY[name](x, y, i))(x, y), *arrays, tolerance=1e-4
    )


LAYERS = {
    "norms": lambda x, a: (nk.group_norm(x, 2, a[:4], a[1:5]), nk.rms_norm(x, a)),
    "resize": lambda x, a: nk.resize(x, (7, 4), mode="linear"),
    "attention": lambda x, a: nk.attention(x, x[:, :2], x[:, 2:], a[:5], causal=True),
    "dropout": lambda x, a: nk.dropout(x, 0.5, 3),
    "ctc": lambda x, a: nk.ctc_loss(
        x[0], *(np.full_like(a, n, int, shape=s) + 0 * a.argmax() for n, s in ((1, (5, 2)), (4, 5), (2, 5)))
    ),
    "linalg": lambda x, a: nk.linalg.solve(nk.linalg.cholesky(x @ x.mT + 1), a[:5]),
}


@pytest.mark.parametrize("name", LAYERS)
def test_gradients_of_layers(cp, name):
    check_fused_on_gpu(
        cp, with_gradients(LAYERS[name]), random((2, 4, 5, 6), "float64"), random(6, "float64"), tolerance=1e-8
    )


def run_on_gpu(cp, model, inputs):
    results = model.run(None, {info.name: cp.asarray(x) for info, x in zip(model.inputs, inputs, strict=True)})
    return to_host(cp, results) if inputs else results


@functools.cache
def cases_by_operator():
    cases = {}
    for name, case in node_tests().items():
        if "bernoulli" not in name and "expanded" not in name:
            cases.setdefault(case.model.graph.node[0].op_type, []).append(case)
    return cases


@pytest.mark.parametrize("op", sorted({each.name for each in onnx.defs.get_all_schemas()}))
def test_onnxs_node_tests(cp, op):
    """In the emulator, only the operator's last one."""
    if not (cases := cases_by_operator().get(op)):
        pytest.skip("ONNX has no repeatable test of this operator on numbers")
    for case in cases[-1:] if is_emulated(cp) else cases:
        check_node_test(case, functools.partial(run_on_gpu, cp, nk.onnx.load(case.model)))


def test_a_model_with_weights_a_cut_and_a_gradient(cp):
    text = """g (float[N, 3] x) => (float[N, 2] y, int64[2, M] places)
    <float[3, 2] w = {1, -2, 3, 4, -5, 6}, float[1] b = {0.5}> {
        product = MatMul (x, w)
        total = Add (product, b)
        y = Relu (total)
        places = NonZero (y)
    }"""
    model, inner, x = nk.onnx.load(parsed(text)), nk.onnx.load(parsed(text), outputs=["y"]), random((5, 3))
    assert_close(to_host(cp, model(cp.asarray(x))), model(x))
    step = nk.value_and_grad(lambda weights, x: inner.apply(weights, x).sum())
    weights = {"w": inner.weights["w"].copy()}
    assert_close(to_host(cp, step(*to_device(cp, (weights, x))))[1]["w"], step(weights, x)[1]["w"])
    with pytest.raises(TypeError, match="CPU"):
        model.apply({"w": 2 * weights["w"]}, cp.asarray(x))


def test_a_model_with_a_sequence_a_checked_input_and_quantisation(cp):
    text = """g (float[N] x, int32[N] i) => (float[M] y) <int64 n = {3}, float s = {0.5}, int8 z = {0}> {
        empty = SequenceEmpty ()
        all = Loop (n, "", empty) <body = b (int64 k, bool c, seq(float[N]) old) => (bool c, seq(float[N]) new) {
            row = Gather (x, i)
            new = SequenceInsert (old, row)
        }>
        joined = ConcatFromSequence <axis = 0> (all)
        q = QuantizeLinear (joined, s, z)
        y = DequantizeLinear (q, s, z)
    }"""
    model, x, ids = nk.onnx.load(parsed(text)), random(3), np.array([2, 0, 0])
    assert_close(to_host(cp, model(*to_device(cp, (x, ids)))), model(x, ids))
    step = nk.fuse(nk.value_and_grad(lambda x, ids: model(x, ids).sum()))
    assert to_host(cp, step(*to_device(cp, (x, ids))))[1].tolist() == [6, 0, 3]
    with pytest.raises(ValueError, match="do not fit"):
        step(*to_device(cp, (x, ids + 2**32)))


@pytest.mark.parametrize("name", ["cache", "shapes", "sizes from data"])
def test_a_template_serves_gpu_arrays_of_other_sizes(cp, name):
    proto, feeds_for = MODELS[name]
    model, on_cpu = nk.onnx.load(proto), nk.onnx.load(proto)
    for sizes in ((9, 12), (11, 10), (12, 14)):
        feeds = feeds_for(*sizes)
        moved = {key: to_device(cp, array) for key, array in feeds.items()}
        for ours, expected in zip(model.run(None, moved), on_cpu.run(None, feeds), strict=True):
            assert_close(to_host(cp, ours), expected, 1e-5)
    assert all(each.symbolic and not each.made_because for each in nk.explain(model, **moved).templates)


@pytest.mark.parametrize("op", sorted({name.partition("-")[0] for name in CASES}))
def test_contributed_operators(cp, op):
    """In the emulator, only the operator's first case and its last."""
    names = [name for name in CASES if name.startswith(f"{op}-")]
    for name in {names[0], names[-1]} if is_emulated(cp) else names:
        proto, feeds, tolerance = CASES[name]()
        model = nk.onnx.load(proto)
        for ours, expected in zip(run_on_gpu(cp, model, list(feeds.values())), model.run(None, feeds), strict=True):
            assert_close(ours, expected, tolerance * (ours.dtype.kind == "f"))


def test_a_session_with_the_cuda_provider_takes_and_gives_numpy_arrays(cp):
    text = "g (float[N, 3] x) => (float[N, 3] y) { y = own.Twice (x) }"
    devices = []
    operators = {("own", "Twice"): lambda x: devices.append(x.tracing.device) or 2 * x}
    session = nk.onnx.InferenceSession(parsed(text), providers=nk.onnx.get_available_providers(), operators=operators)
    assert (
        session.get_providers() == ["CUDAExecutionProvider", "CPUExecutionProvider"] and nk.onnx.get_device() == "GPU"
    )
    (y,) = session.run(None, {"x": [[1, 2, 3]]})
    assert type(y) is np.ndarray and y.tolist() == [[2, 4, 6]] and CPU not in devices
