"""The table of benchmark cases."""

import fnmatch
import importlib.util
from dataclasses import replace

from numkern.benchmarks.cases import cliffs, filters, layers, models
from numkern.benchmarks.cases.families import (
    Case,
    Network,
    convs,
    filtering,
    gradient,
    grid,
    matrices,
    on_images,
    product,
    sequence,
    sparse,
    volume,
)
from numkern.benchmarks.cases.sweep import sweep
from numkern.benchmarks.cases.tiny import TinyNetwork

_SEQUENCES = ((500, 40, 64), (300, 200, 100), (200, 128, 128), (100, 256, 256))  # steps, features and units
_MAPS = (8, 64, 56, 56)
_LAYERS = ((64, 64, 56), (128, 128, 28), (256, 256, 14), (96, 160, 21))

TRAINING = Network(18, 8, training=True)

CASES: list[Case | Network] = [
    *convs(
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
    *convs(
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
    *(gradient("conv_backward", 8, c, f, side, 3, 1) for c, f, side in _LAYERS),
    *(
        gradient("conv_backward", 8, c, 2 * c, side, taps, 2)
        for c, side, taps in ((64, 56, 3), (128, 28, 3), (256, 14, 3), (64, 56, 1))
    ),
    gradient("conv_backward", 8, 256, 64, 28, 1, 1),
    *(gradient(op, 8, 128, 128, 28, 3, 1) for op in ("conv_grad_input", "conv_grad_weight")),
    *(
        gradient("conv_transpose", 8, c, 2 * c, side, taps, 2)
        for c, side, taps in ((64, 56, 4), (128, 28, 3), (64, 56, 2))
    ),
    *(
        gradient("conv", 8, c, c, side, 3, stride, c)
        for c, side, stride in ((64, 56, 1), (128, 28, 1), (256, 14, 1), (128, 56, 2))
    ),
    gradient("conv_backward", 8, 128, 128, 28, 3, 1, 128),
    volume(2, 16, 16, 32, 32, 32),
    volume(8, 32, 32, 14, 14, 14),
    volume(2, 64, 64, 16, 28, 28),
    filtering(2000, 7),
    filtering(2000, 63, "fft"),
    filtering(512, 63, "fft"),
    product("gemm", (1000, 1000), (1000, 1000), demo=True),
    product("gemm", (96, 128, 64), (96, 64, 128)),
    *(
        replace(product("gemm", (m, k), (k, n)), group="gemm-float16", dtype="float16")
        for m, k, n in ((1000, 1000, 1000), (1024, 1024, 1024), (900, 1100, 1037))
    ),
    *(
        replace(product("gemm", stack, stack), group="gemm-small")
        for stack in ((50_000, 3, 3), (15_000, 6, 6), (3500, 12, 12))
    ),
    product("linear", (1, 2048), (1000, 2048)),
    product("linear", (128, 768), (3072, 768)),
    *on_images("pool", "max3s2-", (8, 64, 112), window=3, stride=2, padding=1),
    *on_images("pool", "mean2-", (8, 64, 56), window=2, mode="mean"),
    *on_images("pool", "max3s2-", (8, 256, 14), window=3, stride=2, padding=1),
    Case(
        "pool_grad", "max3s2-8x64x56px", "pool_grad", ((8, 64, 28, 28), _MAPS), {"window": 3, "stride": 2, "padding": 1}
    ),
    Case("pool_grad", "mean2-8x64x56px", "pool_grad", ((8, 64, 28, 28), _MAPS), {"window": 2, "mode": "mean"}),
    *on_images("lrn", "", (8, 96, 28)),
    Case("lrn_grad", "8x96x28px", "lrn_grad", ((8, 96, 28, 28),) * 2),
    *(
        case
        for c, side in ((64, 56), (256, 14))
        for case in on_images("batch_norm_train", "", (8, c, side), (c,), (c,))
    ),
    Case("batch_norm_grad", "8x64x56px", "batch_norm_grad", (_MAPS, _MAPS, *[(64,)] * 3), {"layout": "NCHW"}),
    Case("layer_norm", "2048x768", "layer_norm", ((2048, 768), (768,), (768,))),
    *on_images("group_norm", "", (8, 64, 56), (64,), (64,), groups=8),
    *on_images("global_pool", "", (32, 512, 7)),
    *on_images("batch_norm", "", (8, 64, 56), *[(64,)] * 4),
    *(
        Case("pointwise", op, op, (_MAPS,), demo=op == "sigmoid")
        for op in ("relu", "relu6", "sigmoid", "tanh", "gelu", "silu", "hardswish")
    ),
    Case("pointwise", "add", "add", (_MAPS, _MAPS)),
    Case("pointwise", "relu_grad", "relu_grad", (_MAPS, _MAPS)),
    Case("pieces", "concat", "concat", (_MAPS, _MAPS), {"axis": 1}),
    Case("pieces", "split", "split", (_MAPS,), {"sizes": (24, 40), "axis": 1}),
    Case("softmax", "cross_entropy-1024x1000", "cross_entropy", ((1024, 1000), (1024,))),
    Case("softmax", "1024x1000", "softmax", ((1024, 1000),), demo=True),
    Case("softmax", "8x21x64x64-axis1", "softmax", ((8, 21, 64, 64),), {"axis": 1}),
    Case("softmax", "log-1024x1000", "log_softmax", ((1024, 1000),)),
    *(
        sequence(op, steps, batch, features, units, training)
        for op in ("lstm", "gru")
        for batch, training in ((32, False), (1, False), (32, True))
        for steps, features, units in _SEQUENCES
    ),
    *(grid(32, 128, 4, features, units) for features, units in ((8, 16), (16, 32), (20, 50), (32, 64))),
    grid(32, 128, 4, 16, 32, training=True),
    *(case for side in (3, 6, 24) for case in matrices(side, 500_000 // side**2)),
    *matrices(300, None),
    *(
        sparse(*sizes)
        for sizes in (
            (16, 64, 4, 128, 128),
            (32, 32, 8, 128, 128),
            (64, 32, 4, 64, 64),
            (128, 64, 8, 64, 64),
            (256, 16, 4, 100, 72),
        )
    ),
    *layers.CASES,
    *filters.CASES,
    *cliffs.CASES,
    *sweep(),
    *(models.CASES if importlib.util.find_spec("onnx") else ()),
    *(Network(depth, batch) for depth in (18, 50) for batch in (8, 1)),
    TRAINING,
    *(TinyNetwork(8, 4, training) for training in (False, True)),
]


def matches(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(name, f"*{pattern.lower()}*")


def select(pattern: str, cases: list[Case | Network] = CASES) -> list[Case | Network]:
    """The cases whose name contains the pattern, which may have * and ?. "demo" is a short tour."""
    if pattern == "demo":
        return [case for case in cases if case.demo]
    return [case for case in cases if matches(case.name, pattern)]
