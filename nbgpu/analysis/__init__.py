"""Pure functions from a recording to figures and findings."""
