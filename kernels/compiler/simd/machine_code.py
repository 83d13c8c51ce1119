"""From LLVM's IR to an object file, and from that into memory. Such a file needs nothing of Python, NumPy or Numba."""

import ctypes
from collections.abc import Callable, Mapping

import llvmlite.binding as llvm

from numkern.kernels.compiler.simd import host
from numkern.kernels.compiler.simd.compiler import ENTRY
from numkern.kernels.compiler.simd.symbols import needed_by
from numkern.kernels.core.errands import sheltered

_METH_FASTCALL = 0x80


def _keep_for_ever(owner: object) -> None:
    """Even while Python shuts down, since the pool's threads are then still in their code."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


def _machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    relocation = "static" if host.X86 else "pic" if host.TRIPLE.startswith("p") else "default"  # as Numba's JIT has it
    return llvm.Target.from_triple(host.TRIPLE).create_target_machine(
        host.CPU_NAME, host.CPU_FEATURES, opt=3, reloc=relocation, codemodel="jitdefault", jit=True
    )


def _optimised(text: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    heading = f'target triple = "{host.TRIPLE}"\ntarget datalayout = "{machine.target_data}"\n'
    module = llvm.parse_assembly(heading + text, llvm.create_context())
    module.verify()
    # The kernels vectorise and unroll by hand. Letting LLVM do it again only costs compile time.
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return module


def object_file(text: str) -> bytes:
    """It runs without the GIL, nearly all the time."""
    machine = _machine()
    return machine.emit_object(_optimised(text, machine))


def assembly(text: str) -> str:
    machine = _machine()
    return machine.emit_assembly(_optimised(text, machine))


def loaded(code: bytes, symbols: Mapping[str, int]) -> int:
    """The address of an object file's entry, given those of the symbols that it needs."""
    return sheltered(lambda: _loaded(code, symbols))  # Ctrl-C could leave llvmlite's lock held


def _loaded(code: bytes, symbols: Mapping[str, int]) -> int:
    for name, address in symbols.items():
        llvm.add_symbol(name, address)
    engine = llvm.create_mcjit_compiler(empty := llvm.parse_assembly(""), _machine())
    engine.remove_module(empty)  # an engine starts with one, and to compile even that takes longer than all the rest
    # The engine would say nothing, and leave a call of address 0. Making it has loaded the process's own symbols.
    if missing := sorted(name for name in needed_by(code) if not llvm.address_of_symbol(name)):
        raise ImportError(f"a kernel needs {', '.join(missing)}, which this process does not have")
    _keep_for_ever(engine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine.get_function_address(ENTRY)


class _Method(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


def as_builtin(name: bytes, address: int) -> Callable[..., int]:
    """For a `python_entry`. A call through ctypes would take a microsecond longer."""
    _keep_for_ever(method := _Method(name, address, _METH_FASTCALL, None))
    new = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCFunction_NewEx", ctypes.pythonapi))
    return new(ctypes.addressof(method), None, None)
