"""The CUDA back end: NVRTC compiles, and pycuda drives the device."""
