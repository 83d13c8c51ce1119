"""Seeded random shapes of the ops that PyTorch has too, spread evenly over the orders of magnitude."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from numkern.benchmarks.cases import families
from numkern.benchmarks.cases.cliffs import cliff
from numkern.benchmarks.cases.families import LINALG, Case
from numkern.benchmarks.cases.layers import Layer

_FEWEST_VALUES, _MOST_VALUES, _MOST_PRODUCTS = 50_000, 4e6, 1e9

Drawn = tuple[Case, float, float]  # with the size of its result, and its number of products


def _size(rng: np.random.Generator, low: int, high: int) -> int:
    return int(math.exp(rng.uniform(math.log(low), math.log(high + 1))))


def _images(rng: np.random.Generator, rank: int) -> tuple[int, ...]:
    return _size(rng, 1, 16), _size(rng, 1, 256), *(_size(rng, 8, (20_000, 256, 40)[rank - 1]) for _ in range(rank))


def _sliding(rng: np.random.Generator, op: str) -> Drawn:
    batch, channels, *sides = x = _images(rng, rank := int(rng.integers(1, 4)))
    taps, stride = _size(rng, 1, min(*sides, (64, 11, 5)[rank - 1])), _size(rng, 1, 4)
    groups, filters = (channels, channels) if "pool" in op or rng.random() < 0.2 else (1, _size(rng, 1, 256))
    y, w = (
        (batch, filters, *((side - taps) // stride + 1 for side in sides)),
        (filters, channels // groups, *[taps] * rank),
    )
    shapes = {"conv": (x, w), "conv_transpose": (y, w), "conv_backward": (y, x, w), "pool": (x,), "pool_grad": (y, x)}
    settings: dict[str, Any] = {"stride": stride, "padding": 0, "groups": groups}
    if "pool" in op:
        settings = {"window": (taps,) * rank, "stride": stride, "mode": str(rng.choice(["max", "mean"]))}
    return cliff(op, *shapes[op], **settings), max(map(math.prod, (x, y))), math.prod(y) * math.prod(w[1:])


def _product(rng: np.random.Generator, op: str) -> Drawn:
    stack, (m, k, n) = (
        [_size(rng, 2, 2000)] * (op == "gemm" and rng.random() < 0.3),
        (_size(rng, 1, 4096) for _ in range(3)),
    )
    results = math.prod(stack) * m * n
    return cliff(op, (*stack, m, k), (n, k) if op == "linear" else (*stack, k, n)), results, results * k


def _on_maps(rng: np.random.Generator, op: str) -> Drawn:
    x = _images(rng, 2 if op in ("global_pool", "lrn", "lrn_grad") else int(rng.integers(1, 4)))
    axis, channels = {"axis": int(rng.integers(1, len(x)))}, x[1:2]
    forms: dict[str, tuple[list[tuple[int, ...]], dict[str, Any]]] = {
        **dict.fromkeys(("softmax", "log_softmax"), ([x], axis)),
        **dict.fromkeys(("lrn_grad", "relu_grad"), ([x, x], {})),
        "add": ([x, tuple(size if rng.random() < 0.6 else 1 for size in x)], {}),
        "concat": ([x, x], axis),
        "cross_entropy": ([(math.prod(x[2:]), x[1] + 1), (math.prod(x[2:]),)], {}),
        "layer_norm": ([x, x[-1:], x[-1:]], {}),
        "group_norm": ([x, channels, channels], {"groups": math.gcd(x[1], 12)}),
        "batch_norm": ([x, *[channels] * 4], {}),
        "batch_norm_train": ([x, channels, channels], {}),
    }
    shapes, settings = forms.get(op, ([x], {}))
    case = cliff(op, *shapes, **settings)
    return Case("", case.label, op, case.shapes, settings), 0, 0


def _layer(rng: np.random.Generator, op: str) -> Drawn:
    x, rows, width = _images(rng, 2), _size(rng, 2, 30_000), _size(rng, 2, 1024)
    heads = _size(rng, 1, 8), _size(rng, 1, 16), _size(rng, 4, 1024), _size(rng, 8, 128)
    side, ids, mode = _size(rng, 4, 256), _size(rng, 500, 8000), str(rng.choice(["nearest", "linear", "cubic"]))
    forms: dict[str, tuple[list[tuple[int, ...]], dict[str, Any], int, int]] = {
        "attention": ([heads] * 3, {"causal": bool(rng.random() < 0.5)}, 0, 2 * math.prod(heads) * heads[2]),
        "resize": ([x], {"mode": mode, "size": side}, x[0] * x[1] * side**2, 0),
        "instance_norm": ([x, x[1:2], x[1:2]], {}, 0, 0),
        "rms_norm": ([(rows, width), (width,)], {}, 0, 0),
        "take": ([(rows, width), (ids,)], {}, ids * width, 0),
    }
    shapes, settings, results, products = forms[op]
    return Layer("", cliff(op, *shapes, **settings).label, op, tuple(shapes), settings), results, products


def _recurrent(rng: np.random.Generator, op: str) -> Drawn:
    case = families.sequence(op, _size(rng, 5, 500), _size(rng, 1, 64), _size(rng, 2, 256), _size(rng, 4, 512))
    return replace(case, label=f"{op}-{case.label}"), 0, case.flops or 0


def _matrices(rng: np.random.Generator, op: str) -> Drawn:
    """PyTorch's threaded LU fails on stacks of larger ones."""
    side, count = _size(rng, 2, 128), _size(rng, 1, 20_000)
    case = families.matrices(side, count)[LINALG.index(op)]
    return replace(case, label=f"{op}-{count}x{side}x{side}"), 0, 30 * count * side**2 * max(side, 100)


_FAMILIES: list[tuple[Callable[[np.random.Generator, str], Drawn], int, str]] = [
    (_sliding, 8, "conv conv_transpose conv_backward pool pool_grad"),
    (_product, 8, "gemm linear"),
    (_on_maps, 3, "softmax log_softmax cross_entropy layer_norm group_norm batch_norm batch_norm_train lrn lrn_grad"),
    (_on_maps, 2, "global_pool add concat relu relu_grad sigmoid tanh gelu silu hardswish softplus elu mish"),
    (_layer, 3, "attention resize instance_norm rms_norm take"),
    (_recurrent, 3, "lstm gru"),
    (_matrices, 2, " ".join(LINALG)),
]


def sweep(seed: int = 0) -> list[Case]:
    cases = []
    for draw, count, ops in _FAMILIES:
        for op in ops.split():
            rng, own = np.random.default_rng([seed, *op.encode()]), list[Case]()
            while len(own) < count:
                case, results, products = draw(rng, op)
                values = max(map(math.prod, case.shapes))
                if values >= _FEWEST_VALUES and max(values, results) <= _MOST_VALUES and products <= _MOST_PRODUCTS:
                    own.append(replace(case, group="sweep"))
            cases += own
    return cases
