"""Takes the scopes out of a model, so that a name means one value wherever it stands."""

import itertools
from collections import ChainMap
from typing import Any

from numkern.onnx.reading.file import graphs_in, subgraphs_of


def initializers_of(graph: Any) -> list[Any]:
    """Returns the tensors that bear the names of its dense and its sparse initializers."""
    return [*graph.initializer, *(each.values for each in graph.sparse_initializer)]


def _own_names(graph: Any) -> list[str]:
    given = [each.name for each in (*graph.input, *initializers_of(graph))]
    return given + [name for node in graph.node for name in node.output if name]


def _rename(graph: Any, names: ChainMap[str, str]) -> None:
    for each in (*graph.input, *graph.output, *graph.value_info, *initializers_of(graph)):
        if each.name in names:
            each.name = names[each.name]
    for node in graph.node:
        for side in (node.input, node.output):
            if any(name in names for name in side):
                side[:] = [names.get(name, name) for name in side]


def make_names_unique(main: Any) -> None:
    """A subgraph's value gets a suffix, as in `w#2`, if the main graph or an earlier subgraph has its name."""
    graphs = list(graphs_in(main))
    if len(graphs) == 1:
        return
    taken = set(_own_names(main))
    reserved = {name for graph in graphs for name in _own_names(graph)}
    numbers = itertools.count(2)

    def visit(graph: Any, outer: ChainMap[str, str]) -> None:
        for subgraph in (each for node in graph.node for each in subgraphs_of(node)):
            own, names = dict.fromkeys(_own_names(subgraph)), outer.new_child()
            for name in filter(taken.__contains__, own):
                names[name] = next(new for number in numbers if (new := f"{name}#{number}") not in reserved)
            taken.update(own)
            _rename(subgraph, names)
            visit(subgraph, names)

    visit(main, ChainMap())


def drop_initializers_from_inputs(main: Any) -> None:
    """Before IR version 4 a subgraph had to list them there, although its node passes nothing for them."""
    for graph in list(graphs_in(main))[1:]:
        constants = {each.name for each in initializers_of(graph)}
        for place in reversed(range(len(graph.input))):
            if graph.input[place].name in constants:
                del graph.input[place]


def hoist_constants(main: Any) -> None:
    """Moves the constants of If, Loop and Scan into the main graph, where a call can replace them."""
    graphs = [main]
    for outer in graphs:
        graphs += [each for node in outer.node if node.op_type in ("If", "Loop", "Scan") for each in subgraphs_of(node)]
    for graph in graphs[1:]:
        main.initializer.extend(graph.initializer)
        main.sparse_initializer.extend(graph.sparse_initializer)
        graph.ClearField("initializer")
        graph.ClearField("sparse_initializer")
        for place in reversed(range(len(graph.node))):
            if (graph.node[place].domain, graph.node[place].op_type) == ("", "Constant"):
                main.node.append(graph.node.pop(place))
