"""Small ONNX models for the tests, and ONNX's own."""

import functools
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper

import numkern as nk
from numkern.onnx.operators.table import DTYPES
from support import assert_close


def parsed(text, opset=21):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]> {text}')


def one_node(op, inputs, outputs=1, opset=21, constant=(), domain="", **attributes):
    """The model, and its feeds. An input may be None, and those at the `constant` places are initializers."""
    arrays = {f"x{i}": np.asarray(each) for i, each in enumerate(inputs) if each is not None}
    feeds = {name: array for name, array in arrays.items() if int(name[1:]) not in constant}
    names, results = [f"x{i}" * (each is not None) for i, each in enumerate(inputs)], [f"y{i}" for i in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op, names, results, "it", domain=domain, **attributes)],
        "test",
        [helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for k, x in feeds.items()],
        [onnx.ValueInfoProto(name=name) for name in results],
        [numpy_helper.from_array(array, name) for name, array in arrays.items() if name not in feeds],
    )
    imports = [helper.make_opsetid(*each) for each in ({domain: 1} | {"": opset}).items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=10), feeds


def in_onnx_runtime(model, feeds, names=None):
    runtime = pytest.importorskip("onnxruntime")
    runtime.disable_telemetry_events()
    (options := runtime.SessionOptions()).log_severity_level, options.intra_op_num_threads = 4, 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return runtime.InferenceSession(source, options).run(
        names, {name: x if isinstance(x, dict) else np.asarray(x) for name, x in feeds.items()}
    )


def downloaded(*place):
    try:
        return Path(hf_hub_download(*place))
    except OSError as error:
        pytest.skip(f"cannot download {place}: {error}")


def reference_steps(model, feeds):
    return [step.op for step in nk.explain(model, **feeds).steps if "onnx_reference" in step.tags]


def check_against_onnx_runtime(proto, feeds, tolerance=1e-5, model=None):
    """Three times, since the third is replayed, and with no step of onnx.reference. Returns the loaded model."""
    model, expected = model or nk.onnx.load(proto), in_onnx_runtime(proto, feeds)
    for results in [model.run(None, feeds), model.run(None, feeds), model.run(None, feeds)]:
        for ours, theirs in zip(results, expected, strict=True):
            assert ours.dtype == theirs.dtype and ours.flags.c_contiguous and ours.flags.writeable
            assert_close(ours, theirs, tolerance * (ours.dtype.kind == "f"))
    assert not reference_steps(model, feeds)
    return model


@functools.cache
def node_tests():
    """Those on plain numeric tensors, by name."""
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    ends = {case.name: (*case.model.graph.input, *case.model.graph.output) for case in cases}
    return {case.name: case for case in cases if all(x.type.tensor_type.elem_type in DTYPES for x in ends[case.name])}


def check_node_test(case, run):
    for inputs, outputs in case.data_sets:
        inputs, outputs = (
            [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x) for x in each]
            for each in (inputs, outputs)
        )
        for ours, theirs in zip(run(inputs), outputs, strict=True):
            np.testing.assert_allclose(ours, theirs, case.rtol, case.atol, strict=True, err_msg=case.name)
    return inputs
