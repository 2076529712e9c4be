"""Readings of the devices, now and over time."""
