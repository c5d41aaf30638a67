"""The definition of a run: one agent on one MDP instance with one seed, as a pure JAX program.

Start with `Lane.episode` in `lane.py`, which schedules the single-step functions of `stages.py`.
"""
