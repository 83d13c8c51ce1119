"""From Python to PTX with numba-cuda, and from PTX to machine code with nvJitLink. Neither step needs a GPU."""

import contextlib
import functools
import importlib.metadata
import re
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from numkern.kernels.compiler.lock import in_numba

EXTRAS = 'in numkern\'s checkout, run pip install ".[cuda13]", or ".[cuda12]" for CUDA 12'
TENSOR_CORES = 80  # the compute capability from which the `mma.sync` shapes in use exist


class Assembled(NamedTuple):
    cubin: bytes
    registers: int
    shared_bytes: int
    spill_bytes: int
    local_bytes: int


def numba_cuda() -> ModuleType:
    if not hasattr(np, "row_stack"):  # NumPy 2.5 dropped it, and numba-cuda still asks for it
        vars(np)["row_stack"] = np.vstack
    return importlib.import_module("numba.cuda")


@functools.cache
def missing() -> str | None:
    """Why no kernel can be compiled, if that is so."""
    try:
        importlib.metadata.version("numba-cuda")
    except importlib.metadata.PackageNotFoundError:
        return f"numba-cuda is not installed: {EXTRAS}"
    try:
        versions()
    except Exception as error:  # each of NVIDIA's packages has its own kind for a library that it cannot find
        return f"numba-cuda cannot compile ({type(error).__name__}: {error}): {EXTRAS}"
    return None


@functools.cache
def versions() -> dict[str, str]:
    numba_cuda()
    from cuda.bindings import nvjitlink

    linker = ".".join(map(str, nvjitlink.version()))
    return {"numba-cuda": importlib.metadata.version("numba-cuda"), "NVVM": _nvvm_release(), "nvJitLink": linker}


def _nvvm_release() -> str:
    """NVVM's own `version` is that of its IR, which many releases share. Only the head of its PTX names the release."""
    from numba.cuda.cudadrv.nvvm import NVVM, compile_ir

    major, minor, *_ = NVVM().get_ir_version()
    target = f'target triple = "nvptx64-nvidia-cuda"\ntarget datalayout = "{NVVM().data_layout}"\n'
    ptx = compile_ir(f"{target}!nvvmir.version = !{{!0}}\n!0 = !{{i32 {major}, i32 {minor}}}\n").decode()
    return re.findall(r"release .*, V([\d.]+)", ptx)[0]


@contextlib.contextmanager
def _compiling_for(capability: tuple[int, int]) -> Iterator[None]:
    """numba-cuda would start the driver to ask this for each function that a kernel calls."""
    dispatcher: Any = importlib.import_module("numba.cuda.dispatcher")
    original = dispatcher.get_current_device
    dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=capability)
    try:
        yield
    finally:
        dispatcher.get_current_device = original


def to_ptx(
    function: Callable[..., None], signature: Sequence[Any], symbol: str, bounds: tuple[int, int], capability: int
) -> str:
    """`bounds` are the threads of a block, and the blocks that must fit on a multiprocessor."""
    cuda, target = numba_cuda(), divmod(capability, 10)

    @_compiling_for(target)
    def compiled() -> str:
        return cuda.compile_ptx(function, tuple(signature), cc=target, launch_bounds=bounds)[0]

    ptx = in_numba(compiled)
    (mangled,) = re.findall(r"\.entry (\w+)", ptx)
    ptx = re.sub(r"^.*\.global .*NumbaEnv.*\n", "", ptx, flags=re.MULTILINE)
    return ptx.replace(mangled, symbol).replace("THE_PLAN", f"{symbol}_param_0")


def assembled(ptx: str, capability: int) -> Assembled:
    """The driver could do this too, but it refuses PTX from a toolkit newer than itself."""
    from cuda.bindings import nvjitlink

    options, text = [f"-arch=sm_{capability}", "-verbose", "-Xptxas=-v", "-no-cache"], ptx.encode() + b"\0"
    linker = nvjitlink.create(len(options), options)

    def fetched(what: str) -> bytes:
        buffer = bytearray(getattr(nvjitlink, f"get_{what}_size")(linker))
        getattr(nvjitlink, f"get_{what}")(linker, buffer)
        return bytes(buffer)

    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, text, len(text), "kernel.ptx")
        nvjitlink.complete(linker)
        cubin, log = fetched("linked_cubin"), fetched("info_log").decode()
    except nvjitlink.nvJitLinkError as error:
        raise RuntimeError(f"the assembler failed: {fetched('error_log').decode().strip(chr(0))}") from error
    finally:
        nvjitlink.destroy(linker)

    def largest(pattern: str) -> int:
        return max(map(int, re.findall(pattern, log)), default=0)

    spills = largest(r"(\d+) bytes spill stores") + largest(r"(\d+) bytes spill loads")
    return Assembled(
        cubin, largest(r"(\d+) registers"), largest(r"(\d+) bytes smem"), spills, largest(r"(\d+) bytes stack")
    )
