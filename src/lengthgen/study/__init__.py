"""The way from a study file to a report. `stages.py` has the loop, and the other files are its steps."""
