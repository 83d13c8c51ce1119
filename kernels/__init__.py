"""The arithmetic: problem records, and the kernels that solve them on each device."""
