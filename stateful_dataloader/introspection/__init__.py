"""Looks inside users' objects without running their code, and without failing where torch's loader would not."""
