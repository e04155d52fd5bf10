"""Generation: the KV cache, how a layer writes and reads it, and sampling.

Read `generation.py` for the loop, `cache.py` for the buffers, and `stores.py` for one layer's part.
"""
