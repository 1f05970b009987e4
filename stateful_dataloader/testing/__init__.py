"""Checks that a dataset or sampler of your own resumes exactly."""

from .check import ResumeMismatch, ResumeReport, check_resume

__all__ = ["ResumeMismatch", "ResumeReport", "check_resume"]
