"""Load, export and score models, the zoo's own and other people's. Start with `loading`.

The formats are `exported` (ours), `families` (transformers') and `mlra` (that paper's). `scoring`
measures a loss on text, and `harness` runs lm-evaluation-harness.
"""

from zoo.interop.loading import FORMATS, export, load, read

__all__ = ["FORMATS", "export", "load", "read"]
