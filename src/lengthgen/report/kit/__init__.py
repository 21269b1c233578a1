"""The tables, figures, page and CSV files that the reports of studies and probes are both made of."""
