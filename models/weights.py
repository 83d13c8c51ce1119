"""Finds which of a model's floating tensors training should change. A file seldom says, so their uses decide."""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from numkern.onnx.operators.table import DTYPES
from numkern.onnx.reading.graph import Graph, Node

# The inputs that are statistics or settings, by their places. Training would spoil such a tensor whatever else it is.
_SETTINGS: dict[str, Container[int]] = {
    "BatchNormalization": (3, 4),
    "DequantizeLinear": (1,),
    "QLinearConv": (1, 4, 6),
    "QLinearMatMul": (1, 4, 6),
    "QuantizeLinear": (1,),
    "Pow": (1,),
    "com.microsoft.DequantizeLinear": (1,),
    "com.microsoft.DynamicQuantizeLSTM": (8, 10),
    "com.microsoft.DynamicQuantizeMatMul": (2,),
    "com.microsoft.GatherBlockQuantized": (2,),
    "com.microsoft.MatMulIntegerToFloat": (2, 3),
    "com.microsoft.MatMulNBits": (2, 3),
    "com.microsoft.QAttention": (3, 4),
    "com.microsoft.QEmbedLayerNormalization": (8, 9, 10, 11, 12),
    "com.microsoft.QGemm": (1, 4, 7),
    "com.microsoft.QLinearConcat": range(0, sys.maxsize, 3),
    "com.microsoft.QLinearWhere": (2, 5, 7),
    "com.microsoft.QuantizeLinear": (1,),
    **{f"com.microsoft.QLinear{name}": (1, 4, 6) for name in ("Add", "Conv", "Mul")},
    **{
        f"com.microsoft.QLinear{name}": (1, 3)
        for name in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "ReduceMean", "Sigmoid", "Softmax")
    },
}
# These inputs are no reason to train a tensor, though another use of it may be.
_PASSIVE: dict[str, tuple[int, ...]] = {
    "CastLike": (1,),
    "Clip": (1, 2),
    "NegativeLogLikelihoodLoss": (2,),
    "OneHot": (0, 2),
    "RotaryEmbedding": (1, 2),
    "STFT": (2,),
    "SoftmaxCrossEntropyLoss": (2,),
    "com.microsoft.GroupQueryAttention": (7, 8),
    "com.microsoft.RotaryEmbedding": (2, 3),
}
_WITHOUT_GRADIENT = {
    *("ArgMax", "ArgMin", "Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual"),
    *("Bernoulli", "Ceil", "Floor", "Hardmax", "Multinomial", "RandomNormalLike", "RandomUniformLike", "Round", "Sign"),
}
# Their results hold the values of their first input.
_MOVES = {
    *("Cast", "CastLike", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Tile"),
    *("Transpose", "Unsqueeze"),
}
_ARITHMETIC = {"Abs", "Add", "Clip", "Concat", "Div", "Exp", "Max", "Min", "Mul", "Neg", "Reciprocal", "Sqrt", "Sub"}
_QUANTISERS = ("ConvInteger", "DynamicQuantizeLinear", "MatMulInteger", "QuantizeLinear")
_WHOLE_TYPES = {code for code, dtype in DTYPES.items() if dtype.kind in "biu"}
_MASKING = -1e4  # the mildest number that models add to a score to hide it
_BUFFER = re.compile(r"(running|moving)_(mean|var)|inv_freq")  # the usual names of some tensors that are not trained
_MADE_BY_PYTORCH = re.compile(r"::|/|^\d+$|^(val|scalar_tensor)_")
_KIND_IN_PYTORCH = "pkg.torch.export.graph_signature.InputSpec.kind"


def _nodes_in(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        for subgraph in node.subgraphs.values():
            yield from _nodes_in(subgraph)
        yield node


def _handovers(node: Node) -> Iterator[tuple[str, str]]:
    """Yields the pairs of a name and its source that take values into and out of the node's subgraphs."""
    for body in node.subgraphs.values():
        yield from zip(body.inputs[::-1], node.inputs[::-1], strict=False)
        yield from zip(node.outputs[::-1], body.outputs[::-1], strict=False)
        if node.operator.name == "Loop":
            yield from zip(body.inputs[2:], body.outputs[1:], strict=False)
        elif node.operator.name == "Scan":
            yield from zip(body.inputs[: -node.attributes["num_scan_inputs"]], body.outputs, strict=False)


def _closure(start: Iterable[str], neighbours: Callable[[str], Iterable[str]]) -> set[str]:
    found, pending = {""}, list(start)
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += neighbours(name)
    return found - {""}


class _Uses:
    """Follows a graph's values back to its tensors."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._nodes = graph, list(_nodes_in(graph))
        self._makers = {name: node for node in self._nodes if not node.subgraphs for name in node.outputs if name}
        self._handed = defaultdict[str, list[str]](list)
        followers = defaultdict[str, list[str]](list)
        for node in self._nodes:
            for name, source in _handovers(node):
                self._handed[name].append(source)
                followers[source].append(name)
            if not node.subgraphs and not node.operator.reads_only_shapes:
                for source in self._valued_inputs(node):
                    followers[source] += node.outputs
        given = [name for name in graph.inputs if name not in graph.constants]
        self._data = _closure(given, followers.__getitem__)

        roots = [node for node in self._nodes if self._is_root(node)]
        self._under_roots = self._terms(node.inputs[0] for node in roots)
        variances = {name for name in self._under_roots if name in graph.constants and graph.constants[name].size > 1}
        self._of_variances = _closure(variances, lambda name: set(followers[name]) - self._data)
        self._centred = {node.outputs[0]: node for node in self._nodes if node.operator.name == "Sub"}

    def _kind(self, name: str) -> str:
        """Returns the name of the operator that makes it."""
        return self._makers[name].operator.name if name in self._makers else ""

    @staticmethod
    def _valued_inputs(node: Node) -> list[str]:
        """Returns the inputs from which its results' values come, and not only their sizes or their dtype."""
        if node.operator.name in _MOVES - {"Gather"}:
            return [node.inputs[0]]
        return [name for name in node.inputs if name]

    def _moved_from(self, name: str) -> list[str]:
        return [self._makers[name].inputs[0]] if self._kind(name) in _MOVES else self._handed[name]

    def _origins(self, names: Iterable[str]) -> set[str]:
        """Returns all that have the values of these, in whatever shape or dtype."""
        return _closure(names, self._moved_from)

    def _tensors(self, name: str) -> list[np.ndarray]:
        """Returns the tensors that it is a form of, if it is nothing else."""
        origins = self._origins([name])
        if any(each not in self._graph.constants and not self._moved_from(each) for each in origins):
            return []
        return [self._graph.constants[each] for each in origins if each in self._graph.constants]

    def _terms(self, names: Iterable[str]) -> set[str]:
        """Returns these and the terms of their sums, such as a variance and its epsilon."""

        def sources(name: str) -> Iterable[str]:
            if self._kind(name) not in ("Add", "Sum", "Max"):
                return self._moved_from(name)
            inputs = self._makers[name].inputs
            return [each for each in inputs if name not in self._data or self._is_number(each)]

        return _closure(names, sources)

    def _is_number(self, name: str) -> bool:
        return bool(tensors := self._tensors(name)) and all(each.size == 1 for each in tensors)

    def _is_root(self, node: Node) -> bool:
        if node.operator.name == "Pow":
            return any(each.size == 1 and abs(each.item()) == 0.5 for each in self._tensors(node.inputs[1]))
        return node.operator.name == "Sqrt"

    def _means(self) -> Iterator[str]:
        """Yields what is subtracted from the data before that is scaled, as in `(x - mean) / deviation`."""
        for node in self._nodes:
            if node.operator.name in ("Div", "Mul"):
                for centred, factor in (node.inputs[:2], node.inputs[1::-1]):
                    if factor not in self._data:
                        for each in filter(self._centred.__contains__, self._origins([centred])):
                            data, mean = self._centred[each].inputs
                            is_per_channel = all(array.squeeze().ndim <= 1 for array in self._tensors(mean))
                            if data in self._data and (is_per_channel or factor in self._of_variances):
                                yield mean

    def _is_quantised(self, name: str) -> bool:
        """Whether it counts the steps of a quantisation, or is their size as DynamicQuantizeLinear gives it."""

        def sources(name: str) -> Iterable[str]:
            return self._makers[name].inputs[:1] if self._kind(name) == "Sub" else self._moved_from(name)

        constants, origins = self._graph.constants, _closure([name], sources)
        stored = (constants[each] for each in origins if each in constants)
        is_stored = any(each.dtype in (np.int8, np.uint8) and not _is_zeros_and_ones(each) for each in stored)
        return is_stored or any(self._kind(each) in _QUANTISERS for each in origins)

    def _quantisation_scales(self) -> Iterator[str]:
        """Yields those of the dequantisations that are spelt out."""
        for node in self._nodes:
            if node.operator.name == "Mul":
                for steps, scale in (node.inputs[:2], node.inputs[1::-1]):
                    if scale not in self._data and self._is_quantised(steps):
                        yield scale

    def settings(self) -> set[str]:
        """Returns the values that must not change."""

        def sources(name: str) -> Iterable[str]:
            if name not in self._data and self._kind(name) in _ARITHMETIC:
                return self._makers[name].inputs
            return self._moved_from(name)

        given = [
            name
            for node in self._nodes
            for place, name in enumerate(node.inputs)
            if place in _SETTINGS.get(node.operator.name, ())
        ]
        given += self._quantisation_scales()
        return _closure(given, sources) | self._under_roots | self._origins(self._means())

    def _is_passive(self, node: Node, place: int) -> bool:
        """Whether that input is a constant of the formula, such as a divisor, a bound or a mask."""
        kind, name = node.operator.name, node.inputs[place]
        if place in node.operator.known or place in _SETTINGS.get(kind, ()) or place in _PASSIVE.get(kind, ()):
            return True
        if name in self._data:
            return False
        if kind in ("Add", "Sub") and name in self._of_variances and self._kind(name) in ("Div", "Mul"):
            return True  # the mean's part of a batch norm's shift, as in `beta - mean * scale`
        if (kind, place) in (("Div", 1), ("Reciprocal", 0)):
            return all(
                each in self._graph.constants or self._kind(each) in {*_MOVES, "Add"} for each in self._terms([name])
            )
        if kind in ("Cos", "Sin"):
            return True  # a table of positions
        if kind in ("Max", "Min", "Where"):
            return self._is_number(name)
        return kind in ("Mul", "Sub") and any(map(_is_zeros_and_ones, self._tensors(name)))

    def _trained_through(self, name: str) -> list[str]:
        if name not in self._makers:
            return self._handed[name]
        node = self._makers[name]
        kind = node.operator.name
        if kind in _WITHOUT_GRADIENT or node.operator.reads_only_shapes:
            return []
        if kind == "Cast" and node.attributes.get("to") in _WHOLE_TYPES:
            return []
        return [each for place, each in enumerate(node.inputs) if each and not self._is_passive(node, place)]

    def differentiated(self) -> set[str]:
        """Returns the values that the outputs' gradient reaches, other than as the constants of a formula."""
        epsilons = self._terms(
            node.inputs[-1] for node in self._nodes if node.operator.name in ("Div", "Log", "Reciprocal")
        )
        return _closure(self._graph.outputs, self._trained_through) - {
            name for name in epsilons if self._is_number(name)
        }

    def layer_inputs(self) -> set[str]:
        """Returns the values that are a layer's weights even if they have no axes."""
        layers = (node for node in self._nodes if node.operator.name in ("Gemm", "PRelu"))
        return self._origins(name for node in layers for name in node.inputs[1:])


def _is_zeros_and_ones(array: np.ndarray) -> bool:
    return bool(array.any() and not array.all() and ((array == 0) | (array == 1)).all())


def _hides_scores(array: np.ndarray) -> bool:
    """Whether it is a mask that is added, or holds what no step of training could change."""
    low, high = array.min(), array.max()
    if not (np.isfinite(low) and np.isfinite(high)):
        return True
    return bool(low <= _MASKING and ((array == low) | (array == 0)).all())


def trainable(model: Any, graph: Graph, tensors: Mapping[str, np.ndarray], initializers: Collection[str]) -> list[str]:
    """Returns the names of those of the model's floating tensors that are its weights."""
    uses = _Uses(graph)
    settings, differentiated, of_layers = uses.settings(), uses.differentiated(), uses.layer_inputs()
    kinds = {
        each.name: entry.value
        for each in (*model.graph.input, *model.graph.value_info, *model.graph.initializer)
        for entry in each.metadata_props
        if entry.key == _KIND_IN_PYTORCH
    }
    is_from_pytorch = model.producer_name == "pytorch"

    def is_weight(name: str, array: np.ndarray) -> bool:
        if name in kinds:
            return kinds[name] == "PARAMETER" and name not in settings
        if name in settings or name not in differentiated or _BUFFER.search(name):
            return False
        if not array.size or _hides_scores(array):
            return False
        if array.ndim or name in of_layers:
            return True
        # A lone number is a constant, unless it has the name of a module's attribute.
        return is_from_pytorch and not kinds and name in initializers and not _MADE_BY_PYTORCH.search(name)

    weights = {name: array for name, array in tensors.items() if is_weight(name, array)}
    # Some exporters, such as Paddle's, write the weights as Constant nodes in place of initializers.
    own = [name for name in weights if name in initializers]
    are_most = 2 * sum(weights[name].size for name in own) >= sum(each.size for each in weights.values())
    return own if are_most or (own and is_from_pytorch) else list(weights)
