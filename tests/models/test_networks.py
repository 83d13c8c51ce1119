"""Whole networks: exports from PyTorch, the onnx package's own, and two from Hugging Face."""

import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support import assert_close, ops_of, random
from support.onnx_models import check_against_onnx_runtime, downloaded, in_onnx_runtime
from support.torch_models import NETWORKS, exported, torch

import numkern as nk
from numkern.benchmarks.cases import resnet
from numkern.benchmarks.cases.families import Network
from numkern.benchmarks.peers.networks import onnx_model

LIGHT = sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("opset", [14, 20])
def test_exports_run_at_any_size(name, opset):
    proto = onnx.load_from_string(exported(name, opset)[1])
    model = nk.onnx.load(proto)
    for shape in (*NETWORKS[name][1:], NETWORKS[name][1]):
        check_against_onnx_runtime(proto, {"x": random(shape)}, 1e-4, model)
    if name == "transformer":
        steps = ops_of(nk.explain(model, random(shape)))
        assert {"layer_norm", "attention"} <= set(steps) and not {"softmax", "map_reduce", "erf"} & set(steps)


@pytest.mark.parametrize("name", NETWORKS)
def test_gradients_match_pytorch_and_a_tuned_file_runs(name, tmp_path):
    (module, file), x = exported(name, 17), random(NETWORKS[name][2])
    model, parameters = nk.onnx.load(file), dict(module.double().named_parameters())
    weights = model.weights
    assert weights.keys() == parameters.keys()
    given = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    module(given).sin().sum().backward()
    step = nk.value_and_grad(lambda weights, x: np.sin(model.apply(weights, x)).sum(), (0, 1))
    before, (gradients, dx) = step(weights, x)
    largest = max(float(each.grad.abs().max()) for each in parameters.values())
    assert_close(dx, given.grad.numpy(), 1e-4)
    for name, parameter in parameters.items():
        assert_close(gradients[name], parameter.grad.numpy(), 1e-4, 0.1 * largest)

    tuned = {name: weights[name] - 0.003 / largest * gradients[name] for name in weights}
    model.save(tmp_path / "tuned.onnx", tuned)
    (y,) = in_onnx_runtime(tmp_path / "tuned.onnx", {"x": x})
    assert_close(model.apply(tuned, x), y, 1e-4)
    assert np.sin(y).sum() < before


def with_random_weights(path):
    """The files make each weight with a ConstantOfShape."""
    model, rng = onnx.load(path), np.random.default_rng(0)
    graph, shapes = model.graph, {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape = shapes[node.input[0]]
        values = rng.random(shape, np.float32)
        values = (values - 0.5) * np.float32(np.sqrt(12 / shape[1:].prod())) if len(shape) > 1 else 0.5 + values / 2
        graph.initializer.append(numpy_helper.from_array(values, node.output[0]))
        graph.node.remove(node)
    if graph.node[-1].op_type == "Softmax":  # whose input is the sharper test
        graph.output[0].CopyFrom(onnx.ValueInfoProto(name=graph.node.pop().input[0]))
    model.ir_version = 7
    return model


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(p, marks=[] if p.stem[6:] in ("shufflenet", "squeezenet") else pytest.mark.slow, id=p.stem)
        for p in LIGHT
    ],
)
def test_the_light_graphs(path):
    proto = with_random_weights(path)
    (given,) = nk.onnx.load(path).inputs
    check_against_onnx_runtime(proto, {given.name: random(given.shape)}, 1e-4)


def test_minilm():
    path, ids = downloaded("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), np.arange(2000, 2060).reshape(3, 20)
    feeds = {"input_ids": ids, "attention_mask": (np.arange(20) < [[20], [9], [1]]) * 1, "token_type_ids": ids % 2}
    model = check_against_onnx_runtime(path, feeds, 1e-4)
    steps = Counter(ops_of(nk.explain(model, **feeds)))
    assert (steps["gemm"], steps["layer_norm"], steps["attention"]) == (36, 13, 6) and steps.total() < 62
    tracemalloc.start()
    for length in range(10, 16):
        model(**{name: each[:, :length] for name, each in feeds.items()})
    grown = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert grown < 20e6, "its 43 MB of matrices are packed once"


def test_piper():
    path = downloaded("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    feeds = {"input": np.arange(14, 39)[None], "input_lengths": np.array([25]), "scales": np.float32([0, 1, 0])}
    check_against_onnx_runtime(path, feeds, 2e-3)


def test_an_imported_resnet_has_the_steps_of_one_written_by_hand():
    weights, images, _ = (case := Network(18, 1, side=64)).arrays()
    imported, written = nk.onnx.load(onnx_model(case, weights, images)), resnet.inference(18, weights)
    ours, theirs = ([(step.kernel, step.layout) for step in nk.explain(f, images).steps] for f in (imported, written))
    assert ours == theirs
    assert_close(imported(images), written(images))
