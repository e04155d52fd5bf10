"""Generation, above the network: the cache, how a pass reads it, and sampling."""
