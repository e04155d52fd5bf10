"""From the user's files to batches: sources, formats, splits, encode, store, windows."""
