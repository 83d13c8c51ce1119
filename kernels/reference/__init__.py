"""Short NumPy versions of every op: the last resort."""
