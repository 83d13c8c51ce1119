"""Finds all that a function can get at: its variables, what those hold, and so on through the code that it may call.

Of an object's attributes, only those that some of this code names are followed. A library's code is not looked into,
so all the attributes of its objects are followed.
"""

import array
import collections
import contextlib
import contextvars
import ctypes
import functools
import gc
import io
import os
import queue
import sys
import threading
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from numkern.dispatch.arrays import StandIn
from numkern.fusion.tracing import containers, source, trees
from numkern.fusion.tracing.libraries import is_library, is_standard
from numkern.fusion.tracing.memory import is_locked, knows_its_owner, may_overlap
from numkern.fusion.tracing.randomness import is_random
from numkern.kernels.core.sharing import owner_of
from numkern.kernels.runtime.cuda.launch import is_cupy

_MISSING = object()
_MOST_SEARCHED = 3000  # objects; a longer search on every call would cost more than it could spare
_ATOMS = frozenset({bool, int, float, complex, str, bytes, range, object, type(None), type(...)})
# These hold no state and lead to no array.
_INERT = (
    *(np.number, np.bool_, np.dtype, np.ufunc, type(np.sum), np.finfo, np.iinfo, type(np.s_)),
    *(StandIn, io.IOBase, os.PathLike, types.UnionType, types.GenericAlias),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.MethodDescriptorType, types.WrapperDescriptorType),
    type(containers.Form.kind),  # a named tuple's field
)
# The objects of these libraries keep no way to write into a user's array.
_HARMLESS = {"numkern", "numba", "abc", "typing", "enum", "logging", "re", "datetime", "decimal", "_thread"}
_COLLECTIONS = (list, set, collections.deque, bytearray, array.array)
# These never change what they hold.
_WRAPPERS: tuple[type, ...] = (
    *(tuple, frozenset, slice, types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items())),
    *(types.MethodType, types.MethodWrapperType, property),
)
_CACHED = type(functools.cache(id))
_WRAPPED = ("__wrapped__", "func", "pyfunc", "_gradient")  # where a library's object keeps the function that it calls
_CONSTRUCTORS = frozenset({"__init__", "__new__", "__post_init__", "__attrs_post_init__"})
_ANNOTATIONS = frozenset({"__annotate__", "__annotate_func__"})  # functions from Python 3.14 on
# Code that uses one of these can get at an attribute, or at a global, without naming it.
_ANY_ATTRIBUTE = frozenset(
    {"getattr", "hasattr", "vars", "__dict__", "__getattribute__", "attrgetter", "methodcaller", "getmembers", "eval"}
)
_UNLOCKING = frozenset({"setflags", "writeable", "flags", "at", "ctypes"})  # can write into a read-only array
_ANY_GLOBAL = frozenset({"globals", "eval", "exec"})


class Variable(NamedTuple):
    """A place that may be given another value: a global, a closure's variable or an attribute."""

    name: str
    read: Callable[[], Any]


class _Attributes(NamedTuple):
    """The attributes of an object, a class or a module that have not been followed yet."""

    left: set[str]
    follow: Callable[[str], None]
    is_users: bool


class Reach:
    """The search starts from some objects, and from the methods of some classes. It gives up after `most` objects."""

    def __init__(self, roots: Iterable[Any], classes: Iterable[type] = (), most: float = _MOST_SEARCHED) -> None:
        self.variables: list[Variable] = []
        self.collections: list[tuple[str, Collection[Any]]] = []  # with their names, as for the next two
        self.arrays: list[tuple[str, np.ndarray]] = []
        self.generators: list[tuple[str, Any]] = []  # random ones, and iterators
        self.names: set[str] = set()
        self.is_complete = True  # False if something that it met may hide more arrays
        self._found: dict[int, Any] = {}  # it holds them, so that their ids stay theirs
        self._logs: list[Any] = []  # lists that are only appended to, so that what they hold is out of reach
        self._classes: set[type] = set()
        self._attributes: list[_Attributes] = []
        self._pending = collections.deque(("an argument", root) for root in roots)
        self._room = most
        for kind in classes:
            self._visit_class(kind)
        while self._pending and not self.has_given_up:
            self._drain()
            self._follow_named_attributes()
        self._attributes.clear()  # they refer to this object, and a cycle would keep all that it found alive

    @property
    def has_given_up(self) -> bool:
        return self._room < 0

    def __contains__(self, value: Any) -> bool:
        return id(value) in self._found or any(value is log for log in self._logs)

    def may_write(self, target: np.ndarray) -> bool:
        """Whether the code may have a way to change that array's elements."""
        if is_locked(target) and self.is_complete and self.names.isdisjoint(_UNLOCKING):
            return any(may_overlap(target, each) for each in self._unlocked)  # a view from before it was locked
        return self.may_hold(target)

    def may_hold(self, target: np.ndarray) -> bool:
        """Whether it has found, or may have missed, an array that shows the same memory."""
        if not self.is_complete:
            return True
        if not knows_its_owner(target):
            return any(may_overlap(target, each) for _, each in self.arrays)
        return id(owner_of(target)) in self._owners or any(may_overlap(target, each) for each in self._borrowers)

    @functools.cached_property
    def _owners(self) -> set[int]:
        return {id(owner_of(each)) for _, each in self.arrays}

    @functools.cached_property
    def _unlocked(self) -> list[np.ndarray]:
        return [each for _, each in self.arrays if not is_locked(each)]

    @functools.cached_property
    def _borrowers(self) -> list[np.ndarray]:
        return [each for _, each in self.arrays if not knows_its_owner(each)]

    def _drain(self) -> None:
        while self._pending and not self.has_given_up:
            name, value = self._pending.popleft()
            if type(value) not in _ATOMS and id(value) not in self._found:
                self._found[id(value)] = value
                self._visit(name, value)

    def _add(self, name: str, values: Collection[Any]) -> None:
        self._room -= len(values)
        if self._room < 0:
            self.is_complete = False
        else:
            self._pending += [(name, value) for value in tuple(values)]

    def _add_variable(self, name: str, read: Callable[[], Any]) -> None:
        self.variables.append(Variable(name, read))
        self._add(name, [read()])

    def _add_collection(self, name: str, items: Collection[Any]) -> None:
        self.collections.append((name, items))
        self._add(name, items)

    def _add_entry(self, namespace: Mapping[str, Any], name: str) -> None:
        self._add_variable(name, functools.partial(namespace.get, name, _MISSING))

    def _follow_named_attributes(self) -> None:
        takes_any = not self.names.isdisjoint(_ANY_ATTRIBUTE)
        for left, follow, is_users in self._attributes:
            named = {name for name in left if not _is_special(name)} if takes_any and is_users else left & self.names
            left.difference_update(named)
            for name in sorted(named):
                follow(name)

    def _visit(self, name: str, value: Any) -> None:
        kind = type(value)
        if kind is types.FunctionType:
            self._visit_function(value)
        elif issubclass(kind, types.ModuleType):
            if not is_standard(value.__name__):
                self._await_names(vars(value), is_users=not is_library(value.__name__))
            elif value.__name__ == "cupy.random":  # its state cannot be read
                self.generators.append((name, value))
            elif value.__name__ == "cupy":
                self._await_names({"random": value.random})
        elif issubclass(kind, type):
            self._visit_class(value)
            self._add(name, [vars(base).get(each) for base in _users_classes(value) for each in _CONSTRUCTORS])
        elif kind in weakref.ProxyTypes:
            with contextlib.suppress(ReferenceError):
                method = value.__reduce_ex__  # it is bound to the object itself
                self._add(name, [getattr(method, "__self__", None)])
        elif issubclass(kind, np.ndarray) or is_cupy(value):
            self._visit_array(name, value)
        elif kind is types.BuiltinFunctionType:
            self._add(name, [value.__self__])
        elif not issubclass(kind, _INERT):
            self._visit_object(name, value)

    def _visit_array(self, name: str, value: np.ndarray) -> None:
        if value.dtype.hasobject:
            self._add(name, value.ravel().tolist())
        else:
            self.arrays.append((name, np.asarray(value) if isinstance(value, np.ndarray) else value))

    def _visit_function(self, function: types.FunctionType) -> None:
        code, namespace = function.__code__, function.__globals__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        if is_library(namespace.get("__name__")):
            self._add(function.__name__, [_contents(cell) for _, cell in cells])
            return
        names = source.names_in(code)
        self.names |= source.matched_attributes(code)
        if code.co_name in _CONSTRUCTORS:  # it gives attributes to a new object, and does not read those of others
            self.names |= names - source.only_assigned(code)
        else:
            self.names |= names
        self._add(function.__name__, [function.__defaults__, function.__kwdefaults__])
        self._await_names(vars(function))
        for name, cell in cells:
            self._visit_variable(code, name, functools.partial(_contents, cell))
        for name in sorted(namespace.keys() & names if names.isdisjoint(_ANY_GLOBAL) else namespace):
            is_code = issubclass(type(namespace.get(name)), types.FunctionType | types.ModuleType | type)
            if is_code or not (_is_special(name) or source.is_only_an_attribute(code, name)):
                self._visit_variable(code, name, functools.partial(namespace.get, name, _MISSING))
        self._visit_imports(code, namespace.get("__package__"))

    def _visit_variable(self, code: types.CodeType, name: str, read: Callable[[], Any]) -> None:
        if type(read()) is list and source.only_appends_to(code, name):
            self._logs.append(read())
        else:
            self._add_variable(name, read)

    def _visit_imports(self, code: types.CodeType, package: str | None) -> None:
        """A function may import a module in its own body."""
        names = source.names_in(code)
        for name in names:
            for path in (name, f"{package}.{name}"):
                if path in sys.modules and not is_library(path) and not source.is_only_an_attribute(code, name):
                    self._add(name, [sys.modules[path], sys.modules.get(path.partition(".")[0])])
        if not names.isdisjoint(("environ", "getenv")):
            self._add("os.environ", [os.environ])

    def _visit_class(self, kind: type) -> None:
        """Python calls special methods without their names. Constructors are left to whoever can name the class."""
        if kind in self._classes or is_library(kind.__module__):
            return
        self._classes.add(kind)
        namespaces = [vars(base) for base in _users_classes(kind)]

        def follow(name: str) -> None:
            for namespace in namespaces:  # a class that lacks it now may override it later
                self._add_entry(namespace, name)

        names = set[str]().union(*namespaces) - _CONSTRUCTORS - _ANNOTATIONS
        special = [namespace.get(name) for name in filter(_is_special, names) for namespace in namespaces]
        self._add(kind.__name__, [each for each in special if callable(each)])
        self._attributes.append(_Attributes(names, follow, is_users=True))

    def _visit_object(self, name: str, value: Any) -> None:
        kind = type(value)
        is_users = not is_library(kind.__module__)
        self._visit_class(kind)
        is_understood = self._visit_items(name, value) or containers.is_container(value)
        if not (is_understood or _shows_all_it_holds(kind)):
            self.is_complete = False
        if kind not in (dict, list, tuple, types.MethodType, staticmethod, classmethod):
            self._visit_attributes(name, value, is_users)

    def _visit_items(self, name: str, value: Any) -> bool:
        """Follows what it holds beside its attributes. Returns whether it is of a kind that is known here."""
        kind = type(value)
        if issubclass(kind, dict):
            base = containers.dict_base(value)
            self._add_collection(name, base.keys(value))
            self._add_collection(name, base.values(value))
        elif issubclass(kind, _COLLECTIONS):
            self._add_collection(name, value)
        elif issubclass(kind, _WRAPPERS):
            self._add(name, [each for each in gc.get_referents(value) if each is not kind])
        elif issubclass(kind, staticmethod | classmethod):
            self._add(name, [value.__func__])
        elif issubclass(kind, functools.partial):
            self._add(name, [value.func, *value.args, *value.keywords.values()])
        elif issubclass(kind, weakref.ref):
            self._add(name, [value()])
        elif kind is contextvars.ContextVar:
            self._add_variable(value.name, functools.partial(_setting, value))
        elif kind is _CACHED and not is_library(value.__module__):  # it hands out the same objects again
            self._add(name, [each for each in gc.get_referents(value) if each is not kind])
        elif issubclass(kind, ctypes._SimpleCData):
            self._add_variable(name, functools.partial(getattr, value, "value"))
        elif is_random(value) or kind is queue.SimpleQueue:
            self.generators.append((name, value))
        else:
            if issubclass(kind, Iterator) and not isinstance(kind.__next__, types.FunctionType):
                self.generators.append((name, value))
            return False
        return True

    def _visit_attributes(self, name: str, value: Any, is_users: bool) -> None:
        kind = type(value)
        namespace = _namespace_of(value)
        slots = {each for base in kind.__mro__ for each in _slots_of(base)}

        def follow(attribute: str) -> None:
            if attribute in slots:
                self._add_variable(attribute, functools.partial(getattr, value, attribute, _MISSING))
            else:
                self._add_entry(namespace or {}, attribute)

        names = slots.union(namespace or ())
        is_record = containers.is_container(value)
        if namespace is not None and (is_users or is_record or issubclass(kind, threading.local)):
            self.variables.append(Variable(name, functools.partial(_namespace_of, value)))
            self.collections.append((f"the set of attributes of {name}", namespace.keys()))
        if is_record or _has_library_code(kind) or (is_users and hasattr(kind, "__getattr__")):  # it may read any
            for attribute in sorted(names):
                follow(attribute)
        else:
            self._add(name, [namespace.get(each) for each in _WRAPPED] if namespace and not is_users else [])
            self._attributes.append(_Attributes(names, follow, is_users))

    def _await_names(self, namespace: dict[str, Any], is_users: bool = True) -> None:
        if namespace:
            follow = functools.partial(self._add_entry, namespace)
            self._attributes.append(_Attributes(set(namespace), follow, is_users))


def reach_of(
    f: Any,
    arguments: Any,
    opens: Callable[[Any], bool],
    is_withheld: Callable[[Any], bool],
    most: float = _MOST_SEARCHED,
) -> Reach:
    """Returns what f can get at when it is given copies of the opened containers, and stand-ins for withheld leaves."""
    parts: list[Any] = []
    leaves, _ = trees.flatten(arguments, opens, parts)
    kinds = {type(part) for part in parts if not is_withheld(part)}
    keys = [key for part in parts if isinstance(part, dict) for key in part]
    return Reach([f, *keys, *(leaf for leaf in leaves if not is_withheld(leaf))], kinds, most)


def _users_classes(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if not is_library(base.__module__)]


def _has_library_code(kind: type) -> bool:
    modules = (base.__module__ for base in kind.__mro__[:-1])
    return any(is_library(module) and module.partition(".")[0] not in _HARMLESS for module in modules)


def _shows_all_it_holds(kind: type) -> bool:
    """A library's object, such as a tensor or a queue, may write into an array that no attribute is named for."""
    return not containers.converts_to_array(kind) and all(
        base.__module__.partition(".")[0] in _HARMLESS or (not is_library(base.__module__) and _is_in_python(base))
        for base in kind.__mro__[:-1]
    )


def _is_in_python(kind: type) -> bool:
    return kind.__dictoffset__ != 0 or "__slots__" in vars(kind)


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _slots_of(kind: type) -> list[str]:
    if "__slots__" not in vars(kind):
        return []
    return [name for name, each in vars(kind).items() if type(each) is types.MemberDescriptorType]


def _namespace_of(value: Any) -> dict[str, Any] | None:
    """Returns its `__dict__` without running any of its code. A thread's local object has one for each thread."""
    if issubclass(type(value), threading.local):
        return vars(value)
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return _MISSING


def _setting(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return _MISSING
