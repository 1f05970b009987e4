"""The epochs that a dataset and its samplers keep for themselves, through `set_epoch`."""

from __future__ import annotations

import numbers
from typing import Any

from ..probing import attribute, has_method
from .settings import Settings

_MAX_WRAPPERS = 8


def read_epoch(target: object) -> int | None:
    if has_method(target, "set_epoch"):
        for name in ("epoch", "_epoch", "current_epoch"):
            epoch = attribute(target, name)
            if isinstance(epoch, numbers.Integral):
                return int(epoch)
    return None


def samplers_of(settings: Settings) -> dict[str, Any]:
    """The loader's samplers and those that they wrap. The innermost is "sampler", however it is batched."""
    chain: list[Any] = []
    link = settings.sampler if settings.batch_sampler is None else settings.batch_sampler
    while link is not None and len(chain) < _MAX_WRAPPERS:
        chain.insert(0, link)
        inner = attribute(link, "batch_sampler")
        link = attribute(link, "sampler") if inner is None else inner
    return {f"sampler_wrapper_{depth}" if depth else "sampler": link for depth, link in enumerate(chain)}


class Epochs:
    def __init__(self, settings: Settings) -> None:
        self.bind(settings)
        self._told: dict[str, int] = {}  # stands in for an epoch that an object does not show
        self._imposed: dict[str, tuple[int, int]] = {}  # the epoch in force, and the one that it displaced
        self._noted = self.read()

    def bind(self, settings: Settings) -> None:
        targets = {"dataset": settings.dataset, **samplers_of(settings)}
        self._targets = {name: target for name, target in targets.items() if has_method(target, "set_epoch")}

    def read(self) -> dict[str, int]:
        shown = {name: read_epoch(target) for name, target in self._targets.items()}
        return self._told | {name: epoch for name, epoch in shown.items() if epoch is not None}

    def upcoming(self) -> dict[str, int]:
        """The epochs that the next pass would begin with."""
        epochs = self.read()
        for name, (in_force, displaced) in self._imposed.items():
            if epochs.get(name) == in_force:
                epochs[name] = displaced
        return epochs

    def note(self) -> dict[str, int]:
        self._noted = self.read()
        return self._noted

    def changed_by_user(self) -> dict[str, int]:
        ours = {name for name, target in self._targets.items() if attribute(target, "follows_loader")}
        return {name: now for name, now in self.read().items() if now != self._noted.get(name) and name not in ours}

    def set(self, epoch: int) -> None:
        self._imposed = {}
        for name in self._targets:
            self._tell(name, epoch)

    def write(self, epochs: dict[str, int]) -> None:
        for name, epoch in epochs.items():
            if name in self._targets and self.read().get(name) != epoch:
                self._tell(name, epoch)

    def impose(self, epochs: dict[str, int]) -> None:
        """Hold to an interrupted pass's epochs until `lift`."""
        wanted = self.upcoming()
        self._imposed = {name: (epoch, wanted[name]) for name, epoch in epochs.items() if name in wanted}
        self.write(epochs)

    def lift(self) -> None:
        self.write(self.upcoming())
        self._imposed = {}

    def _tell(self, name: str, epoch: int) -> None:
        self._targets[name].set_epoch(epoch)
        self._told[name] = epoch
