"""Finds or compiles CPU programs, and loads them.

Compiling has two halves: Numba translates in Python, and LLVM then works without the GIL. So asking for a program
only translates it. LLVM goes on in another thread, side by side with the next translations, until `load_all`.
"""

import atexit
import ctypes
import json
import os
from collections.abc import Callable

from numkern.kernels.compiler import cache, notice, prebuilt
from numkern.kernels.compiler.lock import compiler_lock
from numkern.kernels.compiler.simd import host, machine_code
from numkern.kernels.compiler.simd.compiler import Translation
from numkern.kernels.core.errands import Errand, sheltered


class Program:
    """A stored one is a line of JSON that lists its `cells`, and then its object file."""

    def __init__(self, name: str, sources: bytes, translate: Callable[[], Translation]) -> None:
        self.name, self.sources, self._address = name, sources, 0
        self._error: Exception | None = None
        self._compiling: Errand[None] | None = None
        entry = cache.Entry(name, sources, host.TARGET)
        self.file, stored = prebuilt.load(name, sources) or (entry.path, entry.load())
        if stored:
            cells, _, self._code = stored.partition(b"\n")
            self.cells: list[str] = json.loads(cells)
            return
        with notice.compiling():
            text, self.cells = translate()
        self._compiling = Errand(lambda: self._compile(text, entry))

    def _compile(self, text: str, entry: cache.Entry) -> None:
        try:
            self._code = machine_code.object_file(text)
            entry.save(json.dumps(self.cells).encode() + b"\n" + self._code)
        except Exception as error:
            self._error = error

    def _wait(self) -> None:
        if self._compiling and not self._compiling.is_done:
            with notice.compiling():
                self._compiling.wait()

    def _load(self) -> None:
        """A failure is kept for those who ask for this program, so that all others still load."""
        if self._error:
            return
        try:
            self._address = machine_code.loaded(self._code, {name: cell_of(name) for name in self.cells})
        except ImportError as error:
            self._error = error
        _cell(self.name).value = self._address

    @property
    def address(self) -> int:
        """By then, all the programs that it may call are loaded too."""
        load_all()
        if self._error:
            raise self._error
        return self._address


_programs: dict[tuple[str, bytes], Program] = {}
_unloaded: list[Program] = []
_cells: dict[str, ctypes.c_int64] = {}


def program(name: str, sources: bytes, translate: Callable[[], Translation]) -> Program:
    """Several threads may translate it, of which the first has its program compiled."""
    if (name, sources) not in _programs:
        new = Program(name, sources, translate)
        with compiler_lock:
            if (name, sources) not in _programs:
                _unloaded.append(new)
                _programs[name, sources] = new
                if new._compiling:
                    new._compiling.start()
    return _programs[name, sources]


def load_all() -> None:
    if _unloaded:
        with compiler_lock:
            _wait_for_llvm()
            sheltered(_load_compiled)  # one errand for all, since on a busy machine each waits milliseconds to start


def _load_compiled() -> None:
    while _unloaded:
        _unloaded[0]._load()
        del _unloaded[0]


def _cell(name: str) -> ctypes.c_int64:
    return _cells.setdefault(name, ctypes.c_int64(0))


def cell_of(name: str) -> int:
    """The address of the word that holds a program's address, once that is loaded."""
    return ctypes.addressof(_cell(name))


@atexit.register
def _wait_for_llvm() -> None:
    for each in list(_unloaded):
        each._wait()


if hasattr(os, "register_at_fork"):
    # A child would inherit Numba's and LLVM's locks from threads that it does not have. The later hook runs first.
    os.register_at_fork(before=_wait_for_llvm)
    os.register_at_fork(
        before=compiler_lock.acquire, after_in_parent=compiler_lock.release, after_in_child=compiler_lock.release
    )
