"""Attention in which each query reads single keys, which an index names."""
