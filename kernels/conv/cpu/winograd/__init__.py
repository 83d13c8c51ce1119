"""Convolution and its weight gradient by Winograd's method, with the guards that keep them accurate."""
