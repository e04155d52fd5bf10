"""Give a trained model another attention design, and keep what it has learned."""
