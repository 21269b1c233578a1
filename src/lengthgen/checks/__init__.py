"""Checks the classes and the data that users bring."""
