"""Settles the phase of a spectrum's real bins, where a file leaves it to rounding errors.

PyTorch's exporter spells `atan2(imag, real)` with the test `imag > 0`. A real signal's first and middle bins have
an imaginary part of 0, so a negative value there gets -π, where the model was trained with +π. Vocoders such as
Kokoro's feed that phase to their layers. Unless a frame's length is a power of two, ONNX Runtime's transform has noise
in place of the 0, and picks either sign. Only there is the 0 made exact and the test read as `imag >= 0`, so no value
changes that the runtimes agree on.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from numkern.onnx.operators import OPERATORS
from numkern.onnx.reading.graph import Graph, Node


class _Formulas:
    def __init__(self, nodes: Sequence[Node], constants: Mapping[str, np.ndarray]) -> None:
        self.makers = {name: node for node in nodes for name in node.outputs if name}
        self._constants = constants

    def operands(self, name: str, kind: str) -> tuple[str, ...]:
        """Returns those of the node that makes the value, if it is of that kind."""
        node = self.makers.get(name)
        return node.inputs if node and node.operator is OPERATORS[kind] else ()

    def number(self, name: str) -> float:
        array = self._constants.get(name)
        return array.item() if array is not None and array.size == 1 and array.dtype.kind in "if" else math.nan

    def beside(self, name: str, kind: str, number: float) -> str:
        """Returns the first operand if the second is that number, and otherwise the empty name."""
        operands = self.operands(name, kind)
        return operands[0] if operands and math.isclose(self.number(operands[1]), number, rel_tol=1e-6) else ""

    def noisy_transform_of(self, imaginary: str) -> Node | None:
        """Returns the STFT whose imaginary part that is, unless its length is a power of two."""
        spectrum = self.beside(imaginary, "Gather", 1)
        if not spectrum or self.makers[imaginary].attributes["axis"] not in (3, -1):
            return None
        while self.operands(spectrum, "Transpose") and self.makers[spectrum].attributes.get("perm", [])[-1:] == [3]:
            (spectrum,) = self.operands(spectrum, "Transpose")
        if not (operands := self.operands(spectrum, "STFT")):
            return None
        window, length = (*operands, "", "")[2:4]
        count = self._constants[window].size if window in self._constants else self.number(length)
        return self.makers[spectrum] if isinstance(count, int) and count.bit_count() > 1 else None

    def imaginary_part_in(self, test: str, above: str, below: str) -> str:
        """The arguments are the inputs of a Where. It returns the empty name unless they spell that part of atan2."""
        imaginary, angle = self.beside(test, "Greater", 0), self.beside(above, "Add", math.pi)
        (ratio,) = self.operands(angle, "Atan") or ("",)
        is_atan2 = self.beside(below, "Sub", math.pi) == angle and self.operands(ratio, "Div")[:1] == (imaginary,)
        return imaginary if is_atan2 else ""


def settle(graph: Graph) -> None:
    if not any(node.operator is OPERATORS["STFT"] for node in graph.nodes):
        return
    formulas = _Formulas(graph.nodes, graph.constants)
    readers = Counter([*graph.outputs, *(name for node in graph.nodes for name in node.reads)])
    for node in graph.nodes:
        if node.operator is not OPERATORS["Where"] or readers[node.inputs[0]] > 1:
            continue
        if transform := formulas.noisy_transform_of(formulas.imaginary_part_in(*node.inputs)):
            transform.attributes["clears_real_bins"] = True
            formulas.makers[node.inputs[0]].operator = OPERATORS["GreaterOrEqual"]
