"""ONNX networks with random weights and open axes, whose size arithmetic is spelt as PyTorch's exporter spells it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# A string names a value of the graph. Numbers and lists of integers become Constant nodes.
Operand = str | int | float | list[int]
Axes = Sequence[int | str]

DECODER_LAYERS = 4
DECODER_HEADS = 8
DECODER_HEAD_WIDTH = 64
DECODER_VOCABULARY = 1000
DECODER_POSITIONS = 1024
STRIP_HEIGHT = 48
REGION_MAPS = (1, 256, 50, 68)

_FLOAT, _INT64 = 1, 7  # These are from onnx.TensorProto.
_DETECTOR_CLASSES = 80
_DETECTOR_BINS = 16
_CHARACTERS = 400


class Features(NamedTuple):
    """A value with its count of channels, which is the only size that the next layer's weights depend on."""

    name: str
    width: int


class OpenBuilder:
    """Notes a graph whose sizes are not known. Only `serialised` needs the onnx package."""

    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)
        self._nodes: list[tuple[str, list[str], list[str], dict[str, Any]]] = []
        self._weights: dict[str, NDArray[Any]] = {}
        self._inputs: list[tuple[str, type, Axes]] = []

    def input(self, name: str, axes: Axes, dtype: type = np.float32) -> str:
        self._inputs.append((name, dtype, axes))
        return name

    def nodes(self, kind: str, count: int, *inputs: Operand, **attributes: Any) -> list[str]:
        """Adds a node with `count` outputs, and returns their names."""
        reads = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        writes = [f"{kind}_{len(self._nodes)}_{i}" for i in range(count)]
        self._nodes.append((kind, reads, writes, attributes))
        return writes

    def node(self, kind: str, *inputs: Operand, **attributes: Any) -> str:
        return self.nodes(kind, 1, *inputs, **attributes)[0]

    def _constant(self, value: Operand) -> str:
        dtype = np.float32 if isinstance(value, float) else np.int64
        return self.node("Constant", value=np.array(value, dtype))

    def stored(self, array: NDArray[Any]) -> str:
        name = f"weight{len(self._weights)}"
        self._weights[name] = array
        return name

    def weight(self, shape: tuple[int, ...], scale: float, mean: float = 0.0) -> str:
        return self.stored(self._rng.standard_normal(shape, np.float32) * scale + mean)

    def size(self, x: str, axis: int) -> str:
        return self.node("Gather", self.node("Shape", x), axis, axis=0)

    def sizes(self, *sizes: int | str) -> str:
        """Returns a shape put together from fixed sizes and from those that the graph computes."""
        parts: list[Operand] = [self.node("Unsqueeze", n, [0]) if isinstance(n, str) else [n] for n in sizes]
        return self.node("Concat", *parts, axis=0)

    def reshape(self, x: str, *sizes: int | str) -> str:
        return self.node("Reshape", x, self.sizes(*sizes))

    def conv(
        self,
        x: Features,
        filters: int,
        taps: int,
        strides: tuple[int, int] = (1, 1),
        groups: int = 1,
        gain: float = 1.0,
    ) -> Features:
        one = (x.width // groups, taps, taps)
        w = self.weight((filters, *one), gain / math.sqrt(math.prod(one)))
        b = self.weight((filters,), 0.1)
        window = {"kernel_shape": [taps, taps], "pads": [taps // 2] * 4, "strides": strides, "dilations": [1, 1]}
        return Features(self.node("Conv", x.name, w, b, group=groups, **window), filters)

    def linear(self, x: str, inputs: int, outputs: int) -> str:
        product = self.node("MatMul", x, self.weight((inputs, outputs), inputs**-0.5))
        return self.node("Add", self.weight((outputs,), 0.1), product)

    def layer_norm(self, x: str, width: int) -> str:
        scale = self.weight((width,), 0.1, mean=1.0)
        return self.node("LayerNormalization", x, scale, self.weight((width,), 0.1), axis=-1, epsilon=1e-5)

    def silu(self, x: str) -> str:
        return self.node("Mul", x, self.node("Sigmoid", x))

    def gelu(self, x: str) -> str:
        erf = self.node("Erf", self.node("Div", x, math.sqrt(2)))
        return self.node("Mul", self.node("Mul", x, self.node("Add", erf, 1.0)), 0.5)

    def joined(self, *parts: Features) -> Features:
        name = self.node("Concat", *(each.name for each in parts), axis=1)
        return Features(name, sum(each.width for each in parts))

    def serialised(self, outputs: Mapping[str, tuple[str, Axes]], kind: int = _FLOAT) -> bytes:
        """Returns the model. `outputs` gives the value and the axes that belong to each output's name."""
        from onnx import helper, numpy_helper

        public = {value: name for name, (value, _) in outputs.items()}
        nodes = []
        for op, reads, writes, attributes in self._nodes:
            if op == "Constant":
                attributes = {"value": numpy_helper.from_array(attributes["value"])}
            reads = [public.get(name, name) for name in reads]
            writes = [public.get(name, name) for name in writes]
            nodes.append(helper.make_node(op, reads, writes, **attributes))
        graph = helper.make_graph(
            nodes,
            "benchmark",
            [
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), axes)
                for name, dtype, axes in self._inputs
            ],
            [helper.make_tensor_value_info(name, kind, axes) for name, (_, axes) in outputs.items()],
            [numpy_helper.from_array(array, name) for name, array in self._weights.items()],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        return bytes(model.SerializeToString())


def _heads(net: OpenBuilder, x: str, heads: int, head_width: int) -> list[str]:
    """Returns the queries, keys and values of `x`, each as [batch, heads, tokens, head_width]."""
    width = heads * head_width
    batch = net.size(x, 0)
    tokens = net.size(x, 1)
    parts = net.nodes("Split", 3, net.linear(x, width, 3 * width), [width] * 3, axis=2)
    parts = [net.reshape(each, batch, tokens, heads, head_width) for each in parts]
    return [net.node("Transpose", each, perm=[0, 2, 1, 3]) for each in parts]


def _attended(net: OpenBuilder, q: str, k: str, v: str, heads: int, head_width: int, mask: str | None = None) -> str:
    """Returns the attention's projected output, as [batch, tokens, width]."""
    width = heads * head_width
    scores = net.node("MatMul", q, net.node("Transpose", k, perm=[0, 1, 3, 2]))
    scores = net.node("Mul", scores, head_width**-0.5)
    if mask is not None:
        scores = net.node("Add", scores, mask)
    y = net.node("MatMul", net.node("Softmax", scores, axis=-1), v)
    y = net.node("Transpose", y, perm=[0, 2, 1, 3])
    y = net.reshape(y, net.size(q, 0), net.size(q, 2), width)
    return net.linear(y, width, width)


def decoder() -> bytes:
    """Returns a pre-norm transformer that takes `ids` and its caches, and gives logits and the grown caches."""
    net = OpenBuilder()
    heads = DECODER_HEADS
    head_width = DECODER_HEAD_WIDTH
    width = heads * head_width
    ids = net.input("ids", [1, "tokens"], np.int64)
    for layer in range(DECODER_LAYERS):
        net.input(f"past_k{layer}", [1, heads, "past", head_width])
        net.input(f"past_v{layer}", [1, heads, "past", head_width])

    past = net.size("past_k0", 2)
    total = net.node("Add", past, net.size(ids, 1))
    positions = net.node("Range", past, total, 1)
    is_ahead = net.node("Greater", net.node("Range", 0, total, 1), net.node("Unsqueeze", positions, [1]))
    mask = net.node("Where", is_ahead, float(np.finfo(np.float32).min), 0.0)
    mask = net.node("Unsqueeze", net.node("Unsqueeze", mask, [0]), [1])

    words = net.node("Gather", net.weight((DECODER_VOCABULARY, width), 1.0), ids)
    places = net.node("Gather", net.weight((DECODER_POSITIONS, width), 0.3), net.node("Unsqueeze", positions, [0]))
    x = net.node("Add", words, places)
    caches: dict[str, tuple[str, Axes]] = {}
    for layer in range(DECODER_LAYERS):
        q, k, v = _heads(net, net.layer_norm(x, width), heads, head_width)
        k = net.node("Concat", f"past_k{layer}", k, axis=2)
        v = net.node("Concat", f"past_v{layer}", v, axis=2)
        caches[f"present_k{layer}"] = k, [1, heads, "total", head_width]
        caches[f"present_v{layer}"] = v, [1, heads, "total", head_width]
        x = net.node("Add", x, _attended(net, q, k, v, heads, head_width, mask))
        hidden = net.gelu(net.linear(net.layer_norm(x, width), width, 4 * width))
        x = net.node("Add", x, net.linear(hidden, 4 * width, width))
    logits = net.node("MatMul", net.layer_norm(x, width), net.weight((width, DECODER_VOCABULARY), width**-0.5))
    return net.serialised({"logits": (logits, [1, "tokens", DECODER_VOCABULARY]), **caches})


def _conv_silu(net: OpenBuilder, x: Features, filters: int, taps: int, stride: int = 1) -> Features:
    # The gain makes up for what SiLU takes away, so that the last layers still depend on the image.
    y = net.conv(x, filters, taps, (stride, stride), gain=1.45)
    return Features(net.silu(y.name), filters)


def _c2f(net: OpenBuilder, x: Features, filters: int, depth: int, has_shortcut: bool) -> Features:
    half = filters // 2
    halves = net.nodes("Split", 2, _conv_silu(net, x, filters, 1).name, [half, half], axis=1)
    parts = [Features(name, half) for name in halves]
    for _ in range(depth):
        y = _conv_silu(net, _conv_silu(net, parts[-1], half, 3), half, 3)
        if has_shortcut:
            y = Features(net.node("Add", parts[-1].name, y.name), half)
        parts.append(y)
    return _conv_silu(net, net.joined(*parts), filters, 1)


def _sppf(net: OpenBuilder, x: Features) -> Features:
    parts = [_conv_silu(net, x, x.width // 2, 1)]
    for _ in range(3):
        pooled = net.node("MaxPool", parts[-1].name, kernel_shape=[5, 5], pads=[2] * 4, strides=[1, 1])
        parts.append(Features(pooled, x.width // 2))
    return _conv_silu(net, net.joined(*parts), x.width, 1)


def _doubled(net: OpenBuilder, x: Features) -> Features:
    scales = net.node("Constant", value=np.array([1, 1, 2, 2], np.float32))
    settings = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
    return Features(net.node("Resize", x.name, "", scales, **settings), x.width)


def _anchors(net: OpenBuilder, x: str, stride: float) -> tuple[str, str]:
    """Returns the centres of the cells of `x` as [cells, 2], and their stride as [cells, 1]."""
    height = net.size(x, 2)
    width = net.size(x, 3)
    rows, columns = (
        net.node("Add", net.node("Range", 0.0, net.node("Cast", n, to=_FLOAT), 1.0), 0.5) for n in (height, width)
    )
    grid = net.sizes(height, width)
    ys = net.node("Expand", net.reshape(rows, height, 1), grid)
    xs = net.node("Expand", net.reshape(columns, 1, width), grid)
    points = net.node("Concat", net.node("Unsqueeze", xs, [-1]), net.node("Unsqueeze", ys, [-1]), axis=-1)
    strides = net.node("Expand", stride, net.sizes(net.node("Mul", height, width), 1))
    return net.node("Reshape", points, [-1, 2]), strides


def _detections(net: OpenBuilder, levels: Sequence[Features]) -> str:
    """Returns a box and the classes' scores for each cell of each level, as [1, 4 + classes, cells]."""
    widths = [4 * _DETECTOR_BINS, _DETECTOR_CLASSES]
    flat = []
    points = []
    strides = []
    for x, stride in zip(levels, (8.0, 16.0, 32.0), strict=True):
        branches = [net.conv(_conv_silu(net, _conv_silu(net, x, n, 3), n, 3), n, 1) for n in widths]
        y = net.joined(*branches)
        flat.append(net.reshape(y.name, net.size(y.name, 0), y.width, -1))
        own_points, own_strides = _anchors(net, y.name, stride)
        points.append(own_points)
        strides.append(own_strides)
    centres = net.node("Transpose", net.node("Concat", *points, axis=0), perm=[1, 0])
    centres = net.node("Unsqueeze", centres, [0])
    scale = net.node("Transpose", net.node("Concat", *strides, axis=0), perm=[1, 0])
    bins, classes = net.nodes("Split", 2, net.node("Concat", *flat, axis=2), widths, axis=1)

    # Each side's distance is the mean of a distribution over the bins.
    batch = net.size(bins, 0)
    cells = net.size(bins, 2)
    bins = net.node("Transpose", net.reshape(bins, batch, 4, _DETECTOR_BINS, cells), perm=[0, 2, 1, 3])
    ramp = net.stored(np.arange(_DETECTOR_BINS, dtype=np.float32).reshape(1, -1, 1, 1))
    means = net.node("Conv", net.node("Softmax", bins, axis=1), ramp, kernel_shape=[1, 1])
    distances = net.reshape(means, batch, 4, cells)

    low = net.node("Sub", centres, net.node("Slice", distances, [0], [2], [1]))
    high = net.node("Add", centres, net.node("Slice", distances, [2], [4], [1]))
    middle = net.node("Div", net.node("Add", low, high), 2.0)
    boxes = net.node("Mul", net.node("Concat", middle, net.node("Sub", high, low), axis=1), scale)
    return net.node("Concat", boxes, net.node("Sigmoid", classes), axis=1)


def detector() -> bytes:
    """Returns a network with the layers of YOLOv8n. The sides of its `images` are multiples of 32."""
    net = OpenBuilder()
    x = Features(net.input("images", [1, 3, "height", "width"]), 3)
    x = _conv_silu(net, x, 16, 3, 2)
    stages = []
    for filters, depth in ((32, 1), (64, 2), (128, 2), (256, 1)):
        x = _c2f(net, _conv_silu(net, x, filters, 3, 2), filters, depth, has_shortcut=True)
        stages.append(x)
    top = _sppf(net, x)
    between = _c2f(net, net.joined(_doubled(net, top), stages[2]), 128, 1, has_shortcut=False)
    fine = _c2f(net, net.joined(_doubled(net, between), stages[1]), 64, 1, has_shortcut=False)
    medium = _c2f(net, net.joined(_conv_silu(net, fine, 64, 3, 2), between), 128, 1, has_shortcut=False)
    coarse = _c2f(net, net.joined(_conv_silu(net, medium, 128, 3, 2), top), 256, 1, has_shortcut=False)
    y = _detections(net, (fine, medium, coarse))
    return net.serialised({"detections": (y, [1, 4 + _DETECTOR_CLASSES, "cells"])})


def _conv_hardswish(
    net: OpenBuilder, x: Features, filters: int, taps: int, strides: tuple[int, int] = (1, 1), groups: int = 1
) -> Features:
    y = net.conv(x, filters, taps, strides, groups, gain=1.55)
    return Features(net.node("HardSwish", y.name), filters)


def _excited(net: OpenBuilder, x: Features) -> Features:
    means = Features(net.node("GlobalAveragePool", x.name), x.width)
    squeezed = Features(net.node("Relu", net.conv(means, x.width // 4, 1).name), x.width // 4)
    gates = net.node("HardSigmoid", net.conv(squeezed, x.width, 1).name, alpha=1 / 6)
    return Features(net.node("Mul", x.name, gates), x.width)


def recogniser() -> bytes:
    """Returns a text recogniser like PP-OCR's, which gives the characters' probabilities for every eighth column."""
    net = OpenBuilder()
    x = Features(net.input("strip", [1, 3, STRIP_HEIGHT, "width"]), 3)
    x = _conv_hardswish(net, x, 16, 3, (2, 2))
    blocks = [(32, 3, (1, 1)), (64, 3, (1, 1)), (64, 3, (1, 1)), (128, 3, (2, 1)), (128, 3, (1, 1)), (256, 3, (2, 2))]
    blocks += [(256, 5, (1, 1))] * 4
    for filters, taps, strides in blocks:
        x = _conv_hardswish(net, x, x.width, taps, strides, groups=x.width)
        x = _conv_hardswish(net, x, filters, 1)
    for strides in ((2, 1), (1, 1)):
        x = _conv_hardswish(net, x, x.width, 5, strides, groups=x.width)
        x = _conv_hardswish(net, _excited(net, x), 512, 1)
    x = Features(net.node("AveragePool", x.name, kernel_shape=[3, 2], strides=[3, 2]), x.width)

    heads = 8
    width = 120
    maps = _conv_silu(net, x, width, 1).name
    y = net.node("Transpose", net.reshape(maps, net.size(maps, 0), width, -1), perm=[0, 2, 1])
    for _ in range(2):
        q, k, v = _heads(net, net.layer_norm(y, width), heads, width // heads)
        y = net.node("Add", y, _attended(net, q, k, v, heads, width // heads))
        hidden = net.silu(net.linear(net.layer_norm(y, width), width, 2 * width))
        y = net.node("Add", y, net.linear(hidden, 2 * width, width))
    y = net.node("Softmax", net.linear(net.layer_norm(y, width), width, _CHARACTERS), axis=2)
    return net.serialised({"characters": (y, [1, "steps", _CHARACTERS])})


def _bidirectional_lstm(net: OpenBuilder, x: str, inputs: int, hidden: int) -> str:
    """Takes [steps, batch, inputs], and returns [steps, batch, 2 * hidden]."""
    w = net.weight((2, 4 * hidden, inputs), inputs**-0.5)
    r = net.weight((2, 4 * hidden, hidden), hidden**-0.5)
    b = net.weight((2, 8 * hidden), 0.1)
    zeros = net.node("Expand", 0.0, net.sizes(2, net.size(x, 1), hidden))
    y, _, _ = net.nodes("LSTM", 3, x, w, r, b, "", zeros, zeros, direction="bidirectional", hidden_size=hidden)
    return net.node("Reshape", net.node("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, -1])


def crnn() -> bytes:
    """Returns a text recogniser of convolutions and two bidirectional LSTM layers, for every fourth column."""
    net = OpenBuilder()
    x = Features(net.input("strip", [1, 3, STRIP_HEIGHT, "width"]), 3)
    for filters, pool in ((32, [2, 2]), (64, [2, 2]), (128, []), (128, [2, 1]), (256, []), (256, [2, 1])):
        y = net.node("Relu", net.conv(x, filters, 3, gain=math.sqrt(2)).name)
        if pool:
            y = net.node("MaxPool", y, kernel_shape=pool, strides=pool)
        x = Features(y, filters)
    y = net.node("AveragePool", x.name, kernel_shape=[3, 1], strides=[3, 1])
    y = net.node("Transpose", net.node("Squeeze", y, [2]), perm=[2, 0, 1])
    hidden = 128
    y = _bidirectional_lstm(net, y, x.width, hidden)
    y = _bidirectional_lstm(net, y, 2 * hidden, hidden)
    y = net.node("Transpose", net.linear(y, 2 * hidden, _CHARACTERS), perm=[1, 0, 2])
    y = net.node("Softmax", y, axis=2)
    return net.serialised({"characters": (y, [1, "steps", _CHARACTERS])})


def suppression() -> bytes:
    """Returns one NonMaxSuppression, which keeps up to 300 boxes."""
    net = OpenBuilder()
    boxes, scores = net.input("boxes", [1, "count", 4]), net.input("scores", [1, 1, "count"])
    return net.serialised({"kept": (net.node("NonMaxSuppression", boxes, scores, 300, 0.5, 0.05), ["kept", 3])}, _INT64)


def alignment() -> bytes:
    """Returns one RoiAlign, as Faster R-CNN has it."""
    net = OpenBuilder()
    inputs = (
        net.input("maps", REGION_MAPS),
        net.input("regions", ["count", 4]),
        net.input("images", ["count"], np.int64),
    )
    y = net.node("RoiAlign", *inputs, output_height=7, output_width=7, sampling_ratio=2, spatial_scale=1 / 16)
    return net.serialised({"pooled": (y, ["count", REGION_MAPS[1], 7, 7])})
