"""The agent interfaces, and the built-in agents with one module per family of algorithms."""

from qgap_jax.agents import draws

__all__ = ["draws"]
