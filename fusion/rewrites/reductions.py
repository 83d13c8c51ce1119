"""Joins a reduction with the pointwise functions around it, and with reductions over the same axes, in one step.

A group works on one *domain*: the shape of what its first reduction reads. Each member's result has a value for each
element of that, or for each row. Members may have other axes of length 1, and read each other through such views.
"""

import functools
import itertools
import math
import operator
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from numkern.dispatch.fused.map_reduce import MAP_REDUCE, MapReduceSettings
from numkern.dispatch.fused.reductions import REDUCTIONS
from numkern.fusion.graph import operations, views
from numkern.fusion.graph.graph import Graph
from numkern.fusion.graph.nodes import Node, Shape, Value
from numkern.fusion.rewrites.chains import LONGEST, can_share_lanes, described, is_pointwise, lanes_of, numbered
from numkern.fusion.rewrites.engine import Replacement, Rewrite, planning_step
from numkern.kernels.mapreduce.problem import MOST_ARRAYS

_MAP_REDUCE = planning_step("map_reduce", "fusion")
_NEAR = 16  # reductions that are so many nodes apart may join unconnected, since that keeps nothing alive for long


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def _long_from_end(shape: Shape) -> list[int]:
    return [axis - len(shape) for axis in _long_axes(shape)]


def _squeezed(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def _is_transparent(node: Node) -> bool:
    return node.op is views.BROADCAST or (node.op is views.RESHAPE and views.keeps_axes(node))


def _origin(value: Value) -> tuple[Value, list[int]]:
    """What a value is a transparent view of, and the value's axes, from the end, that have the long axes of that."""
    passed = []
    while _is_transparent(value.node):
        passed.append(value.node)
        value = value.node.input(0)
    axes = _long_from_end(value.shape)
    for node in reversed(passed):
        if node.op is views.RESHAPE:
            before, after = _long_from_end(node.input(0).shape), _long_from_end(node.result.shape)
            axes = [after[before.index(axis)] for axis in axes]
    return value, axes


def _readers(graph: Graph, value: Value) -> Iterator[Node]:
    pending = list(graph.readers(value))[::-1]
    while pending:
        if _is_transparent(reader := pending.pop()):
            pending += list(graph.readers(reader.result))[::-1]
        else:
            yield reader


class _Group:
    def __init__(self, graph: Graph, first: Node, ancestry: "_Ancestry") -> None:
        self._graph, self._ancestry = graph, ancestry
        self.shape, self.axes = first.input(0).shape, first.settings.axes
        self._per_row = tuple(1 if axis in self.axes else size for axis, size in enumerate(self.shape))
        self.members = [first]

    def is_own_reduction(self, node: Node) -> bool:
        return node.op in REDUCTIONS and (node.input(0).shape, node.settings.axes) == (self.shape, self.axes)

    def _shape_of(self, node: Node) -> Shape | None:
        """Of its result, on the domain's axes."""
        own = _squeezed(node.result.shape)
        return next((shape for shape in (self.shape, self._per_row) if _squeezed(shape) == own), None)

    def _domain_axes(self, reader: Node) -> dict[int, int]:
        """For the long axes of a member's operands, from the end."""
        own = reader.input(0).shape if reader.op in REDUCTIONS else reader.result.shape
        placed = self.shape if reader.op in REDUCTIONS else self._shape_of(reader) or ()
        return {axis - len(own): at for axis, at in zip(_long_axes(own), _long_axes(placed), strict=True)}

    def _outside(self, members: Sequence[Node]) -> dict[tuple[Value, Shape], None] | None:
        """What they read from others, with its shape on the domain's axes. None if they misread one of their own."""
        found: dict[tuple[Value, Shape], None] = {}
        for reader in members:
            places = self._domain_axes(reader)
            for operand in reader.given:
                origin, axes = _origin(operand)
                shape = self._placed([places[axis] for axis in axes])
                if origin.node in members and shape != self._shape_of(origin.node):
                    return None
                if origin.node not in members and origin.number is None:
                    found[origin, shape] = None
        return found

    def _placed(self, axes: Sequence[int]) -> Shape:
        return tuple(size if axis in axes else 1 for axis, size in enumerate(self.shape))

    def _needed_elsewhere(self, members: Sequence[Node]) -> list[Node]:
        return [node for node in members if any(each not in members for each in _readers(self._graph, node.result))]

    def admits(self, node: Node) -> bool:
        fits = self.is_own_reduction(node) or (is_pointwise(node) and self._shape_of(node) is not None)
        if not fits or node in self.members or node in self._graph.kept or isinstance(lanes_of(node), str):
            return False
        readers, members = list(_readers(self._graph, node.result)), [*self.members, node]
        if is_pointwise(node) and all(each.op in REDUCTIONS and not self.is_own_reduction(each) for each in readers):
            return False  # with them, its result need not be written
        outside = self._outside(members) if len(members) <= LONGEST and can_share_lanes(members) else None
        if outside is None or len(outside) + len(self._needed_elsewhere(members)) > MOST_ARRAYS:
            return False
        return not self._ancestry.leads(members, [value.node for value, _ in outside])

    def replacement(self) -> Replacement:
        members = sorted(self.members, key=self._ancestry.places.__getitem__)
        inputs = {key: views.reshape(*key) for key in self._outside(members) or ()}

        def operand_of(reader: Node, given: Value | np.generic) -> Value | np.generic:
            if not isinstance(given, Value):
                return given
            (origin, axes), places = _origin(given), self._domain_axes(reader)
            return inputs.get((origin, self._placed([places[axis] for axis in axes])), origin)

        steps = {}
        for node in members:
            name, operands, dtypes = described(node)
            steps[node.result] = name, [operand_of(node, each) for each in operands], dtypes
        given = self._needed_elsewhere(members)
        formula = numbered(steps, list(inputs.values()))._replace(results=tuple(map(members.index, given)))
        shapes = tuple(self._shape_of(node) or () for node in given)
        settings = MapReduceSettings(formula, self.shape, self.axes, shapes)
        merged = operations.call(MAP_REDUCE, list(inputs.values()), settings)
        pairs = zip(given, merged.results, strict=True)
        return {node.result: views.reshape(value, node.result.shape) for node, value in pairs}


class _Ancestry:
    """Which of a graph's first nodes each node is computed from, as the bits of an int."""

    def __init__(self, graph: Graph) -> None:
        self.order = graph.nodes()
        self.places = {node: place for place, node in enumerate(self.order)}
        self._bits: dict[Node, int] = {}
        for node in self.order:
            self._of(node)

    def _of(self, node: Node) -> int:
        if node not in self._bits:
            own = self._own([node]) if node in self.places else 0
            self._bits[node] = own | self._union([value.node for value in node.given])
        return self._bits[node]

    def _union(self, nodes: Sequence[Node]) -> int:
        return functools.reduce(operator.or_, map(self._of, nodes), 0)

    def _own(self, nodes: Sequence[Node]) -> int:
        return sum(1 << self.places[node] for node in nodes)

    def leads(self, sources: Sequence[Node], targets: Sequence[Node]) -> bool:
        return bool(self._own(sources) & self._union(targets))

    def merge(self, nodes: Sequence[Node]) -> None:
        """What follows from one of them now follows from all."""
        own, all_bits = self._own(nodes), self._union(nodes)
        self._bits.update({node: bits | all_bits for node, bits in self._bits.items() if bits & own})


def joining(graph: Graph) -> Rewrite:
    """The rewrite, for one sweep over this graph."""
    ancestry = functools.cache(lambda: _Ancestry(graph))

    def join(first: Node, graph: Graph) -> Replacement | None:
        if first.op not in REDUCTIONS or isinstance(lanes_of(first), str):
            return None
        if not 0 < math.prod(first.result.shape) < math.prod(first.input(0).shape):
            return None
        group, place = _Group(graph, first, ancestry()), ancestry().places[first]
        later = (node for node in ancestry().order[place:] if node in graph)
        near = filter(group.is_own_reduction, itertools.islice(later, _NEAR))
        pending = deque([*_neighbours(graph, first), *near])
        while pending:  # a node that is turned down is tried again when its next neighbour joins
            if (node := pending.popleft()) in graph and group.admits(node):
                group.members.append(node)
                pending += _neighbours(graph, node)
        if len(group.members) == 1:
            return None
        ancestry().merge(group.members)
        return group.replacement()

    return _MAP_REDUCE._replace(function=join)


def _neighbours(graph: Graph, node: Node) -> list[Node]:
    return [*(_origin(value)[0].node for value in node.given), *_readers(graph, node.result)]
