"""What can be done once for weights that never change."""

import numpy as np

from numkern.dispatch.fused.products import affine_of
from numkern.dispatch.ops.conv import CONV, CONV_TRANSPOSE
from numkern.dispatch.ops.gemm import GEMM, LINEAR
from numkern.fusion.graph.graph import Graph
from numkern.fusion.graph.nodes import Node, Value, constant
from numkern.fusion.rewrites.constants import derived
from numkern.fusion.rewrites.engine import Replacement, need, rewrite
from numkern.fusion.rewrites.products import Product, product_of
from numkern.kernels.conv.cpu.subnormals import flushed
from numkern.kernels.core.devices import CPU
from numkern.kernels.core.sizes import Size, pinned, replaced
from numkern.kernels.core.specs import quietly, working_dtype


def _groups(product: Product) -> int:
    return product.settings.product.geometry.groups if product.is_conv else 1


def _gain_of_each_weight(product: Product, gain: np.ndarray) -> np.ndarray:
    shape = product.b.shape
    if product.op is GEMM:
        return gain
    if product.op is CONV_TRANSPOSE:  # (in, out / groups)
        groups = _groups(product)
        return np.repeat(gain.reshape(groups, -1), shape[0] // groups, 0).reshape(shape[:2] + (1,) * (len(shape) - 2))
    return gain.reshape(shape[:1] + (1,) * (len(shape) - 1))


@rewrite("fusion", "freeze")
def fold_batch_norm(node: Node, graph: Graph) -> Replacement | None:
    product = product_of(node)
    if product is None or not product.norm:
        return None
    w, bias, dtype = product.b, product.bias, node.result.dtype
    given = [w, *product.norm, *filter(None, [bias])]
    need(all(value.constant is not None for value in given), "the weights are not frozen; see freeze=True")
    need(w.dtype == dtype and dtype != np.float16, f"{w.dtype} weights would be rounded too coarsely")
    weights, *norm = (graph.device.holding(value.node.settings) for value in given)
    offset, gain = affine_of(product.settings.alpha.real, norm.pop() if bias else None, norm, product.settings.eps)
    scale = quietly(lambda: (weights * _gain_of_each_weight(product, gain)).astype(dtype))
    scaled = derived(
        graph, (product.op, _groups(product), product.settings.alpha, product.settings.eps), [w, *product.norm], scale
    )
    with np.errstate(all="ignore"):
        folded = product._replace(b=scaled, bias=constant(offset.astype(dtype)), norm=()).set(alpha=1)
    return {node.result: folded.same_result()}


def _flushed(graph: Graph, value: Value, dtype: np.dtype) -> Value:
    """A dead filter's bias would hand subnormal values on to the next layer."""
    if value.constant is None or value.dtype.newbyteorder("=") != dtype or dtype.kind != "f":
        return value
    return derived(graph, flushed, [value], lambda: flushed(value.node.settings)[...], value.shape)


@rewrite("freeze")
def pack_weights(node: Node, graph: Graph) -> Replacement | None:
    product = product_of(node)
    if product is None or product.op not in (CONV, CONV_TRANSPOSE, GEMM, LINEAR) or product.b.constant is None:
        return None
    if Size in map(type, product.b.shape):
        if not graph.has_plain_twin:
            return None
        replaced(product.b.shape, pinned)
    if graph.device is CPU:  # GPUs multiply subnormal values at full speed
        dtype = working_dtype(node.result.dtype)
        product = product._replace(
            b=_flushed(graph, product.b, dtype), bias=product.bias and _flushed(graph, product.bias, dtype)
        )
    return {node.result: product.set(frozen=True).same_result()}
