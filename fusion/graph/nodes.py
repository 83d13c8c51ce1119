"""What a traced function is made of: nodes, each of which applies an operation to values and gives new ones."""

import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from numkern.dispatch.plan import caller
from numkern.kernels.core.sizes import Size, pinned
from numkern.kernels.core.specs import Spec, compact

Shape = tuple[int, ...]


class Type(NamedTuple):
    shape: Shape
    dtype: np.dtype

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(frozen=True, eq=False)
class Marker:
    """An operation that computes nothing."""

    name: str


@dataclass(frozen=True, eq=False)
class Deferred:
    """An operation that stands for many nodes. They are made only if its trace needs a new program."""

    name: str
    expand: Callable[[Sequence["Value"], Any], Sequence["Value"]]  # from its inputs and the device to its results


INPUT = Marker("input")
CONSTANT = Marker("constant")  # its settings are the array
OUTPUT = Marker("output")


class Source(NamedTuple):
    file: str
    line: int | None = None  # without one, `file` describes the place, such as a node of a model

    def __str__(self) -> str:
        return self.file if self.line is None else f"{self.file}:{self.line}"


_inherited: ContextVar[Source | None] = ContextVar("numkern source", default=None)
_numbers = itertools.count()


def source_under_way() -> Source | None:
    return _inherited.get()


def current_source(ours: int = 0) -> Source:
    """The user's line that is being traced, differentiated or rewritten. `ours` calls above the asker are not."""
    if source := _inherited.get():
        return source
    frame, _ = caller(ours + 2)
    return Source(frame.f_code.co_filename, frame.f_lineno)


class on_behalf_of:
    """New nodes get the source of that node. Without one they get the current line, which is then looked up only once.

    It is used in a trace or a compilation, whose context ends with them if Ctrl-C skips `__exit__`.
    """

    def __init__(self, node: "Node | Source | None" = None, ours: int = 0) -> None:
        self._source = node.source if isinstance(node, Node) else node or current_source(ours + 1)

    def __enter__(self) -> None:
        self._token = _inherited.set(self._source)

    def __exit__(self, *_: object) -> None:
        _inherited.reset(self._token)


def refusal(problem: str) -> TypeError:
    error = TypeError(f"{current_source()}: {problem}")
    vars(error)["is_refusal"] = True
    return error


class Node:
    """`op` is one of the dispatcher's ops, a pointwise `Function`, a `View` or a `Marker`. Absent arrays are None."""

    __slots__ = ("inputs", "number", "op", "settings", "source", "types")

    def __init__(
        self,
        op: Any,
        inputs: Iterable["Value | None"],
        settings: Any,
        types: tuple[Type | None, ...],
        source: Source | None = None,
    ) -> None:
        self.op, self.inputs, self.settings, self.types = op, tuple(inputs), settings, types
        self.source = source or _inherited.get() or current_source(2)
        self.number = next(_numbers)  # nodes run in this order, as far as their inputs allow

    @property
    def name(self) -> str:
        return self.op.name

    @property
    def given(self) -> list["Value"]:
        return [value for value in self.inputs if value is not None]

    @property
    def result(self) -> "Value":
        return tuple.__new__(Value, (self, 0))  # twice as quick as its constructor, which small traces notice

    @property
    def results(self) -> list["Value"]:
        if len(self.types) == 1:
            return [self.result]
        return [Value(self, position) for position, type in enumerate(self.types) if type]

    def input(self, position: int) -> "Value":
        value = self.inputs[position]
        assert value is not None
        return value


class Value(NamedTuple):
    node: Node
    position: int  # among its results

    @property
    def type(self) -> Type:
        return self.node.types[self.position]  # type: ignore[return-value]

    @property
    def shape(self) -> Shape:
        return self.node.types[self.position].shape  # type: ignore[union-attr]

    @property
    def dtype(self) -> np.dtype:
        return self.node.types[self.position].dtype  # type: ignore[union-attr]

    @property
    def constant(self) -> np.ndarray | None:
        return self.node.settings if self.node.op is CONSTANT else None

    @property
    def constant_spec(self) -> Spec:
        """A constant's shape may hold sizes along the axes that it is broadcast along. Its array has the example's."""
        pairs = zip(self.shape, self.node.settings.strides, strict=True)
        return Spec(self.shape, tuple([0 if type(size) is Size else stride for size, stride in pairs]), self.dtype)

    @property
    def number(self) -> Any:
        """If it is one constant in every element, that NumPy scalar. What is on a GPU cannot be looked at."""
        array = self.constant
        if not isinstance(array, np.ndarray) or (array.size != 1 and 0 not in array.strides):
            return None
        return array.flat[0] if array.size == 1 or compact(array).size == 1 else None


def constant(array: np.ndarray, shape: Shape | None = None) -> Value:
    """The shape is for one that holds sizes. Only an axis that it is broadcast along can keep its size open."""
    if shape:
        axes = zip(shape, array.shape, array.strides, strict=True)
        shape = tuple([pinned(size) if stride and length > 1 else size for size, length, stride in axes])
    return Node(CONSTANT, (), array, (Type(shape or array.shape, array.dtype),)).result


def placeholder(type: Type) -> Value:
    return Node(INPUT, (), None, (type,)).result


def ancestors(values: Iterable[Value], known: Iterable[Value] = ()) -> list[Node]:
    """The nodes that are needed for these values, if others are known, in the order in which they were made."""
    found: set[Node] = set()
    pending: list[Any] = list(values)
    given = {None, *known}
    while pending:
        value = pending.pop()
        if value not in given and value.node not in found:
            found.add(value.node)
            pending += value.node.inputs
    return sorted(found, key=operator.attrgetter("number"))


def structure_of(inputs: Sequence[Value], outputs: Sequence[Value]) -> tuple[Hashable, list[Value]]:
    """A key that is equal for traces that differ in their constants alone, and those constants."""
    names: dict[Any, int] = {value: i for i, value in enumerate(inputs)}
    described: list[Any] = []
    constants = []
    name_of = names.get
    for node in ancestors(outputs, known=inputs):
        if node.op is CONSTANT:
            constants.append(node.result)
            described.append(True)
        elif len(node.inputs) == 1:  # as for most nodes of a small trace
            described.append((node.op, node.settings, name_of(node.inputs[0])))
        else:
            described.append((node.op, node.settings, *map(name_of, node.inputs)))
        for position in range(len(node.types)):
            names.setdefault((node, position), len(names))  # equal to that value, and quicker to make
    return (tuple(described), tuple([names[value] for value in outputs])), constants
