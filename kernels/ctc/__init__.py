"""Connectionist temporal classification, after Graves and others (2006)."""
