"""A kernel's builds, one for each dtype, and a build's launch with one plan."""

import copy
import functools
import marshal
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from numkern.kernels.compiler import cache, notice, toolchain
from numkern.kernels.compiler.cuda.memory import WIDEST, Floats, Sums, Table
from numkern.kernels.compiler.cuda.primitive import DOUBLE, FLOAT, HALF, INT, ArrayArgument
from numkern.kernels.compiler.cuda.record import PlanArgument, size_of, to_bytes
from numkern.kernels.core.specs import working_dtype
from numkern.kernels.runtime.cuda import launch

THREADS = 256
_STORED: dict[np.dtype, Any] = {np.dtype(np.float16): HALF, np.dtype(np.float32): FLOAT, np.dtype(np.float64): DOUBLE}
DTYPES = tuple(_STORED)


def run_length(dtype: np.dtype, most: int = WIDEST) -> int:
    """The values that a thread loads at once."""
    return min(WIDEST // dtype.itemsize, most)


class Build:
    """`function` takes a plan and then pointers. `resident` blocks must fit on a multiprocessor at once."""

    def __init__(
        self, name: str, function: Callable[..., None], dtype: np.dtype, width: int, threads: int, resident: int = 1
    ) -> None:
        self.name, self.dtype, self.width, self.threads = name, dtype, width, threads
        self.symbol = f"numkern_{name}_{dtype}"
        self._function, self._resident = function, resident
        self._sources = cache.source_digest(function.__module__) + repr((width, threads, resident)).encode()
        self._loaded: dict[launch.Gpu, Callable[..., None]] = {}

    def entry(self, what: str) -> cache.Entry:
        return cache.Entry(f"{self.symbol}-{what}", self._sources + repr(toolchain.versions()).encode())

    def ptx(self, capability: int = toolchain.TENSOR_CORES) -> str:
        """All newer GPUs run the same PTX, which is the one that the tests run."""
        plan, *arrays, _ = typing.get_type_hints(self._function).values()
        kinds = {Floats: _STORED[self.dtype], Sums: _STORED[working_dtype(self.dtype)], Table: INT}
        signature = [PlanArgument(plan, kinds[Sums]), *(ArrayArgument(kinds[each], self.width) for each in arrays)]
        target, bounds = min(capability, toolchain.TENSOR_CORES), (self.threads, self._resident)
        compile = functools.partial(toolchain.to_ptx, self._function, signature, self.symbol, bounds, target)
        return self.entry(f"compute{target}").load_or_make(lambda: compile().encode()).decode()

    def assembled(self, capability: int) -> toolchain.Assembled:
        @notice.compiling()
        def assemble() -> bytes:
            return marshal.dumps(tuple(toolchain.assembled(self.ptx(capability), capability)))

        return toolchain.Assembled(*marshal.loads(self.entry(f"sm{capability}").load_or_make(assemble)))

    def machine_code(self, capability: int) -> bytes:
        return self.assembled(capability).cubin

    def loaded(self) -> Callable[..., None]:
        """On the current device."""
        gpu = launch.current_gpu()
        if gpu not in self._loaded:
            self._loaded[gpu] = launch.load(self.machine_code(gpu.capability), self.symbol)
        return self._loaded[gpu]


Kernel = Mapping[np.dtype, Build]


def kernel(
    threads: int = THREADS, most_lanes: int = WIDEST, dtypes: Sequence[np.dtype] = DTYPES
) -> Callable[[Callable[..., None]], Kernel]:
    def decorate(function: Callable[..., None]) -> Kernel:
        name = function.__name__
        return {dtype: Build(name, function, dtype, run_length(dtype, most_lanes), threads) for dtype in dtypes}

    return decorate


class Launch:
    """Calling it with the kernel's arrays queues the work. The first call compiles."""

    def __init__(self, build: Build, plan: Any, blocks: int) -> None:
        if blocks > launch.MOST_BLOCKS:
            raise launch.Unfit(f"needs {blocks} blocks of threads, but a grid holds {launch.MOST_BLOCKS}")
        self._build, self._blocks = build, blocks
        self._plan = launch.by_value(to_bytes(plan, type(plan), working_dtype(build.dtype)))

    def numbered(self, number: int) -> "Launch":
        """The same, with this in place of the int with which its plan starts."""
        other = copy.copy(self)
        other._plan = launch.by_value(to_bytes(number, int, self._build.dtype) + self._plan.tobytes()[size_of(int) :])
        return other

    def __call__(self, *arrays: Any) -> None:
        if self._blocks:
            launch.launch(self._build.loaded(), self._blocks, self._build.threads, self._plan, arrays)
