"""The error that any command raises for bad input."""


class UsageError(Exception):
    """Bad input on the command line, shown as one line without a traceback."""
