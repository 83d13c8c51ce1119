"""Runs and differentiates ONNX models. It needs the `onnx` extra."""

try:
    import onnx as _onnx
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("numkern.onnx needs the onnx package: pip install onnx", name=error.name) from error

# An older package lacks checks that loading relies on, and has other faults in its functions and its reference.
if tuple(map(int, _onnx.__version__.split(".")[:2])) < (1, 24):
    raise ImportError(
        f"numkern.onnx needs onnx 1.24 or newer, but {_onnx.__version__} is installed: pip install -U onnx"
    )

from numkern import __version__ as __version__
from numkern.onnx import backend
from numkern.onnx.model import Model, load
from numkern.onnx.session import (
    InferenceSession,
    ModelMetadata,
    NodeArg,
    disable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_device,
    set_default_logger_severity,
)
from numkern.onnx.session_options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from numkern.onnx.signature import ValueInfo

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "InferenceSession",
    "Model",
    "ModelMetadata",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "ValueInfo",
    "backend",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "load",
    "set_default_logger_severity",
]

for _each in (InferenceSession, Model, SessionOptions, ValueInfo, load):  # so that pickles name their public place
    _each.__module__ = __name__
