"""Fast neural-network, image and linear-algebra kernels for NumPy and CuPy arrays, in Python compiled by Numba."""

import importlib as _importlib

from numkern import _njit, linalg
from numkern import ndimage as ndimage  # not in `__all__`, since a star import would then hide SciPy's
from numkern._conv import conv, conv_backward, conv_grad_input, conv_grad_weight, conv_transpose
from numkern._fusion import define_op, explain, fuse, rewrite, value_and_grad, vjp
from numkern._gemm import gemm, linear
from numkern._layers import attention, dropout, resize, take
from numkern._losses import binary_cross_entropy, ctc_decode, ctc_loss
from numkern._norm import (
    batch_norm,
    batch_norm_grad,
    batch_norm_train,
    group_norm,
    instance_norm,
    layer_norm,
    lrn,
    lrn_grad,
    rms_norm,
)
from numkern._pieces import concat, split
from numkern._pointwise import (
    add,
    elu,
    erf,
    gelu,
    hardsigmoid,
    hardswish,
    mish,
    relu,
    relu6,
    relu_grad,
    sigmoid,
    silu,
    softplus,
    tanh,
)
from numkern._pool import global_pool, pool, pool_grad
from numkern._recurrent import gru, lstm, lstm_cell, lstm_custom, mdlstm
from numkern._register import register
from numkern._softmax import cross_entropy, log_softmax, softmax
from numkern._sparse import block_gemv, block_ger
from numkern._tracing import debug_print, stop_gradient
from numkern.dispatch.ops import boxes as _boxes  # noqa: F401  (so that `numkern warm` and the wheel have its kernels)
from numkern.dispatch.options import options
from numkern.dispatch.plan import FallbackWarning
from numkern.dispatch.registry import OPS as _OPS

__version__ = "0.1.0"

__all__ = [
    "FallbackWarning",
    "add",
    "attention",
    "batch_norm",
    "batch_norm_grad",
    "batch_norm_train",
    "binary_cross_entropy",
    "block_gemv",
    "block_ger",
    "concat",
    "conv",
    "conv_backward",
    "conv_grad_input",
    "conv_grad_weight",
    "conv_transpose",
    "cross_entropy",
    "ctc_decode",
    "ctc_loss",
    "debug_print",
    "define_op",
    "dropout",
    "elu",
    "erf",
    "explain",
    "fuse",
    "gelu",
    "gemm",
    "global_pool",
    "group_norm",
    "gru",
    "hardsigmoid",
    "hardswish",
    "instance_norm",
    "layer_norm",
    "linalg",
    "linear",
    "log_softmax",
    "lrn",
    "lrn_grad",
    "lstm",
    "lstm_cell",
    "lstm_custom",
    "mdlstm",
    "mish",
    "options",
    "pool",
    "pool_grad",
    "register",
    "relu",
    "relu6",
    "relu_grad",
    "resize",
    "rewrite",
    "rms_norm",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "split",
    "stop_gradient",
    "take",
    "tanh",
    "value_and_grad",
    "vjp",
]

# Pickles then name these by their public place, and not by a private one that may move.
for _name in set(__all__) - {"linalg"}:
    globals()[_name].__module__ = __name__

# What these return depends on their arrays' sizes, so `@njit` code can call them only in a fused function.
_ONLY_FUSED = {"gru", "lstm", "lstm_cell", "mdlstm", "split"}
_njit.make_callable(globals().get(name) or getattr(linalg, name) for name in _OPS.keys() - _ONLY_FUSED)


def __getattr__(name: str) -> object:
    """`nk.onnx` works without an import of its own, and costs nothing until it is used."""
    if name == "onnx":
        return _importlib.import_module("numkern.onnx")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
