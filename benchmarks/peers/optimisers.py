"""What ONNX Runtime's tools make of a model. Each takes and returns a file's bytes."""

import logging
import tempfile
from pathlib import Path

from numkern.benchmarks.peers.runtimes import imported_onnx_runtime


def extended(model: bytes) -> bytes:
    """Returns it after all the optimisations that do not depend on the processor."""
    runtime = imported_onnx_runtime()
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.log_severity_level = 4
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(path := Path(folder, "optimised.onnx"))
        runtime.InferenceSession(model, options, ["CPUExecutionProvider"])
        return path.read_bytes()


def for_transformers(model: bytes, kind: str = "bert") -> bytes:
    imported_onnx_runtime()
    from onnxruntime.transformers import optimizer

    logging.getLogger(optimizer.__name__).setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.onnx")).write_bytes(model)
        return bytes(optimizer.optimize_model(str(path), kind).model.SerializeToString())
