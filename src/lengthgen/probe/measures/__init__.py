"""What a probe measures, one measure to a file."""
