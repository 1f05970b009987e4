"""What a loaded checkpoint means once the program has had its say."""

from __future__ import annotations

from ..checkpoint.records import Checkpoint
from .lifecycle import EpochStatus, LoaderStatus
from .object_epochs import ObjectEpochs
from .order import batching_of
from .progress import samples_left
from .settings import Settings


class Loaded:
    """The checkpoint as it was loaded. By comparison with it, it tells what the program has asked for since."""

    def __init__(
        self, checkpoint: Checkpoint, settings: Settings, object_epochs: ObjectEpochs, knows_its_epoch: bool
    ) -> None:
        """No epoch can be told to be later than that of a state which did not save its own."""
        self.samples_left = samples_left(settings, checkpoint.state)  # None if only a fetch can tell
        self._checkpoint = checkpoint
        self._object_epochs = object_epochs
        self._knows_its_epoch = knows_its_epoch
        # A naming from before the save counts only on a seekable sampler, since a user's own may count epochs itself.
        # Nor does it on a rank that a merge has put back into the others' epoch, which has no batches to its name.
        is_seekable = not settings.is_stream and batching_of(settings).seekable is not None
        self._trusts_saved_naming = is_seekable and checkpoint.state.batches > 0

    def is_later_epoch_named(self, loader: LoaderStatus, current: EpochStatus) -> bool:
        """By `set_epoch`, on the loader or on one of its objects, since the loaded epoch began."""
        if not self._knows_its_epoch:
            return False
        running = self._checkpoint.state.config.object_epochs
        if loader.naming is not None:
            return loader.names_later_epoch(current)
        upcoming = self._object_epochs.upcoming()
        return any(self._is_later(name, upcoming[name]) for name in upcoming.keys() & running.keys())

    def is_passed_over(self, loader: LoaderStatus, current: EpochStatus) -> bool:
        """Whether its epoch is known to give way to the next, without asking for a batch."""
        if not current.awaits_iterator or current.state.finished:
            return False
        return self.samples_left == 0 and self.is_later_epoch_named(loader, current)

    def skipped_since(self, current: EpochStatus) -> int:
        return max(0, current.skip - self._checkpoint.skip)

    def _is_later(self, name: str, epoch: int) -> bool:
        config = self._checkpoint.state.config
        is_changed = epoch != self._checkpoint.object_epochs.get(name)
        if not (is_changed or (name == "sampler" and self._trusts_saved_naming)):
            return False
        running = config.object_epochs[name]
        return epoch > (running if running >= 0 else config.epoch)  # An object that had none went by the loader's.
