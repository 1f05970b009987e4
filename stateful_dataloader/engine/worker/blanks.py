"""What an object's first use has filled in, and how to take that out again."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...holdings import vacate
from ...walk import Found
from .user_state import UserState

_MISSING = object()
_TABLES = (np.ndarray, torch.Tensor, list, tuple, dict, set, int, float)


class Filled(NamedTuple):
    """One blank of a dict: a key that was missing, or held None or False."""

    holder: dict[Any, Any]
    key: Any
    blank: Any
    value: Any


class Made(NamedTuple):
    """Where first use has put generators and parts."""

    filled: Sequence[Filled] = ()
    elsewhere: Sequence[Found] = ()  # in a class, a module, a slot or a closure, which held None


def _notes_this_process(holder: Any) -> bool:
    return type(holder) is dict and os.getpid() in [value for value in list(holder.values()) if type(value) is int]


def empty(filled: Iterable[Filled]) -> None:
    """What the program has put there meanwhile stays."""
    for holder, key, blank, value in filled:
        if dict.get(holder, key, _MISSING) is not value:
            continue
        if blank is _MISSING:
            del holder[key]
        else:
            holder[key] = blank


class Blanks:
    """Those of one user's objects at one moment. Its questions are about what has happened since."""

    def __init__(self, user: UserState) -> None:
        self.findings = user.search.findings
        self._user = user
        self._first_uses = user.first_uses, set(user.made_at_first_use)
        self._vacant = user.search.vacant
        self._holders = {}
        for holder in user.search.dicts:
            items = list(dict.items(holder))
            blank = {key: value for key, value in items if value is None or value is False}
            self._holders[id(holder)] = holder, {key for key, _ in items}, blank

    def was_set_up(self) -> bool:
        """Whether an object on the way to a generator has made the note of one that seeds it at first use."""
        holders = [step.holding.holder for step in self._user.search.ways]
        return any(self._filled_in(holder) or _notes_this_process(holder) for holder in holders)

    def tables(self) -> list[Filled]:
        """The attributes that have been given plain data, and not a handle or the like."""
        filled = (each for holder, _, _ in self._holders.values() for each in self._filled_in(holder))
        return [each for each in filled if type(each.key) is str and type(each.value) in _TABLES]

    def made(self) -> Made:
        """All that was filled in beside a new generator or part, since its maker may have set a flag too."""
        search = self._user.search
        search.refresh()
        known = set(map(id, [*self.findings.generators.values(), *self.findings.parts.values()]))
        now = set(map(id, [*search.findings.generators.values(), *search.findings.parts.values()]))
        ways = [step for each in search.ways if id(each.value) in now - known for step in (each, *each.ancestors())]
        holders = {id(step.holding.holder): step.holding.holder for step in ways if self._is_filled(step)}
        filled = [each for holder in holders.values() for each in self._filled_in(holder)]
        return Made(filled, [step for step in ways if step.path in self._vacant])

    def unmake(self, made: Made) -> None:
        """The next use will be the first again."""
        user = self._user
        empty(made.filled)
        for step in made.elsewhere:
            vacate(step.holding, step.parent and step.parent.value)
        user.search.refresh()
        user.first_uses = self._first_uses[0]
        user.made_at_first_use = set(self._first_uses[1])

    def _is_filled(self, step: Found) -> bool:
        return any(each.key == step.holding.key for each in self._filled_in(step.holding.holder))

    def _filled_in(self, holder: Any) -> list[Filled]:
        if id(holder) not in self._holders:
            return []
        _, keys, blank = self._holders[id(holder)]
        items = list(dict.items(holder))
        changed = [(key, value) for key, value in items if key not in keys or blank.get(key, value) is not value]
        return [Filled(holder, key, blank.get(key, _MISSING), value) for key, value in changed]
