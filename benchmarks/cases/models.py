"""Layers and networks with random weights as ONNX models, which numkern and the runtimes all load."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from numkern.benchmarks.cases.families import Case


class Maps(NamedTuple):
    name: str
    shape: tuple[int, ...]


class Builder:
    """Notes a graph and counts its operations. Only `serialised` needs the onnx package, or makes the weights."""

    def __init__(self) -> None:
        self.flops, self._nodes = 0, list[tuple[str, list[str], dict[str, Any]]]()
        self._weights: dict[str, tuple[tuple[int, ...], float]] = {}

    def node(self, kind: str, *inputs: Maps, shape: Sequence[int] = (), **attributes: Any) -> Maps:
        self._nodes.append((kind, [each.name for each in inputs], attributes))
        return Maps(f"value{len(self._nodes)}", tuple(shape or inputs[0].shape))

    def _weight(self, shape: tuple[int, ...], scale: float) -> Maps:
        self._weights[name := f"weight{len(self._weights)}"] = shape, scale
        return Maps(name, shape)

    def conv(self, x: Maps, filters: int, taps: int, stride: int = 1, dilation: int = 1, groups: int = 1) -> Maps:
        batch, channels, *sizes = x.shape
        one, y = (channels // groups, *[taps] * len(sizes)), (batch, filters, *(-(-n // stride) for n in sizes))
        self.flops += 2 * math.prod(y) * math.prod(one)
        weights = self._weight((filters, *one), math.prod(one) ** -0.5), self._weight((filters,), 0.1)
        steps = {"strides": [stride], "dilations": [dilation], "pads": [taps // 2 * dilation] * 2}
        return self.node("Conv", x, *weights, shape=y, group=groups, **{k: v * len(sizes) for k, v in steps.items()})

    def upsampled(self, x: Maps, filters: int, taps: int, stride: int) -> Maps:
        batch, channels, *sizes = x.shape
        w, rank = (channels, filters, *[taps] * len(sizes)), len(sizes)
        self.flops += 2 * math.prod(x.shape) * math.prod(w[1:])
        weights = self._weight(w, (channels * (taps / stride) ** rank) ** -0.5), self._weight((filters,), 0.1)
        y, pads = (batch, filters, *(n * stride for n in sizes)), [(taps - stride) // 2] * 2 * rank
        return self.node("ConvTranspose", x, *weights, shape=y, strides=[stride] * rank, pads=pads)

    def serialised(self, x: Maps, y: Maps) -> bytes:
        from onnx import TensorProto, helper, numpy_helper

        rng = np.random.default_rng(0)
        graph = helper.make_graph(
            [
                helper.make_node(kind, reads, [f"value{i}"], **own)
                for i, (kind, reads, own) in enumerate(self._nodes, 1)
            ],
            "benchmark",
            [helper.make_tensor_value_info(x.name, TensorProto.FLOAT, x.shape)],
            [helper.make_tensor_value_info(y.name, TensorProto.FLOAT, y.shape)],
            [
                numpy_helper.from_array(rng.standard_normal(shape, np.float32) * scale, name)
                for name, (shape, scale) in self._weights.items()
            ],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        return bytes(model.SerializeToString())


def unet(net: Builder, x: Maps) -> Maps:
    """Of any rank, with 32 to 256 channels."""

    def block(x: Maps, filters: int) -> Maps:
        return net.node("Relu", net.conv(net.node("Relu", net.conv(x, filters, 3)), filters, 3))

    skipped, twos = [block(x, 32)], [2] * (len(x.shape) - 2)
    for filters in (64, 128, 256):
        halved = (*(x := skipped[-1]).shape[:2], *(n // 2 for n in x.shape[2:]))
        skipped.append(block(net.node("MaxPool", x, shape=halved, kernel_shape=twos, strides=twos), filters))
    x = skipped.pop()
    for other in reversed(skipped):
        batch, filters, *sizes = other.shape
        both = other, net.upsampled(x, filters, 2, 2)
        x = block(net.node("Concat", *both, shape=(batch, 2 * filters, *sizes), axis=1), filters)
    return net.conv(x, 2, 1)


def hifi_gan(net: Builder, x: Maps) -> Maps:
    """The V1 generator of Kong, Kim and Bae (2020)."""
    leaky = functools.partial(net.node, "LeakyRelu", alpha=0.1)

    def block(x: Maps, taps: int) -> Maps:
        for dilation in (1, 3, 5):
            inner = net.conv(leaky(x), x.shape[1], taps, dilation=dilation)
            x = net.node("Add", net.conv(leaky(inner), x.shape[1], taps), x)
        return x

    x = net.conv(x, 512, 7)
    for stride in (8, 8, 2, 2):
        x = net.upsampled(leaky(x), x.shape[1] // 2, 2 * stride, stride)
        x = net.node("Mean", *(block(x, taps) for taps in (3, 7, 11)))
    return net.conv(leaky(x), 1, 7)


def mobilenet(net: Builder, x: Maps) -> Maps:
    """The blocks of MobileNetV2, with hardswish, and with 5x5 filters in the later ones as V3 has them."""
    x = net.node("HardSwish", net.conv(x, 16, 3, 2))
    stages = (24, 2, 2, 3), (32, 3, 2, 3), (64, 4, 2, 3), (96, 3, 1, 5), (160, 3, 2, 5), (320, 1, 1, 3)
    for filters, count, first, taps in stages:
        for stride in (first, *[1] * (count - 1)):
            y = net.node("HardSwish", net.conv(x, wide := 6 * x.shape[1], 1))
            y = net.conv(net.node("HardSwish", net.conv(y, wide, taps, stride, groups=wide)), filters, 1)
            x = net.node("Add", x, y) if x.shape == y.shape else y
    x = net.node("HardSwish", net.conv(x, 1280, 1))
    return net.conv(net.node("GlobalAveragePool", x, shape=(*x.shape[:2], 1, 1)), 1000, 1)


def small_classifier(net: Builder, x: Maps) -> Maps:
    for filters, stride in ((16, 1), (32, 2), (32, 1), (64, 2)):
        x = net.node("Relu", net.conv(x, filters, 3, stride))
    return net.conv(net.node("GlobalAveragePool", x, shape=(*x.shape[:2], 1, 1)), 10, 1)


@dataclass(frozen=True)
class Exported(Case):
    """`op` is "conv" for one layer, or else a network's name."""

    plain_name: str = ""

    @property
    def title(self) -> str:
        return self.plain_name or self.name

    def arrays(self) -> list[Any]:
        net, x = Builder(), Maps("x", self.shapes[0])
        return [
            np.frombuffer(net.serialised(x, _GRAPHS[self.op](net, x, **self.settings)), np.uint8),
            *super().arrays(),
        ]

    def ours(self, arrays: list[Any]) -> functools.partial[Any]:
        from numkern.onnx import load

        return functools.partial(load(arrays[0].tobytes()), arrays[1])


_GRAPHS: dict[str, Callable[..., Maps]] = {
    f.__name__: f for f in (Builder.conv, unet, hifi_gan, mobilenet, small_classifier)
}


def _case(group: str, label: str, op: str, shape: tuple[int, ...], title: str, **settings: int) -> Case:
    _GRAPHS[op](net := Builder(), Maps("x", shape), **settings)
    return Exported(group, f"{label}-{'x'.join(map(str, shape))}", op, (shape,), settings, net.flops, plain_name=title)


def _layer(group: str, shape: tuple[int, ...], taps: int, **settings: int) -> Case:
    label = f"k{taps}" + "".join(f"{name[0]}{value}" for name, value in settings.items())
    return _case(f"frozen-{group}", label, "conv", shape, "", **{"filters": shape[1], "taps": taps} | settings)


CASES = [
    *(
        _layer("1d", (1, channels, length), taps, dilation=dilation)
        for channels, length in ((64, 16000), (256, 2000))
        for taps, dilation in ((3, 1), (5, 2), (7, 3), (11, 1), (11, 5))
    ),
    *(_layer("5x5", shape, 5) for shape in ((1, 32, 128, 128), (8, 64, 28, 28), (1, 128, 56, 56))),
    *(_layer("dilated", (1, c, side, side), 3, dilation=d) for c, side, d in ((64, 96, 2), (128, 64, 4), (256, 33, 2))),
    *(_layer("3x3x3", shape, 3) for shape in ((1, 32, 32, 48, 48), (1, 64, 16, 32, 32))),
    *(_layer("narrow", shape, 3) for shape in ((1, 16, 224, 224), (8, 24, 56, 56), (1, 32, 112, 112))),
    *(
        _layer("strided", (8, c, side, side), 3, stride=2, filters=2 * c)
        for c, side in ((64, 56), (128, 28), (256, 14))
    ),
    *(_layer("strided", (8, 3, 224, 224), taps, stride=2, filters=f) for taps, f in ((7, 64), (3, 32))),
    *(
        _layer("grouped", (batch, c, side, side), taps, groups=c // members)
        for batch, c, side, taps, members in (
            (1, 240, 28, 5, 1),
            (8, 96, 56, 7, 1),
            (1, 384, 14, 7, 1),
            (1, 128, 56, 31, 1),
            (8, 128, 56, 3, 4),
            (8, 256, 28, 3, 8),
        )
    ),
    _case("network", "unet", "unet", (1, 1, 256, 256), "U-Net, 256x256"),
    _case("network", "unet", "unet", (1, 1, 32, 64, 64), "3-D U-Net, 32x64x64"),
    _case("network", "hifi-gan", "hifi_gan", (1, 80, 64), "HiFi-GAN V1, 64 frames"),
    *(
        _case("network", "mobilenet", "mobilenet", (batch, 3, 224, 224), f"MobileNet-like, batch {batch}")
        for batch in (1, 8)
    ),
    _case("network", "small", "small_classifier", (1, 3, 32, 32), "Four small layers, 32x32"),
]
