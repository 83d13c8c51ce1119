"""A convolution or matrix product while rewrites add to its epilogue."""

from typing import Any, NamedTuple

from numkern.dispatch.fused.products import PRODUCTS, ProductSettings
from numkern.dispatch.ops.conv import CONV, CONV_TRANSPOSE
from numkern.dispatch.ops.gemm import GEMM, LINEAR
from numkern.dispatch.ops.rules import layout_of
from numkern.dispatch.registry import Op
from numkern.fusion.graph import operations
from numkern.fusion.graph.nodes import Node, Value, on_behalf_of

_PUBLIC = {fused: public for public, fused in PRODUCTS.items()}


class Product(NamedTuple):
    node: Node  # that it started from
    op: Op  # the public one
    settings: ProductSettings
    a: Value
    b: Value
    bias: Value | None = None
    residual: Value | None = None
    norm: tuple[Value, ...] = ()  # scale, shift, mean and var

    @property
    def is_conv(self) -> bool:
        return self.op in (CONV, CONV_TRANSPOSE)

    @property
    def channel(self) -> int | None:
        """The axis of the result along which the filters, or b's columns, are counted."""
        shape = self.node.result.shape
        if self.is_conv:
            return layout_of(shape, self.settings.product.geometry.layout).channel
        return len(shape) - 1 if self.op in (GEMM, LINEAR) and len(self.b.shape) > 1 else None

    def set(self, **changes: Any) -> "Product":
        return self._replace(settings=self.settings._replace(**changes))

    def result(self) -> Value:
        with on_behalf_of(self.node):
            return operations.call(PRODUCTS[self.op], self._arrays, self.settings).result

    def same_result(self) -> Value:
        """After changes that cannot affect its shape or dtype, which saves asking the rule."""
        return Node(PRODUCTS[self.op], self._arrays, self.settings, self.node.types, self.node.source).result

    @property
    def _arrays(self) -> tuple[Value | None, ...]:
        return (self.a, self.b, self.bias, self.residual, *(self.norm or [None] * 4))


def product_of(node: Node) -> Product | None:
    if node.op in _PUBLIC:
        bias, residual, *rest = node.inputs[2:]
        norm = tuple(filter(None, rest))
        return Product(node, _PUBLIC[node.op], node.settings, node.input(0), node.input(1), bias, residual, norm)
    if node.op not in PRODUCTS:
        return None
    moved = {name: value for name, value in node.settings._asdict().items() if name in ("alpha", "activation")}
    bare = node.settings._replace(**{name: ProductSettings._field_defaults[name] for name in moved})
    bias = next(iter(node.inputs[2:]), None)
    return Product(node, node.op, ProductSettings(bare, **moved), node.input(0), node.input(1), bias)
