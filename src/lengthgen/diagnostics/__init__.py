"""Measures why a model fails: its receptive field and its attention resolution."""
