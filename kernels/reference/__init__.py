"""Short versions of every op: the last resort. NumPy hands its functions over to CuPy for arrays on a GPU."""
