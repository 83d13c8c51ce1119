"""Finds or compiles CPU programs, and loads them.

Compiling has two halves: Numba translates in Python, and LLVM then works without the GIL. So asking for a program
only translates it. LLVM goes on in another thread, side by side with the next translations, until `load_all`.
"""

import ctypes
import functools
import json
import os
import threading
from collections.abc import Callable
from concurrent import futures

from numba.core.compiler_lock import global_compiler_lock

from numkern.kernels.compiler import cache, notice, prebuilt
from numkern.kernels.compiler.simd import host, machine_code
from numkern.kernels.compiler.simd.compiler import Translation


class Program:
    """A stored one is a line of JSON that lists its `cells`, and then its object file."""

    def __init__(self, name: str, sources: bytes, translate: Callable[[], Translation]) -> None:
        self.name, self.sources, self._address = name, sources, 0
        self._code: futures.Future[bytes] = futures.Future()
        entry = cache.Entry(name, sources, host.TARGET)
        self.file, stored = prebuilt.load(name, sources) or (entry.path, entry.load())
        if stored:
            cells, _, code = stored.partition(b"\n")
            self.cells: list[str] = json.loads(cells)
            self._code.set_result(code)
            return
        with notice.compiling():
            text, self.cells = translate()
        try:
            threading.Thread(target=self._compile, args=(text, entry), name="numkern-compile").start()
        except RuntimeError:  # the process may have no more threads
            self._compile(text, entry)

    def _compile(self, text: str, entry: cache.Entry) -> None:
        try:
            code = machine_code.object_file(text)
            entry.save(json.dumps(self.cells).encode() + b"\n" + code)
        except Exception as error:
            self._code.set_exception(error)
        else:
            self._code.set_result(code)

    def _load(self) -> None:
        if not self._code.done():
            with notice.compiling():
                futures.wait([self._code])
        if not self._code.exception():
            self._address = machine_code.loaded(self._code.result(), {name: cell_of(name) for name in self.cells})
            _cell(self.name).value = self._address

    @property
    def address(self) -> int:
        """By then, all the programs that it may call are loaded too."""
        load_all()
        self._code.result()  # raises what LLVM did
        return self._address


_programs: dict[tuple[str, bytes], Program] = {}
_unloaded: list[Program] = []


@global_compiler_lock
def program(name: str, sources: bytes, translate: Callable[[], Translation]) -> Program:
    if (name, sources) not in _programs:
        _unloaded.append(new := Program(name, sources, translate))
        _programs[name, sources] = new
    return _programs[name, sources]


def load_all() -> None:
    if _unloaded:
        with global_compiler_lock:
            while _unloaded:
                _unloaded[0]._load()
                del _unloaded[0]


@functools.cache
def _cell(name: str) -> ctypes.c_int64:
    return ctypes.c_int64(0)


@global_compiler_lock
def cell_of(name: str) -> int:
    """The address of the word that holds a program's address, once that is loaded."""
    return ctypes.addressof(_cell(name))


def _before_fork() -> None:
    """A child would inherit LLVM's lock from a thread that it does not have."""
    global_compiler_lock.acquire()
    for thread in threading.enumerate():
        if thread.name == "numkern-compile" and thread.is_alive():
            thread.join()


if hasattr(os, "register_at_fork"):
    release = global_compiler_lock.release
    os.register_at_fork(before=_before_fork, after_in_parent=release, after_in_child=release)
