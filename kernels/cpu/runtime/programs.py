"""Keeps compiled CPU programs, in memory and in the disk cache."""

from collections.abc import Callable

from numba.core.compiler_lock import global_compiler_lock

from numkern.kernels import cache
from numkern.kernels.cpu.simd import host
from numkern.kernels.cpu.simd.compiler import Program

_TARGET = repr((host.TRIPLE, host.CPU_NAME, host.CPU_FEATURES, host.SHAPE, host.CHECKED)).encode()
_in_memory: dict[str, Program] = {}  # so that threads which ask at once do not each load a copy


def load_or_compile(name: str, sources: bytes, compile: Callable[[], Program]) -> Program:
    entry = cache.Entry(name, sources, _TARGET)
    with global_compiler_lock:
        if entry.path.name not in _in_memory:
            stored = entry.load()
            program = _in_memory[entry.path.name] = Program.from_bytes(stored) if stored else compile()
            program.file = entry.path
            if not stored and (payload := program.to_bytes()):
                entry.save(payload)
        return _in_memory[entry.path.name]
