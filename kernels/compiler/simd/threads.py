"""What threads need to share work without the GIL: atomics, locks and calls through an address."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl, lower_builtin
from numba.extending import models, register_model

from numkern.kernels.compiler.simd.compiler import emit_call, emit_call_at
from numkern.kernels.compiler.simd.host import X86
from numkern.kernels.compiler.simd.pointer import address_of, element
from numkern.kernels.compiler.simd.primitive import ADDRESS, I32, WORD, Code, Primitive, Value, primitive
from numkern.kernels.compiler.simd.record import RecordType

_ORDER = "seq_cst"


@primitive(types.int64)
def atomic_load(code: Code, slot: Value) -> Any:
    return code.builder.load_atomic(element(code, slot), _ORDER, align=8)


@primitive(types.int64)
def peek(code: Code, address: Value) -> Any:
    """The word at an address, read anew each time, in no order with other reads."""
    return code.builder.load_atomic(code.builder.inttoptr(address.llvm, WORD.as_pointer()), "monotonic", align=8)


@primitive(types.int64)
def exchange(code: Code, slot: Value, new: Value) -> Any:
    """Store `new`, and return what was there."""
    return code.builder.atomic_rmw("xchg", element(code, slot), code.integer(new), _ORDER)


@primitive(types.boolean)
def replace(code: Code, slot: Value, old: Value, new: Value) -> Any:
    """Store `new` if `old` is there, and say whether it was."""
    outcome = code.builder.cmpxchg(element(code, slot), code.integer(old), code.integer(new), _ORDER)
    return code.builder.extract_value(outcome, 1)


@primitive()
def pause(code: Code) -> None:
    """Tell the processor that this is a waiting loop."""
    if X86:
        code.call("llvm.x86.sse2.pause", ir.VoidType())


@primitive()
def acquire(code: Code, lock: Value, microseconds: Value) -> None:
    """Wait for one of CPython's own locks, which are portable and need no GIL. A negative time is for ever."""
    code.call("PyThread_acquire_lock_timed", I32, code.builder.inttoptr(lock.llvm, ADDRESS), microseconds.llvm, I32(0))


@primitive()
def release(code: Code, lock: Value) -> None:
    code.call("PyThread_release_lock", ir.VoidType(), code.builder.inttoptr(lock.llvm, ADDRESS))


@primitive(types.int64)
def fetch_add(code: Code, slot: Value, amount: Value) -> Any:
    """Add `amount`, and return what was there."""
    return code.builder.atomic_rmw("add", element(code, slot), code.integer(amount), "monotonic")


def iterator_over(next_number: Callable[[Any], int]) -> Primitive:
    """A function that wraps a state for a `for` loop, which takes `next_number(state)` until that is negative."""

    class Numbers(types.SimpleIteratorType):
        def __init__(self, state: Any) -> None:
            self.state = state
            super().__init__(f"{next_number.__name__}({state})", types.int64)

    @register_model(Numbers)
    class Model(models.StructModel):
        def __init__(self, manager: Any, numbers: Numbers) -> None:
            super().__init__(manager, numbers, [("state", numbers.state)])

    @lower_builtin("iternext", Numbers)
    @iternext_impl(RefType.UNTRACKED)
    def step(context: Any, builder: Any, signature: Any, args: Sequence[Any], result: Any) -> None:
        state = Value(signature.args[0].state, builder.extract_value(args[0], 0))
        number = emit_call(Code(context, builder), next_number, [state])
        result.set_valid(builder.icmp_signed(">=", number, WORD(0)))
        result.yield_(number)

    return primitive(lambda state: Numbers(state))(lambda code, state: cgutils.pack_struct(code.builder, [state.llvm]))


@primitive(types.int64)
def spill(code: Code, value: Value) -> Any:
    """The address of a copy of `value`, valid until the calling function returns."""
    return code.builder.ptrtoint(cgutils.alloca_once_value(code.builder, value.llvm), WORD)


def unspill(kind: Any) -> Primitive:
    """The function that reads back a spilled value, whose type is `kind`."""

    @primitive(kind)
    def read(code: Code, address: Value) -> Any:
        target = code.context.get_value_type(kind)
        return code.builder.load(code.builder.inttoptr(address.llvm, target.as_pointer()))

    return read


@primitive(types.boolean)
def call_address(code: Code, address: Value, *args: Value) -> Any:
    """Call the program at an address, and say whether it failed a bounds check."""
    return emit_call_at(code, address.llvm, [arg.llvm for arg in args])


@primitive()
def leave(code: Code, status: Value) -> None:
    """End the program, which gives this positive number to Python. Only its own function may."""
    code.builder.ret(code.builder.trunc(status.llvm, I32))
    code.builder.position_at_end(code.builder.append_basic_block())


def call_with(function: Callable[..., None], kinds: Sequence[Any]) -> Primitive:
    """A function of `(tasks, scratch, pointers)` that calls `function(tasks, scratch, *pointers)` with these types."""

    @primitive()
    def call(code: Code, tasks: Value, scratch: Value, pointers: Value) -> None:
        args, given = [tasks], [scratch.llvm, *cgutils.unpack_tuple(code.builder, pointers.llvm)]
        for position, (kind, pointer) in enumerate(zip(kinds, given, strict=False)):
            if isinstance(kind, RecordType):
                pointer = code.builder.bitcast(address_of(code, pointer), kind.llvm)
            elif isinstance(kind, types.UniTuple):
                pointer = cgutils.pack_array(code.builder, given[position:])
            args.append(Value(kind, pointer))
        emit_call(code, function, args)

    return call
