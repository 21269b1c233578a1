"""Typed options, the registry of kinds, TOML, overrides and sweeps."""
