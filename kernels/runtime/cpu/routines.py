"""Functions that are compiled on their own, once for each dtype, and that other programs call by their address."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numba
import numpy as np
from numba import types

from numkern.kernels.compiler.cache import source_digest
from numkern.kernels.compiler.simd import Bytes, Floats, Table, machine_code
from numkern.kernels.compiler.simd.compiler import Translation, emit_call_through, translated
from numkern.kernels.compiler.simd.pointer import BYTES, TABLE, PointerType
from numkern.kernels.compiler.simd.primitive import Code, Value, primitive
from numkern.kernels.compiler.simd.record import record_type
from numkern.kernels.runtime.cpu import programs

Function = TypeVar("Function", bound=Callable[..., None])

REALS = np.dtype(np.float32), np.dtype(np.float64)
_PLAIN = {Table: TABLE, Bytes: BYTES, int: types.int64, bool: types.boolean, float: types.float64}


def type_of(annotation: Any, dtype: np.dtype) -> Any:
    """A named tuple is a plan, unless it points to values."""
    if annotation == Floats:
        return PointerType(numba.from_dtype(dtype))
    if annotation in _PLAIN:
        return _PLAIN[annotation]
    fields = annotation.__annotations__.values()
    if Floats in fields or Bytes in fields:
        return types.BaseTuple.from_types([type_of(field, dtype) for field in fields], annotation)
    return record_type(annotation)


def _short_name(module: str) -> str:
    """Returns its path within a `cpu` folder, or else its last word that is not `cpu`."""
    _, folder, inner = module.rpartition(".cpu.")
    return inner if folder else module.removesuffix(".cpu").rpartition(".")[2]


class Routine:
    """The annotations give the compiled types: numbers, `Floats`, `Table`, `Bytes` or named tuples.

    If the function was made for another `module`, whose code it calls, the cache must follow that one's source.
    One that is `rare` is not compiled with its callers. A plan that will reach it must ask for its `program`.
    `dtypes` are those that it is worth compiling ahead for.
    """

    def __init__(
        self,
        function: Callable[..., None],
        module: str | None = None,
        *,
        rare: bool = False,
        dtypes: Sequence[np.dtype] = REALS,
    ) -> None:
        self._function, self._is_rare, self.dtypes = function, rare, dtypes
        self.name = f"{_short_name(function.__module__)}.{function.__name__.lstrip('_')}"
        self.module = module or function.__module__
        self.sources = source_digest(self.module)
        self.program = functools.cache(self._program)
        primitive(implements=function)(self._emit_call)
        ROUTINES[self.name] = self

    @functools.cached_property
    def _annotations(self) -> list[Any]:
        return [parameter.annotation for parameter in inspect.signature(self._function).parameters.values()]

    def _program(self, dtype: np.dtype) -> programs.Program:
        program = programs.program(f"{self.name}.{dtype}", self.sources, lambda: self._translated(dtype))
        for callee in callees_of(program):
            if not callee._is_rare:
                callee.program(dtype)
        return program

    def _translated(self, dtype: np.dtype) -> Translation:
        return translated(self._function, [type_of(annotation, dtype) for annotation in self._annotations])

    def _emit_call(self, code: Code, *args: Value) -> None:
        dtype = np.dtype(str(args[self._annotations.index(Floats)].type.dtype))
        kinds = [type_of(annotation, dtype) for annotation in self._annotations]
        emit_call_through(code, f"{self.name}.{dtype}", [code.cast(*pair) for pair in zip(args, kinds, strict=True)])

    def cell(self, dtype: np.dtype) -> int:
        """For a plan that chooses among routines: where its address will be when the plan runs."""
        return programs.cell_of(self.program(dtype).name)

    def assembly(self, dtype: np.dtype) -> str:
        return machine_code.assembly(self._translated(dtype).text)


ROUTINES: dict[str, Routine] = {}


def callees_of(program: programs.Program) -> list[Routine]:
    return [ROUTINES[cell.rpartition(".")[0]] for cell in program.cells]


def shared(function: Function) -> Function:
    """Like `routine`, for a function that returns nothing and that many kernels call: all programs share one copy."""
    Routine(function)
    return function
