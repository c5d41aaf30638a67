"""Generators of MDPs: random ones, ones with chosen gaps, and environments from the literature.

Experiment files are validated against the generators' parameter names and annotations.
"""
