"""Windows, and operations on them from the host and from kernels."""
