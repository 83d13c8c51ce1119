"""What Ctrl-C, a fork or another thread's first call may leave behind."""

import os
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import llvmlite.binding as llvm
import numpy as np
import pytest
from support import SUM, run_python

from numkern.dispatch.byte_cache import ByteCache
from numkern.kernels.compiler.njit import calls
from numkern.kernels.compiler.simd import machine_code, symbols
from numkern.kernels.compiler.simd.compiler import Translation
from numkern.kernels.compiler.simd.record import lay_out
from numkern.kernels.runtime.cpu import programs

INTERRUPTING = """
import gc, itertools, sys, threading, warnings
import llvmlite.binding as llvm
from numba.core.compiler_lock import global_compiler_lock
kept = []  # as a notebook keeps its last exception, so that no finaliser can tidy up

def is_interrupted(call, after, where=""):
    '''Python handles signals where a function starts, and after a call of C. This raises at one such place.'''
    places = itertools.count()
    def hook(frame, event, _):
        if event in ("call", "c_return") and where in frame.f_code.co_filename and next(places) == after:
            raise KeyboardInterrupt
    try:
        sys.setprofile(hook)
        call()
        sys.setprofile(None)
    except KeyboardInterrupt as error:
        kept.append(error)
    assert gc.isenabled() and not global_compiler_lock.is_locked() and not llvm.ffi.lib._lock._lock._is_owned()
    return next(places) > after

def in_another_thread(call):
    done = []
    (other := threading.Thread(target=lambda: done.append(call()), daemon=True)).start()
    other.join(200)
    assert done
"""


def run_interrupting(code, **environment):
    run_python(INTERRUPTING + textwrap.dedent(code), **environment)


def test_ctrl_c_anywhere_in_a_new_plan_leaves_no_lock_held():
    run_interrupting("""
        from numkern.dispatch import byte_cache, call as calls
        def call():
            kept.append((calls.plans, calls._templates))
            calls.plans, calls._templates = byte_cache.ByteCache(1 << 20), byte_cache.ByteCache(1 << 20)
            nk.relu(np.ones(9, "f"))
        call()
        assert sum(1 for _ in itertools.takewhile(lambda i: is_interrupted(call, i), itertools.count())) > 100
        in_another_thread(call)
    """)


@pytest.mark.parametrize("runner", ["pool", "prange"])
def test_ctrl_c_in_the_first_compilation_breaks_no_later_one(tmp_path, runner):
    """Nor one of the user's own."""
    code = f"""
        import numba
        def call():
            {SUM}
        for where in ("numba/core/base.py", "typing/context.py", "llvmlite/ir/", "llvmlite/binding/", "threading.py"):
            for after in (1, 4, 41, 402, 4003):
                is_interrupted(call, after, where)
        assert len(kept) > 9
        in_another_thread(call)
        in_another_thread(lambda: nk.relu(np.ones(3, "f")))
        assert numba.njit(lambda x: x.reshape(2, 2).T.sum())(np.ones(4)) == 4
    """
    run_interrupting(code, NUMKERN_CACHE_DIR=str(tmp_path), NUMKERN_RUNNER=runner, NUMKERN_THREADS="2")


def test_ctrl_c_anywhere_in_a_pause_leaves_the_collector_on():
    run_interrupting("""
        from numkern.fusion.running.collector import uncollected
        call = uncollected(uncollected(gc.isenabled))
        assert not call()
        assert sum(is_interrupted(call, after) for after in range(40)) > 9
        gc.disable()
        assert not call() and not gc.isenabled()
    """)


def test_ctrl_c_leaves_a_caches_count_right():
    class Holder:
        def holdings(self):
            if is_pressed:
                raise KeyboardInterrupt
            return {id(self): 10}

    cache = ByteCache(1000)
    for key, is_pressed in enumerate([True] * 9):  # noqa: B007  (the holders read it)
        with pytest.raises(KeyboardInterrupt):
            cache.put(key, Holder())
    is_pressed = False
    cache.put("last", Holder())
    assert cache.nbytes == 10 * len(cache._entries)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_while_another_thread_makes_a_program_has_its_collector():
    run_python("""
        import gc, os, threading
        inside, forked = threading.Event(), threading.Event()

        @nk.rewrite
        def waiting(call):
            inside.set()
            forked.wait()

        (other := threading.Thread(target=nk.fuse(np.sin), args=[np.ones(3)])).start()
        inside.wait()
        if not os.fork():
            os._exit(not gc.isenabled())
        forked.set()
        other.join()
        assert os.wait()[1] == 0 and gc.isenabled()
    """)


NEEDY = """
declare i32 @absent()
declare i32 @rand()
define i32 @entry() {
  %a = call i32 @absent()
  %b = call i32 @rand()
  %sum = add i32 %a, %b
  ret i32 %sum
}"""


def test_a_missing_symbol_is_an_error_that_spares_other_programs(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMKERN_CACHE_DIR", str(tmp_path))
    needy = programs.program("needy", b"", lambda: Translation(NEEDY, []))
    whole = programs.program("whole", b"", lambda: Translation(NEEDY.replace("absent", "clock"), []))
    assert whole.address
    with pytest.raises(ImportError, match="needs absent, which"):
        _ = needy.address
    with pytest.raises(ImportError, match="absent"):
        machine_code.loaded(machine_code.object_file(NEEDY), {})


@pytest.mark.parametrize("triple", ["aarch64-linux-gnu", "arm64-apple-darwin", "x86_64-pc-windows-msvc-elf"])
def test_needed_symbols_are_read_on_other_systems(triple):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    module = llvm.parse_assembly(f'target triple = "{triple}"\n{NEEDY}')
    code = llvm.Target.from_triple(triple).create_target_machine().emit_object(module)
    assert symbols.needed_by(code) == {"absent", "rand"}


def test_a_plan_that_is_defined_again_has_its_new_fields():
    for kind, word in ((int, 1), (float, np.float64(1).view(np.int64))):
        assert lay_out(NamedTuple("Plan", [("value", kind)])(1)).tolist() == [word]


def test_threads_that_first_raise_in_njit_code_get_one_lasting_exception(monkeypatch):
    together, make = threading.Barrier(2), calls._Exception
    monkeypatch.setattr(calls, "_Exception", lambda *fields: (together.wait(), make(*fields))[1])
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(calls._exception, [b"new"] * 2)
    assert first is second
