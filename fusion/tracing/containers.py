"""The containers that arrays come in: how each kind is opened, made anew and refilled.

None of a subclass's own methods run, since its `__init__` may take anything. Its attributes are copied as they are.
"""

import argparse
import collections
import dataclasses
import functools
import inspect
import types
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

_PLAIN = (dict, list, tuple)
_WITH_ENTRIES = (*_PLAIN, collections.deque)
# These keep all that they hold in attributes.
_RECORDS = (types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList, collections.ChainMap)


class Form(NamedTuple):
    """A container without its items, which are its entries and then its attributes."""

    kind: type
    keys: tuple[Any, ...] | None = None  # of a mapping's entries
    names: tuple[str, ...] = ()  # of the attributes
    mirrored: tuple[str, ...] | None = ()  # the keys that are attributes too; None if it is its own `__dict__`
    most: int | None = None  # a deque's `maxlen`

    @property
    def is_record(self) -> bool:
        return not issubclass(self.kind, _WITH_ENTRIES)

    def labels(self, items: int) -> list[Any]:
        """They match between containers of different kinds: a dict's keys go with a dataclass's fields."""
        positions = [(Form, position) for position in range(items - len(self.names))]
        extras = self.names if self.is_record else [(Form, name) for name in self.names]
        return [*(positions if self.keys is None else self.keys), *extras]

    def steps(self, items: int) -> list[str]:
        keys = range(items - len(self.names)) if self.keys is None else self.keys
        return [*(f"[{key!r}]" for key in keys), *(f".{name}" for name in self.names)]


_SEQUENCES: dict[type, Form] = {list: Form(list), tuple: Form(tuple)}


def converts_to_array(kind: type) -> bool:
    return any(hasattr(kind, way) for way in ("__array__", "__dlpack__", "__cuda_array_interface__"))


def is_plain(value: Any) -> bool:
    """A dict, a list or a tuple, of any subclass."""
    return isinstance(value, _PLAIN)


def is_container(value: Any) -> bool:
    return _is_container(type(value))  # type: ignore[arg-type]


def is_foreign_mapping(value: Any) -> bool:
    """One that does not keep its values in its attributes, such as `np.load`'s result. A dict takes its place."""
    if not isinstance(value, Mapping) or isinstance(value, (dict, *_RECORDS)):
        return False
    held = level = list(_attributes(value).values())
    for _ in range(2):  # as in `self._store[key] = (name, value)`
        level = [item for each in level if is_plain(each) for item in opened(each)[1]]
        held = held + level
    known = set(map(id, held))
    return not held or not all(id(item) in known for item in value.values())


@functools.lru_cache(256)
def _is_container(kind: type) -> bool:
    has_fields = dataclasses.is_dataclass(kind) or hasattr(kind, "__attrs_attrs__")
    is_other = has_fields or issubclass(kind, (Mapping, collections.deque, *_RECORDS))
    return issubclass(kind, _PLAIN) or (is_other and not converts_to_array(kind))


def _attributes(value: Any) -> dict[str, Any]:
    state: Any = object.__getstate__(value)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    factory = {"default_factory": value.default_factory} if isinstance(value, collections.defaultdict) else {}
    found = {**(in_dict or {}), **(in_slots or {}), **factory}
    # A cached value is left out, so that it is worked out again from the traced arrays and passes its gradient on.
    return {name: each for name, each in found.items() if not _is_cached(type(value), name)}  # type: ignore[arg-type]


@functools.lru_cache(4096)
def _is_cached(kind: type, name: str) -> bool:
    return isinstance(inspect.getattr_static(kind, name, None), functools.cached_property)


def dict_base(value: Any) -> Any:
    return collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict


def opened(value: Any) -> tuple[Form, list[Any]]:
    """Its form and its items. Any other object has its attributes for items."""
    kind = type(value)
    if kind is dict:
        return Form(dict, tuple(value)), list(value.values())
    if kind is tuple or kind is list:
        return _SEQUENCES[kind], list(value)
    if is_foreign_mapping(value):
        return opened(dict(value))
    if not isinstance(value, dict):
        base: Any = next((base for base in _WITH_ENTRIES if isinstance(value, base)), None)
        attributes, most = _attributes(value), value.maxlen if base is collections.deque else None
        entries = list(base.__iter__(value)) if base else []
        return Form(kind, None, tuple(attributes), most=most), [*entries, *attributes.values()]
    pairs = dict(dict_base(value).items(value))
    if getattr(value, "__dict__", None) is value:
        return Form(kind, tuple(pairs), mirrored=None), list(pairs.values())
    attributes = _attributes(value)
    mirrored = tuple(name for name, each in attributes.items() if name in pairs and pairs[name] is each)
    names = tuple(name for name in attributes if name not in mirrored)
    return Form(kind, tuple(pairs), names, mirrored), [*pairs.values(), *map(attributes.get, names)]


def assembled(form: Form, items: list[Any]) -> Any:
    kind = form.kind
    if kind in _PLAIN:
        return kind(items if form.keys is None else zip(form.keys, items, strict=True))
    new = next(base.__new__ for base in kind.__mro__ if isinstance(base.__new__, types.BuiltinFunctionType))
    entries = [items[: len(items) - len(form.names)]] if issubclass(kind, tuple) else []
    container = new(kind, *entries)
    if form.mirrored is None:
        object.__setattr__(container, "__dict__", container)
    if form.most is not None:
        collections.deque.__init__(container, (), form.most)
    refill(container, form, items)
    return container


def refill(container: Any, form: Form, items: Sequence[Any]) -> None:
    """Give it these items in place of its own. Of a tuple, only the attributes change."""
    count = len(items) - len(form.names)
    entries, attributes = items[:count], dict(zip(form.names, items[count:], strict=True))
    if form.keys is not None:
        pairs = dict(zip(form.keys, entries, strict=True))
        base: Any = type(container) if is_foreign_mapping(container) else dict_base(container)
        base.clear(container)
        for key, entry in pairs.items():
            base.__setitem__(container, key, entry)
        attributes |= {name: pairs[name] for name in form.mirrored or ()}
    elif isinstance(container, list | collections.deque):
        base = list if isinstance(container, list) else collections.deque
        base.clear(container)
        base.extend(container, entries)
    if form.kind not in _PLAIN and form.mirrored is not None:
        for name in _attributes(container).keys() - attributes.keys():
            object.__delattr__(container, name)
        for name, value in attributes.items():
            object.__setattr__(container, name, value)
