"""The trainer's side of a loader."""
