"""Transformations of IR functions that both targets use, each with its own policy."""
