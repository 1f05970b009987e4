"""The random generators of the trainer's process."""
