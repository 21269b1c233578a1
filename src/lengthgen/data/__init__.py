"""Reads the text files and tables that users bring, and caches what is derived from them."""
