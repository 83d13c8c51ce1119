"""Every build of every CUDA kernel, with the ops that it serves."""

from numkern.kernels.blocks.cuda import copies
from numkern.kernels.conv.cuda import direct, padding
from numkern.kernels.conv.cuda.tiled.body import SHAPES
from numkern.kernels.index import cuda as index
from numkern.kernels.linalg import cuda as linalg
from numkern.kernels.linalg.algorithms import ALGORITHMS
from numkern.kernels.mapreduce.cuda import chain, reduce
from numkern.kernels.pointwise.cuda import pointwise
from numkern.kernels.pointwise.problem import ACTIVATIONS
from numkern.kernels.pool import cuda as pool
from numkern.kernels.recurrent import cuda as recurrent
from numkern.kernels.runtime.cuda.builds import Build, Kernel
from numkern.kernels.sparse import cuda as sparse

_TRANSPOSED = ("conv_transpose", "conv_grad_input", "conv_backward")
_CONVS = ("conv", "conv_grad_weight", *_TRANSPOSED)
_RECURRENT = ("lstm", "lstm_cell", "gru", "mdlstm")
_PRODUCTS = (*_CONVS, "gemm", "linear", "attention", *_RECURRENT)
_SAMPLE_NORMS = ("layer_norm", "rms_norm", "group_norm", "instance_norm")
_NORMS = ("batch_norm", "batch_norm_train", "batch_norm_grad", *_SAMPLE_NORMS, "lrn", "lrn_grad")
_ACTIVATIONS = ("gelu", "erf", "softplus", "elu", "hardsigmoid", "mish", "relu_grad", "softmax", "log_softmax")
_LOOK_UPS = ("cross_entropy", "ctc_loss", "ctc_decode", "resize", "take", "fuse")
_COMPOSITES = (*_NORMS, *_ACTIVATIONS, *_LOOK_UPS, "binary_cross_entropy", "attention", "dropout")

# "fuse" stands for the steps that only fused functions have. Any op may also copy an input into another memory order.
_SERVES: list[tuple[Kernel, tuple[str, ...]]] = [
    *(({shape.build.dtype: shape.build}, _PRODUCTS) for shapes in SHAPES.values() for shape in shapes),
    (direct.direct, ("conv", *_TRANSPOSED)),
    (direct.direct_weight_grad, ("conv_grad_weight", "conv_backward")),
    (padding.pad, _CONVS),
    (pool.pool, ("pool", "pool_grad", "lrn", "lrn_grad")),
    (pool.pool_winners, ("pool_grad",)),
    (pool.pool_grad, ("pool_grad",)),
    (reduce.reduce, ("global_pool", "conv_backward", *_COMPOSITES)),
    (reduce.reduce_parts, (*_PRODUCTS, "global_pool", *_COMPOSITES)),
    (pointwise.pointwise, (*ACTIVATIONS, "add", *_TRANSPOSED)),
    (recurrent.cells, _RECURRENT),
    *((each, tuple(op for op in ALGORITHMS if ALGORITHMS[op] is used)) for used, each in linalg.KERNELS.items()),
    (sparse.block_gemv, ("block_gemv",)),
    (sparse.block_ger, ("block_ger",)),
    *((variant.builds, _COMPOSITES) for variant in (chain.COMMON, chain.GENERAL)),
    *(({dtype: build}, _LOOK_UPS if dtype.itemsize > 2 else ("take", "fuse")) for dtype, build in index.gather.items()),
    (index.scatter_add, ("fuse",)),
    (index.scan, ("fuse",)),
    (copies.copy, ("concat", "split", "attention", "ctc_loss", "fuse")),
    (copies.transpose, ("concat", "split", "attention", "ctc_loss", "fuse")),
]

BUILDS: dict[Build, tuple[str, ...]] = {build: ops for kernel, ops in _SERVES for build in kernel.values()}
