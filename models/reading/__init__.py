"""Reads an ONNX file into a checked graph, with an operator chosen for each node."""
