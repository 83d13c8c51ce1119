"""Which calls of a frozen function may share a trace."""

import decimal
import functools
import inspect
import io
import numbers
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from numkern.dispatch.arrays import as_array, device_of
from numkern.dispatch.plan import caller
from numkern.fusion.graph.nodes import refusal
from numkern.fusion.tracing import containers, trees
from numkern.fusion.tracing.randomness import is_random
from numkern.fusion.tracing.recording import is_array, named_arguments, numeric_array

_MOST_CHANGES = 16
_SHAPE = "the shape or dtype of "
_SIMPLE = frozenset({bool, int, str, type(None)})


def is_opened(value: Any) -> bool:
    """A container that can be hashed is a setting, unless it holds arrays."""
    if type(value) is np.ndarray:
        return False
    if (is_plain := containers.is_plain(value)) or not containers.is_container(value):
        return is_plain
    return not _can_be_hashed(value) or bool(_arrays_in(value))


def must_be_opened(value: Any) -> bool:
    """The choice for a function that cannot do with stand-ins for the arrays in a container that can be hashed."""
    return containers.is_plain(value) or (containers.is_container(value) and not _can_be_hashed(value))


def unopened_arrays(arguments: Any) -> list[np.ndarray]:
    """Returns the arrays that `is_opened` leads to, but `must_be_opened` does not."""
    leaves = trees.flatten(arguments, must_be_opened)[0]
    return [
        as_array("an argument", array) for leaf in filter(containers.is_container, leaves) for array in _arrays_in(leaf)
    ]


def _can_be_hashed(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _arrays_in(container: Any) -> list[Any]:
    """One that holds itself cannot be opened, so it counts as any other object."""
    try:
        return list(filter(is_array, trees.flatten(container)[0]))
    except ValueError:
        return []


class Signature(NamedTuple):
    key: Hashable  # of the numbers among the arguments, it has only the types
    numbers: list[Any]
    arrays: list[np.ndarray]
    parts: list[Any]


def is_number(leaf: Any) -> bool:
    return type(leaf) in (int, float, complex) or (issubclass(type(leaf), np.number) and leaf.dtype.kind != "m")


def exactly(number: Any) -> Hashable:
    """NaN is equal to itself, and -0.0 is not 0.0."""
    return number if type(number) is int else repr(number) if type(number) is float else np.asarray(number).tobytes()


def signature_of(arguments: Any, opens: Callable[[Any], bool]) -> Signature:
    parts: list[Any] = []
    leaves, tree = trees.flatten(arguments, opens, parts)
    keys, arrays = _keys_of(leaves, of_number=type)
    return Signature((tree, *keys, *_kinds_of_keys(parts)), list(filter(is_number, leaves)), arrays, parts)


def _keys_of(leaves: list[Any], of_number: Callable[[Any], Any] = exactly) -> tuple[list[Any], list[np.ndarray]]:
    arrays, keys = [], []
    for leaf in leaves:
        if is_array(leaf):
            arrays.append(array := numeric_array(leaf))
            keys.append((array.shape, array.dtype, device_of(array)))
        else:
            keys.append(of_number(leaf) if is_number(leaf) else _key_of(leaf))
    return keys, arrays


def _key_of(leaf: Any) -> Any:
    if type(leaf) in _SIMPLE:
        return type(leaf), leaf
    if type(leaf).__hash__ is None:
        raise TypeError(
            f"an argument is a {type(leaf).__name__}, but with freeze=True each must be an array or hashable"
        )
    if _moves_on(leaf):
        raise refusal(
            f"an argument is a {type(leaf).__name__} that gives new values each time, but freeze=True would repeat "
            "the first ones; draw them outside, and pass the array"
        )
    hash(leaf)  # which some objects keep in an attribute from then on
    return _kinds(leaf) if isinstance(leaf, float | complex | np.inexact) else (_kinds(leaf), leaf)  # NaN != NaN


def _moves_on(value: Any) -> bool:
    """A random generator or an iterator, or a method, a partial function or a setting that holds one."""
    if isinstance(value, functools.partial):
        return any(map(_moves_on, (value.func, *value.args, *value.keywords.values())))
    if containers.is_container(value) and _compares_by_value(value):
        return any(map(_moves_on, containers.opened(value)[1]))
    owner = value.__self__ if inspect.isroutine(value) and hasattr(value, "__self__") else value
    return is_random(owner) or (isinstance(owner, Iterator) and not isinstance(owner, io.IOBase))


def _compares_by_value(value: Any) -> bool:
    return type(value).__eq__ is not object.__eq__  # type: ignore[comparison-overlap]


def _kinds(value: Any) -> Any:
    """What tells equal values apart: 1 is not 1.0 or True, and -0.0 is not 0.0."""
    if isinstance(value, float | complex | np.inexact | decimal.Decimal | range):
        return type(value), repr(value)
    if isinstance(value, frozenset):
        return type(value), frozenset((each, _kinds(each)) for each in value)
    if isinstance(value, slice):
        return _kinds((value.start, value.stop, value.step))
    if type(value) in _SIMPLE or not _compares_by_value(value):
        return type(value)
    form, items = containers.opened(value)
    if not containers.is_container(value):  # of a class of the user's, only numbers can be looked at safely
        items = [item for item in items if isinstance(item, numbers.Number | np.generic)]
    return type(value), *map(_kinds, (*(form.keys or ()), *items))


def _kinds_of_keys(parts: list[Any]) -> list[Any]:
    return [_kinds(key) for part in parts if isinstance(part, dict) for key in part if type(key) is not str]


class Retracing:
    """Warns once if an argument keeps changing. Shapes may, for as long as the cache holds their traces."""

    def __init__(self, function: Callable[..., Any], opens: Callable[[Any], bool]) -> None:
        self._opens = opens
        self._function, self._has_warned = function, False
        self._last: dict[str, Any] = {}
        self._changes: Counter[str] = Counter()

    def note(self, arguments: Any, is_full: bool, variable: str | None) -> None:
        """`variable` names what has changed beside the arguments, if anything has."""
        if self._has_warned:
            return
        now = {}
        for name, value in named_arguments(self._function, *arguments).items():
            leaves, tree = trees.flatten(value, self._opens)
            for path, leaf, key in zip(trees.paths(tree), leaves, _keys_of(leaves)[0], strict=True):
                now[f"{_SHAPE}{name}{path}" if is_array(leaf) else name + path] = key
            now[f"what {name} holds"] = tree
        changed = [name for name in now.keys() & self._last.keys() if now[name] != self._last[name]]
        shapes = [name for name in changed if name.startswith(_SHAPE)]
        self._changes.update([variable] if variable else shapes or changed)
        self._last = now
        often = [
            name
            for name, count in self._changes.most_common()
            if is_full or (count >= _MOST_CHANGES and not name.startswith(_SHAPE))
        ]
        if often:
            self._last, self._has_warned = {}, True
            warnings.warn(
                f"{getattr(self._function, '__qualname__', self._function)} is traced again and again, which is slow, "
                f"because {often[0]} keeps changing; pass what changes as an argument, use a number only in "
                "arithmetic and ufuncs, pad arrays to fewer shapes, or leave out freeze=True",
                RuntimeWarning,
                stacklevel=caller()[1],
            )
