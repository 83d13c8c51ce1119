"""Tries rewrites on a graph, and notes what came of them."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from numkern.dispatch.explain import Attempt
from numkern.dispatch.plan import FallbackWarning, caller, is_trial
from numkern.dispatch.registry import OTHER_TAGS
from numkern.fusion.graph.graph import Graph
from numkern.fusion.graph.nodes import Marker, Node, Value, on_behalf_of

Replacement = Mapping[Value, Value]
Function = Callable[[Node, Graph], Replacement | None]


class Declined(Exception):
    """A rewrite is meant for this node, but may not be applied. The message says why."""


class Rewrite(NamedTuple):
    """`function` gives None for a node that it is not meant for. It only makes new nodes, and changes none."""

    name: str
    tags: frozenset[str]
    function: Function


def rewrite(*tags: str) -> Callable[[Function], Rewrite]:
    return lambda function: named(function.__name__, tags, function)


def named(name: str, tags: Iterable[str], function: Function) -> Rewrite:
    made = Rewrite(name, frozenset({name, *tags}), function)
    OTHER_TAGS.update(made.tags)
    return made


def planning_step(name: str, *tags: str) -> Rewrite:
    """A decision about memory, which is excluded and explained like a rewrite."""
    return named(name, tags, lambda node, graph: None)


def need(condition: object, reason: str) -> None:
    if not condition:
        raise Declined(reason)


def need_free(graph: Graph, node: Node) -> None:
    need(node not in graph.kept, f"a registered kernel accepts the {node.name}")


def need_sole_reader(graph: Graph, value: Value) -> None:
    """For a value that a merged step would no longer make."""
    need_free(graph, value.node)
    need(graph.is_read_once(value), f"the result of the {value.node.name} is needed elsewhere too")


class Rewriter:
    def __init__(self, graph: Graph, excluded: frozenset[str]) -> None:
        self._graph, self._excluded = graph, excluded
        self._fired: list[Attempt] = []
        self._declined: dict[tuple[str, Node], str] = {}
        self._failed: set[str] = set()

    def attempts(self) -> list[Attempt]:
        return self._fired + [Attempt(name, str(node.source), why) for (name, node), why in self._declined.items()]

    def excludes(self, rewrite: Rewrite) -> bool:
        return not rewrite.tags.isdisjoint(self._excluded)

    def allows(self, rewrite: Rewrite, node: Node, objection: str | None = None) -> bool:
        """Note that the rewrite fires at this node, or why it does not."""
        if self.excludes(rewrite):
            objection = f"excluded by the tag {min(rewrite.tags & self._excluded)!r}"
        if objection:
            self._declined[rewrite.name, node] = objection
        else:
            self._declined.pop((rewrite.name, node), None)
            self._fired.append(Attempt(rewrite.name, str(node.source)))
        return not objection

    def repeat(self, rewrites: Sequence[Rewrite]) -> None:
        while self.sweep(rewrites):
            pass

    def sweep(self, rewrites: Sequence[Rewrite], *, backwards: bool = False) -> bool:
        """Try each rewrite once at each node. Return whether any fired."""
        fired, nodes = len(self._fired), self._graph.nodes()
        for node in reversed(nodes) if backwards else nodes:
            if not isinstance(node.op, Marker):
                with on_behalf_of(node):
                    for each in rewrites:
                        if node in self._graph and each.name not in self._failed:
                            self._try(each, node)
        return len(self._fired) > fired

    def _try(self, rewrite: Rewrite, node: Node) -> None:
        try:
            replacement = rewrite.function(node, self._graph)
            if not replacement:
                return
            need_free(self._graph, node)
            for old, new in replacement.items():
                if old.type != new.type:
                    raise TypeError(f"it gave {new.type} in place of {old.type}")
        except Declined as reason:
            self.allows(rewrite, node, str(reason))
        except MemoryError:
            raise
        except Exception as error:
            if is_trial.get():
                raise
            self._failed.add(rewrite.name)
            self._declined[rewrite.name, node] = f"failed with {error!r}"
            if not self.excludes(rewrite):
                problem = f"rewrite {rewrite.name!r} failed at {node.source} with {type(error).__name__}: {error}"
                warnings.warn(f"{problem}; going on without it", FallbackWarning, stacklevel=caller()[1])
        else:
            if self.allows(rewrite, node):
                self._graph.replace(replacement, node.number)
