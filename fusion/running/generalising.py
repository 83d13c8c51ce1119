"""Takes a user's trace apart into its sizes and the rest, so that traces at other sizes can share a template.

The function has seen plain ints, so nothing says how its sizes follow from each other. Each gets a symbol of its own,
and the rewrites leave the relations that they rely on as guards.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from numkern.dispatch.stamped import numbers_of, places_of, specs_at
from numkern.fusion.graph import views
from numkern.fusion.graph.graph import Graph
from numkern.fusion.graph.nodes import CONSTANT, Node, Type
from numkern.kernels.core.sizes import counted
from numkern.kernels.core.specs import Spec

_SIZED_FIELDS = frozenset({"shape", "x_shape", "w_shape", "size", "sizes", "output_size", "parts"})


def _mapped(sized: Any, change: Callable[[Any], Any]) -> Any:
    """Changes each int, range or tuple of ints."""
    if type(sized) is tuple and not all(type(each) is int for each in sized):
        return tuple([_mapped(each, change) for each in sized])
    return change(sized) if type(sized) in (int, range, tuple) else sized


def _settings_of(node: Node, change: Callable[[Any], Any]) -> Any:
    """Settings that are not named here count as they are, so a change in them needs another template."""
    if node.op in (views.RESHAPE, views.BROADCAST, views.SLICE):
        return _mapped(node.settings, change)
    fields = _SIZED_FIELDS.intersection(getattr(node.settings, "_fields", ()))
    if not fields:
        return node.settings
    return node.settings._replace(**{name: _mapped(getattr(node.settings, name), change) for name in sorted(fields)})


def _flat(sized: Any) -> Sequence[int]:
    if type(sized) is range:
        return sized.start, len(sized)
    return (sized,) if type(sized) is int else sized


def _like(sized: Any, numbers: Sequence[int]) -> Any:
    """It is the inverse of `_flat`."""
    if type(sized) is range:
        return counted(numbers[0], numbers[1], sized.step)
    return numbers[0] if type(sized) is int else tuple(numbers)


class Generalised:
    """Graphs with equal keys differ only in their `numbers`."""

    def __init__(self, graph: Graph, specs: Sequence[Spec]) -> None:
        self._graph = graph
        self._specs = specs
        self._distinct: dict[Hashable, tuple[Any, int]] = {}  # each shape, range or int, with its place among them
        self.constants = []  # The key names them by their ids, so they must live as long as it does.

        names: dict[Any, int] = {value: i for i, value in enumerate(graph.inputs)}
        described: list[Hashable] = [(self._name_of(value.shape), value.dtype) for value in graph.inputs]
        for node in graph.nodes():
            if node.op is CONSTANT:
                self.constants.append(node.settings)
                described.append(self._constant_key(node))
            else:
                types = [each and (self._name_of(each.shape), each.dtype) for each in node.types]
                described.append((node.op, _settings_of(node, self._name_of), *map(names.get, node.inputs), *types))
            for position in range(len(node.types)):
                names.setdefault((node, position), len(names))
        kinds = [(type(sized), len(_flat(sized)), getattr(sized, "step", 1)) for sized, _ in self._distinct.values()]
        self.key: tuple[Hashable, ...] = (*described, *kinds, tuple(map(names.get, graph.outputs)))
        self.numbers = [*numbers_of(specs), *(each for sized, _ in self._distinct.values() for each in _flat(sized))]

    def names(self) -> list[str]:
        """Returns those of the first numbers, for `explain`. Strides have none."""
        names = []
        for place, spec in enumerate(self._specs):
            names += [f"arrays[{place}].shape[{axis}]" for axis in range(len(spec.shape))] + [""] * len(spec.shape)
        return names

    def _name_of(self, sized: Any) -> int:
        key = (range, sized.start, len(sized), sized.step) if type(sized) is range else sized
        return self._distinct.setdefault(key, (sized, len(self._distinct)))[1]

    def _constant_key(self, node: Node) -> Hashable:
        number, array = node.result.number, node.settings
        if number is not None and not any(array.strides):
            return number.tobytes(), array.dtype, self._name_of(array.shape)
        return id(array) if number is None else (number.tobytes(), Spec.of(array))

    def take_sizes(self, sizes: Sequence[Any]) -> list[Spec]:
        """Puts these in the place of the graph's numbers, and returns its inputs' specs."""
        start = len(numbers_of(self._specs))
        specs, others = specs_at(places_of(self._specs), tuple(sizes)), []
        for sized, _ in self._distinct.values():
            own = sizes[start : (start := start + len(_flat(sized)))]
            others.append(_like(sized, own))

        def change(sized: Any) -> Any:
            return others[self._name_of(sized)]

        for node in {*self._graph.nodes(), *(value.node for value in self._graph.inputs)}:
            if node.op is not CONSTANT:
                node.settings = _settings_of(node, change)
            elif node.result.number is None or any(node.settings.strides):
                continue
            node.types = tuple([each and Type(change(each.shape), each.dtype) for each in node.types])
        return [spec._replace(shape=value.shape) for spec, value in zip(specs, self._graph.inputs, strict=True)]
