"""Time variants and kernels on this machine: `zoo bench`. `cases.py` measures, `plot.py` draws."""
