"""Ordinary calls with shapes or values that a kernel tuned for networks can be very slow on."""

import functools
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


def cliff(op: str, *shapes: tuple[int, ...], dtype: str = "float32", scale: float = 1, **settings: Any) -> Case:
    parts = [
        op,
        *("x".join(map(str, shape)) for shape in shapes),
        *(f"{name[0]}{np.ravel(value)[0]}" for name, value in settings.items()),
    ]
    label = "-".join(parts + [dtype] * (dtype != "float32") + [f"near{scale:g}"] * (scale < 1))
    return Cliff("cliff", label.lower(), op, shapes, settings, dtype=dtype, scale=scale)


CASES = [
    *(cliff("gemm", (rows, 4096), (4096, 4096)) for rows in (1, 4, 8)),
    cliff("linear", (8, 4096), (4096, 4096)),
    cliff("linear", (1_000_000, 3), (3, 3)),
    cliff("gemm", (20_000, 1, 64), (20_000, 64, 1)),
    cliff("gemm", (100_000, 2, 2), (100_000, 2, 2), dtype="complex64"),
    cliff("pool", (32, 512, 7, 7), window=7, mode="mean"),
    cliff("pool", (4, 8, 100_000), window=(1000,), mode="mean"),
    cliff("pool", (4, 8, 100_000), window=(1000,), stride=100),
    cliff("pool", (1, 1, 1000, 1000), window=63, stride=1, padding=31),
    cliff("pool", (1, 1, 1000, 1000), window=63, stride=1, padding=31, mode="mean"),
    cliff("pool", (8, 16, 128, 128), window=2, dtype="int16", scale=1000),
    cliff("pool_grad", (1, 1, 4, 4), (1, 1, 1024, 1024), window=256),
    cliff("pool_grad", (1, 1, 4, 4), (1, 1, 1024, 1024), window=256, mode="mean"),
    cliff("conv_transpose", (1, 256, 400), (256, 1, 512), stride=128),
    cliff("conv_backward", (4, 128, 250), (4, 1, 32128), (128, 1, 256), stride=128, padding=0, groups=1),
    cliff("conv_transpose", (64, 100, 1, 1), (100, 512, 4, 4)),
    cliff("conv_transpose", (8, 64, 56, 56), (64, 1, 4, 4), stride=2, padding=1, groups=64),
    *(cliff("conv", (1, 1, 50_000), (1, 1, taps)) for taps in (49_000, 49_990)),
    cliff("gelu", (1_000_000,), scale=1e-10),
    cliff("tanh", (1_000_000,), scale=1e-20),
    Comparison("cliff", "fused-comparison-1000000", "greater", ((1_000_000,),)),
]
