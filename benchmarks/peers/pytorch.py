"""The benchmark cases in PyTorch. A gradient calls the op that autograd would, on what the forward pass saved."""

from collections.abc import Callable
from typing import Any

from numkern.benchmarks.cases.families import LINALG, RECURRENT, Case
from numkern.benchmarks.cases.filters import Filtering
from numkern.benchmarks.peers.recurrent import recurrent_run
from numkern.benchmarks.peers.sparse import gathered


def is_image_filter(case: Case) -> bool:
    """Or a signal's. PyTorch would take seconds for those."""
    if case.op == "conv":
        return len(case.shapes[1]) == 3 and case.shapes[1][:2] == (1, 1) and case.group == "cliff"
    return case.op == "pool" and case.settings.get("stride") == 1 and case.group == "cliff"


def pytorch_run(case: Case, arrays: list[Any], device: str = "cpu") -> Callable[[], Any] | None:
    import torch
    from torch.nn import functional

    settings = dict(case.settings)
    layout = settings.pop("layout", None)
    if layout == "HW" or is_image_filter(case) or isinstance(case, Filtering):
        return None  # SciPy is the peer for plain images
    x, *rest = (torch.from_numpy(array).to(device) for array in (arrays[0] if case.op == "concat" else arrays))
    if case.op in LINALG:
        return lambda: getattr(torch.linalg, case.op)(x, *rest)
    if case.op in RECURRENT:
        return recurrent_run(case, [x, *rest])
    if layout == "NHWC":
        x = x.permute(0, 3, 1, 2)
        rest = [each.contiguous(memory_format=torch.channels_last) if each.ndim == 4 else each for each in rest]
    if case.op.endswith(("_grad", "_backward")) or "_grad_" in case.op:
        return _gradient(case.op, x, rest, settings)

    pool: Any = _pool_for(x, settings) if case.op == "pool" else None
    window, axis = settings.pop("window", None), settings.pop("axis", -1)
    special: dict[str, Callable[[], Any]] = {
        "conv": lambda: getattr(torch, f"conv{x.ndim - 2}d")(x, *rest, **settings),
        "conv_transpose": lambda: getattr(torch, f"conv_transpose{x.ndim - 2}d")(x, *rest, **settings),
        "gemm": lambda: x @ rest[0],
        "block_gemv": lambda: gathered(x, *rest),
        "pool": lambda: pool(x, window, **settings),
        "global_pool": lambda: functional.adaptive_avg_pool2d(x, 1).flatten(1),
        "batch_norm": lambda: functional.batch_norm(x, *rest[2:], *rest[:2]),
        "batch_norm_train": lambda: functional.batch_norm(x, None, None, *rest, training=True),
        "layer_norm": lambda: functional.layer_norm(x, x.shape[-1:], *rest),
        "group_norm": lambda: functional.group_norm(x, settings["groups"], *rest),
        "lrn": lambda: functional.local_response_norm(x, 5),
        "greater": lambda: x > 0,
        "add": lambda: x + rest[0],
        "concat": lambda: torch.cat([x, *rest], axis),
        "split": lambda: torch.split_with_sizes_copy(x, settings["sizes"], axis),
        "softmax": lambda: x.softmax(axis),
        "log_softmax": lambda: x.log_softmax(axis),
    }
    run = special.get(case.op) or (lambda: getattr(functional, case.op)(x, *rest))
    return (lambda: run().permute(0, 2, 3, 1)) if layout == "NHWC" and case.op != "global_pool" else run


def _pool_for(x: Any, settings: dict[str, Any]) -> Any:
    from torch.nn import functional

    return getattr(functional, f"{'avg' if settings.pop('mode', None) == 'mean' else 'max'}_pool{x.ndim - 2}d")


def _gradient(op: str, dy: Any, rest: list[Any], settings: dict[str, Any]) -> Callable[[], Any]:
    import torch
    from torch.nn import functional

    aten = torch.ops.aten
    if op.startswith("conv"):
        x = dy.new_zeros(settings["x_shape"]) if op == "conv_grad_input" else rest[0]
        w = dy.new_zeros(settings["w_shape"]) if op == "conv_grad_weight" else rest[-1]
        wanted = [op != "conv_grad_weight", op != "conv_grad_input", op == "conv_backward"]
        stride, padding, ones, zeros = ([n] * (dy.ndim - 2) for n in (settings["stride"], settings["padding"], 1, 0))
        geometry = stride, padding, ones, False, zeros, settings["groups"]
        pick = slice(None) if all(wanted) else wanted.index(True)
        return lambda: aten.convolution_backward(dy, x, w, [len(w)], *geometry, wanted)[pick]
    if op == "relu_grad":
        return lambda: aten.threshold_backward(dy, rest[0], 0)
    if op == "batch_norm_grad":
        x, scale, mean, var = rest
        inverse = (var + 1e-5).rsqrt()
        return lambda: aten.native_batch_norm_backward(dy, x, scale, None, None, mean, inverse, True, 1e-5, [True] * 3)
    x = rest[0].requires_grad_()
    if op == "lrn_grad":
        y = functional.local_response_norm(x, 5)
    else:
        y = _pool_for(x, settings)(x, settings.pop("window"), **settings)
    return lambda: torch.autograd.grad(y, x, dy, retain_graph=True)
