"""Runs a job: plans it, schedules its lanes on workers, and assembles the result.

Terms:
    job: the validated arguments of `run`.
    agent family: agents that differ only in scalar hyperparameters, and share an executable.
    lane batch: a set of lanes of one family, loaded on one device.
    work item: the scheduler's unit: the lanes of one lane batch, with their progress.
    chunk: the episodes for which a worker runs a work item before it reports back.
"""
