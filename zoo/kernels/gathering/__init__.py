"""Attention in which each query reads single keys, which an index names.

Read `front.py` first. The other modules are the `torch` back end's: `passes.py` computes on the
`tiles.py` of queries, and `readers.py` fetches their keys.
"""
