"""Translates kernel code into LLVM's IR with Numba.

`numba.njit` optimises and assembles every function on its own, and again inside each caller. Here each function is
translated once, and a program is the text of all those that it reaches.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from llvmlite import ir
from numba import types

from numkern.kernels.compiler.lock import compiler_lock, in_numba
from numkern.kernels.compiler.simd.builtins import RANGE  # noqa: F401  (the module defines its words)
from numkern.kernels.compiler.simd.contexts import target
from numkern.kernels.compiler.simd.passes import Lowering, typed
from numkern.kernels.compiler.simd.primitive import ADDRESS, FINE, I32, WORD, Code, Primitive, Value, primitive

Function = TypeVar("Function", bound=Callable[..., Any])

ENTRY = "entry"

_module = ir.Module()  # it holds every function, so that their names and metadata never clash
_INLINING: dict[Callable[..., Any], str] = {}


class _Fragment(NamedTuple):
    function: ir.Function
    result: Any


@functools.cache
def _fragment(function: Callable[..., Any], args: tuple[Any, ...]) -> _Fragment:
    source = typed(function, args)
    kind = target().call_conv.get_function_type(source.result, args)
    definition = ir.Function(_module, kind, _module.get_unique_name(f"{function.__module__}.{function.__name__}"))
    definition.linkage, definition.uses = "internal", {}
    definition.attributes.add(_INLINING.get(function, "alwaysinline"))
    Lowering(source, definition).lower()
    definition.text, definition.failure = str(definition), None
    definition.blocks.clear()  # so many objects would slow every full collection of garbage
    return _Fragment(definition, source.result)


def emit_call(code: Code, function: Callable[..., Any], args: Sequence[Value]) -> Any:
    builder, callee = code.builder, _fragment(function, tuple(arg.type for arg in args))
    builder.function.uses[callee.function] = None
    returned = builder.call(callee.function, [arg.llvm for arg in args])
    has_result = callee.result != types.none
    code.fail_if(builder.icmp_signed("!=", builder.extract_value(returned, 0) if has_result else returned, FINE))
    return builder.extract_value(returned, 1) if has_result else None


def emit_call_at(code: Code, address: Any, args: Sequence[Any]) -> Any:
    """Call the program at an address, and give whether it failed."""
    function = code.builder.inttoptr(address, ir.FunctionType(I32, [arg.type for arg in args]).as_pointer())
    return code.builder.icmp_signed("!=", code.builder.call(function, args), FINE)


def emit_call_through(code: Code, cell: str, args: Sequence[Any]) -> None:
    """Call the program whose address is in the word of that name. It is 0 while the program is not loaded."""
    word = _module.globals.get(cell) or ir.GlobalVariable(_module, WORD, cell)
    code.builder.function.uses[word] = None
    address = code.builder.load(word)
    code.fail_if(code.builder.icmp_signed("==", address, WORD(0)))
    code.fail_if(emit_call_at(code, address, args))


def _callable_from_kernels(function: Function, inlining: str) -> Function:
    _INLINING[function] = inlining
    define = primitive(lambda *args: _fragment(function, args).result, implements=function)
    define(lambda code, *args: emit_call(code, function, args))
    return function


def inline(function: Function) -> Function:
    """Let kernels call a Python function, with positional arguments. Its body is copied into each caller."""
    return _callable_from_kernels(function, "alwaysinline")


def routine(function: Function) -> Function:
    """Like `inline`, for a function that does enough work to be called: a program holds one copy of it."""
    return _callable_from_kernels(function, "noinline")


def one_of(functions: Sequence[Callable[..., None]]) -> Primitive:
    """A function of `(index, *args)` that calls `functions[index](*args)`."""

    @primitive()
    def call(code: Code, index: Value, *args: Value) -> None:
        builder = code.builder
        end = builder.append_basic_block()
        switch = builder.switch(code.integer(index), end)
        for number, function in enumerate(functions):
            case = builder.append_basic_block()
            switch.add_case(number, case)
            builder.position_at_end(case)
            emit_call(code, function, args)
            builder.branch(end)
        builder.position_at_end(end)

    return call


class Translation(NamedTuple):
    text: str
    cells: list[str]  # through which it calls other programs


def _plain_entry(module: ir.Module, main: ir.Function) -> None:
    entry = ir.Function(module, main.ftype, ENTRY)
    builder = ir.IRBuilder(entry.append_basic_block())
    builder.ret(builder.call(main, entry.args))


def python_entry(module: ir.Module, main: ir.Function) -> None:
    """A function of CPython's stable ABI, which takes two ints and any further objects, and releases the GIL.

    `main` gets those ints, the address of the objects' addresses and their number.
    """
    entry = ir.Function(module, ir.FunctionType(ADDRESS, [ADDRESS, ADDRESS.as_pointer(), WORD]), ENTRY)
    code, (_, args, count) = Code(None, builder := ir.IRBuilder(entry.append_basic_block())), entry.args
    ints = [code.call("PyLong_AsLongLong", WORD, builder.load(builder.gep(args, [WORD(i)]))) for i in range(2)]
    thread = code.call("PyEval_SaveThread", ADDRESS)
    status = builder.call(
        main, [*ints, builder.ptrtoint(builder.gep(args, [WORD(2)]), WORD), builder.sub(count, WORD(2))]
    )
    code.call("PyEval_RestoreThread", ir.VoidType(), thread)
    builder.ret(code.call("PyLong_FromLongLong", ADDRESS, builder.sext(status, WORD)))


def translated(
    function: Callable[..., None], args: Sequence[Any], add_entry: Callable[[Any, Any], None] = _plain_entry
) -> Translation:
    """A program whose `ENTRY` calls the function, and returns its status."""
    in_numba(lambda: target().refresh())  # the first time, this fills Numba's own target too
    with compiler_lock:
        try:
            return _translated(function, args, add_entry)
        except BaseException:
            _start_afresh()
            raise


def _start_afresh() -> None:
    """A translation that was cut short may have left anything half made."""
    global _module
    _module = ir.Module()
    _fragment.cache_clear()
    target.cache_clear()


def _translated(
    function: Callable[..., None], args: Sequence[Any], add_entry: Callable[[Any, Any], None]
) -> Translation:
    target().refresh()  # another thread may have started afresh meanwhile
    reached = [_fragment(function, tuple(args)).function]
    for each in reached:
        reached += [used for used in getattr(each, "uses", ()) if used not in reached]
    add_entry(entry := ir.Module(), reached[0])
    declared = [each for each in _module.functions if not hasattr(each, "uses")]
    text = "\n".join(
        getattr(each, "text", None) or str(each) for each in (*entry.functions, *reached, *declared, *_module.metadata)
    )
    return Translation(text, [each.name for each in reached if isinstance(each, ir.GlobalVariable)])
