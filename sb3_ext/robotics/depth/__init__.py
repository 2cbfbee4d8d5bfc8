"""Depth from one camera: a small network, its training on the simulator, and the wrapper that applies any such network."""
