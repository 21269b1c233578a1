"""Imports a user's file, and keeps track of every other file of theirs that it imports or reads."""
