"""Notices what the trainer assigns in its dataset and sampler between two fetches, without taking a snapshot."""

from __future__ import annotations

from ..checkpoint.records import EpochState
from ..holdings import holdings_of, own_attributes
from .user_objects import UserObjects
from .watch import Watch


class TrainerChanges:
    """A state from before a wrapper's read-ahead must hold them, and the last step's snapshot does not.

    It sees attributes of the stateful objects that are assigned, and not what is changed in place.
    """

    def __init__(self, objects: UserObjects) -> None:
        self._objects = objects
        self._watch: Watch | None = None
        self._are_pending = False

    def after_fetch(self, state: EpochState) -> None:
        users = [self._objects.sampler] if state.config.num_workers else [self._objects.sampler, self._objects.dataset]
        owners = [owner for user in users if user.has_state() for owner in (user.target, *user.parts.found.values())]
        places = [holding for owner in owners for holding in holdings_of(owner)]
        dicts = [attributes for attributes in map(own_attributes, owners) if attributes is not None]
        self._watch = Watch(places, dicts) if owners else None
        workers = (*state.workers, state.sampler and state.sampler.worker)
        self._are_pending &= any(worker and worker.steps_to_replay for worker in workers)

    def are_unsaved(self) -> bool:
        """Whether there are any that the committed state lacks. Asked as a fetch begins."""
        self._are_pending |= self._watch is not None and self._watch.has_changed()
        return self._are_pending
