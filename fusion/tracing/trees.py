"""Takes nested containers apart, and puts them together again."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from numkern.fusion.tracing.containers import Form, assembled, is_container, opened

MOST_DEPTH, MOST_ITEMS = 64, 1 << 20


class Tree(NamedTuple):
    """A container without its leaves, for each of which stands a None."""

    form: Form
    items: tuple["Tree | None", ...]


def flatten(
    value: Any, opens: Callable[[Any], bool] = is_container, parts: list[Any] | None = None
) -> tuple[list[Any], Tree | None]:
    """`parts` gathers the leaves and the containers, each of those after its items."""
    walk = _Walk(opens, [] if parts is None else parts)
    return walk.leaves, walk.visit([value], 0)[0]


class _Walk:
    def __init__(self, opens: Callable[[Any], bool], parts: list[Any]) -> None:
        self.leaves: list[Any] = []
        self._opens, self._parts, self._count = opens, parts, 0

    def visit(self, items: list[Any], depth: int) -> tuple[Tree | None, ...]:
        trees: list[Tree | None] = []
        opens = self._opens
        for item in items:
            if opens(item):
                if depth > MOST_DEPTH:
                    raise ValueError(f"containers nest more than {MOST_DEPTH} deep here, or one holds itself")
                form, inner = opened(item)
                self._count += len(inner)
                if self._count > MOST_ITEMS:
                    raise ValueError(f"containers hold more than {MOST_ITEMS} items here; put numbers in arrays")
                trees.append(Tree(form, self.visit(inner, depth + 1)))
            else:
                trees.append(None)
                self.leaves.append(item)
            self._parts.append(item)
        return tuple(trees)


def unflatten(tree: Tree | None, leaves: Iterable[Any], parts: list[Any] | None = None) -> Any:
    return _filled((tree,), iter(leaves), [] if parts is None else parts)[0]


def _filled(trees: Iterable[Tree | None], leaves: Iterator[Any], parts: list[Any]) -> list[Any]:
    items = []
    for tree in trees:
        items.append(item := next(leaves) if tree is None else assembled(tree.form, _filled(tree.items, leaves, parts)))
        parts.append(item)
    return items


def mapped(function: Callable[[Any], Any], value: Any, opens: Callable[[Any], bool] = is_container) -> Any:
    leaves, tree = flatten(value, opens)
    return unflatten(tree, map(function, leaves))


def paths(tree: Tree | None) -> list[str]:
    """What follows a name to reach each leaf, such as `[0].w`."""
    if tree is None:
        return [""]
    steps = tree.form.steps(len(tree.items))
    return [step + path for step, item in zip(steps, tree.items, strict=True) for path in paths(item)]


def in_extras(tree: Tree | None, inherited: bool = False) -> list[bool]:
    """For each leaf, whether it is in an attribute that a subclass of dict, list or tuple keeps beside its entries."""
    if tree is None:
        return [inherited]
    if not tree.form.names and not any(tree.items):  # a plain container of leaves, as most are
        return [inherited] * len(tree.items)
    first = len(tree.items) - (0 if tree.form.is_record else len(tree.form.names))
    flags = []
    for i, item in enumerate(tree.items):
        flags += [inherited or i >= first] if item is None else in_extras(item, inherited or i >= first)
    return flags


def _by_label(form: Form, items: Iterable[Any]) -> dict[Any, Any]:
    items = list(items)
    return dict(zip(form.labels(len(items)), items, strict=True))


def are_alike(a: Tree | None, b: Tree | None) -> bool:
    """But for the kinds of containers, and the order of keys."""
    if a is None or b is None:
        return a is b
    ours, theirs = _by_label(*a), _by_label(*b)
    return ours.keys() == theirs.keys() and all(are_alike(item, theirs[label]) for label, item in ours.items())


def leaves_like(tree: Tree | None, value: Any, name: str) -> list[Any]:
    """The items of `value` where the tree has its leaves. A None, or a key left out, stands for all below it."""
    if tree is None:
        return [value]
    form, ours = tree.form, _by_label(*tree)
    given = _by_label(*opened(value)) if is_container(value) else {}
    is_named = form.keys is not None or form.is_record
    entries = len(tree.items) - len(form.names)
    fits = given.keys() <= ours.keys() and (is_named or (isinstance(value, list | tuple) and len(value) == entries))
    if value is not None and not (is_container(value) and fits):
        has = f"the keys {form.names if form.is_record else form.keys}" if is_named else f"a list or tuple of {entries}"
        raise ValueError(f"{name} must be nested like the result, which has {has} there")
    return [leaf for label, part in ours.items() for leaf in leaves_like(part, given.get(label), name)]
