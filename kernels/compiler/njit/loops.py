"""Brings exceptions out of the `prange` loops that call numkern. Other loops are left as Numba makes them.

Numba drops an exception on a worker thread, and the loop's results are then incomplete with no sign of it. Here the
first one is kept in a variable of the loop, and raised when that has ended.
"""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import callconv, cgutils, cpu
from numba.parfors import parfor_lowering

_MARK = "numkern.can_fail"
_WORD = ir.IntType(64)
_TAKEN = "this prange loop has failed, here or in another thread that ran it at the same time"


def _variable(module: ir.Module, name: str) -> Any:
    """A word that all modules share when they are linked."""
    if name not in module.globals:
        variable = ir.GlobalVariable(module, _WORD, name)
        variable.linkage, variable.initializer = "weak", _WORD(0)
    return module.globals[name]


def mark_as_able_to_fail(module: ir.Module) -> None:
    """The mark goes along into all code that calls this module's."""
    _variable(module, _MARK)


def raise_at(context: Any, builder: Any, exception: Any) -> None:
    """Unless that pointer is null. Inside a `try` the code goes on, to its check for exceptions."""
    with builder.if_then(cgutils.is_not_null(builder, exception), likely=False):
        status = context.call_conv._get_return_status(builder, callconv.RETCODE_USEREXC, exception)
        context.call_conv.return_status_propagate(builder, status)


class _Keeping(callconv.CPUCallConv):
    def __init__(self, context: Any, loop: str) -> None:
        super().__init__(context)
        self.first, self.count = f"{loop}.exception", f"{loop}.failures"

    def raise_error(self, builder: Any, python: Any, status: Any) -> None:
        with builder.if_else(status.is_user_exc) as (compiled, other):
            with compiled:
                address = builder.ptrtoint(status.excinfoptr, _WORD)
                builder.cmpxchg(_variable(builder.module, self.first), _WORD(0), address, "seq_cst")
            with other:
                super().raise_error(builder, python, status)
        builder.atomic_rmw("add", _variable(builder.module, self.count), _WORD(1), "seq_cst")


class _Context(cpu.CPUContext):
    call_conv: Any = None  # in place of a property


def _with_exceptions(call_loop: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(call_loop)
    def call(lowerer: Any, body: Any, *args: Any, **kwargs: Any) -> None:
        if not any(variable.name == _MARK for variable in body.library._final_module.global_variables):
            call_loop(lowerer, body, *args, **kwargs)
            return
        context, builder = lowerer.context, lowerer.builder
        keeping = _Keeping(body.target_context, body.fndesc.mangled_name)
        first, count = (_variable(builder.module, name) for name in (keeping.first, keeping.count))
        inner = body.target_context.subtarget(__class__=_Context, call_conv=keeping)
        before = builder.load_atomic(count, "seq_cst", 8)
        call_loop(lowerer, body._replace(target_context=inner), *args, **kwargs)
        with builder.if_then(
            builder.icmp_unsigned("!=", builder.load_atomic(count, "seq_cst", 8), before), likely=False
        ):
            exception = builder.inttoptr(builder.atomic_rmw("xchg", first, _WORD(0), "seq_cst"), callconv.excinfo_ptr_t)
            with builder.if_then(cgutils.is_null(builder, exception)):
                context.call_conv.return_user_exc(builder, RuntimeError, (_TAKEN,))
            raise_at(context, builder, exception)

    return call


parfor_lowering.call_parallel_gufunc = _with_exceptions(parfor_lowering.call_parallel_gufunc)
