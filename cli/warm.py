"""`numkern warm`."""

import argparse
import fnmatch
import functools
import multiprocessing
import signal
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import track

from numkern.dispatch.cores import usable_cores
from numkern.kernels.compiler import cache, notice, prebuilt, toolchain
from numkern.kernels.core.specs import working_dtype
from numkern.kernels.runtime.cpu import launcher
from numkern.kernels.runtime.cpu.routines import ROUTINES, callees_of

_MOST_JOBS = 8  # for CUDA, each needs up to a gigabyte
_SERVES: dict[str, tuple[str, ...]] = dict.fromkeys(
    ("chain.evaluate", "families.chain_exponentials"), ("relu_grad.gate",)
)

Work = dict[str, Callable[[], list[Path | None]]]  # by name, what compiles a kernel and gives its files


def _compile_for_cpu(name: str, dtype: np.dtype) -> list[Path | None]:
    notice.keep_quiet()
    needed = [ROUTINES[name].program(dtype), launcher.program(), *launcher.runner.programs()]
    for program in needed:
        needed += [callee.program(dtype) for callee in callees_of(program)]
    return [program.file for program in needed if program.address]


def _compile_for_cuda(symbol: str, capability: int) -> list[Path | None]:
    from numkern.kernels.catalogue import BUILDS

    notice.keep_quiet()
    build = next(build for build in BUILDS if build.symbol == symbol)
    build.assembled(capability)
    return [build.entry(f"sm{capability}").path]


def _cpu_work(given: Sequence[np.dtype]) -> Work:
    dtypes = [working_dtype(dtype) if dtype.kind == "f" else dtype for dtype in given]
    return {
        f"{name}.{dtype}": functools.partial(_compile_for_cpu, name, dtype)
        for name in sorted(ROUTINES)
        if ROUTINES[name].module.startswith("numkern.kernels.")  # and not a benchmark's own
        for dtype in ROUTINES[name].dtypes
        if dtype in dtypes
    }


def _cuda_work(dtypes: Sequence[np.dtype], capabilities: Sequence[int]) -> Work:
    if reason := toolchain.missing():
        raise ValueError(reason)
    from numkern.kernels.catalogue import BUILDS

    needed = {*dtypes, *map(working_dtype, dtypes)}
    return {
        f"{build.name}.{build.dtype}.sm{capability}": functools.partial(_compile_for_cuda, build.symbol, capability)
        for capability in capabilities
        for build in BUILDS
        if build.dtype in needed
    }


def _serving(pattern: str, work: Work, is_cuda: bool) -> list[str]:
    """For the name of an op that has no kernel of its own, those that it runs on."""
    serves = _SERVES
    if is_cuda:
        from numkern.kernels.catalogue import BUILDS

        serves = {build.name: ops for build, ops in BUILDS.items()}

    def other_names(name: str) -> list[str]:
        kernel, _, rest = name.partition(".float")
        return [f"{op}.float{rest}" for op in serves.get(kernel, ())]

    return [name for name in work if fnmatch.filter(other_names(name), pattern)]


def _check_writable(folder: Path) -> None:
    """A call passes over a cache that it cannot write, but here all the time would be lost."""
    try:
        cache.make_folder(folder)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(f"cannot write to {folder}: {error.strerror}; set NUMKERN_CACHE_DIR to another folder") from None


def _compile_all(work: Work, jobs: int) -> set[Path | None]:
    """In processes, since Numba compiles one function at a time. Ctrl-C ends them without a traceback each."""
    files: set[Path | None] = set()
    context, console = multiprocessing.get_context("spawn"), Console(stderr=True)
    pool = ProcessPoolExecutor(min(jobs, len(work)), context, signal.signal, (signal.SIGINT, signal.SIG_DFL))
    try:
        names = {pool.submit(compile): name for name, compile in work.items()}
        for future in track(as_completed(names), "Compiling", len(work), console=console, transient=True):
            if isinstance(error := future.exception(), BrokenExecutor):
                raise OSError("a compiling process was killed, perhaps for lack of memory; try --jobs 1")
            if error:
                raise ValueError(f"{names[future]} does not compile: {error}")
            files.update(future.result())
    finally:
        pool.shutdown(cancel_futures=True)
    return files


def run(arguments: argparse.Namespace) -> None:
    dtypes = [np.dtype(name) for name in arguments.dtype or ("float16", "float32", "float64", "uint8", "uint16")]
    everything = _cuda_work(dtypes, arguments.cuda) if arguments.cuda else _cpu_work(dtypes)
    pattern = f"*{arguments.pattern}*"
    names = fnmatch.filter(everything, pattern) or _serving(pattern, everything, bool(arguments.cuda))
    work = {name: everything[name] for name in names}
    if not work:
        raise ValueError(f"no kernel's name contains {arguments.pattern!r}; `numkern warm --list` names them")
    if arguments.list:
        print("\n".join(work))
        return
    _check_writable(folder := cache.folder())
    files = _compile_all(work, arguments.jobs or min(usable_cores(), _MOST_JOBS))
    files = {file for file in files if not (file and file.is_relative_to(prebuilt.FOLDER))}
    if not files:
        print("numkern's wheel already holds these kernels")
        return
    sizes = [file.stat().st_size for file in files if file and file.is_file()]
    if len(sizes) < len(files):
        raise OSError(f"only {len(sizes)} of {len(files)} programs could be stored in {folder}; is its disk full?")
    print(f"{folder} holds {len(files)} program{'s' * (len(files) > 1)} for these kernels, {sum(sizes) / 1e6:.1f} MB")
