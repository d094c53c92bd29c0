"""Which kernels exist, and which of them serves a problem."""
