"""Traces a function into a graph, differentiates it, rewrites it and runs it."""
