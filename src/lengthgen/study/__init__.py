"""Methods × seeds: reads a study file, and plans its runs."""
