"""Takes nested dicts, lists and tuples apart, and puts them together again."""

import collections
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple


class Nest(NamedTuple):
    """A container without its leaves, for each of which stands a None."""

    kind: type
    keys: tuple[Any, ...] | None  # of a dict
    items: tuple["Nest | None", ...]


def flatten(value: Any) -> tuple[list[Any], Nest | None]:
    leaves: list[Any] = []

    def visit(item: Any) -> Nest | None:
        if isinstance(item, dict):
            return Nest(type(item), tuple(item), tuple(map(visit, item.values())))
        if isinstance(item, list | tuple):
            return Nest(type(item), None, tuple(map(visit, item)))
        leaves.append(item)
        return None

    return leaves, visit(value)


def unflatten(nest: Nest | None, leaves: Iterable[Any]) -> Any:
    return _filled(nest, iter(leaves))


def _filled(nest: Nest | None, leaves: Iterator[Any]) -> Any:
    if nest is None:
        return next(leaves)
    items = [next(leaves) if item is None else _filled(item, leaves) for item in nest.items]
    if nest.keys is not None:
        return (dict if nest.kind is collections.defaultdict else nest.kind)(zip(nest.keys, items, strict=True))
    return getattr(nest.kind, "_make", nest.kind)(items)


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    leaves, nest = flatten(value)
    return unflatten(nest, map(function, leaves))


def are_alike(a: Nest | None, b: Nest | None) -> bool:
    """But for the kinds of containers, and the order of keys."""
    if a is None or b is None:
        return a is b
    if (a.keys is None) != (b.keys is None):
        return False
    ours, theirs = (dict(zip(each.keys or range(len(each.items)), each.items, strict=True)) for each in (a, b))
    return ours.keys() == theirs.keys() and all(are_alike(item, theirs[key]) for key, item in ours.items())


def leaves_like(nest: Nest | None, value: Any, name: str) -> list[Any]:
    """The items of `value` where the nest has its leaves. A None, or a key left out, stands for all below it."""
    if nest is None:
        return [value]
    if value is None:
        items: list[Any] = [None] * len(nest.items)
    elif nest.keys is not None and isinstance(value, dict) and value.keys() <= set(nest.keys):
        items = [value.get(key) for key in nest.keys]
    elif nest.keys is None and isinstance(value, list | tuple) and len(value) == len(nest.items):
        items = list(value)
    else:
        fits = f"a list or tuple of {len(nest.items)}" if nest.keys is None else f"a dict with the keys {nest.keys}"
        raise ValueError(f"{name} must be nested like the result, which has {fits} there")
    return [leaf for part, item in zip(nest.items, items, strict=True) for leaf in leaves_like(part, item, name)]
