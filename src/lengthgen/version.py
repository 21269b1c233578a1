"""The release's version, which the build reads."""

__version__ = "0.1.0"
