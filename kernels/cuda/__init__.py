"""The CUDA kernels. Only `launch.py` and `toolchain.py` can be imported without numba-cuda."""
