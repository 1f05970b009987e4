"""Guesses why a resumed run differs, from how it differs and from what the dataset holds."""

from __future__ import annotations

import contextlib
import inspect
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ..compat import ADAPTERS
from ..engine.user_state.state import UserState
from ..errors import StateError
from ..introspection.references import GENERATOR_TYPES
from ..introspection.walk import walk
from ..loader import StatefulDataLoader
from .batches import Batch


class Evidence(NamedTuple):
    """The epoch in which the runs part: its batches before the cut, and each run's after it."""

    before: list[Batch]
    expected: list[Batch]
    found: list[Batch]
    after_the_cuts_epoch: bool
    is_whole: bool  # the epoch was read to its end


def likely_cause(evidence: Evidence | None, unused: StatefulDataLoader[Any], repeatable: bool) -> str:
    """`evidence` is None if the resumed run raised. `repeatable`: two unbroken runs were equal."""
    causes = []
    if evidence is not None:
        cause = _wrong_position(evidence)
        if cause:
            return cause
        causes.append(_wrong_content(evidence))
    generators = ", ".join(_unsaved_generators(unused))
    if generators:
        causes.append(f"The private generator {generators} is in no state_dict(): save it, or make it an attribute.")
    elif not repeatable:
        causes.append(
            "Two unbroken runs differ too: something depends on the clock, an unseeded generator or a file listing, "
            "or state_dict() has a side effect. Seed it, or put it in the state."
        )
    fallback = "state_dict() leaves out something that changes while iterating, or load_state_dict() does not use it."
    return " ".join(filter(None, causes)) or fallback


def _samples(batches: Iterable[Batch]) -> list[tuple[int, ...]]:
    return [sample for batch in batches for sample in batch.samples]


def _wrong_position(evidence: Evidence) -> str | None:
    before = _samples(evidence.before)
    expected = _samples(evidence.expected)
    found = _samples(evidence.found)
    epoch = before + expected
    if not found:
        return "The epoch was empty: the position is left at the end, and not reset when an epoch is exhausted."
    if before and _begins_alike(found, epoch):
        return "The epoch started again: the position is not in the state, or __iter__ resets it after a load."
    for start, sample in enumerate(epoch):
        if sample != found[0] or start == len(before):
            continue
        ends_alike = len(found) == len(epoch) - start or not evidence.is_whole
        if ends_alike and _begins_alike(found, epoch[start:]):
            return _shifted(start - len(before))
    if not Counter(found) - Counter(expected) and len(found) < len(expected):
        return f"{len(expected) - len(found)} samples were lost: the state leaves out a buffer of samples read ahead."
    return None


def _wrong_content(evidence: Evidence) -> str | None:
    epoch = set(_samples(evidence.before + evidence.expected))
    found = set(_samples(evidence.found))
    pairs = list(zip(evidence.expected, evidence.found, strict=False))
    varying = {path for ours, theirs in pairs for path in ours.differing_fields(theirs)}
    if pairs and varying and varying < pairs[0][0].fields.keys():
        return (
            f"The samples are the right ones, but {', '.join(sorted(varying))} differs: "
            "the state leaves out a generator or a counter that it depends on."
        )
    if found <= epoch or (not evidence.is_whole and found & epoch):
        return (
            "The samples come in another order: the state leaves out the shuffle order. "
            "Save it, or the seed and the epoch count that it is drawn from."
        )
    if evidence.after_the_cuts_epoch:
        return "Only a later epoch differs: the state leaves out something that changes from one epoch to the next."
    return None


def _begins_alike(found: list[Any], other: list[Any]) -> bool:
    return all(ours == theirs for ours, theirs in zip(found, other, strict=False))


def _shifted(samples: int) -> str:
    if samples < 0:
        return (
            f"{-samples} sample(s) came again, so the saved position lags: advance it before the yield, "
            "and go on counting from a loaded position."
        )
    return f"{samples} sample(s) were skipped, so the saved position is ahead: the state leaves out what is read ahead."


def _unsaved_generators(loader: StatefulDataLoader[Any]) -> Iterator[str]:
    """Those that can be drawn from without changing a state. This spoils the loader."""
    saved = {id(loader.generator), id(getattr(loader.sampler, "generator", None))}
    for role in ("dataset", "sampler", "batch_sampler"):
        owner = getattr(loader, role)
        user = UserState(owner, role, ADAPTERS)
        iterator = None
        if user.adapters.replay_remedies():
            continue  # Its generators are a library's, and a replay draws from them again.
        if role != "dataset" or isinstance(owner, torch.utils.data.IterableDataset):
            with contextlib.suppress(Exception):  # Starting it reveals generators that it makes late.
                iterator = iter(owner)
                next(iterator)
        # Without a state it is replayed, which makes its local variables again.
        local_variables = {}
        if inspect.isgenerator(iterator) and user.has_state(iterator):
            local_variables = inspect.getgeneratorlocals(iterator)
        saved.update(id(part) for _, part in walk(owner))  # The loader sees to those.
        places = {f"iter({role})": iterator} | {
            f"{name!r} in {role}.__iter__": value
            for name, value in local_variables.items()
            if isinstance(value, GENERATOR_TYPES)
        }
        for name, root in places.items():
            for path, part in walk(root):
                if (
                    isinstance(part, GENERATOR_TYPES)
                    and not isinstance(part, np.random.BitGenerator)
                    and id(part) not in saved
                ):
                    saved.add(id(part))
                    if not _is_in_state(part, user, iterator):
                        yield name + path.replace("/", ".")


def _is_in_state(generator: Any, user: UserState, iterator: Any) -> bool:
    try:
        before = user.capture(iterator)
        if isinstance(generator, torch.Generator):
            torch.rand((), generator=generator)
        else:
            generator.random()
        return before is not None and not before.matches(user.capture(iterator))
    except StateError:
        return False
