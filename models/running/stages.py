"""Cuts a graph where a size depends on values, or control flow does, into parts that can each be traced whole."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from numkern.onnx.reading.graph import Node, needed_by_value


@dataclass(frozen=True, eq=False)
class Stage:
    """Its programs' keys hold it, so it is equal only to itself."""

    nodes: list[Node]
    is_eager: bool  # it is one node, which runs as it is. The others are compiled
    arrays: list[str]  # the values from earlier stages that are inputs of its program
    known: list[str]  # and those that are built into it
    outputs: list[str]
    ends: list[str]  # the values that no later stage needs
    deciding: frozenset[Node]  # the nodes whose results it needs to know, so that they cannot be steps


def static_nodes(nodes: Sequence[Node], constants: Collection[str]) -> set[Node]:
    """Those whose results are plain arrays in a trace, since they follow from shapes, constants and known values."""
    static, found = {"", *constants}, set()
    for node in nodes:
        operator = node.operator
        is_static = all(name in static or place in operator.known for place, name in enumerate(node.inputs))
        if operator.reads_only_shapes or (is_static and not operator.is_eager and not operator.is_always_traced):
            static.update(node.outputs)
            found.add(node)
    return found


def possibly_plain(stages: Sequence[Stage], constants: Collection[str]) -> set[str]:
    """Returns the values that their stages may compute outside their programs, or that may be no single array."""
    plain: set[str] = set()
    for stage in stages:
        static = static_nodes(stage.nodes, {*constants, *stage.known})
        plain.update(stage.known)
        for node in stage.nodes:
            operator = node.operator
            if node in static or operator.only_hands_on or operator.takes_any_type or "Sequence" in operator.name:
                plain.update(node.outputs)
    return plain


def _groups(nodes: Sequence[Node], static: set[Node]) -> list[list[Node]]:
    """Each node goes as early as it can. Even levels are compiled, and the odd ones between them are eager."""
    ready, known, levels = defaultdict[str, int](int), defaultdict[str, int](int), defaultdict[int, list[Node]](list)
    for node in nodes:
        level = max([0, *map(ready.__getitem__, node.reads)])
        if node.operator.is_eager:
            level |= 1
        else:
            level = max([level, *map(known.__getitem__, node.known)])
            level += level % 2
        levels[level].append(node)
        for name in node.outputs:
            ready[name], known[name] = level, level if node in static else level + 1
    return [
        group
        for level in sorted(levels)
        for group in ([[node] for node in levels[level]] if level % 2 else [levels[level]])
    ]


def stages_of(nodes: Sequence[Node], constants: Collection[str], outputs: Sequence[str]) -> list[Stage]:
    static, later, stages = static_nodes(nodes, constants), set(outputs), []
    for group in reversed(_groups(nodes, static)):
        made = dict.fromkeys(name for node in group for name in node.outputs if name)
        reads = [
            name
            for name in dict.fromkeys(name for node in group for name in node.reads)
            if name not in made and name not in constants
        ]
        needed, is_eager = needed_by_value(group, static.__contains__), group[0].operator.is_eager
        arrays, known = ([name for name in reads if (name in needed) == wanted] for wanted in (False, True))
        results, ends = [name for name in made if name in later], [name for name in reads if name not in later]
        deciding = frozenset(node for node in group if not needed.isdisjoint(node.outputs))
        stages.append(Stage(group, is_eager, arrays, known, results, ends, deciding))
        later.update(reads)
    return stages[::-1]
