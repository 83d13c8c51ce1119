"""Chooses a kernel for each call, by device, dtype and shape."""
