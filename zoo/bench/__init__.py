"""Time variants and kernels on this machine: `zoo bench`."""
