"""The table of benchmark cases."""

import fnmatch
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Case:
    """A call of one op on random float32 arrays."""

    group: str
    label: str
    op: str
    shapes: tuple[tuple[int, ...], ...]
    settings: dict[str, Any] = field(default_factory=dict)
    flops: float | None = None  # None where memory, not arithmetic, sets the pace
    demo: bool = False

    @property
    def name(self) -> str:
        return f"{self.group}/{self.label}"

    def arrays(self) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        arrays = [rng.standard_normal(shape, np.float32) for shape in self.shapes]
        if self.op == "batch_norm":
            arrays[-1] = 1 + abs(arrays[-1])
        return arrays


def _text(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def _image(layout: str, batch: int, channels: int, side: int) -> tuple[int, ...]:
    return (batch, channels, side, side) if layout == "NCHW" else (batch, side, side, channels)


def _convs(group: str, *layers: tuple[int, ...]) -> list[Case]:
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


def _on_images(op: str, label: str, size: tuple[int, int, int], *rest: tuple[int, ...], **settings: Any) -> list[Case]:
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


def _product(op: str, a: tuple[int, ...], b: tuple[int, ...], demo: bool = False) -> Case:
    columns = b[0] if op == "linear" else b[-1]
    return Case(op, f"{_text(a)}-{_text(b)}", op, (a, b), flops=2 * math.prod(a) * columns, demo=demo)


_MAPS = (8, 64, 56, 56)

CASES = [
    *_convs(
        "conv3x3",
        (1, 32, 32, 224, 3, 1),
        (1, 64, 64, 14, 3, 1),
        (1, 64, 64, 56, 3, 1),
        (1, 256, 256, 14, 3, 1),
        (2, 128, 256, 17, 3, 1),
        (3, 100, 200, 45, 3, 1),
        (4, 48, 80, 37, 3, 1),
        (8, 32, 32, 112, 3, 1),
        (8, 64, 64, 56, 3, 1),
        (8, 128, 128, 28, 3, 1),
        (8, 256, 256, 14, 3, 1),
        (32, 32, 64, 14, 3, 1),
        (32, 256, 256, 14, 3, 1),
    ),
    *_convs(
        "conv-other",
        (1, 64, 256, 56, 1, 1),
        (1, 1024, 256, 14, 1, 1),
        (4, 40, 72, 33, 1, 1),
        (8, 256, 64, 56, 1, 1),
        (8, 512, 2048, 7, 1, 1),
        (8, 64, 128, 56, 1, 2),
        (1, 256, 512, 14, 3, 2),
        (8, 64, 128, 56, 3, 2),
        (1, 96, 128, 27, 5, 1),
        (8, 32, 64, 28, 5, 1),
        (1, 32, 32, 56, 7, 1),
        (1, 3, 64, 224, 7, 2),
        (8, 3, 32, 224, 3, 2),
        (1, 3, 64, 224, 3, 1),
    ),
    Case("conv-tiny", "1x4x8x8-4x4x3x3", "conv", ((1, 4, 8, 8), (4, 4, 3, 3)), flops=2 * 4 * 36 * 36),
    _product("gemm", (1000, 1000), (1000, 1000), demo=True),
    _product("gemm", (96, 128, 64), (96, 64, 128)),
    _product("linear", (1, 2048), (1000, 2048)),
    _product("linear", (128, 768), (3072, 768)),
    *_on_images("pool", "max3s2-", (8, 64, 112), window=3, stride=2, padding=1),
    *_on_images("pool", "mean2-", (8, 64, 56), window=2, mode="mean"),
    *_on_images("global_pool", "", (32, 512, 7)),
    *_on_images("batch_norm", "", (8, 64, 56), *[(64,)] * 4),
    *(
        Case("pointwise", op, op, (_MAPS,), demo=op == "sigmoid")
        for op in ("relu", "relu6", "sigmoid", "tanh", "gelu", "silu", "hardswish")
    ),
    Case("pointwise", "add", "add", (_MAPS, _MAPS)),
    Case("softmax", "1024x1000", "softmax", ((1024, 1000),), demo=True),
    Case("softmax", "8x21x64x64-axis1", "softmax", ((8, 21, 64, 64),), {"axis": 1}),
    Case("softmax", "log-1024x1000", "log_softmax", ((1024, 1000),)),
]


def select(pattern: str) -> list[Case]:
    """The cases whose name contains the pattern, which may have * and ?. "demo" is a short tour."""
    if pattern == "demo":
        return [case for case in CASES if case.demo]
    return [case for case in CASES if fnmatch.fnmatchcase(case.name, f"*{pattern.lower()}*")]
