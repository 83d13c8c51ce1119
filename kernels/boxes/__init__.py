"""Kernels for the boxes that a detector finds."""
