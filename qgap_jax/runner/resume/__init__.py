"""Checkpoints, and the checks that decide whether a job may resume a stored run."""
