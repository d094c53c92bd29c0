"""Times the eligible kernels on a user's own calls."""
