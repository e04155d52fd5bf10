"""Checkpoints in and out, ours and other people's, and the evaluation of either."""

from zoo.interop.loading import export, load, read

__all__ = ["export", "load", "read"]
