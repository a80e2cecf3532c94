"""What CUDA and OpenCL share: the mapping of work-items to threads, one printer, and the host's side of a launch."""
