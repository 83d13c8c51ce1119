"""The ResNets in ncnn, in float32. It has no batch axis, so it takes the images one after another."""

import collections
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from numkern.benchmarks.cases.families import Network
from numkern.benchmarks.cases.resnet import CLASSES, Weights, resnet
from numkern.benchmarks.harness.timing import Run
from numkern.benchmarks.peers.networks import folded
from numkern.dispatch.options import current

_FLOAT32 = bytes(4)  # the tag before a layer's weights
_RELU = 9  # the parameter of a convolution's activation


class _Layers:
    """A value is its layer's number. A layer's parameters go by number too."""

    def __init__(self, weights: Weights) -> None:
        self._weights, self.data = weights, bytearray()
        self._layers: list[tuple[str, tuple[int, ...], dict[int, int]]] = [("Input", (), {})]

    def _layer(self, kind: str, inputs: tuple[int, ...], parameters: dict[int, int]) -> int:
        self._layers.append((kind, inputs, parameters))
        return len(self._layers) - 1

    def _stored(self, name: str) -> int:
        self.data += _FLOAT32 + self._weights[f"{name}.w"].tobytes() + self._weights[f"{name}.shift"].tobytes()
        return int(self._weights[f"{name}.w"].size)

    def conv_norm(self, x: Any, name: str, filters: int, taps: int, stride: int) -> Any:
        return self._layer(
            "Convolution", (x,), {0: filters, 1: taps, 3: stride, 4: taps // 2, 5: 1, 6: self._stored(name)}
        )

    def relu(self, x: Any) -> Any:
        kind, _, parameters = self._layers[x]
        if kind != "Convolution":
            return self._layer("ReLU", (x,), {})
        parameters[_RELU] = 1  # as ncnn's optimiser does
        return x

    def add(self, a: Any, b: Any) -> Any:
        return self._layer("BinaryOp", (a, b), {0: 0})

    def max_pool(self, x: Any) -> Any:
        return self._layer("Pooling", (x,), {0: 0, 1: 3, 2: 2, 3: 1, 5: 1})

    def classify(self, x: Any) -> Any:
        return self._layer(
            "InnerProduct", (self._layer("Pooling", (x,), {0: 1, 4: 1}),), {0: CLASSES, 1: 1, 2: self._stored("head")}
        )

    def text(self) -> str:
        """Each value may have only one reader, so a Split layer gives the others theirs."""
        readers = collections.Counter(each for _, inputs, _ in self._layers for each in inputs)
        lines, unread, values = [], dict[int, list[str]](), len(self._layers)
        for i, (kind, inputs, parameters) in enumerate(self._layers):
            words = [kind, f"layer{i}", len(inputs), 1, *(unread[each].pop() for each in inputs), f"value{i}"]
            lines.append(" ".join([*map(str, words), *(f"{key}={value}" for key, value in parameters.items())]))
            unread[i] = [f"value{i}_{copy}" for copy in range(readers[i])] if readers[i] > 1 else [f"value{i}"]
            if readers[i] > 1:
                lines.append(f"Split split{i} 1 {readers[i]} value{i} {' '.join(unread[i])}")
                values += readers[i]
        return "\n".join(["7767517", f"{len(lines)} {values}", *lines, ""])


def network_run(case: Network, arrays: list[Any]) -> Run | None:
    import ncnn

    if case.training:
        return None
    logits, net = resnet(case.depth, layers := _Layers(folded(arrays[0])), 0), ncnn.Net()
    net.opt.num_threads = current().threads
    for option in ("vulkan_compute", "bf16_storage", "fp16_packed", "fp16_storage", "fp16_arithmetic"):
        setattr(net.opt, f"use_{option}", False)
    with tempfile.TemporaryDirectory() as folder:
        (graph := Path(folder, "net.param")).write_text(layers.text(), "ascii")
        (data := Path(folder, "net.bin")).write_bytes(layers.data)
        if net.load_param(str(graph)) or net.load_model(str(data)):
            raise RuntimeError("ncnn could not load the network")

    def logits_of(image: np.ndarray) -> np.ndarray:
        with net.create_extractor() as extractor:
            extractor.input("value0", ncnn.Mat(image))
            return np.array(extractor.extract(f"value{logits}")[1])

    return lambda: np.stack(list(map(logits_of, arrays[1])))
