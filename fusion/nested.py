"""Takes nested dicts, lists and tuples apart, and puts them together again."""

import collections
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

MOST_DEPTH, MOST_ITEMS = 64, 1 << 20


class Nest(NamedTuple):
    """A container without its leaves, for each of which stands a None."""

    kind: type
    keys: tuple[Any, ...] | None  # of a dict
    items: tuple["Nest | None", ...]


def flatten(value: Any) -> tuple[list[Any], Nest | None]:
    leaves: list[Any] = []
    count = 0

    def visit(item: Any, depth: int) -> Nest | None:
        nonlocal count
        if not isinstance(item, dict | list | tuple):
            leaves.append(item)
            return None
        if depth > MOST_DEPTH:
            raise ValueError(f"dicts, lists and tuples nest more than {MOST_DEPTH} deep here, or one holds itself")
        if (count := count + len(item)) > MOST_ITEMS:
            raise ValueError(f"dicts, lists and tuples hold more than {MOST_ITEMS} items here; put numbers in arrays")
        keys, items = (tuple(item), item.values()) if isinstance(item, dict) else (None, item)
        return Nest(type(item), keys, tuple([visit(each, depth + 1) for each in items]))

    return leaves, visit(value, 0)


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
