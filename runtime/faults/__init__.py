"""What kernels leave for the host: faults and printed lines."""
