"""Imports a user's file, and keeps track of every other file of theirs that it imports or reads."""

from lengthgen.plugins.loading import Plugin, import_plugin
from lengthgen.plugins.tracking import digest_matches, digest_of

__all__ = ["Plugin", "digest_matches", "digest_of", "import_plugin"]
