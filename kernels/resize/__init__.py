"""Interpolation between the pixels of an image."""
