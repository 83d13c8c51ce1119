"""Rewrites that users register."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from numkern.dispatch.planning import by_name
from numkern.dispatch.registry import editing
from numkern.fusion.graph.graph import Graph
from numkern.fusion.graph.nodes import Node, Value
from numkern.fusion.rewrites.engine import Declined, Replacement, Rewrite, named
from numkern.fusion.tracing.context import Trace
from numkern.fusion.tracing.tracer import Tracer, value_of

_registered: tuple[Rewrite, ...] = ()


@dataclass(frozen=True)
class TracedCall:
    """One call in a traced function, as a rewrite sees it."""

    op: str  # the name of a numkern op, a ufunc, or "sum", "reshape" and so on
    inputs: tuple[Any, ...]  # traced arrays, and None for one that was left out
    attrs: Mapping[str, Any]  # the other arguments of a numkern op, by name
    source: str


def registered() -> tuple[Rewrite, ...]:
    return _registered


def register(function: Callable[[TracedCall], Any], tags: Iterable[str]) -> None:
    """It replaces a rewrite of the same name."""
    global _registered

    def replacements(node: Node, trace: Trace) -> list[Value]:
        inputs = tuple(value and Tracer(trace, value, is_argument=True) for value in node.inputs)
        attrs = MappingProxyType(by_name(node.settings) if hasattr(node.settings, "_asdict") else {})
        answer = function(TracedCall(node.name, inputs, attrs, str(node.source)))
        if isinstance(answer, str):
            raise Declined(answer)
        answers = answer if isinstance(answer, tuple | list) else [answer]
        return [value_of(trace, each) for each in answers if each is not None]

    def adapter(node: Node, graph: Graph) -> Replacement | None:
        values = Trace(snapshots=True, device=graph.device).run(functools.partial(replacements, node))
        if values and len(values) != len(node.results):
            raise TypeError(f"it gave {len(values)} arrays in place of {len(node.results)}")
        return dict(zip(node.results, values, strict=False))

    made = named(function.__name__, tags, adapter)
    with editing:
        _registered = tuple(({each.name: each for each in _registered} | {made.name: made}).values())
