"""Agents that plan on an estimated or sampled model."""
