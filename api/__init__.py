"""Fast neural-network kernels for NumPy arrays, in pure Python compiled by Numba."""

from numkern._conv import conv
from numkern._gemm import gemm, linear
from numkern._norm import batch_norm, log_softmax, softmax
from numkern._pointwise import add, gelu, hardswish, relu, relu6, sigmoid, silu, tanh
from numkern._pool import global_pool, pool
from numkern._register import register
from numkern.dispatch.explain import explain
from numkern.dispatch.options import options
from numkern.dispatch.plan import FallbackWarning

__version__ = "0.1.0"

__all__ = [
    "FallbackWarning",
    "add",
    "batch_norm",
    "conv",
    "explain",
    "gelu",
    "gemm",
    "global_pool",
    "hardswish",
    "linear",
    "log_softmax",
    "options",
    "pool",
    "register",
    "relu",
    "relu6",
    "sigmoid",
    "silu",
    "softmax",
    "tanh",
]
