"""Whole networks, after each of ONNX Runtime's optimisers and quantisers."""

import functools
import logging

import numpy as np
import onnx
import onnx.version_converter
import pytest
from onnxruntime import quantization
from support import assert_close, random
from support.onnx_models import downloaded, in_onnx_runtime, reference_steps
from support.torch_models import exported

import numkern as nk
from numkern.benchmarks.cases import downloads, open_models
from numkern.benchmarks.cases.families import Network
from numkern.benchmarks.peers import optimisers
from numkern.benchmarks.peers.networks import onnx_model


def resnet():
    weights, images, _ = (case := Network(18, 1, side=64)).arrays()
    file = onnx_model(case, weights, images)
    return file, {onnx.load_from_string(file).graph.input[0].name: images}


def minilm():
    ids = np.random.default_rng(0).integers(2000, 9000, (2, 20))
    feeds = {"input_ids": ids, "attention_mask": (np.arange(20) < [[20], [9]]) * 1, "token_type_ids": ids % 2}
    return downloaded(*downloads.MINILM).read_bytes(), feeds


def decoder():
    caches = {f"past_{kind}{i}": random((1, 8, 6, 64), seed=i) for i in range(4) for kind in "kv"}
    return open_models.decoder(), {"ids": np.array([[5, 900, 17]]), **caches}


MODELS = {
    "resnet": resnet,
    "detector": lambda: (open_models.detector(), {"images": random((1, 3, 64, 96))}),
    "vit": lambda: (exported("vit", 14)[1], {"x": random((32, 3, 32, 32))}),
    "minilm": minilm,
    "decoder": decoder,
}
KINDS = {"vit": "vit", "decoder": "gpt2"}


@functools.cache
def original(name):
    file, feeds = MODELS[name]()
    return file, feeds, in_onnx_runtime(onnx.load_from_string(file), feeds)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.feeds = [feeds]

    def get_next(self):
        return self.feeds.pop() if self.feeds else None


def in_four_bits(source, target, feeds):
    """For its embeddings the tool declares opset 21, but converts no node."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    model = onnx.version_converter.convert_version(onnx.load(source), 21)
    quantiser = MatMulNBitsQuantizer(model, block_size=32, op_types_to_quantize=("MatMul", "Gather"))
    quantiser.process()
    quantiser.model.save_model_to_file(str(target))


def static(form, source, target, feeds):
    """Weights of seven bits keep ONNX Runtime's sums from saturating on a processor without VNNI."""
    settings = {"quant_format": form, "activation_type": quantization.QuantType.QUInt8, "reduce_range": True}
    quantization.quantize_static(
        source, target, Calibration(feeds), per_channel=form == quantization.QuantFormat.QOperator, **settings
    )


def dynamic(source, target, feeds):
    settings = {"weight_type": quantization.QuantType.QUInt8, "extra_options": {"DefaultTensorType": 1}}
    quantization.quantize_dynamic(source, target, **settings)


QUANTISERS = {
    "qdq": functools.partial(static, quantization.QuantFormat.QDQ),
    "operators": functools.partial(static, quantization.QuantFormat.QOperator),
    "dynamic": dynamic,
    "four_bits": in_four_bits,
}


@pytest.fixture(autouse=True)
def _quiet():
    logging.disable(logging.WARNING)
    yield
    logging.disable(logging.NOTSET)


def optimised(name, tool):
    file = original(name)[0]
    return (
        optimisers.extended(file) if tool == "extended" else optimisers.for_transformers(file, KINDS.get(name, "bert"))
    )


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("tool", ["extended", "transformers"])
def test_an_optimised_file_gives_its_originals_results_with_no_more_products(name, tool):
    file, feeds, expected = original(name)
    model = nk.onnx.load(changed := optimised(name, tool))
    if tool == "extended" or name in ("vit", "minilm", "decoder"):
        assert any(node.domain == "com.microsoft" for node in onnx.load_from_string(changed).graph.node)
    for ours, theirs in zip(model.run(None, feeds), expected, strict=True):
        assert_close(ours, theirs, 1e-4)
    assert not reference_steps(model, feeds)
    after, before = ([step.op for step in nk.explain(each, **feeds).steps] for each in (model, nk.onnx.load(file)))
    assert all(after.count(op) <= before.count(op) for op in ("conv", "gemm", "softmax", "reorder", "add", "gelu"))


def check_quantised(name, path):
    """One value that rounds the other way changes all that follows, so both are measured from the float model."""
    _, feeds, (exact, *_) = original(name)
    model = nk.onnx.load(path)
    ours, theirs = (np.linalg.norm(y[0] - exact) for y in (model.run(None, feeds), in_onnx_runtime(path, feeds)))
    assert ours <= 1.5 * theirs + 1e-5 * np.linalg.norm(exact)
    assert not reference_steps(model, feeds)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("tool", QUANTISERS)
def test_a_quantised_file_is_as_close_to_its_original_as_in_onnx_runtime(name, tool, tmp_path):
    file, feeds, _ = original(name)
    (tmp_path / "float.onnx").write_bytes(file)
    QUANTISERS[tool](tmp_path / "float.onnx", path := tmp_path / "quantised.onnx", feeds)
    check_quantised(name, path)
    path.write_bytes(optimisers.extended(path.read_bytes()))
    check_quantised(name, path)


@pytest.mark.parametrize("name", ["vit", "minilm"])
def test_an_optimised_file_can_be_quantised(name, tmp_path):
    (tmp_path / "float.onnx").write_bytes(optimised(name, "transformers"))
    dynamic(tmp_path / "float.onnx", path := tmp_path / "quantised.onnx", None)
    assert "QAttention" in {node.op_type for node in onnx.load(path).graph.node}
    check_quantised(name, path)
