"""The networks in PyTorch, ONNX Runtime and OpenVINO, all in float32."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from numkern.benchmarks.cases.families import Network
from numkern.benchmarks.cases.resnet import CLASSES, Weights, resnet
from numkern.benchmarks.harness.timing import Run
from numkern.benchmarks.peers import runtimes

_EPS = 1e-5


def folded(weights: Weights) -> Weights:
    """Batch norm folded into each convolution, as whoever deploys a network does."""
    merged = {name: weights[name] for name in ("head.w", "head.shift")}
    for name in (name.removesuffix(".var") for name in weights if name.endswith(".var")):
        factor = weights[f"{name}.scale"] / np.sqrt(weights[f"{name}.var"] + _EPS)
        merged[f"{name}.w"] = weights[f"{name}.w"] * factor[:, None, None, None]
        merged[f"{name}.shift"] = weights[f"{name}.shift"] - weights[f"{name}.mean"] * factor
    return merged


class _TorchLayers:
    def __init__(self, weights: Weights) -> None:
        from torch.nn import functional

        self._weights, self._functional = weights, functional

    def conv_norm(self, x: Any, name: str, filters: int, taps: int, stride: int) -> Any:
        w, scale, shift = (self._weights.get(f"{name}.{part}") for part in ("w", "scale", "shift"))
        y = self._functional.conv2d(x, w, shift if scale is None else None, stride, taps // 2)
        return y if scale is None else self._functional.batch_norm(y, None, None, scale, shift, training=True)

    def relu(self, x: Any) -> Any:
        return x.relu_()

    def add(self, a: Any, b: Any) -> Any:
        return a.add_(b)

    def max_pool(self, x: Any) -> Any:
        return self._functional.max_pool2d(x, 3, 2, 1)

    def classify(self, x: Any) -> Any:
        return self._functional.linear(x.mean((2, 3)), self._weights["head.w"], self._weights["head.shift"])


def pytorch_run(case: Network, arrays: list[Any], device: str = "cpu", *, channels_last: bool = False) -> Run:
    import torch

    def tensor(array: np.ndarray) -> Any:
        plain = torch.from_numpy(array).to(device)
        return plain.contiguous(memory_format=torch.channels_last) if channels_last and array.ndim == 4 else plain

    given, images, labels = arrays[0], tensor(arrays[1]), tensor(arrays[2])
    weights = {name: tensor(array) for name, array in (given if case.training else folded(given)).items()}
    layers = _TorchLayers(weights)
    if not case.training:
        return torch.inference_mode()(lambda: resnet(case.depth, layers, images))
    leaves = [weight.requires_grad_() for weight in weights.values()]

    def step() -> Any:
        loss = torch.nn.functional.cross_entropy(resnet(case.depth, layers, images), labels)
        return loss.detach(), *torch.autograd.grad(loss, leaves)

    return step


class _OnnxLayers:
    def __init__(self) -> None:
        self.nodes: list[Any] = []

    def _node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        from onnx.helper import make_node

        self.nodes.append(make_node(kind, inputs, [result := f"value{len(self.nodes)}"], **attributes))
        return result

    def conv_norm(self, x: Any, name: str, filters: int, taps: int, stride: int) -> Any:
        geometry = {"kernel_shape": [taps] * 2, "strides": [stride] * 2, "pads": [taps // 2] * 4}
        return self._node("Conv", x, f"{name}.w", f"{name}.shift", **geometry)

    def relu(self, x: Any) -> Any:
        return self._node("Relu", x)

    def add(self, a: Any, b: Any) -> Any:
        return self._node("Add", a, b)

    def max_pool(self, x: Any) -> Any:
        return self._node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)

    def classify(self, x: Any) -> Any:
        features = self._node("Flatten", self._node("GlobalAveragePool", x))
        return self._node("Gemm", features, "head.w", "head.shift", transB=1)


def onnx_model(case: Network, weights: Weights, images: np.ndarray) -> bytes:
    from onnx import TensorProto, helper, numpy_helper

    layers = _OnnxLayers()
    logits = resnet(case.depth, layers, "images")
    graph = helper.make_graph(
        layers.nodes,
        case.label,
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, images.shape)],
        [helper.make_tensor_value_info(logits, TensorProto.FLOAT, (len(images), CLASSES))],
        [numpy_helper.from_array(array, name) for name, array in folded(weights).items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()


def _of_model(run_of: Callable[[Any, dict[str, Any]], Run], case: Network, arrays: list[Any]) -> Run | None:
    return None if case.training else run_of(onnx_model(case, *arrays[:2]), {"images": arrays[1]})


onnx_runtime_run = functools.partial(_of_model, runtimes.onnx_runtime_run)
openvino_run = functools.partial(_of_model, runtimes.openvino_run)
