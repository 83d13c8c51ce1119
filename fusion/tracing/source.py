"""The names that a function's code uses.

Python lists them without saying how each is used. The function's text says that, where it can be found. Where it
cannot, each answer here is the cautious one.
"""

import ast
import functools
import linecache
from collections import defaultdict
from collections.abc import Set
from types import CodeType
from typing import NamedTuple

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


@functools.lru_cache(4096)
def names_in(code: CodeType) -> frozenset[str]:
    """Returns the globals, attributes and modules that it names, with those of the functions inside it."""
    inner = (names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(code.co_names).union(*inner)


@functools.lru_cache(4096)
def matched_attributes(code: CodeType) -> frozenset[str]:
    """Returns its keywords, since a pattern such as `case Layer(training=True)` reads attributes by those."""
    inner = (matched_attributes(each) for each in code.co_consts if isinstance(each, CodeType))
    keywords = (word for each in code.co_consts if type(each) is tuple for word in each if type(word) is str)
    return frozenset(keywords).union(*inner)


def is_only_an_attribute(code: CodeType, name: str) -> bool:
    """Whether the name only ever follows a dot, so that a global of that name is not read."""
    return name in _uses(code, code.co_filename).attributes


def only_assigned(code: CodeType) -> Set[str]:
    """Returns the attributes that it gives values to, and never reads."""
    return _uses(code, code.co_filename).assigned


def only_appends_to(code: CodeType, name: str) -> bool:
    """Whether each use of the variable is `name.append`, so that nothing in the list is read."""
    return "append" in names_in(code) and name in _uses(code, code.co_filename).logs


class _Uses(NamedTuple):
    attributes: Set[str] = frozenset()
    assigned: Set[str] = frozenset()
    logs: Set[str] = frozenset()


@functools.lru_cache(4096)
def _uses(code: CodeType, file: str) -> _Uses:
    """The file is part of the cache's key, since equal code may come from different ones."""
    definitions = _definitions("".join(linecache.getlines(file))).get(code.co_firstlineno, [])
    nodes = [node for definition in definitions for node in ast.walk(definition)]
    dotted = [node for node in nodes if isinstance(node, ast.Attribute)]
    named = [node for node in nodes if isinstance(node, ast.Name)]
    attributes, variables = {node.attr for node in dotted}, {node.id for node in named}
    if not names_in(code) <= attributes | variables:  # it imports something, or the file has been edited
        return _Uses()
    updated = {node.target for node in nodes if isinstance(node, ast.AugAssign)}
    read = {node.attr for node in dotted if isinstance(node.ctx, ast.Load) or node in updated}
    appended = {node.value for node in dotted if node.attr == "append"}
    logs = variables - {node.id for node in named if node not in appended}
    return _Uses(attributes - variables, attributes - variables - read, logs)


@functools.lru_cache(8)
def _definitions(text: str) -> dict[int, list[ast.AST]]:
    """Returns a file's functions by their first lines, which are those of their decorators."""
    try:
        tree = ast.parse(text)
    except SyntaxError:
        return {}
    found = defaultdict(list)
    for node in ast.walk(tree):
        if isinstance(node, _DEFINITIONS):
            found[min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))].append(node)
    return found  # type: ignore[return-value]
