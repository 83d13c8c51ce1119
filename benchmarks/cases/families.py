"""What a benchmark case is, and the families that the tables of cases are made of."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from numkern.benchmarks.cases.resnet import CLASSES, Survey, random_weights

RECURRENT = ("lstm", "gru", "mdlstm")
LINALG = ("cholesky", "inv", "solve", "qr", "svd", "eigh")


@dataclass(frozen=True)
class Case:
    """A call of one op on random arrays."""

    group: str
    label: str
    op: str
    shapes: tuple[tuple[int, ...], ...]
    settings: dict[str, Any] = field(default_factory=dict)
    flops: float | None = None  # None where memory, not arithmetic, sets the pace
    demo: bool = False
    include: tuple[str, ...] = ()  # opt-in kernels
    dtype: str = "float32"
    training: bool = False  # with the gradients of all its arrays, for the dy that comes last

    @property
    def name(self) -> str:
        return f"{self.group}/{self.label}"

    @property
    def title(self) -> str:
        return self.name

    def arrays(self) -> list[Any]:
        rng = np.random.default_rng(0)
        arrays: list[Any] = [
            rng.standard_normal(shape, np.float32).astype(self.dtype, copy=False) for shape in self.shapes
        ]
        if self.op == "batch_norm":
            arrays[-1] = 1 + abs(arrays[-1])
        elif self.op == "batch_norm_grad":
            axes = (0, 2, 3) if self.settings["layout"] == "NCHW" else (0, 1, 2)
            arrays[-2:] = (
                arrays[1].mean(axes, np.float64).astype(np.float32),
                arrays[1].var(axes, np.float64).astype(np.float32),
            )
        elif self.op in RECURRENT:  # as large as PyTorch's initial weights
            for weights in arrays[1 : len(arrays) - self.training]:
                weights /= math.sqrt(3 * self.shapes[2][-1])
        elif self.op in ("cholesky", "eigh"):
            arrays[0] = arrays[0] @ arrays[0].mT + np.eye(self.shapes[0][-1], dtype=self.dtype)
        elif self.op == "block_gemv":
            arrays[3:] = (rng.integers(0, self.shapes[1][side], self.shapes[3 + side]) for side in range(2))
        elif self.op == "cross_entropy":
            arrays[1] = rng.integers(0, self.shapes[0][-1], self.shapes[1])
        return [arrays] if self.op == "concat" else arrays


@dataclass(frozen=True)
class Network:
    """A ResNet with random weights: frozen for inference, or its loss and all gradients with training batch norm."""

    depth: int
    batch: int
    training: bool = False
    side: int = 224
    demo, include, dtype = False, (), "float32"

    @property
    def group(self) -> str:
        return "training" if self.training else "inference"

    @property
    def label(self) -> str:
        return f"resnet{self.depth}-n{self.batch}"

    @property
    def name(self) -> str:
        return f"network/{self.group}-{self.label}"

    @property
    def title(self) -> str:
        return f"ResNet-{self.depth}{' training' * self.training}, batch {self.batch}"

    @property
    def flops(self) -> float:
        layers = Survey(self.depth, self.side).flops
        forward = sum(layers.values())
        return self.batch * (3 * forward - layers["stem"] if self.training else forward)  # the images need no gradient

    def arrays(self) -> list[Any]:
        rng = np.random.default_rng(1)
        images = rng.standard_normal((self.batch, 3, self.side, self.side), np.float32)
        weights = random_weights(self.depth, with_statistics=not self.training)
        return [weights, images, rng.integers(0, CLASSES, self.batch)]


def _text(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def _image(layout: str, batch: int, channels: int, side: int) -> tuple[int, ...]:
    return (batch, channels, side, side) if layout == "NCHW" else (batch, side, side, channels)


def convs(group: str, *layers: tuple[int, ...]) -> list[Case]:
    """Each layer is (batch, channels, filters, side, taps, stride), in both layouts."""
    return [
        Case(
            group,
            f"{layout.lower()}-n{batch}-c{channels}-f{filters}-{side}px-k{taps}s{stride}",
            "conv",
            (_image(layout, batch, channels, side), (filters, channels, taps, taps)),
            {"stride": stride, "padding": taps // 2, "layout": layout},
            flops=2 * batch * channels * filters * taps**2 * math.ceil(side / stride) ** 2,
            demo=(batch, side, taps) in ((8, 28, 3), (1, 56, 3), (1, 224, 7)) and channels != 32,
        )
        for batch, channels, filters, side, taps, stride in layers
        for layout in ("NCHW", "NHWC")
    ]


def on_images(op: str, label: str, size: tuple[int, int, int], *rest: tuple[int, ...], **settings: Any) -> list[Case]:
    return [
        Case(
            op,
            f"{layout.lower()}-{label}{_text(size)}px",
            op,
            (_image(layout, *size), *rest),
            settings | {"layout": layout},
        )
        for layout in ("NCHW", "NHWC")
    ]


def gradient(
    op: str, batch: int, channels: int, filters: int, side: int, taps: int, stride: int, groups: int = 1
) -> Case:
    x = (batch, channels, side, side)
    w = (filters, channels // groups, taps, taps)
    dy = (batch, filters, side // stride, side // stride)
    settings: dict[str, Any] = {"stride": stride, "padding": (taps - 1) // 2, "groups": groups}
    forms: dict[str, tuple[tuple[tuple[int, ...], ...], dict[str, Any]]] = {
        "conv": ((x, w), {}),
        "conv_backward": ((dy, x, w), {}),
        "conv_grad_input": ((dy, w), {"x_shape": x}),
        "conv_grad_weight": ((dy, x), {"w_shape": w}),
        "conv_transpose": ((dy, w), {"output_padding": stride - 2 + taps % 2 if stride > 1 else 0}),
    }
    shapes, more = forms[op]
    kind = "depthwise" if groups > 1 else f"{taps}x{taps}" if stride == 1 else "strided"
    group = kind if op == "conv" else f"{op}-{kind}" if op == "conv_backward" else op
    label = f"n{batch}-c{channels}-f{filters}-{side}px-k{taps}s{stride}"
    return Case(
        group, label, op, shapes, settings | more, flops=2 * math.prod(dy) * math.prod(w[1:]) * (len(shapes) - 1)
    )


def volume(batch: int, channels: int, filters: int, *size: int) -> Case:
    x, w = (batch, channels, *size), (filters, channels, 3, 3, 3)
    return Case(
        "conv3x3x3",
        f"n{batch}-c{channels}-f{filters}-{_text(size)}px",
        "conv",
        (x, w),
        {"padding": 1},
        54 * filters * math.prod(x),
    )


def filtering(side: int, taps: int, *include: str) -> Case:
    shapes, settings = ((side, side), (taps, taps)), {"padding": "same", "layout": "HW"}
    return Case(
        "image-fft" if include else "image",
        f"{side}px-k{taps}",
        "conv",
        shapes,
        settings,
        2 * (side * taps) ** 2,
        include=include,
    )


def product(op: str, a: tuple[int, ...], b: tuple[int, ...], demo: bool = False) -> Case:
    columns = b[0] if op == "linear" else b[-1]
    return Case(op, f"{_text(a)}-{_text(b)}", op, (a, b), flops=2 * math.prod(a) * columns, demo=demo)


def matrices(side: int, count: int | None) -> list[Case]:
    """A stack of square ones in float64, or a single one. `solve` has one right-hand side for each."""
    shape = (side, side) if count is None else (count, side, side)
    return [
        Case(f"linalg-{side}x{side}", op, op, (shape, *[(*shape[:-1], 1)] * (op == "solve")), dtype="float64")
        for op in LINALG
    ]


def sparse(batch: int, blocks: int, used: int, in_size: int, out_size: int) -> Case:
    """Each sample has `used` of the blocks on each side."""
    w, indices = (blocks, blocks, in_size, out_size), (batch, used)
    shapes, label = ((*indices, out_size), w, (*indices, in_size), indices, indices), f"n{batch}-{used}of{_text(w)}"
    return Case("block_gemv", label, "block_gemv", shapes, flops=2 * batch * used**2 * in_size * out_size)


def sequence(op: str, steps: int, batch: int, features: int, units: int, training: bool = False) -> Case:
    """In both directions."""
    rows = (2, units * (4 if op == "lstm" else 3))
    shapes = ((steps, batch, features), (*rows, features), (*rows, units), *[rows] * (1 if op == "lstm" else 2))
    flops = 2 * steps * batch * math.prod(rows) * (features + units)
    group, label = f"{op}-{'training' if training else f'n{batch}'}", f"t{steps}-n{batch}-d{features}-u{units}"
    dy = [(steps, batch, 2 * units)] * training
    return Case(group, label, op, (*shapes, *dy), flops=flops * (1 + 2 * training), training=training)


def grid(height: int, width: int, batch: int, features: int, units: int, training: bool = False) -> Case:
    """In four directions."""
    cells, rows = (height, width, batch), (4, 5 * units)
    shapes = (
        (*cells, features),
        (*rows, features),
        (*rows, units),
        (*rows, units),
        rows,
        *[(4, *cells, units)] * training,
    )
    flops = 2 * math.prod(cells) * math.prod(rows) * (features + 2 * units) * (1 + 2 * training)
    label = f"{height}x{width}px-n{batch}-d{features}-u{units}"
    return Case("mdlstm-training" if training else "mdlstm", label, "mdlstm", shapes, flops=flops, training=training)
