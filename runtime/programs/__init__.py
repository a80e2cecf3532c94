"""Runs the host IR: as Python closures, whose launches CUDA replays as graphs, or as native code."""
