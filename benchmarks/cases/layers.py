"""Layers, losses and whole training steps. Each is a function that takes the library to compute with."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import numkern as nk
from numkern.benchmarks.cases.families import Case

_WIDTHS, _GROUPS, _CLASSES = (32, 64, 128), 8, 4  # of the U-Net


def unet(lib: Any, weights: Any, x: Any, labels: Any) -> Any:
    """Two 3x3 convolutions at each level, each with group norm and silu, and linear upsampling."""
    left = list(weights)

    def block(x: Any) -> Any:
        for _ in range(2):
            w, scale, shift = (left.pop(0) for _ in range(3))
            x = lib.silu(lib.group_norm(lib.conv(x, w, padding=1), _GROUPS, scale, shift))
        return x

    skipped = [block(x)]
    for _ in _WIDTHS[1:]:
        skipped.append(block(lib.pool(skipped[-1], 2, mode="mean")))
    x = skipped.pop()
    while skipped:
        x = block(lib.concat([lib.resize(x, scale=2, mode="linear"), skipped.pop()], 1))
    return lib.cross_entropy(lib.conv(x, *left), labels, axis=1)


def _unet_shapes() -> list[tuple[int, ...]]:
    down = zip((3, *_WIDTHS), _WIDTHS, strict=False)
    up = ((below + width, width) for below, width in zip(_WIDTHS[:0:-1], _WIDTHS[-2::-1], strict=True))
    layers = [(out, given) for first, out in (*down, *up) for given in (first, out)]
    return [
        *(each for out, given in layers for each in ((out, given, 3, 3), (out,), (out,))),
        (_CLASSES, _WIDTHS[0], 1, 1),
    ]


def transformer(lib: Any, weights: Any, x: Any, heads: int) -> Any:
    """A block with its norms first and causal attention, and the mean square of its result."""
    first, mix, join, second, widen, narrow = (weights[i : i + 2] for i in range(0, 12, 2))
    (batch, steps, width), projected = x.shape, lib.linear(lib.layer_norm(x, *first), *mix)
    q, k, v = (each.reshape(batch, steps, heads, -1).swapaxes(1, 2) for each in lib.split(projected, width, 2))
    x = x + lib.linear(lib.attention(q, k, v, causal=True).swapaxes(1, 2).reshape(x.shape), *join)
    x = x + lib.linear(lib.gelu(lib.linear(lib.layer_norm(x, *second), *widen)), *narrow)
    return (x * x).mean()


def _transformer_shapes(n: int) -> list[tuple[int, ...]]:
    return [each for shape in ((n,), (3 * n, n), (n, n), (n,), (4 * n, n), (n, 4 * n)) for each in (shape, shape[:1])]


def row_loop(lib: Any, weights: Any) -> Any:
    return sum((row * row).sum() for row in weights[0])


@dataclass(frozen=True)
class Layer(Case):
    """`op` is one of numkern's, or a loss above. With `training`, the gradients of its floats or weights too."""

    def arrays(self) -> list[Any]:
        rng, arrays = np.random.default_rng(1), super().arrays()
        if self.op in LOSSES:
            count = len(arrays) - {"unet": 2, "transformer": 1, "row_loop": 0}[self.op]
            weights = [each / math.sqrt(each[0].size) if each.ndim > 1 else 1 + each / 8 for each in arrays[:count]]
            labels = [rng.integers(0, _CLASSES, self.shapes[-1])] if self.op == "unet" else []
            return [weights, *arrays[count : count + 1], *labels]
        if self.op == "take":
            arrays[1] = rng.integers(0, len(arrays[0]), self.shapes[1])
        if self.op == "ctc_loss":
            (steps, batch, classes), longest = self.shapes[0], self.shapes[1][1]
            lengths = (rng.integers(3 * most // 4, most + 1, batch) for most in (steps, longest))
            arrays[1:4] = rng.integers(1, classes, self.shapes[1]), *lengths
        return arrays

    def function(self, lib: Any) -> Callable[..., Any]:
        if self.op in LOSSES:
            return functools.partial(LOSSES[self.op], lib, **self.settings)
        if self.op == "group_norm":
            return lambda x, *rest: lib.group_norm(x, _GROUPS, *rest, **self.settings)
        if self.op == "ctc_loss":  # PyTorch's gradient is right only so
            return lambda x, *rest: lib.ctc_loss(lib.log_softmax(x, 2), *rest)
        return functools.partial(getattr(lib, self.op), **self.settings)

    def ours(self) -> Callable[..., Any]:
        function = self.function(nk)

        def with_gradients(*arrays: Any) -> Any:
            y, pullback = nk.vjp(function, *arrays[:-1])
            return y, pullback(arrays[-1])

        if self.op in LOSSES:
            return nk.fuse(nk.value_and_grad(function), freeze=self.op != "row_loop")
        return nk.fuse(with_gradients if self.training else function, freeze=True)


LOSSES: dict[str, Callable[..., Any]] = {"unet": unet, "transformer": transformer, "row_loop": row_loop}


def _both_ways(
    group: str, op: str, shapes: Any, result: Any, label: str = "", flops: float | None = None, **settings: Any
) -> list[Case]:
    label = f"{op}-{label}{'x'.join(map(str, shapes[0]))}".removeprefix(f"{group}-")
    return [
        Layer(group, label, op, shapes, settings, flops),
        Layer(f"{group}-training", label, op, (*shapes, result), settings, flops and 3.5 * flops, training=True),
    ]


def _on_images(
    group: str, op: str, label: str, sizes: tuple[int, int, int], factor: float = 1, **settings: Any
) -> list[Case]:
    (batch, channels, side), cases = sizes, []
    for layout in ("NCHW", "NHWC"):
        x, y = (tuple({"N": batch, "C": channels}.get(axis, n) for axis in layout) for n in (side, int(side * factor)))
        weights = [(channels,)] * 2 * (op != "resize")
        cases += _both_ways(group, op, (x, *weights), y, f"{label}{layout.lower()}-", layout=layout, **settings)
    return cases


def _attention(batch: int, heads: int, steps: int, causal: bool) -> list[Case]:
    shape = (batch, heads, steps, 64)
    flops = math.prod(shape) * steps * (2 if causal else 4)
    return _both_ways("attention", "attention", (shape,) * 3, shape, "causal-" * causal, flops, causal=causal)


CASES: list[Case] = [
    *(
        case
        for shape in ((2048, 768), (16384, 96))
        for op, weights in (("layer_norm", 2), ("rms_norm", 1))
        for case in _both_ways("norm", op, (shape, *[shape[1:]] * weights), shape)
    ),
    *(
        case
        for op in ("group_norm", "instance_norm")
        for size in ((8, 64, 56), (2, 256, 24))
        for case in _on_images("norm", op, "", size)
    ),
    *(
        case
        for mode in ("nearest", "linear", "cubic")
        for case in _on_images("resize", "resize", f"{mode}-", (4, 64, 48), 2, scale=2, mode=mode)
    ),
    *_on_images("resize", "resize", "linear-", (4, 3, 400), 0.56, size=224, mode="linear"),
    *(
        case
        for sizes in ((8, 12, 128), (2, 8, 512), (1, 6, 1500))
        for causal in (False, True)
        for case in _attention(*sizes, causal)
    ),
    *(
        Layer(
            "ctc",
            f"t300-n16-c{classes}-s{longest}",
            "ctc_loss",
            ((300, 16, classes), (16, longest), (16,), (16,), ()),
            training=True,
        )
        for classes, longest in ((30, 100), (80, 40))
    ),
    *(
        Layer("embedding", f"{words}x{width}", "take", ((words, width), (32, 128), (32, 128, width)), training=True)
        for words, width in ((30000, 384), (1000, 128))
    ),
    Layer("step", "unet-n4-64px", "unet", (*_unet_shapes(), (4, 3, 64, 64), (4, 64, 64)), training=True),
    *(
        Layer(
            "step",
            f"transformer-n{batch}-t{steps}-d{n}",
            "transformer",
            (*_transformer_shapes(n), (batch, steps, n)),
            {"heads": n // 64},
            training=True,
        )
        for batch, steps, n in ((8, 128, 256), (2, 512, 512))
    ),
    *(Layer("row-loop", f"{rows}x256", "row_loop", ((rows, 256),), training=True) for rows in (80, 800)),
]
