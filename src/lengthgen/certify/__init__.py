"""Proves that a model is right at every length, by running it on every context that it can meet."""
