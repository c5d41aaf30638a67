"""Converts stored runs of formats 1 and 2 to the current format, as they are read."""
