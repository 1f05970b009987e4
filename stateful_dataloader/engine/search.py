"""Keeps up with the generators and the parts that a user's object holds, while they are made and replaced."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from operator import is_not
from typing import Any

from .. import holdings
from ..walk import Found, Walk
from .findings import Findings, Test, sort_out
from .watch import MAX_WATCHED, Outline, Watch

_MAX_WATCHED_ITEMS = 16
_PATIENCE = 32  # searches that find nothing new, after which only every `_SELDOM`th poll looks for what is made
_SELDOM = 64


class Inherited:
    """A blank search, which a forked worker need not make again. To any other process it is pickled as nothing."""

    def __init__(self, search: Search | None = None) -> None:
        self.search = search if search is not None and search.is_blank else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Inherited, ()


class Search:
    """`findings` is as of the last `run` or `poll`. The first root is the target, and is never among the parts."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        """It finds nothing until it is aimed."""
        self.roots = roots
        self.findings = Findings()
        self.is_blank = False  # It has seen everything, and found nothing.
        self.met_outside = False
        self._outside: list[object] = []
        self._tests: tuple[Test, Test] | None = None  # until it is aimed
        self.ways: list[Found] = []  # to the generators and the parts
        self._in_place = Watch(())
        self.watch = Watch(())  # Unless it has changed, a poll would find nothing.
        self.containers: list[Any] = []  # the dicts and lists in which something may yet be made
        self._outline: Outline | None = None
        self._fruitless = self._polls = 0

    @property
    def target(self) -> Any:
        return next(iter(self.roots.values()))

    def aim(self, roots: Mapping[str, Any], outside: Iterable[object], is_foreign: Test, starts_afresh: Test) -> None:
        """What is `outside` is not entered. What `is_foreign` is left to another search, but for its generators.

        A part that `starts_afresh` has a state that means nothing between epochs.
        """
        self.roots = roots
        self._outside = list(outside)
        self._tests = is_foreign, starts_afresh
        self.run()

    def take_over(self, other: Search) -> None:
        """Go on from where `other` is, on the same objects."""
        vars(self).update(vars(other))
        self._outside = []

    def run(self) -> None:
        if self._tests is None:
            return
        walk = Walk(self.roots, self._outside)
        found, kept = sort_out(walk, *self._tests)
        before = self.findings
        self.ways = [step for each in kept for step in (each, *each.ancestors())]
        self._in_place = Watch(step.holding for step in self.ways)
        near = [each.value for each in walk.found[:MAX_WATCHED] if not each.is_global]
        dicts = [holder for holder in map(_dict_to_watch, near) if holder is not None]
        vacancies = walk.vacancies[:MAX_WATCHED]
        self.watch = Watch([each.holding for each in (*self.ways, *vacancies)], dicts)
        self.containers = dicts + [each.holding.holder for each in vacancies if _is_short_list(each.holding.holder)]
        self._outline = Outline(walk)
        self.met_outside = walk.met_outside
        self.is_blank = not (any(found) or walk.met_outside)
        found = Findings(*map(_same_or_new, before, found))
        if any(map(is_not, before, found)):
            self.findings = found

    def refresh(self) -> None:
        """Search again, unless it is clear that nothing has changed."""
        if self._outline is None or self._outline.may_have_changed() or self.watch.has_changed():
            self.run()

    def poll(self) -> None:
        """Search again if something that was found has been replaced, or something may have been made. It is cheap."""
        if self._fruitless <= _PATIENCE or self._is_seldom_due():
            if not self.watch.has_changed():
                return
        elif not self._in_place.has_changed():
            return
        before = self.findings
        self.run()
        self._fruitless += self.findings is before

    def _is_seldom_due(self) -> bool:
        self._polls += 1
        return not self._polls % _SELDOM


def _dict_to_watch(value: Any) -> dict[Any, Any] | None:
    if issubclass(type(value), dict):
        return value if dict.__len__(value) < _MAX_WATCHED_ITEMS and type(value).__len__ is dict.__len__ else None
    return None if isinstance(value, type) else holdings.own_attributes(value)


def _is_short_list(value: object) -> bool:
    return type(value) is list and len(value) <= MAX_WATCHED


def _same_or_new(old: Any, new: Any) -> Any:
    if type(old) is dict:
        return old if old.keys() == new.keys() and all(old[name] is new[name] for name in old) else new
    return old if old == new else new
