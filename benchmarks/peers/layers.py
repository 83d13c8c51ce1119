"""The layers in PyTorch, under numkern's names."""

import types
from collections.abc import Callable
from typing import Any

from numkern.benchmarks.cases.layers import LOSSES, Layer
from numkern.benchmarks.harness.timing import Run


def _in_layout(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(x: Any, *args: Any, layout: str = "NCHW", **settings: Any) -> Any:
        if layout == "NCHW":
            return function(x, *args, **settings)
        return function(x.permute(0, 3, 1, 2), *args, **settings).permute(0, 2, 3, 1)

    return call


def _library() -> Any:
    import torch
    from torch.nn import functional as f

    modes = {"nearest": "nearest", "linear": "bilinear", "cubic": "bicubic"}
    return types.SimpleNamespace(
        **{name: getattr(f, name) for name in ("linear", "gelu", "silu", "log_softmax", "ctc_loss")},
        conv=f.conv2d,
        concat=torch.cat,
        split=torch.split,
        pool=lambda x, window, mode: f.avg_pool2d(x, window),
        take=lambda table, ids: f.embedding(ids, table),
        cross_entropy=lambda logits, labels, axis: f.cross_entropy(logits, labels),
        attention=lambda q, k, v, causal: f.scaled_dot_product_attention(q, k, v, is_causal=causal),
        layer_norm=lambda x, *weights: f.layer_norm(x, x.shape[-1:], *weights),
        rms_norm=lambda x, scale: f.rms_norm(x, x.shape[-1:], scale, 1e-6),
        group_norm=_in_layout(f.group_norm),
        instance_norm=_in_layout(lambda x, *weights: f.instance_norm(x, None, None, *weights)),
        resize=_in_layout(lambda x, mode, size=None, scale=None: f.interpolate(x, size, scale, modes[mode])),
    )


def pytorch_run(case: Layer, arrays: list[Any], channels_last: bool = False) -> Run | None:
    import torch

    if channels_last and case.op != "unet":
        return None

    def tensor(array: Any) -> Any:
        own = torch.from_numpy(array)
        return own.contiguous(memory_format=torch.channels_last) if channels_last and own.ndim == 4 else own

    function = case.function(_library())
    if case.op in LOSSES:
        weights, dy = [tensor(each).requires_grad_() for each in arrays[0]], None
        given = [weights, *map(tensor, arrays[1:])]
    elif case.training:
        *given, dy = map(tensor, arrays)
        weights = [each.requires_grad_() for each in given if each.is_floating_point()]
    else:
        given = list(map(tensor, arrays))
        return lambda: function(*given)

    def run() -> Any:
        y = function(*given)
        return y.detach(), torch.autograd.grad(y, weights, dy)

    return run
