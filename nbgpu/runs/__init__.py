"""Keeping a run in a file, and comparing runs."""
