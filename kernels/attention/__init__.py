"""Attention in blocks, with a running softmax, after Dao and others (2022)."""
