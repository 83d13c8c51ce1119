"""The working copy of a trace, which rewrites edit."""

import heapq
import itertools
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

from numkern.fusion.graph.nodes import INPUT, OUTPUT, Deferred, Node, Value, ancestors
from numkern.kernels.core.devices import Device


class Graph:
    """It holds the nodes that its outputs need, and no others."""

    def __init__(self, device: Device, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        self.device, self.inputs = device, list(inputs)
        self.end = Node(OUTPUT, outputs, None, ())
        self.kept: set[Node] = set()  # a user's kernel accepts these, so they stay as they were called
        # A template must agree to the last bit with a plain program of the same trace, if there can be one.
        # It then folds even a constant that depends on sizes, which pins them.
        self.has_plain_twin = True
        self.alike: dict[Hashable, Node] = {}  # for `common_nodes`, by what they compute. Entries may be out of date
        self.alike_but_for_sizes: dict[Hashable, list[Node]] = {}
        # No edit may look at all the readers of a value, or all the inputs of a node: either may have thousands.
        self._readers: dict[Value, dict[Node, list[int]]] = {}  # with its places among each one's inputs
        self._uses: dict[Node, int] = {self.end: 1}  # of all its results
        self._order: list[Node] | None = None
        for place, value in enumerate(outputs):
            self._connect(self.end, place, value)

    @classmethod
    def copied(cls, device: Device, inputs: Sequence[Value], outputs: Sequence[Value]) -> "Graph":
        """The part of a trace that leads from these values to those."""
        copies = {value: Node(INPUT, (), None, (value.type,), value.node.source).result for value in inputs}
        for node in ancestors(outputs, known=inputs):
            copy = Node(
                node.op, (value and copies[value] for value in node.inputs), node.settings, node.types, node.source
            )
            made = node.op.expand(copy.given, device) if isinstance(node.op, Deferred) else copy.results
            for value, copied in zip(node.results, made, strict=True):
                copies.setdefault(value, copied)
        return cls(device, [copies[value] for value in inputs], [copies[value] for value in outputs])

    @property
    def outputs(self) -> list[Value]:
        return self.end.given

    def __contains__(self, node: Node) -> bool:
        return node in self._uses

    def readers(self, value: Value) -> Collection[Node]:
        """`end` reads the outputs."""
        return self._readers.get(value, ())

    def is_read_once(self, value: Value) -> bool:
        readers = self._readers.get(value, {})
        return len(readers) == 1 and len(next(iter(readers.values()))) == 1

    def _followers(self, node: Node) -> list[Node]:
        return [reader for position in range(len(node.types)) for reader in self.readers(Value(node, position))]

    def leads_to(self, sources: Iterable[Value], targets: Iterable[Value]) -> bool:
        """Whether any of the targets is one of the sources, or is computed from one.

        It searches from both ends in turns, since either side may be as large as the graph.
        """
        sources, targets = set(sources), set(targets)
        later, earlier = [reader for value in sources for reader in self.readers(value)], list(targets)
        ends, seen_later, seen_earlier = {value.node for value in targets}, set(), set()
        while later and earlier:
            if (node := later.pop()) in ends or (value := earlier.pop()) in sources:
                return True
            if node not in seen_later:
                seen_later.add(node)
                later += self._followers(node)
            if value.node not in seen_earlier:
                seen_earlier.add(value.node)
                earlier += value.node.given
        return not sources.isdisjoint(targets)

    def nodes(self) -> list[Node]:
        """In an order in which they can run."""
        if self._order is None:
            self._order = self._sorted()
        return self._order

    def _sorted(self) -> list[Node]:
        followers: dict[Node, list[Node]] = {node: [] for node in self._uses}
        for value, readers in self._readers.items():
            followers[value.node] += readers
        waiting = Counter(itertools.chain.from_iterable(followers.values()))
        places = {node: (node.number, place, node) for place, node in enumerate(self._uses)}
        ready, order = sorted(place for node, place in places.items() if node not in waiting), []
        while ready:
            order.append(node := heapq.heappop(ready)[2])
            for reader in followers[node]:
                waiting[reader] -= 1
                if not waiting[reader]:
                    heapq.heappush(ready, places[reader])
        order.remove(self.end)
        return order

    def replace(self, replacements: Mapping[Value, Value], when: int) -> None:
        """New nodes get the number `when`."""
        changes: dict[Node, dict[int, Value]] = {}
        for old, new in replacements.items():
            for reader, places in self._readers.get(old, {}).items():
                changes.setdefault(reader, {}).update(dict.fromkeys(places, new))
        for reader, inputs in changes.items():
            if reader in self:
                self.rewire(reader, inputs, when)

    def rewire(self, node: Node, changes: Mapping[int, Value], when: int) -> None:
        """Give it other inputs in these places."""
        before, inputs, self._order = node.inputs, list(node.inputs), None
        changes = {place: value for place, value in changes.items() if value != before[place]}
        for place, value in changes.items():
            inputs[place] = value
            for added in self._connect(node, place, value):
                added.number = when
        node.inputs = tuple(inputs)
        for place in changes:
            self._disconnect(node, place, before[place])

    def _connect(self, reader: Node, place: int, value: Value) -> list[Node]:
        pending, added = [(reader, place, value)], []
        while pending:
            reader, place, value = pending.pop()
            self._readers.setdefault(value, {}).setdefault(reader, []).append(place)
            if (node := value.node) not in self._uses:
                added.append(node)
                pending += [(node, place, each) for place, each in enumerate(node.inputs) if each][::-1]
            self._uses[node] = self._uses.get(node, 0) + 1
        return added

    def _disconnect(self, reader: Node, place: int, value: Any) -> None:
        pending = [(reader, place, value)]
        while pending:
            reader, place, value = pending.pop()
            readers, node = self._readers[value], value.node
            readers[reader].remove(place)
            if not readers[reader]:
                del readers[reader]
            self._uses[node] -= 1
            if not readers:
                del self._readers[value]
            if not self._uses[node]:
                del self._uses[node]
                pending += [(node, place, each) for place, each in enumerate(node.inputs) if each]
