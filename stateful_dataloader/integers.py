"""The one check of an integer argument."""

from __future__ import annotations

import operator
from typing import Any


class NotAnInteger(TypeError, ValueError):
    """It is both, because a caller may fairly expect either."""


def check_integer(name: str, value: Any, *, least: int | None = None, bits: int | None = None) -> int:
    """`value` as an `int`. Whatever Python takes for an index will do, such as NumPy's integers.

    Args:
        least: Makes it a count from this number, which a `bool` is not.
        bits: Limits its size, if it goes into a state.
    """
    try:
        number = operator.index(value)
    except TypeError:
        raise NotAnInteger(_expected(name, value, least)) from None
    if least is not None and (number < least or isinstance(value, bool)):
        raise ValueError(_expected(name, value, least))
    if bits is not None and number.bit_length() > bits:
        raise ValueError(f"{name} must fit in {bits} bits, got {number}")
    return number


def _expected(name: str, value: object, least: int | None) -> str:
    limit = "" if least is None else f" from {least}"
    return f"{name} must be an integer{limit}, got {value!r}"
