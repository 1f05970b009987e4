"""`make_stateful`, and the kinds of subclass that it has to help."""

from .convert import make_stateful

__all__ = ["make_stateful"]
