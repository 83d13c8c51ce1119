"""`InferenceSession`, beside ONNX Runtime's."""

import inspect
import pickle
import queue

import numpy as np
import onnx
import onnxruntime
import pytest
from support.onnx_models import parsed

import numkern as nk
import numkern.onnx as ort
from numkern.dispatch.options import current

TEXT = """net (float[batch, 3] x, int64[?] i, seq(float[2]) s, optional(double[1]) o, float[3] w, string t, bool b)
    => (float[batch, 3] y, float[batch, 3] z, int64 n, seq(map(int64, float)) m, int64[?] j)
    <float[3] w = {1, 2, 3}> {
    inner = Mul (x, w)
    y = Relu (inner)
    z = Neg (inner)
    j = Neg (i)
    n = SequenceLength (s)
    m = ai.onnx.ml.ZipMap <classlabels_int64s = [1, 2, 3]> (y)
}"""
FEEDS = {
    "x": np.float32([[1, -1, 2]]),
    "i": np.arange(2),
    "s": [np.ones(2, "f")],
    "t": np.array("a", object),
    "b": np.array(True),
}
SMALL = parsed("g (float[N] x) => (float[N] y) { y = own.Twice (x) }").SerializeToString()
either_package = pytest.mark.parametrize("package", [ort, onnxruntime])


@pytest.fixture(scope="module")
def file():
    model = parsed(TEXT)
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    model.doc_string, model.domain, model.producer_name, model.graph.doc_string = "about", "org.a", "me", "its graph"
    onnx.helper.set_model_props(model, {"character": "a\nß\n字", "empty": ""})
    return model.SerializeToString()


@pytest.mark.parametrize("version", [None, 4])
def test_it_describes_a_model_as_onnx_runtime_does(file, version):
    proto = onnx.load_from_string(file)
    if version:
        proto.model_version = version
    ours, theirs = (each.InferenceSession(proto.SerializeToString()) for each in (ort, onnxruntime))
    for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        own, expected = ([(x.name, x.type, x.shape) for x in getattr(each, method)()] for each in (ours, theirs))
        assert own == expected and own
    names = [name for name in dir(onnxruntime.ModelMetadata) if not name.startswith("_")]
    assert vars(ours.get_modelmeta()) == {name: getattr(theirs.get_modelmeta(), name) for name in names}
    assert (ours.get_providers(), ours.get_provider_options()) == (
        theirs.get_providers(),
        theirs.get_provider_options(),
    )
    assert ort.load(file).metadata == {"character": "a\nß\n字", "empty": ""}


@pytest.mark.parametrize("names", [None, [], ["z"], ("z", "y"), ["y", "y"], ["n", "m"]])
@pytest.mark.parametrize("more", [{}, {"w": np.float32([5, 6, 7])}, {"x": [[1, 2, 3], [4, 5, 6]]}])
def test_it_runs_as_onnx_runtime_does(file, tmp_path, names, more):
    (path := tmp_path / "net.onnx").write_bytes(file)
    expected = onnxruntime.InferenceSession(file).run(names, FEEDS | more)
    for source in (file, path, str(path)):
        results = ort.InferenceSession(path_or_bytes=source).run(output_names=names, input_feed=FEEDS | more)
        assert type(results) is list
        np.testing.assert_equal(results, expected)


def test_the_names_are_onnx_runtimes():
    def public(thing):
        return {name for name in dir(thing) if not name.startswith("_")}

    for name in ("GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"):
        own, theirs = (getattr(each, name).__members__ for each in (ort, onnxruntime))
        assert own == {key: int(value) for key, value in theirs.items()}
    for name in ("SessionOptions", "RunOptions"):
        own, theirs = (getattr(each, name)() for each in (ort, onnxruntime))
        assert public(own) <= public(theirs)
        for field in (each for each in public(theirs) if not callable(getattr(theirs, each))):
            assert getattr(own, field) == getattr(default := getattr(theirs, field), "value", default), field
        with pytest.raises(AttributeError):
            own.misspelt = 1
    assert set(ort.__all__) - public(onnxruntime) == {"Model", "ValueInfo", "backend", "load"}
    for method in public(ort.InferenceSession) - {"io_binding", "run_with_iobinding", "run_with_ort_values"}:
        own, theirs = (inspect.signature(getattr(each.InferenceSession, method)) for each in (ort, onnxruntime))
        assert list(own.parameters) == list(theirs.parameters), method


@either_package
def test_threads_are_honoured_and_harmless_options_are_accepted(package):
    seen, options, run_options = [], package.SessionOptions(), package.RunOptions()
    operators = {("own", "Twice"): lambda x: seen.append(current().threads) or 2 * x}
    options.graph_optimization_level = package.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_mode, options.enable_cpu_mem_arena = package.ExecutionMode.ORT_PARALLEL, False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    for threads in (3, 0):
        options.intra_op_num_threads = threads
        session = ort.InferenceSession(SMALL, options, operators=operators, disabled_optimizers=["ConstantFolding"])
        with nk.options(threads=5):
            assert session.run(None, {"x": [1.0]}, run_options)[0] == 2
    assert seen == [3, 5] and session.get_session_options() is options
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    run_options.terminate = True
    with pytest.raises(RuntimeError, match="terminate"):
        session.run(None, {"x": [1.0]}, run_options)


@either_package
@pytest.mark.parametrize(
    "name, value", [("optimized_model_filepath", "a.onnx"), ("enable_profiling", True), ("ep.context_enable", "1")]
)
def test_options_that_ask_for_a_file_raise(file, package, name, value):
    options = package.SessionOptions()
    options.add_session_config_entry(name, value) if "." in name else setattr(options, name, value)
    with pytest.raises(NotImplementedError, match=name):
        ort.InferenceSession(file, options)


def test_what_it_does_not_do_raises(file):
    for refused in (ort.SessionOptions().add_initializer, ort.SessionOptions().register_custom_ops_library):
        with pytest.raises(NotImplementedError, match="numkern does not support"):
            refused("name")
    session = ort.InferenceSession(file)
    with pytest.raises(NotImplementedError, match="call run"):
        session.io_binding()
    with pytest.raises(ValueError, match="no output 'inner'"):
        session.run(["inner"], FEEDS)
    with pytest.raises(TypeError, match="must be a list"):
        session.run("y", FEEDS)
    with pytest.raises(ValueError, match="'x' is missing"):
        session.run(None, {"s": FEEDS["s"]})
    with pytest.raises(TypeError, match="SessionOptions"):
        ort.InferenceSession(file, ["CPUExecutionProvider"])


def test_providers(file, monkeypatch):
    monkeypatch.setattr("numkern.onnx.session.why_no_gpu", lambda: "there is none")
    cpu = "CPUExecutionProvider"
    assert (ort.get_available_providers(), ort.get_device()) == ([cpu], "CPU")
    for arguments in (([],), ([cpu],), ([(cpu, {"arena_extend_strategy": "kSameAsRequested"})],), ((cpu,), [{}])):
        assert ort.InferenceSession(file, None, *arguments).get_providers() == [cpu]
    with pytest.warns(UserWarning, match="CUDAExecutionProvider is not available") as caught:
        assert ort.InferenceSession(file, providers=["CUDAExecutionProvider", cpu]).get_providers() == [cpu]
    assert caught[0].filename == __file__
    for arguments in ((cpu,), ([cpu], []), ([(cpu, {})], [{}]), ([3],)):
        with pytest.raises(ValueError, match="provider"):
            ort.InferenceSession(file, None, *arguments)


def test_a_run_in_the_background_reports_its_results_or_its_error(file):
    session, reports = pickle.loads(pickle.dumps(ort.InferenceSession(file))), queue.Queue()
    session.run_async(["y"], FEEDS, lambda *report: reports.put(report), "mine")
    np.testing.assert_equal(reports.get(timeout=300), ([np.float32([[1, 0, 6]])], "mine", ""))
    session.run_async(["y"], {}, lambda *report: reports.put(report), None)
    assert "is missing" in reports.get(timeout=300)[2]


def test_onnx_runtimes_own_format_is_refused_with_advice(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "net.ort"), 4
    onnxruntime.InferenceSession(parsed("g (float x) => (float y) { y = Neg (x) }").SerializeToString(), options)
    for source in (tmp_path / "net.ort", (tmp_path / "net.ort").read_bytes()):
        with pytest.raises(ValueError, match=r"\.ort format; load the \.onnx file"):
            ort.InferenceSession(source)
