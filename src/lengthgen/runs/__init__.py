"""One run: its specification, and training, measuring and loading it."""
