"""Runs a loader. docs/internals.md follows one batch and one checkpoint through it.

    Controller -> Epoch -> Scheduler -> Supervisor -> pool -> Worker

A `Worker` is a logical one: a copy of the dataset that can start from a state, take one step and report what changed.
An `Epoch` commits that change only when the batch is delivered. So resuming, replacing a dead process and changing the
number of processes are one operation: start these workers from the committed state, on some pool.
"""
