"""Validation, devices, file access and JAX helpers. It imports no other package of qgap_jax."""
