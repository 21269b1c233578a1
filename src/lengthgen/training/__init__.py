"""Trains a model: the optimizer step, the loop around it, checkpoints and data parallelism."""
