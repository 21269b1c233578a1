"""The verdict, tables, figures and CSV files of a probe, made from stored results alone."""
