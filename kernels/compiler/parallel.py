"""A loop over Numba's own `parallel=True` threads. It needs Numba's run time, so it is compiled as usual."""

import functools
import pickle
from collections.abc import Sequence
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import compiler, serialize
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from numkern.kernels.compiler import cache
from numkern.kernels.compiler.lock import in_numba
from numkern.kernels.compiler.simd import host

_WORDS = (types.int64,) * 3


@intrinsic
def _call(_: Any, kernel: Any, frame: Any, worker: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> Any:
        address, *rest = args
        kind = ir.FunctionType(ir.IntType(32), [arg.type for arg in rest])
        return builder.call(builder.inttoptr(address, kind.as_pointer()), rest)

    return types.int32(*_WORDS), emit


def _spread(kernel: int, frame: int, workers: int) -> int:
    failures = 0
    for worker in numba.prange(workers):
        failures += _call(kernel, frame, numba.int64(worker))
    return failures


_SOURCES = cache.source_digest(__name__)


def _compiled() -> bytes:
    dispatcher = numba.njit(types.int32(*_WORDS), parallel=True, no_cfunc_wrapper=False)(_spread)
    return serialize.dumps(dispatcher.overloads[_WORDS]._reduce())


@functools.cache
def _loaded() -> Any:
    stored = cache.Entry("prange.spread", _SOURCES, host.TARGET).load_or_make(_compiled)
    cpu_target.target_context.refresh()
    return compiler.CompileResult._rebuild(cpu_target.target_context, *pickle.loads(stored))


def _address() -> int:
    result = _loaded()
    return result.library.get_pointer_to_function(result.fndesc.llvm_cfunc_wrapper_name)


@functools.cache
def address_of_spread() -> int:
    """That of a program of `(kernel, frame, workers)`, which calls `kernel(frame, worker)` for each worker."""
    numba.get_num_threads()  # it starts them, and TBB lets only the thread that did so fork
    return in_numba(_address)
