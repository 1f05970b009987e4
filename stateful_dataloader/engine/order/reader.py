"""What the scheduler asks of a sampler, whichever way it is read."""

from __future__ import annotations

from abc import ABC, abstractmethod

from ...checkpoint.records import SamplerState
from ..messages import Task
from .batching import Batching


class SamplerReader(ABC):
    """Turns one epoch of a sampler into tasks. `state` is as of the last pull that succeeded."""

    batching: Batching
    state: SamplerState

    @abstractmethod
    def start(self) -> None:
        """Do what `iter(sampler)` does under torch."""

    @abstractmethod
    def resume(self) -> None:
        """Bring the sampler back to `state`."""

    @abstractmethod
    def pull(self, worker: int) -> Task | None:
        """The next batch's task, or None at the end."""

    @abstractmethod
    def skip(self, batches: int) -> tuple[int, int]:
        """Pass over batches. Returns how many batches and samples there were."""

    @abstractmethod
    def may_run_ahead(self) -> bool:
        """Whether the next pull may come earlier than under torch, with no effect on any order."""

    def refreshed(self) -> SamplerState:
        """`state` with a snapshot of the sampler as it stands."""
        return self.state
