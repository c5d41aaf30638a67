"""Runs the `qgap` command as `python -m qgap_jax`."""

from qgap_jax.cli.app import main

main()
