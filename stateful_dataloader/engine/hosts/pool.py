"""What every pool does, and how it makes its lanes."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from typing import Any

from ... import torch_private
from ..lanes.fetch import Cancellation
from ..lanes.lane import Lane
from ..lanes.scope import Scope
from ..lanes.source import Source
from ..lanes.worker_info import WorkerInfo
from ..messages import Reply, Request
from ..settings import Recipe

GRACE = 0.4  # seconds that a closing pool gives its hosts to finish the sample in hand
LINGER = 5.0  # seconds after which a stopped process is killed, as under torch


class HostDied(Exception):
    def __init__(self, host: int, lanes: range, how: str) -> None:
        super().__init__(how)
        self.host, self.lanes = host, lanes


class Pool(ABC):
    @abstractmethod
    def send(self, request: Request) -> None:
        """Never blocks."""

    @abstractmethod
    def receive(self, lane: int | None, timeout: float | None) -> Reply | None:
        """A reply, perhaps another lane's, or None after `timeout` seconds. Raises `HostDied`."""

    @abstractmethod
    def close(self) -> None: ...

    def replace(self, host: int) -> None:
        """Start a dead host again, with lanes that have yet to be opened."""
        raise NotImplementedError

    def rest(self) -> None:  # noqa: B027 - most pools hold nothing
        """Give back the memory that only work in progress needs."""

    def transport_seconds(self) -> dict[int, float]:
        """The time that each lane has spent sending since this was last asked."""
        return {}


def make_lane(
    number: int, recipe: Recipe, source: Source, scope: Scope, cancellation: Cancellation, remote: bool = False
) -> Lane:
    scope.keeps_own = scope.own is not None and (recipe.is_stream or not recipe.seeded)
    if recipe.workers:
        assert scope.own is not None
        fields = (number, recipe.workers, recipe.base_seed + number, source.target)
        scope.context.info = WorkerInfo(*fields, scope.own.torch)
        scope.torch_info = torch_private.make_worker_info(*fields)
    return Lane(number, recipe, source, scope, cancellation, remote)


def copy_dataset(dataset: Any, reason: str) -> Any:
    try:
        return copy.deepcopy(dataset)
    except Exception as error:
        raise TypeError(
            f"{reason}, so each needs its own copy of the dataset, but copy.deepcopy raised {error!r}. "
            "Open files and make locks on first use instead of in __init__, or define __deepcopy__"
        ) from error
