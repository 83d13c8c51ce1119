"""The interface of `onnx.backend.base`, through which ONNX's own tests and other tools run a model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend.base import Backend, BackendRep, namedtupledict

from numkern.dispatch.gpus import why_no_gpu
from numkern.kernels.runtime.cuda.launch import cupy
from numkern.onnx.model import Model, load
from numkern.onnx.operators.table import on_host
from numkern.onnx.running.evaluating import each_array

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


def run_on_gpu(model: Model, number: int, names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
    """It takes and gives NumPy arrays."""

    def moved(array: Any) -> Any:
        return cupy().asarray(array) if array.dtype.kind in "biufc" else array

    with cupy().cuda.Device(number):
        given = {name: each_array(moved, each) for name, each in model._given({}, feeds).items()}
    return list(map(on_host, model.run(names, given)))


class _Prepared(BackendRep):
    def __init__(self, model: Model, device: str) -> None:
        self.model, self._device = model, device

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """It takes and gives NumPy arrays, on any device."""
        given = inputs if isinstance(inputs, Mapping | list | tuple) else [inputs]
        names = (each.name for each in self.model.inputs)
        if not isinstance(given, Mapping) and len(given) > len(self.model.inputs):
            raise TypeError(f"{self.model!r} takes {len(self.model.inputs)} inputs, but got {len(given)}")
        feeds = dict(given) if isinstance(given, Mapping) else dict(zip(names, given, strict=False))
        outputs = namedtupledict("Outputs", [each.name for each in self.model.outputs])
        if self._device.startswith("CUDA"):
            return outputs(*run_on_gpu(self.model, int(self._device.partition(":")[2] or 0), None, feeds))
        return outputs(*map(on_host, self.model.run(None, feeds)))


class _Backend(Backend):
    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **kwargs: Any) -> _Prepared:
        if not cls.supports_device(device):
            raise ValueError(f"device is {device!r}, but must be 'CPU', or 'CUDA' with CuPy and a GPU")
        return _Prepared(load(model), device)

    @classmethod
    def run_node(
        cls, node: Any, inputs: Sequence[Any], device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        feeds = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        given = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ]
        graph = helper.make_graph(
            [node], "node", given, [onnx.ValueInfoProto(name=name) for name in node.output if name]
        )
        opset = helper.make_opsetid(node.domain, kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        return cls.run_model(helper.make_model(graph, opset_imports=[opset]), feeds, device)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device == "CPU" or (device.startswith("CUDA") and not why_no_gpu())


is_compatible, supports_device = _Backend.is_compatible, _Backend.supports_device
prepare, run_model, run_node = _Backend.prepare, _Backend.run_model, _Backend.run_node
