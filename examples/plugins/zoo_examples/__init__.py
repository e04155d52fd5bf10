"""Attention variants that live outside the zoo, and use only its public names."""
