"""Whether there is a GPU to run on."""

from numkern.kernels.compiler import toolchain
from numkern.kernels.runtime.cuda import launch


def why_no_gpu() -> str | None:
    """Why the CUDA kernels cannot run here, if that is so."""
    try:
        count = launch.cupy().cuda.runtime.getDeviceCount()
    except ModuleNotFoundError:
        return f"CuPy is not installed: {toolchain.EXTRAS}"
    except (ImportError, RuntimeError) as error:
        return f"CuPy finds no GPU: {str(error).strip()}"
    return toolchain.missing() if count else "CuPy finds no GPU"
