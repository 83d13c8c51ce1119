"""Loading, calling and saving, with good input and bad."""

import json
import os
import pickle
import tomllib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper
from support import FORMS, ROOT, assert_close, random, run_python
from support.onnx_models import in_onnx_runtime, one_node, parsed

import numkern as nk
from numkern.cli.main import main
from numkern.fusion.tracing.memory import is_locked
from numkern.onnx.reading.file import Skeleton

W, X, IDS = random((20, 30)), random((4, 30), seed=1), np.array([3, 0, 19, 3])


def small():
    model = parsed("""g (float[N, 30] x, int64[N] ids) => (float[N, 30] y) {
        [looking] rows = Gather (w, ids)
        [adding] total = Add (x, rows)
        y = Relu (total)
    }""")
    model.graph.initializer.append(numpy_helper.from_array(W, "w"))
    return model


EXPECTED = np.maximum(X + W[IDS], 0)


def test_the_interface(tmp_path):
    onnx.save(small(), path := tmp_path / "a model.onnx")
    for source in (path, str(path), path.read_bytes(), small()):
        model = nk.onnx.load(source)
        assert (model(X, IDS) == EXPECTED).all() and (model(ids=IDS, x=X) == EXPECTED).all()
    assert model.inputs == [("x", np.float32, ("N", 30)), ("ids", np.int64, ("N",))] and model.outputs[0].name == "y"
    assert source == small() and list(model.weights) == ["w"] and not model.weights["w"].flags.writeable
    rows, y = model.run(["rows", "y"], {"x": X, "ids": IDS})
    assert (rows == W[IDS]).all() and (y == EXPECTED).all() and (model.apply({"w": 0 * W}, X, IDS) == X.clip(0)).all()
    inner = pickle.loads(pickle.dumps(nk.onnx.load(path, outputs=["rows", "w", "ids"])))
    np.testing.assert_equal(inner(ids=IDS), (W[IDS], W, IDS))
    assert inner.outputs[0] == ("rows", np.float32, ("N", 30))
    assert nk.explain(model, X, IDS).steps[0].source == "node 'looking' (Gather)"


def test_results_are_the_callers_own():
    model = nk.onnx.load(
        parsed(
            "g (float[2] x) => (float[2] x, float[2] c, int64[1] s, float[2] y, float[2] y) "
            "<float[2] c = {1, 2}> { s = Shape (x) y = Neg (x) }"
        )
    )
    x = np.float32([5, 6])
    for _ in range(3):
        results = model(x)
        assert [each.tolist() for each in results] == [[5, 6], [1, 2], [2], [-5, -6], [-5, -6]]
        assert not np.shares_memory(*results[3:])
        for each in results:
            each[...] = 0


@pytest.mark.parametrize(
    "form", [*FORMS.values(), np.ndarray.tolist, lambda x: x.astype(x.dtype.kind + "8")], ids=[*FORMS, "list", "wide"]
)
def test_inputs_in_any_form(form):
    assert (nk.onnx.load(small())(form(X), form(IDS.astype("u1"))) == EXPECTED).all()


def test_threads_share_a_model():
    model = nk.onnx.load(small())
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda n: (model(X[:n], IDS[:n]) == EXPECTED[:n]).all(), [1, 2, 3, 4] * 20))


def test_each_choice_of_weights_has_its_own_program():
    """There are more choices than a model keeps runners for, so the old ones are freed."""
    nodes = " ".join(f"v{i + 1} = Add (v{i}, w{i})" for i in range(40))
    weights = ", ".join(f"float[1] w{i} = {{{i}}}" for i in range(40))
    model = nk.onnx.load(parsed(f"g (float[1] v0) => (float[1] v40) <{weights}> {{ {nodes} }}"))
    with ThreadPoolExecutor(4) as pool:
        sums = pool.map(lambda i: model.apply({f"w{i}": [0.0]}, [0.0]).item(), [*range(40)] * 2)
    assert list(sums) == [780 - i for i in range(40)] * 2


@pytest.mark.parametrize("kind, bad", [("int32", np.array([2**32 + 1])), ("uint8", [-1]), ("bool", np.uint8([2]))])
def test_a_traced_input_must_fit_as_a_plain_one_must(kind, bad):
    model, bad = nk.onnx.load(parsed(f"g ({kind}[1] x) => (float[1] y) {{ y = Cast <to = 1> (x) }}")), np.array(bad)
    for f in (model, nk.fuse(lambda x: model(x)), nk.fuse(lambda x: model(x), freeze=True)):
        assert [f(np.ones_like(bad)).item() for _ in range(3)] == [1] * 3
        with pytest.raises(ValueError, match="'x' holds values that do not fit"):
            f(bad)


def test_an_onnx_package_older_than_the_declared_one_is_refused():
    (needed,) = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]["onnx"]
    major, minor = map(int, needed.removeprefix("onnx>=").split("."))
    code = f"""
        import onnx
        for onnx.__version__ in ("{major}.{minor - 1}.9", "{major}.{minor}.0rc1"):
            try:
                import numkern.onnx
            except ImportError as error:
                print(error)
    """
    (line,) = run_python(code).stdout.splitlines()
    assert f"needs onnx {major}.{minor} or newer" in line


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda m: m(X), ValueError, "input 'ids' is missing"),
        (lambda m: m(X, idz=IDS), ValueError, "no input 'idz'; it has 'x', 'ids'"),
        (lambda m: m(X, IDS, X), TypeError, "takes 2 inputs, but got 3"),
        (lambda m: m(X, IDS, x=X), TypeError, "'x' is given twice"),
        (lambda m: m(X[0], IDS), ValueError, r"input 'x' has shape \(30,\).*2 axes"),
        (lambda m: m(X.T, IDS), ValueError, r"input 'x' has shape \(30, 4\)"),
        (lambda m: m(X, IDS / 2), TypeError, "input 'ids' has dtype float64"),
        (lambda m: m(X, np.uint64([2**63] * 4)), ValueError, "'ids' holds values that do not fit"),
        (lambda m: m(X, IDS + 1), IndexError, r"^node 'looking' \(Gather\): index 20 is out of bounds"),
        (lambda m: m(X[:3], IDS), ValueError, r"^node 'adding' \(Add\): .*do not broadcast"),
        (lambda m: m.run(["z"], {}), ValueError, "no value 'z'"),
        (lambda m: m.apply({"v": W}, X, IDS), ValueError, "no weight 'v'; it has 'w'"),
        (lambda m: m.apply({"w": W.T}, X, IDS), ValueError, r"weight 'w' has shape \(30, 20\)"),
        (lambda m: m.apply(X, IDS), TypeError, "must be a dict"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call(nk.onnx.load(small()))


def test_truncated_and_foreign_files():
    whole = small().SerializeToString()
    for data in (b"", b"\x89PNG\r\n\x1a\n" * 9, pickle.dumps(W), *(whole[:end] for end in range(1, len(whole), 97))):
        with pytest.raises(ValueError, match="not an ONNX model"):
            nk.onnx.load(data)


def test_damaged_files_give_errors_or_run():
    proto, rng = small(), np.random.default_rng(0)
    proto.graph.initializer[0].CopyFrom(numpy_helper.from_array(W[:1, :1], "w"))
    whole, refused = np.frombuffer(proto.SerializeToString(), np.uint8), 0
    for _ in range(1500):
        damaged = whole.copy()
        damaged[rng.integers(len(whole))] = rng.integers(256)
        try:
            nk.onnx.load(damaged.tobytes())(X, 0 * IDS)
        except (IndexError, TypeError, ValueError) as error:
            refused += 1
            assert str(error).isprintable()
    assert 1000 < refused < 1500


def holding(*tensors):
    """Returns a model whose outputs are its initializers."""
    outputs = [helper.make_tensor_value_info(each.name, each.data_type, None) for each in tensors]
    return helper.make_model(helper.make_graph([], "g", [], outputs, tensors))


def weights_or_error(source):
    try:
        arrays = Skeleton.read(source).arrays
    except ValueError as error:
        return str(error)
    return [(each.dtype, each.shape, each.tolist() if each.dtype.hasobject else each.tobytes()) for each in arrays]


def test_large_tensors_are_read_as_protobuf_reads_them(tmp_path):
    values = abs(random((160, 250))) * 9
    tensors = [numpy_helper.from_array(values.astype(code), code) for code in "?bHqefdF"]
    tensors.append(helper.make_tensor("listed", onnx.TensorProto.FLOAT, values.shape, values))
    tensors.append(helper.make_tensor("packed", onnx.TensorProto.INT4, [40_000], bytes(range(200)) * 100, raw=True))
    tensors.append(numpy_helper.from_array(np.full(9000, "word", object), "words"))
    whole = holding(*tensors).SerializeToString()
    second_graph = holding(numpy_helper.from_array(-values, "more")).SerializeToString()
    unknown_group = b"\xfb\x07\xfc\x07"
    for data in (whole, whole + second_graph, whole + unknown_group):
        (path := tmp_path / "model.onnx").write_bytes(data)
        expected = weights_or_error(onnx.ModelProto.FromString(data))
        assert isinstance(expected, list)
        assert weights_or_error(data) == weights_or_error(path) == expected
    weight = nk.onnx.load(whole)._skeleton.arrays[5]
    assert weight.flags.aligned and is_locked(weight)
    with pytest.raises(ValueError, match="WRITEABLE"):
        weight.setflags(write=True)


def test_damage_around_a_large_tensor_is_judged_as_protobuf_judges_it():
    whole = holding(numpy_helper.from_array(random((70, 70)), "w")).SerializeToString()
    rng = np.random.default_rng(0)
    for _ in range(1000):
        damaged = bytearray(whole)
        damaged[rng.integers(-30, 30)] = rng.integers(256)
        try:
            expected = weights_or_error(onnx.ModelProto.FromString(bytes(damaged)))
        except DecodeError:
            expected = weights_or_error(b"")
        assert weights_or_error(damaged) == expected


def nested(depth):
    body = "y0 = Identity (x)"
    for i in range(1, depth):
        other = f"b () => (float e{i}) {{ e{i} = Neg (x) }}"
        body = f"y{i} = If (c) <then_branch = a () => (float y{i - 1}) {{ {body} }}, else_branch = {other}>"
    return f"g (bool c, float x) => (float y{depth - 1}) {{ {body} }}"


def doubling(depth, calls):
    head = '<domain: "own", opset_import: ["": 21, "own": 1]>'
    bodies = (" ".join(f"t{k + 1} = own.f{i + 1} (t{k})" for k in range(calls)) for i in range(depth))
    functions = "".join(f"{head} f{i} (t0) => (t{calls}) {{ {body} }}" for i, body in enumerate(bodies))
    return f"g (float x) => (float y) {{ y = own.f0 (x) }} {functions} {head} f{depth} (a) => (b) {{ b = Neg (a) }}"


BAD_GRAPHS = {
    "cycle": ("g (float x) => (float y) { [one] y = Add (x, z) [two] z = Neg (y) }", "cycle through node '(one|two)'"),
    "undefined": ("g (float x) => (float y) { [one] y = Add (x, z) }", "'one'.* reads 'z', which no node"),
    "twice": ("g (float x) => (float y) { y = Neg (x) [two] y = Abs (x) }", "'two'.* makes 'y'"),
    "unknown": (
        "g (float x) => (float y) { a = Frob (x) b = own.system (a) y = Neg (b) }",
        "knows: Frob .*, own.system",
    ),
    "attribute": ("g (float x) => (float y) { [one] y = Cast (x) }", "'one'.* is invalid.*'to'"),
    "nesting": (nested(25), "nested more than 16"),
    "recursion": (doubling(1, 1).replace("Neg (a)", "own.f0 (a)"), "calls itself"),
    "unfolding": (doubling(12, 10), "more than 1,000,000 nodes"),
}


@pytest.mark.parametrize("text, message", BAD_GRAPHS.values(), ids=BAD_GRAPHS)
def test_bad_graphs(text, message):
    with pytest.raises(ValueError, match=message):
        nk.onnx.load(parsed(text))


def test_unusual_graphs():
    assert nk.onnx.load(parsed(doubling(3, 3)))(2) == -2 and nk.onnx.load(parsed(nested(9)))(True, 2) == 2
    assert nk.onnx.load(parsed("g (float x) => (float y) { y = Neg (a) unused = Frob (x) a = Abs (x) }"))(3) == -3
    assert nk.onnx.load(parsed("g (float[1] x) => (float[1] y) { y = Add (x, x) }", opset=6))([3]) == 6
    text = (
        "g (string[N] x, bfloat16[N] b) => (float[N] y) { a = Cast <to = 1> (x) c = Cast <to = 1> (b) y = Add (a, c) }"
    )
    assert nk.onnx.load(parsed(text))(["1.5"], [2.0]) == 3.5


def test_absurd_sizes_are_refused_under_a_memory_cap(tmp_path):
    huge, x = 10**6, np.ones((1, 1, 2, 2), np.float32)
    cases = [
        ("ConstantOfShape", [[huge] * 2], {}),
        ("Expand", [x, [huge, huge, 2, 2]], {}),
        ("Tile", [x, [1, 1, huge, huge]], {}),
        ("Pad", [x, [0, 0, 0, 0, 0, 0, huge, huge]], {}),
        ("Range", [0, huge**2, 1], {}),
        ("Resize", [x, None, None, [1, 1, huge, huge]], {}),
        ("OneHot", [[1], huge**2, np.float32([0, 1])], {}),
        ("Conv", [x, x], {"pads": [huge] * 4}),
        ("ConvTranspose", [x, x], {"strides": [huge] * 2}),
        ("MaxPool", [x], {"kernel_shape": [2, 2], "pads": [huge] * 4}),
        ("RandomNormal", [], {"shape": [huge] * 2}),
        ("MatMul", [np.ones((huge, 0), "f"), np.ones((0, huge), "f")], {}),
    ]
    for number, (op, inputs, attributes) in enumerate(cases):
        for constant in (range(9), range(1, 9)):
            model, feeds = one_node(op, inputs, constant=constant, **attributes)
            (tmp_path / f"{number}-{constant[0]}").write_bytes(pickle.dumps((model.SerializeToString(), feeds)))
    code = """
        import pathlib, pickle, resource, sys
        resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
        for path in pathlib.Path(sys.argv[1]).iterdir():
            model, feeds = pickle.loads(path.read_bytes())
            try:
                nk.onnx.load(model)(**feeds)
            except ValueError as error:
                print(error)
    """
    lines = run_python(code, tmp_path).stdout.splitlines()
    assert len(lines) == 2 * len(cases) and all(
        line.startswith("node 'it'") and "too large" in line for line in lines
    ), lines


def test_a_tensor_cannot_claim_more_than_it_holds():
    (model := small()).graph.initializer[0].dims[0] = 2**40
    with pytest.raises(ValueError, match="tensor 'w' cannot be read"):
        nk.onnx.load(model)


def test_external_data_stays_inside_its_folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    onnx.save(small(), path := folder / "model.onnx", save_as_external_data=True, location="weights")
    assert (nk.onnx.load(path)(X, IDS) == EXPECTED).all()
    with pytest.raises(ValueError, match="must be loaded from its path"):
        nk.onnx.load(path.read_bytes())
    (folder / "weights").rename(outside := tmp_path / "weights")
    (folder / "link").symlink_to(outside)
    (folder / "up").symlink_to(tmp_path)
    for location in ("weights", "../weights", str(outside), "link", "up/weights", "#0"):
        model = onnx.load(path, load_external_data=False)
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(ValueError, match="tensor 'w' cannot be read"):
            nk.onnx.load(path)


def test_save(tmp_path, monkeypatch):
    model, path = nk.onnx.load(small(), outputs=["rows"]), tmp_path / "tuned.onnx"
    model.save(path, model.weights)
    assert onnx.load(path) == small()
    model.save(path, {"w": 2.0 * W.astype(float)})
    assert_close(in_onnx_runtime(path, {"x": X, "ids": IDS})[0], np.maximum(X + 2 * W[IDS], 0))
    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", lambda file: os.close(-1))
    with pytest.raises(OSError):
        model.save(path, {})
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


def test_weights_in_constant_nodes(tmp_path):
    proto = small()
    proto.graph.node.insert(0, helper.make_node("Constant", [], ["w"], value=proto.graph.initializer.pop()))
    nk.onnx.load(proto).save(path := tmp_path / "tuned.onnx", {"w": -W})
    assert (nk.onnx.load(path)(X, IDS) == np.maximum(X - W[IDS], 0)).all()


def test_the_backend_runs_a_node():
    (y,) = nk.onnx.backend.run_node(helper.make_node("Neg", ["x"], ["y"]), [X])
    assert (y == -X).all() and nk.onnx.backend.supports_device("CPU") and not nk.onnx.backend.supports_device("TPU")


def test_bench_checks_times_and_prints_names_as_text(tmp_path, capsys):
    pytest.importorskip("onnxruntime")
    (proto := small()).graph.node[0].name = "[red]\x1b[2J[/blue]"
    onnx.save(proto, path := tmp_path / "model.onnx")
    assert main(["bench", "--model", str(path), "--shape", "x=7,30", "--rounds", "1"]) == 0
    shown = capsys.readouterr().out
    assert (
        all(each in shown for each in ("'ids': 7", "ONNX Runtime", "gather", r"[red]\x1b[2J[/blue]"))
        and "\x1b" not in shown
    )
    for arguments, message in (
        (["--shape", "z=1"], "no input 'z'"),
        (["--value", "ids=20"], "out of bounds"),
        (["--shape", "x=3"], "2 axes"),
    ):
        assert main(["bench", "--model", str(path), *arguments]) == 1 and message in capsys.readouterr().err


def test_bench_names_reference_steps_and_near_misses(tmp_path, capsys):
    text = """g (float[3, 3] x, int64[3, 3] i) => (float[3, 3] y, float[3, 3] product) {
        product = MatMul (x, x)
        positive = Relu (product)
        y = ScatterElements <reduction = "max"> (x, i, positive)
    }"""
    onnx.save(parsed(text), path := tmp_path / "model.onnx")
    assert main(["bench", "--model", str(path), "--rounds", "1"]) == 0
    slow, missed = capsys.readouterr().out.partition("runs through onnx.reference")[2].split("nearly matched")
    assert "node 'y' (ScatterElements)" in slow
    assert "merge_activation: the result of the gemm is needed elsewhere too\n    at node 'positive' (Relu)" in missed
    assert main(["bench", "--model", str(path), "--rounds", "1", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["reference_steps"] == ["node 'y' (ScatterElements)"]
    assert [each["rewrite"] for each in report["declined_rewrites"]] == ["merge_activation"]


def test_bench_fails_on_a_wrong_result(tmp_path, capsys, registry):
    pytest.importorskip("onnxruntime")
    onnx.save(small(), path := tmp_path / "model.onnx")
    nk.register("relu", priority=1)(lambda x, slope=0: x)
    assert main(["bench", "--model", str(path), "--json", "--rounds", "1"]) == 1
    assert "differ from those of ONNX Runtime" in capsys.readouterr().err
    text = "g (float[9] x) => (uint8[9] y) <float s = {0.01}> { r = Relu (x) a = Abs (r) y = QuantizeLinear (a, s) }"
    onnx.save(parsed(text), path)
    assert main(["bench", "--model", str(path), "--rounds", "1"]) == 0 and "is quantised" in capsys.readouterr().out


def test_repeated_calls_still_check_and_convert_their_inputs():
    model = nk.onnx.load(small())
    results = [model(X, IDS), model(ids=IDS, x=X), model(X.astype(float), IDS), model(X.astype(float), IDS)]
    results += [model(X, IDS), model(ids=IDS, x=X), model(np.asfortranarray(X), IDS)]
    assert len({each.ctypes.data for each in results}) == len(results)
    for each in results:
        assert_close(each, EXPECTED)
    assert_close(model(-X, IDS[::-1].copy()), np.maximum(W[IDS[::-1]] - X, 0))
    assert_close(model.apply({"w": 2 * W}, X, IDS), np.maximum(X + 2 * W[IDS], 0))
    with pytest.raises(IndexError, match="looking"):
        model(X, IDS + 1)


def test_a_containers_memory_limit_counts_as_the_machines(monkeypatch):
    monkeypatch.setattr("numkern.onnx.limits._container_limits", lambda: [1 << 24])
    model = nk.onnx.load(parsed("g (int64[1] n) => (float[N] y) { y = ConstantOfShape (n) }"))
    assert model([1 << 21]).size == 1 << 21
    with pytest.raises(ValueError, match="do not fit in memory"):
        model([1 << 23])
