"""What a loaded checkpoint means once the program has had its say."""

from __future__ import annotations

from typing import NamedTuple

from ..checkpoint.records import Checkpoint, EpochState, Left, SamplerState
from ..checkpoint.worker_state import StateUpdate, WorkerState, after_step, carry_over
from .lifecycle import EpochStatus, LoaderStatus
from .order import batching_of
from .progress import samples_left
from .settings import Settings


class Loaded(NamedTuple):
    """The checkpoint as it was loaded. By comparison with it, it tells what the program has asked for since.

    `upcoming`, in its methods, are the epochs that the dataset and the samplers have been told by now.
    """

    checkpoint: Checkpoint
    samples_left: int | None  # None if only a fetch can tell
    knows_its_epoch: bool  # torchdata's states do not, so no epoch counts as later than theirs
    trusts_saved_naming: bool  # a `sampler.set_epoch` from before the save
    awaits_check: bool = False  # The user has loaded it, and a batch is yet to be made again and compared.

    @classmethod
    def of(cls, checkpoint: Checkpoint, settings: Settings, knows_its_epoch: bool) -> Loaded:
        # A naming from before the save counts only on a seekable sampler, since a user's own may count epochs itself.
        # Nor does it on a rank that a merge has put back into the others' epoch, which has no batches to its name.
        is_seekable = not settings.is_stream and batching_of(settings).seekable is not None
        trusts_saved_naming = is_seekable and checkpoint.state.batches > 0
        return cls(checkpoint, samples_left(settings, checkpoint.state), knows_its_epoch, trusts_saved_naming)

    @property
    def left(self) -> Left | None:
        return self.checkpoint.left

    @property
    def is_used_up(self) -> bool:
        """No batch of its epoch is to come."""
        state = self.checkpoint.state
        have_all_ended = self.checkpoint.signature.kind == "iterable" and all(each.ended for each in state.workers)
        return state.finished or self.samples_left == 0 or have_all_ended

    @property
    def may_be_used_up(self) -> bool:
        """It was saved inside an epoch, of which no sample is known to be left."""
        return not self.checkpoint.state.finished and self.samples_left in (0, None)

    def is_later_epoch_named(self, loader: LoaderStatus, current: EpochStatus, upcoming: dict[str, int]) -> bool:
        """By `set_epoch`, on the loader or on one of its objects, since the loaded epoch began."""
        if not self.knows_its_epoch:
            return False
        if loader.naming is not None:
            return loader.names_later_epoch(current)
        running = self.checkpoint.state.config.object_epochs
        return any(self._is_later(name, upcoming[name]) for name in upcoming.keys() & running.keys())

    def gives_way(self, loader: LoaderStatus, current: EpochStatus, upcoming: dict[str, int]) -> bool:
        """Whether the next epoch starts if no batch is left, or else there is an empty loop."""
        is_dropped = self.left is not None and not (
            self.left.is_among_ranks or loader.names_loaded or self.samples_left
        )
        return is_dropped or self.is_later_epoch_named(loader, current, upcoming)

    def is_passed_over(self, loader: LoaderStatus, current: EpochStatus, upcoming: dict[str, int]) -> bool:
        """Whether its epoch is known to give way to the next, without asking for a batch."""
        if not current.awaits_iterator or current.state.finished or loader.names_loaded:
            return False
        if self.left is not None and (self.left.is_over or self.is_later_epoch_named(loader, current, upcoming)):
            return True
        return self.samples_left == 0 and self.gives_way(loader, current, upcoming)

    def skipped_since(self, current: EpochStatus) -> int:
        return max(0, current.skip - self.checkpoint.skip)

    def _is_later(self, name: str, epoch: int) -> bool:
        config = self.checkpoint.state.config
        is_changed = epoch != self.checkpoint.object_epochs.get(name)
        if not (is_changed or (name == "sampler" and self.trusts_saved_naming)):
            return False
        running = config.object_epochs[name]
        return epoch > (running if running >= 0 else config.epoch)  # An object that had none went by the loader's.


def after_break(state: EpochState, left: Left) -> EpochState:
    """A state between epochs. Persistent workers in `state` have made the batches that they had been asked for."""
    config = state.config
    if config.num_workers:
        workers = tuple(carry_over(worker)._replace(ended=True) for worker in state.workers if config.persistent)
    else:
        first_uses = state.workers[0].first_uses if state.workers else None
        workers = (left.dataset or WorkerState(ended=True, first_uses=first_uses),)
    sampler = left.sampler and SamplerState(worker=left.sampler)
    return EpochState(config, sampler, workers, finished=True, witnesses=state.witnesses)


def with_last_step(state: EpochState) -> EpochState:
    """A loaded state whose stream, if it has no workers, has its last batch as the tail for `carry_over`.

    A stream may act on a load only once it is read from. Playing that batch uses the load up.
    """
    last = state.witnesses[0].last if state.witnesses and not state.config.num_workers else None
    if last is None or last.before is None or last.task is not None or last.step != state.workers[0].steps:
        return state
    tail = after_step(last.before, StateUpdate(draws=last.draws or None))
    return state._replace(workers=(state.workers[0]._replace(replaced=tail),))


class Legacy(NamedTuple):
    """What a copy of a loader inherits. It has no epoch in progress, but keeps a load that is yet to be used."""

    status: LoaderStatus
    loaded: Loaded | None = None
    checkpoint: Checkpoint | None = None  # the loaded one, with all that has been asked for since
