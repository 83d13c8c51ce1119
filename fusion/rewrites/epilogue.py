"""Moves what follows a convolution or a matrix product into its epilogue."""

import cmath

import numpy as np

from numkern.dispatch.ops.gemm import GEMM, LINEAR
from numkern.dispatch.ops.norm import BATCH_NORM
from numkern.dispatch.ops.rules import broadcasts_to
from numkern.fusion.graph import views
from numkern.fusion.graph.graph import Graph
from numkern.fusion.graph.nodes import Node, Value
from numkern.fusion.rewrites.engine import Replacement, need, need_sole_reader, rewrite
from numkern.fusion.rewrites.products import Product, product_of
from numkern.fusion.rewrites.terms import Term, activation_in, either_way, multiple_of, terms_of


def _open_product(value: Value, reader: Node, graph: Graph) -> Product | None:
    """The product that makes a value, if `reader` can become a part of it."""
    product = product_of(value.node)
    if product:
        need_sole_reader(graph, value)
        need(product.settings.activation is None, f"the {product.op.name} already ends in an activation")
        need(reader.result.type == value.type, f"the {reader.name} changes the shape or dtype of {value.type}")
    return product


def _scaled(product: Product, factor: complex) -> Product:
    if factor == 1:
        return product
    need(not product.bias and not product.norm, "the factor would have to scale the bias too")
    alpha, beta = factor * product.settings.alpha, factor * product.settings.beta
    info = np.finfo(np.promote_types(product.node.result.dtype, np.float32))
    factors = [alpha, beta] if product.residual else [alpha]
    need(all(cmath.isfinite(each) and info.tiny < abs(each) < info.max for each in factors), "the factor is extreme")
    return product.set(alpha=alpha, beta=beta)


def _as_bias(product: Product, term: Term) -> Value | None:
    """None if the bias is taken, or if the term varies along more than the channels."""
    shape, channel, x = product.node.result.shape, product.channel, term.value
    if term.factor != 1 or product.bias or product.norm:
        return None
    if product.op in (GEMM, LINEAR):
        return x if x.shape != shape or product.residual else None
    if not product.is_conv or channel is None:
        return None
    if not broadcasts_to(x.shape, tuple(size if axis == channel else 1 for axis, size in enumerate(shape))):
        return None
    return views.broadcast_to(views.reshape(x, -1), (shape[channel],))


def _with_term(product: Product, term: Term, graph: Graph) -> Product:
    if bias := _as_bias(product, term):
        return product._replace(bias=bias)
    need(not product.residual, f"the {product.op.name} already has a residual")
    inner = multiple_of(term.value.node)
    if inner and graph.is_read_once(term.value) and inner.value.dtype == term.value.dtype == product.node.result.dtype:
        term = Term(term.factor * inner.factor, inner.value)
    return product._replace(residual=term.value).set(beta=term.factor)


def _parts(product: Product, term: Term, graph: Graph) -> list[Term]:
    """A term that is itself `bias + residual`, taken apart."""
    node = term.value.node
    parts = [Term(term.factor * factor, value) for factor, value in terms_of(node)]
    parts.sort(key=lambda part: _as_bias(product, part) is None)
    is_free = graph.is_read_once(term.value) and node not in graph.kept and not product.residual
    fits = parts and is_free and _as_bias(product, parts[0]) and term.value.dtype == product.node.result.dtype
    return parts if fits else [term]


@rewrite("fusion", "epilogue")
def merge_sum(node: Node, graph: Graph) -> Replacement | None:
    """The other term becomes the bias, or else the residual with its factor as beta."""

    def merge(own: Term, other: Term) -> Replacement | None:
        if product := _open_product(own.value, node, graph):
            product = _scaled(product, own.factor)
            for term in _parts(product, other, graph):
                product = _with_term(product, term, graph)
        return product and {node.result: product.result()}

    return either_way(node, merge)


@rewrite("fusion", "epilogue")
def merge_factor(node: Node, graph: Graph) -> Replacement | None:
    term = multiple_of(node)
    product = term and _open_product(term.value, node, graph)
    return {node.result: _scaled(product, term.factor).result()} if term and product else None


@rewrite("fusion", "epilogue")
def merge_activation(node: Node, graph: Graph) -> Replacement | None:
    found = activation_in(node)
    product = found and _open_product(found[1], node, graph)
    return {node.result: product.set(activation=found[0]).result()} if found and product else None


@rewrite("fusion", "epilogue")
def merge_batch_norm(node: Node, graph: Graph) -> Replacement | None:
    product = _open_product(node.input(0), node, graph) if node.op is BATCH_NORM else None
    if product is None:
        return None
    (eps, mode, layout), name, bias = node.settings, product.op.name, product.bias
    need(mode == "spatial", "its statistics are per activation")
    need(eps > 0, "with no eps a variance of 0 gives an infinite gain, whose terms would add up to NaN")
    need(product.channel == (layout.index("C") if layout else 1), f"its channels are not those of the {name}")
    need(not product.residual and not product.norm, f"the {name} already has a residual or a batch norm")
    need(not bias or bias.shape == node.input(1).shape, "the bias does not have one value for each channel")
    repeats_border = name == "conv_transpose" and product.settings.product.geometry.padding_mode != "zeros"
    need(not repeats_border, "the padding of the conv_transpose is added after its epilogue")
    return {node.result: product._replace(norm=tuple(node.given[1:])).set(eps=eps).result()}


REWRITES = (merge_sum, merge_factor, merge_activation, merge_batch_norm)
