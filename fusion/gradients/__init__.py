"""Reverse-mode gradients. A rule is written with traced arrays, so it adds ordinary nodes to the graph."""
