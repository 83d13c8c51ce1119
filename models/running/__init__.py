"""Runs a graph: in stages that are compiled, or inside a trace."""
