"""Cheap ways to tell that the objects which a search has walked are no longer as they were."""

from __future__ import annotations

from collections.abc import Iterable, Sized
from types import MappingProxyType
from typing import Any

from .. import holdings
from ..walk import Walk, is_long

MAX_WATCHED = 512  # objects, nearest first


class Watch:
    """Places, and whether each still holds the same object. It is asked after every batch."""

    def __init__(self, places: Iterable[holdings.Holding], dicts: Iterable[Sized] = ()) -> None:
        """It also tells if one of the `dicts` has grown."""
        unique = {(id(place.holder), place.name): place for place in places if place.holder is not None}.values()
        entries = [(place.holder, place.key, holdings.read(place.holder, place.key)) for place in unique]
        self._plain = [entry for entry in entries if type(entry[0]) in (dict, list, MappingProxyType)]
        self._others = [entry for entry in entries if type(entry[0]) not in (dict, list, MappingProxyType)]
        self._sizes = [(holder, len(holder)) for holder in dicts]

    def has_changed(self) -> bool:
        try:
            for holder, key, value in self._plain:
                if holder[key] is not value:
                    return True
        except LookupError:
            return True
        for holder, key, value in self._others:
            if holdings.read(holder, key) is not value:
                return True
        for holder, size in self._sizes:  # noqa: SIM110 - a generator would take twice as long
            if len(holder) != size:
                return True
        return False


class Outline:
    """All that a small walk has seen. It keeps no long container alive, since those are the user's data."""

    def __init__(self, walk: Walk) -> None:
        short = [each for each in walk.found if not is_long(each.value)]
        is_whole = len(short) <= MAX_WATCHED and not any(each.parent and is_long(each.parent.value) for each in short)
        self._is_whole = is_whole
        short = short if is_whole else []
        self._places = Watch([each.holding for each in short])
        self._holders = [holder for each in short for holder in holders_of(each.value)]
        self._contents = self._read_contents()

    def may_have_changed(self) -> bool:
        return not self._is_whole or self._places.has_changed() or self._read_contents() != self._contents

    def _read_contents(self) -> list[list[int]]:
        return [list(map(id, holder)) for holder in self._holders]


def holders_of(value: Any) -> list[Iterable[Any]]:
    """Live views."""
    if issubclass(type(value), type):
        return [vars(base).values() for base in value.__mro__ if holdings.has_holdings(base)]
    attributes = holdings.own_attributes(value)
    holders: list[Iterable[Any]] = [] if attributes is None else [dict.values(attributes)]
    if issubclass(type(value), dict):
        holders.append(dict.values(value))
    elif holdings.is_container(value):
        holders.append(_Items(value))
    return holders


class _Items:
    """Of a list, a tuple or a deque, without running a subclass's `__iter__`."""

    def __init__(self, container: Any) -> None:
        self._container = container

    def __iter__(self) -> Any:
        return holdings.base_of(self._container).__iter__(self._container)
