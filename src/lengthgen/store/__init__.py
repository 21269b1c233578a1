"""Reads and writes the folders of studies, runs and probes. Nothing here imports torch."""
