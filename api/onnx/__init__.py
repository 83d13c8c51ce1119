"""Runs and differentiates ONNX models. It needs the `onnx` extra."""

try:
    import onnx as _onnx  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("numkern.onnx needs the onnx package: pip install onnx", name=error.name) from error

from numkern.onnx import backend
from numkern.onnx._model import Model, load
from numkern.onnx._signature import ValueInfo

__all__ = ["Model", "ValueInfo", "backend", "load"]

for _each in (Model, ValueInfo, load):  # so that pickles name them by their public place
    _each.__module__ = __name__
