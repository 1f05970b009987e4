"""The points that `ExactResume` can resume from, and their place in a checkpoint."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..checkpoint.generators import States
from ..distributed import merge_states
from ..errors import StateError
from ..loader import StatefulDataLoader
from .lightning_private import Counts

KEY = "stateful_dataloader"


class Place(NamedTuple):
    """Where a loader stood, within its current epoch. It costs nothing until its state is asked for."""

    loader: StatefulDataLoader[Any]
    after_batch: int | None  # None once the epoch has been read to its end

    def state(self) -> dict[str, Any]:
        return self.loader.state_dict(after_batch=self.after_batch)


class Bookmark(NamedTuple):
    """A point that one rank can resume from: the model has learnt from every batch before it, and no other."""

    counts: Counts
    states: list[dict[str, Any]]  # by loader
    generators: States
    discard: bool = False  # the epoch is over, and Lightning left the loaders one batch after `states`
    data_version: str | int | None = None
    places: Sequence[Place] = ()  # in place of `states`, until they are needed

    def with_states(self) -> Bookmark:
        return self._replace(states=[place.state() for place in self.places], places=()) if self.places else self


def write_marks(marks: Sequence[Bookmark]) -> list[dict[str, Any]]:
    saved = [mark._asdict() | {"counts": mark.counts._asdict()} for mark in marks]
    for fields in saved:
        del fields["places"]
    return saved


def read_marks(saved: Any) -> list[Bookmark]:
    try:
        return [Bookmark(**mark | {"counts": Counts(**mark["counts"])}) for mark in saved]
    except (TypeError, KeyError) as error:
        raise StateError(f"checkpoint[{KEY!r}] is not what ExactResume saves: {error!r}") from error


def mark_for(marks: list[Bookmark], rank: int, world_size: int) -> Bookmark:
    if len(marks) == world_size:
        return marks[rank]
    states = [merge_states(ranks) for ranks in zip(*(mark.states for mark in marks), strict=True)]
    return marks[0]._replace(states=states, generators={})  # A rank's generators would repeat its draws.
