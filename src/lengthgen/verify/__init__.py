"""Checks that a model or a plug-in does what it claims: the certificate, and the contract of encodings."""
