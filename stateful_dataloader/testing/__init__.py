"""Checks that a dataset or sampler of your own resumes exactly."""

# check.py    has `check_resume`, which runs a loader, resumes it from many points and compares the batches.
# batches.py  reduces batches to checksums for that comparison.
# causes.py   guesses the cause of a difference, for the error message.

from .check import ResumeMismatch, ResumeReport, check_resume

__all__ = ["ResumeMismatch", "ResumeReport", "check_resume"]
