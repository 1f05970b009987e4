"""The dataset and the sampler in the main process."""

from __future__ import annotations

from ..checkpoint.frozen import Frozen
from .object_epochs import ObjectEpochs
from .order import batching_of, sampler_to_run
from .settings import Settings
from .worker.user_state import UserState


class UserObjects:
    """Keeps one `UserState` for each of the two for as long as the loader has that object, and their epochs."""

    sampler: UserState

    def __init__(self, settings: Settings) -> None:
        self.epochs = ObjectEpochs(settings)
        self.dataset = UserState(settings.dataset, "dataset", settings.adapters)
        self._bound_sampler: object = None
        self.bind(settings)

    def bind(self, settings: Settings) -> bool:
        """Take up samplers that were swapped in after construction. Returns whether the sampler is a new one."""
        self.epochs.bind(settings)
        sampler = batching_of(settings).sampler
        if sampler is self._bound_sampler:
            return False
        self.sampler = UserState(sampler_to_run(settings, sampler), "sampler", settings.adapters)
        self._bound_sampler = sampler
        return True

    def main_dataset_state(self, settings: Settings) -> Frozen | None:
        """A snapshot of the dataset that every new worker is a copy of."""
        if settings.resume == "replay" or not settings.snapshot_every_n_steps:
            return None
        return self.dataset.try_capture()
