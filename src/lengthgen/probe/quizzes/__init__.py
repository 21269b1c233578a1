"""The contexts and the questions by which a probe measures recall."""
