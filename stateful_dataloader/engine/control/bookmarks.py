"""Undoes a `next(iter(loader))`, which scripts use to look at a batch, by going back to the place before it.

    loader.load_state_dict(state)
    print(next(iter(loader)))       # This `iter()` may begin a training loop, but first it bookmarks the state.
    for batch in loader:            # The last iterator gave only one batch, so this `iter()` goes back to the bookmark.
        ...                         # The loop gets the printed batch again, as if the `print` had never run.

Going back loads the bookmark's checkpoint, but keeps any changes that the script itself has made in between.
"""

from __future__ import annotations

from typing import NamedTuple

from ...checkpoint.records import Checkpoint, EarlyExit
from ..rng.main import MainRng
from ..rng.program import ProgramSnapshot
from ..settings import Settings
from .lifecycle import LoaderStatus
from .loaded import LoadedCheckpoint
from .manager import EpochManager
from .restoring import restore_iterated_objects
from .saving import early_exit_at

_MADE_BY_LOOK = (
    "This resume is not exact, because the batch that was looked at after the load made the generator {0}, which "
    "cannot be set back. Look with loader.peek()."
)


class Bookmark(NamedTuple):
    """The loader's state before an iterator ran. Going back to it undoes a `next(iter(loader))`."""

    checkpoint: Checkpoint
    rng: MainRng  # a copy of the generators that the shuffle, the sampler and the dataset draw from
    program: ProgramSnapshot | None  # the script's global generators, which starting an epoch advances
    status: LoaderStatus
    loaded: LoadedCheckpoint | None  # set if a checkpoint had been loaded, and had given no batch yet

    def is_inside(self, epoch: int) -> bool:
        """Whether the bookmark was made in the epoch numbered `epoch`, before that epoch finished."""
        state = self.checkpoint.state
        return state.config.epoch == epoch and not state.finished


def make_bookmark(manager: EpochManager, checkpoint: Checkpoint, rng: MainRng) -> Bookmark:
    """Return a bookmark for `return_to`. `checkpoint` and `rng` must hold the loader's present state."""
    current = manager.current
    if not manager.is_loaded:
        is_finished = checkpoint.state.finished
        early_exit = None if is_finished else early_exit_at(current, current.status.state, True, manager.objects)
        checkpoint = checkpoint._replace(early_exit=early_exit, skip=manager.status.skip_at_start(current.status))
    rng = rng.fork()
    rng.park()
    return Bookmark(
        checkpoint, rng, rng.snapshot_program(), manager.status, manager.loaded if manager.is_loaded else None
    )


def return_to(manager: EpochManager, bookmark: Bookmark, settings: Settings) -> None:
    """Undo all iteration since the bookmark, by loading it. What the script has itself changed since then stays."""
    look = manager.current
    status = manager.status
    chosen_epochs = manager.objects.epochs.changed_by_user()
    when_left = look.shared_when_left
    now = look.read_shared()
    manager.pin_checkpoint(settings)
    manager.passes.step_aside(look)
    if not look.is_open:
        look.stop()

    # Restore the dataset and the sampler. But if the script has changed them since the iterator last ran, or the
    # iterator read a whole epoch that did not come from a loaded checkpoint, restore only their epoch numbers, and
    # leave the rest of their state as torch would.
    checkpoint = bookmark.checkpoint
    is_untouched = when_left is not None and when_left.snapshots == now.snapshots
    restores = is_untouched and (bookmark.loaded is not None or not look.status.state.finished)
    if restores:
        restore_iterated_objects(manager.builder(settings), checkpoint, chosen_epochs)
    else:
        manager.objects.epochs.write(checkpoint.object_epochs | chosen_epochs)
        # `early_exit` has snapshots of the dataset and the sampler. Drop them, or the next epoch would load them.
        if checkpoint.early_exit and not bookmark.loaded:
            checkpoint = checkpoint._replace(early_exit=EarlyExit(is_over=True))

    # Restore `generator=` and the generators inside the dataset and the sampler, except any that the script has changed
    # since the undone iterator last ran.
    rng = bookmark.rng.fork()
    held = bookmark.rng.parked or {}
    if bookmark.loaded and checkpoint.state.batches and settings.seed is None and (made := now.held.keys() - held):
        manager.warn(_MADE_BY_LOOK.format(min(made).partition(":")[0]))
    rng.write({name: held[name] for name in held if not when_left or when_left.held.get(name) == now.held.get(name)})
    rng.restore_program(bookmark.program)

    loaded = bookmark.loaded or LoadedCheckpoint.of(checkpoint._replace(skip=0), settings, knows_its_epoch=True)
    if not restores and status.pending_set_epoch is not None:
        loaded = loaded._replace(is_fresh=False)
    epoch = manager.make_loaded_epoch(checkpoint, settings, rng)
    manager.switch_to(epoch, status.back_at(bookmark.status, was_loaded=bookmark.loaded is not None), loaded)
