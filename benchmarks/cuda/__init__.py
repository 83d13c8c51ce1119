"""The benchmarks on a GPU, and the compiler's figures for its kernels."""
