"""Tuned CPU kernels, one file per algorithm."""
