"""Decides how each value lies in memory, and in which buffer.

Kernels read and write any strides. So a layout costs nothing to enter or to leave, and a step can write straight into
a result of the function or into its part of a concat.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from numkern.dispatch.fused.copies import CONCAT_REST, REORDER, ReorderSettings, RestSettings
from numkern.dispatch.ops.pieces import CONCAT
from numkern.dispatch.ops.rules import layout_of
from numkern.dispatch.planning import outcome_of
from numkern.dispatch.registry import Op
from numkern.fusion.graph import operations, views
from numkern.fusion.graph.graph import Graph
from numkern.fusion.graph.nodes import CONSTANT, INPUT, Node, Value, on_behalf_of
from numkern.fusion.graph.views import View
from numkern.fusion.rewrites.engine import Rewriter, planning_step
from numkern.kernels.core.specs import Spec

CHANNELS_LAST = planning_step("channels_last", "layout")
INTO_CONCAT = planning_step("into_concat", "layout")

_FEWEST_CHANNELS = 8  # with fewer, vectors had better run along the pixels


@dataclass(eq=False)
class Buffer:
    spec: Spec  # dense
    is_result: bool = False  # it is a new array on each call; the others are parts of the workspace

    @property
    def nbytes(self) -> int:
        return self.spec.size * self.spec.dtype.itemsize


class Home(NamedTuple):
    buffer: Buffer
    offset: int
    spec: Spec


def _natural_results(node: Node, specs: dict[Value, Spec], out: Any = None) -> Sequence[Spec | None]:
    given = [value and specs[value] for value in node.inputs]
    if isinstance(node.op, Op):
        return outcome_of(node.op, [*given, out], node.settings).results
    if node.op is CONSTANT:
        return [node.result.constant_spec]
    shape, dtype = node.result.type
    if isinstance(node.op, View):
        return [node.op.of_spec(specs[node.input(0)], node.settings) or Spec.dense(shape, dtype)]
    whole = (spec for spec in given if spec and spec.shape == shape and spec.is_dense(spec.memory_order()))
    return [Spec.dense(shape, dtype, next(map(Spec.dense_order, whole), None))]


def out_of(node: Node, spec_of: Callable[[Value], Spec | None]) -> Any:
    """What its rule takes for `out`."""
    for_each = isinstance(node.op, Op) and node.op.out_for_each
    return tuple(map(spec_of, node.results)) if for_each else spec_of(node.result)


def natural_specs(graph: Graph, inputs: Sequence[Spec]) -> dict[Value, Spec]:
    """As the values would lie if each node were a call of its own."""
    specs = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes():
        if node.op is not INPUT:
            specs.update(zip(node.results, filter(None, _natural_results(node, specs)), strict=True))
    return specs


def base_of(value: Value) -> Value:
    while isinstance(value.node.op, View):
        value = value.node.input(0)
    return value


def _is_rigid(value: Value) -> bool:
    first = value.node.op.rigid_from
    return first is not None and value.position >= first


class Placement:
    """`homes` has the results of the steps, `specs` every value, and `results` a buffer for each output."""

    def __init__(
        self, graph: Graph, inputs: Sequence[Spec], orders: Sequence[tuple[int, ...] | None], rewriter: Rewriter
    ) -> None:
        self.graph, self._rewriter = graph, rewriter
        self.homes: dict[Value, Home] = {}
        self.specs = dict(zip(graph.inputs, inputs, strict=True))
        self.nodes: list[Node] = []
        # Users' code gets its arrays as it would in an unfused function.
        theirs = [node for node in graph.kept if node in graph]
        natural = natural_specs(graph, inputs) if theirs else {}
        self._pinned = {v: natural[v] for node in theirs for v in (*map(base_of, node.given), *node.results)}
        self._wishes = self._wished_specs()
        self.results = self._place_outputs(orders)
        for node in reversed(graph.nodes()):
            if node.op is CONCAT and node not in graph.kept:
                self._place_pieces(node)
        for node in graph.nodes():
            self._settle(node)

    def _wished_specs(self) -> dict[Value, Spec]:
        """Convolutions write their channels last, and the other ops follow their inputs."""
        wishes = dict(self.specs)
        for node in self.graph.nodes():
            if node.op is INPUT:
                continue
            out = self._pinned.get(node.result) or self._channels_last(node) or self._like_inputs(node, wishes)
            wishes.update(zip(node.results, filter(None, _natural_results(node, wishes, out)), strict=True))
            if node.op is views.RESHAPE and not self._rewriter.excludes(CHANNELS_LAST):
                self._spare_a_copy(node, wishes)
        return wishes

    def _spare_a_copy(self, reshape: Node, wishes: dict[Value, Spec]) -> None:
        """Has the step before a reshape write in an order for which that is a view, as when heads are joined."""
        x = source = reshape.input(0)
        order = None
        if x.node.op is views.TRANSPOSE:
            source, order = x.node.input(0), x.node.settings
        if self._is_movable(source) and views.reshaped(wishes[x], reshape.settings) is None:
            wishes[source] = Spec.dense(*source.type, order)
            wishes[x] = Spec.dense(*x.type)

    def _channels_last(self, node: Node) -> Spec | None:
        if not (isinstance(node.op, Op) and node.op.channels_last):
            return None
        shape, dtype = node.result.type
        specs = [value and Spec.dense(*value.type) for value in node.inputs]
        channel = layout_of(shape, outcome_of(node.op, [*specs, None], node.settings).layout).channel
        if channel is None:
            return None
        few = f"{shape[channel]} channels are too few to fill a vector" if shape[channel] < _FEWEST_CHANNELS else None
        if not self._rewriter.allows(CHANNELS_LAST, node, few):
            return None
        return Spec.dense(shape, dtype, sorted(range(len(shape)), key=lambda axis: axis == channel))

    def _like_inputs(self, node: Node, wishes: dict[Value, Spec]) -> Spec | None:
        """Alone, an op falls back to C order for a slice. Here the order of its inputs carries on, if they agree."""
        if not self._is_movable(node.result) or node.op.contracts or node.op.out_for_each:
            return None
        if self._rewriter.excludes(CHANNELS_LAST):
            return None
        shape, dtype = node.result.type
        given = [wishes[value] for value in node.given if len(value.shape) == len(shape)]
        likes = [Spec.dense(shape, dtype, spec.memory_order()) for spec in given if 0 not in spec.strides]
        return likes[0] if likes and all(likes[0].lies_like(other) for other in likes) else None

    def _is_movable(self, value: Value) -> bool:
        has_out = isinstance(op := value.node.op, Op) and (value.position == 0 or op.out_for_each)
        return has_out and value not in self._pinned and not _is_rigid(value)

    def _claim(self, value: Value, home: Home) -> bool:
        """Have the step behind a value write it there, if it can."""
        while (node := value.node).op in (views.TRANSPOSE, views.RESHAPE):
            value = node.input(0)
            is_transpose = node.op is views.TRANSPOSE
            spec = home.spec.pick(np.argsort(node.settings)) if is_transpose else views.reshaped(home.spec, value.shape)
            if spec is None:
                return False
            home = home._replace(spec=spec)
        if not isinstance(node.op, Op) or value in self.homes or value.dtype != home.spec.dtype:
            return False
        # Of an op's further results, statistics and weight gradients lie the same whatever the inputs do.
        is_known = value in self._pinned or len(value.shape) < 2 or value.position in node.op.settled
        if not (
            self._is_movable(value) or ((is_known or _is_rigid(value)) and self._wishes[value].lies_like(home.spec))
        ):
            return False
        self.homes[value] = home
        return True

    def _copy_of(self, value: Value, order: tuple[int, ...], reader: Node) -> Value:
        with on_behalf_of(value.node if reader is self.graph.end else reader):
            return operations.call(REORDER, [value], ReorderSettings(order)).result

    def _place_outputs(self, orders: Sequence[tuple[int, ...] | None]) -> list[Buffer]:
        outputs, buffers = [], []
        for value, order in zip(self.graph.outputs, orders, strict=True):
            order = self._wishes[value].dense_order() if order is None else order
            buffer = Buffer(Spec.dense(value.shape, value.dtype.newbyteorder("="), order), is_result=True)
            if not self._claim(value, Home(buffer, 0, buffer.spec)):
                value = self._copy_of(value, order, self.graph.end)
                self.homes[value] = Home(buffer, 0, buffer.spec)
            outputs.append(value)
            buffers.append(buffer)
        self.graph.rewire(self.graph.end, dict(enumerate(outputs)), self.graph.end.number)
        return buffers

    def _home_of(self, value: Value, spec: Spec) -> Home:
        return self.homes.setdefault(value, Home(Buffer(spec), 0, spec))

    def _place_pieces(self, node: Node) -> None:
        if self._rewriter.excludes(INTO_CONCAT):
            self._rewriter.allows(INTO_CONCAT, node)
            return
        buffer, offset, whole = self._home_of(node.result, self._wishes[node.result])
        axis, in_place = node.settings.axis, []
        for piece in node.given:
            home = Home(buffer, offset, whole._replace(shape=piece.shape))
            in_place.append(math.prod(piece.shape) > 0 and self._claim(piece, home))
            offset += piece.shape[axis] * whole.strides[axis]
        if self._rewriter.allows(
            INTO_CONCAT, node, None if any(in_place) else "no piece is the result of a step alone"
        ):
            node.op, node.settings = CONCAT_REST, RestSettings(node.settings, tuple(in_place))

    def _settle(self, node: Node) -> None:
        if node.op is INPUT:
            return
        if node.op is views.RESHAPE and views.reshaped(self.specs[x := node.input(0)], node.settings) is None:
            copy = self._copy_of(x, tuple(range(len(x.shape))), node)
            self.graph.rewire(node, {0: copy}, node.number)
            self._settle(copy.node)
        out = out_of(node, lambda y: self.homes[y].spec if y in self.homes else self._wishes.get(y))
        for value, spec in zip(node.results, filter(None, _natural_results(node, self.specs, out)), strict=True):
            self.specs[value] = self._home_of(value, spec).spec if isinstance(node.op, Op) else spec
        self.nodes.append(node)
