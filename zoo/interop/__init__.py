"""Checkpoints in and out, ours and other people's, and the evaluation of either."""

from zoo.interop.loading import FORMATS, export, load, read

__all__ = ["FORMATS", "export", "load", "read"]
