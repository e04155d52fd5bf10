"""Measurements of a model. Read `cost.py` first, for its parameters, FLOPs and cache size.

`footprint.py` estimates its memory from the dry run in `rehearsal.py`, `timing.py` benchmarks it,
and `diagnostics.py` gives statistics of its attention.
"""
