"""Runs the command line as `python -m lengthgen`."""

from lengthgen.cli import main

main()
