"""The errors, the warning and the logger that the package speaks through."""

import logging

logger = logging.getLogger("stateful_dataloader")


class StateError(ValueError):
    """A state cannot be taken, or cannot be resumed exactly."""


class ResumeWarning(UserWarning):
    """Training goes on, but a resume may not be exact."""
