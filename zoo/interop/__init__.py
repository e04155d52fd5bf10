"""Checkpoints in and out, ours and other people's."""

from zoo.interop.loading import load, read

__all__ = ["load", "read"]
