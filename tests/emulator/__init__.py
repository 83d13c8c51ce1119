"""A GPU on the CPU: a stand-in for CuPy, whose kernels are the real PTX, translated and run one warp at a time.

It does not model speed, the rounding of `.approx` instructions, or work that overlaps on several streams.
"""
