"""What a traced function does to the containers among its arguments, so that the caller's get the same."""

import inspect
import operator
from collections import ChainMap, UserDict, deque
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

from numkern.dispatch.arrays import StandIn
from numkern.fusion.graph.nodes import refusal
from numkern.fusion.tracing import containers, trees
from numkern.fusion.tracing.containers import Form
from numkern.fusion.tracing.reach import Reach

_MOST_WATCHED = 1024  # items in a container that is not copied: looking through a data set would slow every call


class Part:
    """Stands for a leaf or a container of the arguments, by its place among a loan's `parts`."""

    def __init__(self, position: int) -> None:
        self.position = position


class Edited(Part):
    def __init__(self, position: int, form: Form, is_copy: bool) -> None:
        self.position, self.form = position, form  # the new one
        self.is_copy = is_copy  # the function had a copy, and not the caller's own


Edit = tuple[Edited, list[Any]]  # a container, and its new items


class Loan:
    """The copy of some arguments that a function gets, with stand-ins for leaves."""

    def __init__(self, given: Any, opens: Callable[[Any], bool], stand_in: Callable[[Any], Any]) -> None:
        self.parts: list[Any] = []
        self._lent: list[Any] = []  # what the function has for each part
        self.leaves, self.tree = trees.flatten(given, opens, self.parts)
        self.stand_ins = list(map(stand_in, self.leaves))
        self.copy = trees.unflatten(self.tree, self.stand_ins, self._lent)
        self._copied = len(self.parts)  # further parts lie inside leaves
        leaves = set(map(id, self.leaves))
        mutable = [i for i, part in enumerate(self.parts) if type(part) is not tuple and id(part) not in leaves]
        self._before = {i: containers.opened(self._lent[i]) for i in mutable}
        plain = (i for i in self._before if containers.is_plain(self.parts[i]))
        self._originals = {i: containers.opened(self.parts[i]) for i in plain}

    def watch_leaves(self) -> None:
        """A dataclass or a `self` that is not opened reaches the function itself, which may store results in it."""
        pending = [a for a, b in zip(self.leaves, self.stand_ins, strict=True) if a is b and _has_state(a)]
        roots, seen = set(map(id, pending)), set[int]()
        while pending:
            if id(part := pending.pop()) not in seen:
                seen.add(id(part))
                if id(part) in roots or (containers.is_container(part) and _is_small(part)):
                    _, items = self._before[len(self.parts)] = containers.opened(part)
                    pending += items
                self.parts.append(part)
                self._lent.append(part)

    def edits(self) -> list[Edit]:
        """Stand-ins are taken out of the caller's own objects again, in case the call goes on to fail."""
        edits = []
        for position, (old_form, old) in self._before.items():
            form, items = containers.opened(self._lent[position])
            if _is_same((form, items), (old_form, old)):
                continue
            is_copy = position < self._copied
            leaves, tree = self._with_parts(items, self._copied if is_copy else len(self.parts))
            if is_copy or any(isinstance(leaf, StandIn) for leaf in leaves):
                edits.append((Edited(position, form, is_copy), trees.unflatten(tree, leaves)))
                if not is_copy:
                    containers.refill(self.parts[position], old_form, old)
        return edits

    def refuse_shared(self, f: Any, edits: Sequence[Edit]) -> None:
        """A container and f's copy of it part ways when either changes, which matters if f can reach both."""
        changed = [edited.position for edited, _ in edits if edited.is_copy]
        changed += [i for i, old in self._originals.items() if not _is_same(containers.opened(self.parts[i]), old)]
        reachable = Reach([f]) if changed else ()
        for container in (self.parts[position] for position in changed):
            if container in reachable:
                raise refusal(
                    f"the function changes a {type(container).__name__} that it gets as an argument and can also reach "
                    "from outside; use one of the two ways"
                )

    def _with_parts(self, items: list[Any], known: int) -> tuple[list[Any], trees.Tree | None]:
        """Flattened, with a `Part` for each of the first `known` parts that is among them."""
        places = {id(part): place for place, part in enumerate(self._lent[:known])}
        leaves, tree = trees.flatten(items, lambda item: id(item) not in places and containers.is_container(item))
        return [Part(places[id(leaf)]) if id(leaf) in places else leaf for leaf in leaves], tree


def _is_same(now: tuple[Form, list[Any]], before: tuple[Form, list[Any]]) -> bool:
    return len(now[1]) == len(before[1]) and all(map(operator.is_, now[1], before[1])) and now[0] == before[0]


def _has_state(leaf: Any) -> bool:
    if containers.is_container(leaf):
        return _is_small(leaf)
    is_code = inspect.isroutine(leaf) or inspect.isclass(leaf) or inspect.ismodule(leaf)
    return hasattr(leaf, "__dict__") and not (is_code or isinstance(leaf, StandIn | Mapping))


def _is_small(container: Any) -> bool:
    """Other mappings may be files, which must not be read here."""
    if isinstance(container, dict | list | tuple | deque):
        return len(container) <= _MOST_WATCHED
    return not isinstance(container, Mapping) or isinstance(container, UserDict | ChainMap)


def check_edits(edits: Sequence[Edit], parts: Sequence[Any]) -> None:
    for edited, _ in edits:
        container = parts[edited.position]
        name = type(container).__name__
        if isinstance(container, Mapping) and not isinstance(container, MutableMapping):
            raise refusal(f"the function changes an argument's {name}, which is read-only")
        if edited.is_copy and sum(part is container for part in parts) > 1:
            raise refusal(f"the function changes a {name} that is among its arguments twice; pass it once")


def apply_edits(edits: Sequence[Edit], parts: Sequence[Any]) -> None:
    for edited, items in edits:
        filled = trees.mapped(lambda leaf: parts[leaf.position] if isinstance(leaf, Part) else leaf, items)
        containers.refill(parts[edited.position], edited.form, filled)
