"""What a loaded checkpoint means for the next loop.

What the next loop gives depends on the state, and on what the script does after the load. Say that the state was saved
after a `break` in epoch 3. Then the next loop gives the rest of epoch 3. But if the script first calls `set_epoch(4)`,
the rest of epoch 3 is skipped, and the loop gives epoch 4. `LoadedCheckpoint` holds those rules.
"""

from __future__ import annotations

from typing import NamedTuple

from ...checkpoint.records import Checkpoint, EarlyExit, EpochState, SamplerState
from ...checkpoint.worker_state import StateUpdate, WorkerState, after_step, carry_over
from ..order import batching_of
from ..settings import Settings
from .lifecycle import EpochStatus, LoaderStatus
from .progress import samples_left


class SinceLoad(NamedTuple):
    """The loader's present status after a load, with any `set_epoch` and `skip` that the script has called since."""

    loader: LoaderStatus
    current: EpochStatus
    upcoming: dict[str, int]  # the epoch that `set_epoch` last gave the dataset, each sampler and objects inside them


class LoadedCheckpoint(NamedTuple):
    """A checkpoint as it was loaded. Comparing the loader with it shows what the script has asked for since."""

    checkpoint: Checkpoint
    samples_left: int | None  # in the loaded epoch, or None if only a fetch can tell
    # False for torchdata's states, which lack the epoch's number. Then `set_epoch` never skips the loaded epoch's rest.
    knows_its_epoch: bool
    # Whether to take a saved sampler's epoch, if higher than the loaded epoch's, as a request for the next epoch.
    trusts_saved_set_epoch: bool
    awaits_check: bool = False  # The resume has yet to verify itself, by making a delivered batch again.
    # True while the dataset and the sampler are as the user's `load_state_dict` left them. Their states then already
    # hold the effect of the saved run's `set_epoch`, so a repeat of that call must not change them.
    is_fresh: bool = False
    is_empty: bool | None = None  # whether a trial fetch has found no batch left, or None if none was made
    replaced: Checkpoint | None = None  # the loader's state just before the load, if that was between two epochs

    @classmethod
    def of(cls, checkpoint: Checkpoint, settings: Settings, knows_its_epoch: bool) -> LoadedCheckpoint:
        # If the saved sampler's epoch is above that of the epoch in progress, the script had usually called
        # `sampler.set_epoch` to move on. Assume so only for torch's samplers and ours (the seekable ones), since a
        # user's own may advance the number itself. And not at batch 0: a merge of ranks' states records a rank that had
        # finished the epoch as still inside it, at batch 0, and that rank must not move on alone.
        is_seekable = not settings.is_stream and batching_of(settings).seekable is not None
        trusts_saved_set_epoch = is_seekable and checkpoint.state.batches > 0
        return cls(checkpoint, samples_left(settings, checkpoint.state), knows_its_epoch, trusts_saved_set_epoch)

    @property
    def early_exit(self) -> EarlyExit | None:
        return self.checkpoint.early_exit

    @property
    def is_used_up(self) -> bool:
        """Whether the loaded epoch is known to have no batch left."""
        state = self.checkpoint.state
        have_all_ended = self.checkpoint.signature.kind == "iterable" and all(each.ended for each in state.workers)
        return state.finished or self.samples_left == 0 or have_all_ended

    @property
    def may_be_used_up(self) -> bool:
        """Whether the checkpoint is from inside an epoch that has no batch left, or may have none."""
        return not self.checkpoint.state.finished and self.samples_left in (0, None)

    def is_later_epoch_named(self, now: SinceLoad) -> bool:
        """Whether `set_epoch` has asked for a later epoch than the loaded one, on the loader, dataset or a sampler."""
        loader, current, upcoming = now
        if not self.knows_its_epoch:
            return False
        if loader.pending_set_epoch is not None:
            return loader.names_later_epoch(current)
        running = self.checkpoint.state.config.object_epochs
        return any(self._is_later(name, upcoming[name]) for name in upcoming.keys() & running.keys())

    def gives_way(self, now: SinceLoad) -> bool:
        """Whether the script's next loop runs the following epoch, should the loaded one have no batch left.

        If False, that loop would yield nothing.
        """
        is_dropped = self.early_exit is not None and not (
            self.early_exit.waits_for_ranks or now.loader.named_loaded_epoch or self.samples_left
        )
        return is_dropped or self.is_later_epoch_named(now)

    def is_passed_over(self, now: SinceLoad) -> bool:
        """Whether the next loop will skip the loaded epoch and run the following one, as far as is known already."""
        if not now.current.awaits_iterator or now.current.state.finished or now.loader.named_loaded_epoch:
            return False
        if self.early_exit is not None and (self.early_exit.is_over or self.is_later_epoch_named(now)):
            return True
        return self.samples_left == 0 and self.gives_way(now)

    def had_set(self, epoch: int) -> bool:
        """Whether the saved run had already called `set_epoch(epoch)`, for the epoch that was running or due next."""
        checkpoint = self.checkpoint
        is_next = checkpoint.early_exit is not None and epoch == checkpoint.next_epoch
        return self.is_fresh and (is_next or epoch == checkpoint.epoch) and checkpoint.rng.was_last_set(epoch)

    def lacks_set_epoch(self, epoch: int) -> bool:
        """Whether the checkpoint is from the middle of `epoch`, and records no call of `loader.set_epoch`.

        The saved run may still have called the dataset's or sampler's own `set_epoch`. Any random numbers for that call
        came from the script's generators, and not from the loader's.
        """
        checkpoint = self.checkpoint
        is_inside = self.is_fresh and not checkpoint.state.finished and epoch == checkpoint.epoch
        return is_inside and not checkpoint.rng.has_set_epoch

    def skipped_since(self, current: EpochStatus) -> int:
        """Return how many batches `skip` has asked for since the load."""
        return max(0, current.skip - self.checkpoint.skip)

    def _is_later(self, name: str, epoch: int) -> bool:
        config = self.checkpoint.state.config
        is_changed = epoch != self.checkpoint.object_epochs.get(name)
        if not (is_changed or (name == "sampler" and self.trusts_saved_set_epoch)):
            return False
        running = config.object_epochs[name]
        # A negative number means that no epoch had been set on the object, so compare with the loader's epoch.
        return epoch > (running if running >= 0 else config.epoch)


def after_break(state: EpochState, early_exit: EarlyExit) -> EpochState:
    """Return the between-epochs state that a `break` at `state` leads to.

    Persistent workers in `state` must already have made the batches that they had been asked for.
    """
    config = state.config
    if config.num_workers:
        workers = tuple(carry_over(worker)._replace(ended=True) for worker in state.workers if config.persistent)
    else:
        first_uses = state.workers[0].first_uses if state.workers else None
        workers = (early_exit.dataset or WorkerState(ended=True, first_uses=first_uses),)
    sampler = early_exit.sampler and SamplerState(worker=early_exit.sampler)
    return EpochState(config, sampler, workers, finished=True, check_batches=state.check_batches)


def with_last_step(state: EpochState) -> EpochState:
    """Return `state`, changed so that a stream without workers replays its last batch before the next epoch.

    Many streams only store the position in `load_state_dict`, and apply it when they are next iterated. If the rest of
    the loaded epoch is never read, the next epoch would start at that position. The replay makes the stream apply it
    first.
    """
    last = state.check_batches[0].last if state.check_batches and not state.config.num_workers else None
    if last is None or last.before is None or last.task is not None or last.step != state.workers[0].steps:
        return state
    tail = after_step(last.before, StateUpdate(draws=last.draws or None))
    return state._replace(workers=(state.workers[0]._replace(replaced=tail),))
