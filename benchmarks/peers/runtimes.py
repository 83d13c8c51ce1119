"""An ONNX model in ONNX Runtime and in OpenVINO, in float32. It is a path or bytes, and a run gives all its outputs."""

import os
import sys
from typing import Any

from numkern.benchmarks.harness.timing import Run
from numkern.dispatch.options import current


def imported_onnx_runtime() -> Any:
    """Returns the package, with its telemetry off."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is read at the import
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def onnx_runtime_session(model: Any) -> Any:
    onnxruntime = imported_onnx_runtime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = current().threads, 4
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def onnx_runtime_run(model: Any, feeds: dict[str, Any]) -> Run:
    session = onnx_runtime_session(model)
    return lambda: session.run(None, feeds)


def openvino_run(model: Any, feeds: dict[str, Any]) -> Run:
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # without it, OpenVINO reports nothing
    import openvino

    core = openvino.Core()
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",  # the default is bfloat16 where the processor has it
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": current().threads,
        "ENABLE_CPU_PINNING": False,  # it would pin the other contestants' main thread too
    }
    graph = core.read_model(model)
    graph.reshape({name: list(array.shape) for name, array in feeds.items()})  # it is fastest with fixed shapes
    request = core.compile_model(graph, "CPU", settings).create_infer_request()
    return lambda: list(request.infer(feeds, share_inputs=True).to_tuple())


RUNTIMES = {"ONNX Runtime": onnx_runtime_run, "OpenVINO": openvino_run}
