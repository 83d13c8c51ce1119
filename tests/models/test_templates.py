"""One loaded model at many sizes gives what a fresh load gives, and what ONNX Runtime gives."""

import concurrent.futures
import gc
import itertools
import tracemalloc
import warnings

import numpy as np
import onnx
import onnx.reference
import pytest
from support import assert_close, random
from support.changing import MODELS, assert_same_bits, pairs_of_sizes
from support.onnx_models import in_onnx_runtime, node_tests, parsed

import numkern as nk
import numkern.onnx
from numkern.benchmarks.cases import open_models
from numkern.onnx.running.programs import StagePrograms


@pytest.fixture
def traces(monkeypatch):
    """Gathers each stage that is traced."""
    stages, traced = [], StagePrograms._traced
    monkeypatch.setattr(StagePrograms, "_traced", lambda *args: stages.append(args[1].stage) or traced(*args))
    return stages


@pytest.mark.filterwarnings("ignore:the model is compiled again")
@pytest.mark.parametrize("name", MODELS)
def test_any_order_of_sizes_gives_the_results_of_a_fresh_load(name):
    proto, feeds_for = MODELS[name]
    model = nk.onnx.load(proto)
    for sizes in pairs_of_sizes(20, seed=2, most=64 if name == "images" else 200):
        feeds = feeds_for(*sizes)
        results = model.run(None, feeds)
        assert_same_bits(results, nk.onnx.load(proto).run(None, feeds))
        assert_same_bits(model.run(None, feeds), results)
        for ours, theirs in zip(results, in_onnx_runtime(proto, feeds), strict=True):
            assert ours.flags.writeable and ours.flags.c_contiguous
            assert_close(ours, theirs, 2e-5 * (ours.dtype.kind == "f"))


@pytest.mark.parametrize("name", MODELS)
def test_new_sizes_are_not_traced_again(name, traces):
    proto, feeds_for = MODELS[name]
    model = nk.onnx.load(proto)
    for step in range(24):
        model.run(None, feeds_for(35 + 2 * step, 90 + step))
    assert max(map(traces.count, traces)) <= 4


@pytest.mark.parametrize(
    ("build", "feeds_for"),
    [
        (open_models.detector, lambda n: {"images": random((1, 3, 64 + 32 * (n % 3), 64 + 32 * (n // 2)))}),
        (open_models.recogniser, lambda n: {"strip": random((1, 3, 48, 70 + 37 * n))}),
        (open_models.crnn, lambda n: {"strip": random((1, 3, 48, 70 + 37 * n))}),
    ],
)
def test_a_whole_network_has_one_template(build, feeds_for, traces):
    proto = onnx.load_from_string(build())
    model = nk.onnx.load(proto)
    for feeds in map(feeds_for, (1, 5, 0, 3)):
        assert_close(model.run(None, feeds)[0], in_onnx_runtime(proto, feeds)[0], 1e-4)
    assert len(traces) == len(set(traces))


COMPUTING_WITH_SIZES = {
    "mask": "n = Shape <start = 1, end = 2> (x) k = Div(n, three) y = Trilu <upper = 0> (x, k)",
    "attention": "q = Unsqueeze(x, zero) a, k, v = Attention <is_causal = 1> (q, q, q, , q, q) y = Squeeze(a, zero)",
    "top": "v, i = TopK <axis = 1> (x, three) y = Cast <to = 1> (i)",
    "flip": "far = Constant <value_ints = [-9223372036854775807]> () y = Slice(x, back, far, one, back)",
    "mean": "m = ReduceMean(x, one) y = Sub(x, m)",
    "padding": "s = Shape(x) odd = Mod(s, three) pads = Concat <axis = 0> (odd, odd) y = Pad(x, pads)",
    "spectrum": "s = Reshape(x, column) n = Squeeze(three) f = STFT(s, n, , n) y = Squeeze(f, zero)",
}


@pytest.mark.parametrize("name", COMPUTING_WITH_SIZES)
def test_an_operator_that_computes_with_sizes_keeps_them_open(name, traces):
    constants = "int64[1] zero = {0}, int64[1] one = {1}, int64[1] back = {-1}, int64[1] three = {3}"
    constants += ", int64[3] column = {1, -1, 1}"
    proto = parsed(f"g (float[2, A, 8] x) => (float[?, ?, ?] y) <{constants}> {{ {COMPUTING_WITH_SIZES[name]} }}", 23)
    model = nk.onnx.load(proto)
    for x in (random((2, size, 8)) for size in range(20, 32)):
        assert_close(model(x), onnx.reference.ReferenceEvaluator(proto).run(None, {"x": x})[0], 1e-5)
    assert len(traces) == 1


def test_eight_threads_share_a_model_whose_workspace_must_grow():
    proto, feeds_for = MODELS["cache"]
    model, calls = nk.onnx.load(proto), [feeds_for(2 + n % 11, 2 + 3 * n) for n in range(80)]
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda feeds: model.run(None, feeds), calls))
    alone = nk.onnx.load(proto)
    for feeds, result in list(zip(calls, results, strict=True))[::-1]:
        assert_same_bits(result, alone.run(None, feeds))


@pytest.mark.parametrize("form", [np.asfortranarray, lambda x: np.repeat(x, 2, -1)[..., ::2], lambda x: x[:, ::-1]])
def test_inputs_may_lie_in_any_way(form):
    proto, feeds_for = MODELS["cache"]
    model = nk.onnx.load(proto)
    for sizes in pairs_of_sizes(4):
        feeds = {name: form(array) for name, array in feeds_for(*sizes).items()}
        assert_close(model.run(None, feeds)[0], in_onnx_runtime(proto, feeds)[0], 2e-5)


def error_of(model, *arrays):
    with pytest.raises((IndexError, ValueError)) as caught:
        model(*arrays)
    return type(caught.value), str(caught.value)


def test_a_shape_that_does_not_fit_gets_the_error_of_fixed_shapes():
    body = "{ s = Add(x, y) shape = Constant <value_ints = [-1, 4]> () z = Reshape(s, shape) }"
    model = nk.onnx.load(parsed(f"g (float[A] x, float[B] y) => (float[C, 4] z) {body}"))
    for size in (8, 12, 16):
        assert model(random(size), random(size)).shape == (size // 4, 4)
    for a, b in ((8, 12), (10, 10), (12, 8)):
        fixed = nk.onnx.load(parsed(f"g (float[{a}] x, float[{b}] y) => (float[C, 4] z) {body}"))
        assert error_of(model, random(a), random(b)) == error_of(fixed, random(a), random(b))
    assert model(random(20), random(1)).shape == (5, 4)


def test_an_index_out_of_range_names_its_node_at_any_size():
    model = nk.onnx.load(parsed("g (float[A] x, int64[B] i) => (float[B] y) { [pick] y = Gather(x, i) }"))
    for size in (5, 7, 9):
        assert model(random(size), np.arange(-size, size)).shape == (2 * size,)
    kind, message = error_of(model, random(6), np.arange(7))
    assert kind is IndexError and "'pick'" in message and "index 6 is out of bounds for an axis of size 6" in message


def test_explain_names_the_symbolic_sizes_and_the_guard_that_failed():
    proto, feeds_for = MODELS["cache"]
    model = nk.onnx.load(proto)
    (first,) = nk.explain(model, **feeds_for(20, 30)).templates
    assert sorted(first.symbolic) == ["'past'.shape[1]", "'x'.shape[1]"] and first.made_because is None
    explanation = nk.explain(model, **feeds_for(5, 30))
    guard = explanation.templates[0].made_because
    assert "MatMul" in guard.source and "8 <= 'x'.shape[1]" in guard.condition
    assert f"a new template, since {guard}" in repr(explanation)


def test_a_model_that_keeps_making_templates_warns_once():
    model = nk.onnx.load(parsed("g (float[A, B] x) => (float[A, B] y) { [eye] e = EyeLike(x) y = Add(x, e) }"))
    with pytest.warns(RuntimeWarning, match=r"compiled again and again.*'eye'.*'x'.shape\[0\] == ") as caught:
        for size in range(2, 40):
            assert np.array_equal(model(np.zeros((size, 3), np.float32)), np.eye(size, 3))
    assert len(caught) == 1 and caught[0].filename == __file__


def test_axes_of_0_and_1_bring_no_warning():
    model = nk.onnx.load(parsed("g (float[A, B, C] x) => (float[A, B, C] y) { y = Relu(x) }"))
    with warnings.catch_warnings(action="error"):
        for shape in itertools.product((0, 1, 5), repeat=3):
            assert model(random(shape)).shape == shape


def test_a_mask_that_is_longer_than_the_keys_is_refused():
    text = "g (float[1, 2, A, 8] q, float[A, B] mask) => (float[1, 2, A, 8] y) { y = Attention(q, q, q, mask) }"
    model = nk.onnx.load(parsed(text, 23))
    for size in (4, 5):
        model(random((1, 2, size, 8)), random((size, size)))
    assert "only 6 keys" in error_of(model, random((1, 2, 6, 8)), random((6, 12)))[1]


def test_memory_stays_flat_over_many_shapes():
    proto, feeds_for = MODELS["cache"]
    model, held = nk.onnx.load(proto), []
    model.run(None, feeds_for(60, 60))
    tracemalloc.start()
    for count, (a, b) in enumerate(np.random.default_rng(0).permutation(np.argwhere(np.ones((45, 45)))).tolist()):
        model.run(None, feeds_for(a + 9, b + 9))
        if count in (500, 2000):
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[1] - held[0] < 1e6


def with_shapes(proto, arrays, *, are_open):
    proto = onnx.ModelProto.FromString(proto.SerializeToString())
    for place, (value, array) in enumerate(zip(proto.graph.input, arrays, strict=False)):
        value.type.tensor_type.ClearField("shape")
        for axis, size in enumerate(array.shape):
            dim = value.type.tensor_type.shape.dim.add()
            setattr(dim, *(("dim_param", f"axis {place} {axis}") if are_open else ("dim_value", size)))
    for value in proto.graph.output:
        value.type.tensor_type.ClearField("shape")
    del proto.graph.value_info[:]
    return proto


def outcome(make, arrays):
    try:
        results = make()(*arrays)
    except (IndexError, TypeError, ValueError):
        return None
    return results if isinstance(results, tuple) else (results,)


# The last is a function that checks less than onnx.reference does, which runs it for open axes.
LEFT_OUT = ("bernoulli", "dropout", "random", "causal_conv")


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", [name for name in node_tests() if not any(word in name for word in LEFT_OUT)])
def test_each_operator_with_open_axes_gives_what_it_does_with_fixed_ones(name):
    """Each length that the inputs have is doubled in turn, which some operators rightly refuse."""
    case = node_tests()[name]
    given = case.data_sets[0][0]
    first = [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x) for x in given]
    model = nk.onnx.load(with_shapes(case.model, first, are_open=True))
    lengths = sorted({size for array in first for size in array.shape if 1 < size < 100})[-3:]
    for length in (None, *lengths):
        arrays = [np.tile(x, [1 + (size == length) for size in x.shape]) if x.ndim else x for x in first]
        actual = outcome(lambda: model, arrays)
        expected = outcome(lambda arrays=arrays: nk.onnx.load(with_shapes(case.model, arrays, are_open=False)), arrays)
        assert actual is not None or expected is None
        for ours, theirs in zip(actual, expected, strict=True) if expected else ():
            if ours.dtype.kind == "f":
                np.testing.assert_allclose(ours, theirs, 8 * np.finfo(ours.dtype).eps + 1e-5, 1e-5, strict=True)
            else:
                np.testing.assert_array_equal(ours, theirs, strict=True)
