"""Ordinary calls with shapes or values that a kernel tuned for networks can be very slow on."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

import numkern as nk
from numkern.benchmarks.cases.families import Case


@dataclass(frozen=True)
class Cliff(Case):
    scale: float = 1  # of the first array

    def arrays(self) -> list[Any]:
        first, *rest = Case("", "", self.op, self.shapes).arrays()
        return [(first * self.scale).astype(self.dtype), *(each.astype(self.dtype) for each in rest)]


@dataclass(frozen=True)
class Comparison(Case):
    """`x > 0`, fused."""

    def ours(self, arrays: list[Any]) -> functools.partial[Any]:
        return functools.partial(nk.fuse(lambda x: x > 0), *arrays)


def _cliff(op: str, *shapes: tuple[int, ...], dtype: str = "float32", scale: float = 1, **settings: Any) -> Case:
    parts = [
        op,
        *("x".join(map(str, shape)) for shape in shapes),
        *(f"{name[0]}{np.ravel(value)[0]}" for name, value in settings.items()),
    ]
    label = "-".join(parts + [dtype] * (dtype != "float32") + [f"near{scale:g}"] * (scale < 1))
    return Cliff("cliff", label.lower(), op, shapes, settings, dtype=dtype, scale=scale)


CASES = [
    *(_cliff("gemm", (rows, 4096), (4096, 4096)) for rows in (1, 4, 8)),
    _cliff("linear", (8, 4096), (4096, 4096)),
    _cliff("linear", (1_000_000, 3), (3, 3)),
    _cliff("gemm", (20_000, 1, 64), (20_000, 64, 1)),
    _cliff("gemm", (100_000, 2, 2), (100_000, 2, 2), dtype="complex64"),
    _cliff("pool", (32, 512, 7, 7), window=7, mode="mean"),
    _cliff("pool", (4, 8, 100_000), window=(1000,), mode="mean"),
    _cliff("pool", (4, 8, 100_000), window=(1000,), stride=100),
    _cliff("pool", (1, 1, 1000, 1000), window=63, stride=1, padding=31),
    _cliff("pool", (1, 1, 1000, 1000), window=63, stride=1, padding=31, mode="mean"),
    _cliff("pool", (8, 16, 128, 128), window=2, dtype="int16", scale=1000),
    _cliff("pool_grad", (1, 1, 4, 4), (1, 1, 1024, 1024), window=256),
    _cliff("pool_grad", (1, 1, 4, 4), (1, 1, 1024, 1024), window=256, mode="mean"),
    _cliff("conv_transpose", (1, 256, 400), (256, 1, 512), stride=128),
    _cliff("conv_backward", (4, 128, 250), (4, 1, 32128), (128, 1, 256), stride=128, padding=0, groups=1),
    _cliff("conv_transpose", (64, 100, 1, 1), (100, 512, 4, 4)),
    _cliff("conv_transpose", (8, 64, 56, 56), (64, 1, 4, 4), stride=2, padding=1, groups=64),
    *(_cliff("conv", (1, 1, 50_000), (1, 1, taps)) for taps in (49_000, 49_990)),
    _cliff("gelu", (1_000_000,), scale=1e-10),
    _cliff("tanh", (1_000_000,), scale=1e-20),
    Comparison("cliff", "fused-comparison-1000000", "greater", ((1_000_000,),)),
]


def _drawn(rng: np.random.Generator, op: str) -> Case:
    def size(low: int, high: int) -> int:
        return int(math.exp(rng.uniform(math.log(low), math.log(high + 1))))

    rank, batch, channels, filters = int(rng.integers(1, 4)), size(1, 16), size(1, 256), size(1, 256)
    sides = [size(8, (20_000, 256, 40)[rank - 1]) for _ in range(rank)]
    taps, stride = size(1, min(*sides, (64, 11, 5)[rank - 1])), size(1, 4)
    x, y = (batch, channels, *sides), [(side - taps) // stride + 1 for side in sides]
    groups = channels if rng.random() < 0.2 else 1
    filters = channels if groups > 1 else filters
    w, steps = (filters, channels // groups, *[taps] * rank), {"stride": stride, "padding": 0, "groups": groups}
    window = {"window": (taps,) * rank, "stride": stride, "mode": str(rng.choice(["max", "mean"]))}
    stack, (m, k, n) = [size(2, 2000)] * (rng.random() < 0.3), (size(1, 4096) for _ in range(3))
    forms: dict[str, tuple[list[tuple[int, ...]], dict[str, Any]]] = {
        "conv": ([x, w], steps),
        "conv_transpose": ([(batch, filters, *y), w], steps),
        "conv_backward": ([(batch, filters, *y), x, w], steps),
        "pool": ([x], window),
        "pool_grad": ([(batch, channels, *y), x], window),
        "gemm": ([(*stack, m, k), (*stack, k, n)], {}),
        "linear": ([(m, k), (n, k)], {}),
        "softmax": ([x], {"axis": int(rng.integers(1, rank + 2))}),
        "layer_norm": ([x, x[-1:], x[-1:]], {}),
        "batch_norm_train": ([x, x[1:2], x[1:2]], {}),
    }
    shapes, settings = forms.get(op, ([x], {}))
    work = (
        math.prod(y) * batch * math.prod(w)
        if "conv" in op
        else math.prod(stack) * m * k * n
        if op in ("gemm", "linear")
        else 0
    )
    sizes = list(map(math.prod, shapes))
    if (
        not 50_000 <= max(sizes) <= 4e6
        or work > 1e9
        or math.prod(stack) * m * n > 4e6 * 1000 ** (op not in ("gemm", "linear"))
    ):
        return _drawn(rng, op)
    return Cliff("sweep", _cliff(op, *shapes, **settings).label, op, tuple(shapes), settings)


def sweep(seed: int = 0) -> list[Case]:
    """Random shapes, spread evenly over the orders of magnitude."""
    ops = [
        "conv",
        "conv_transpose",
        "conv_backward",
        "pool",
        "pool_grad",
        "gemm",
        "linear",
        "softmax",
        "layer_norm",
        "batch_norm_train",
        "gelu",
    ]
    return [_drawn(rng, op) for op in ops for rng in [np.random.default_rng([seed, *op.encode()])] for _ in range(8)]
