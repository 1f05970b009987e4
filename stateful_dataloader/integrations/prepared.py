"""A loader as an `Accelerator` wants it: on its device, and a batch ahead so as to know the last one."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list, send_to_device, synchronize_rng_states

from ..distributed import merge_states
from ..errors import StateError
from ..integers import check_integer
from ..loader import StatefulDataLoader
from ..lookahead import Lookahead
from .generators import GENERATORS
from .sharding import Round, shards_itself, share_of


class Position(NamedTuple):
    """Where the trainer is, which is behind the loader. It is replaced whole, so a signal handler may save it."""

    epoch: int = 0
    batches: int = 0
    in_epoch: bool = False
    ahead: bool = False  # one batch was read after `state`, and has not been delivered
    state: dict[str, Any] | None = None  # None while the loader's own is right


class Saved(NamedTuple):
    """One process's file."""

    processes: int
    position: Position


class PreparedLoader:
    """What `prepare` returns, to iterate in place of the loader.

    Its position counts only the batches that the trainer has had, though it reads one ahead.
    """

    def __init__(self, accelerator: Accelerator, loader: StatefulDataLoader[Any]) -> None:
        if not isinstance(loader, StatefulDataLoader):
            raise TypeError(f"expected a stateful_dataloader.StatefulDataLoader, got {type(loader)}")
        progress = loader._loader_progress()
        if progress.epoch or progress.batches:
            raise ValueError(
                f"expected a new loader, but this one is at batch {progress.batches} of epoch {progress.epoch}; "
                "prepare it first, and resume with accelerator.load_state()"
            )
        self._accelerator = accelerator
        self._share = share_of(accelerator, loader)
        self._reads = accelerator.is_main_process or not self._share.dispatched
        self._position = Position()
        self._resuming = False
        self.loader = self._share.loader
        self.dataset = loader.dataset
        self.batch_size = loader.batch_size
        # Accelerate's `GradientState` reads these two.
        self.end_of_dataloader = False
        self.remainder = self._share.remainder

    def __len__(self) -> int:
        return len(self.loader)

    @property
    def epoch(self) -> int:
        """The epoch in progress or about to start."""
        return self._position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Number the next epoch. A loaded epoch that has batches left keeps its number."""
        position = self._position
        if not (self._resuming and position.in_epoch and (position.ahead or epoch == position.epoch)):
            self._position = position._replace(epoch=check_integer("epoch", epoch), batches=0, in_epoch=False)

    def __iter__(self) -> Iterator[Any]:
        accelerator = self._accelerator
        self.end_of_dataloader = False
        rounds, current = self._start()
        accelerator.gradient_state._add_dataloader(self)
        try:
            while current is not None:
                ahead = Lookahead(self._state(), lambda: self._read(rounds))
                upcoming = ahead.take()
                own = accelerator.process_index if self._share.yields_rounds else 0
                batch = current.batches[own]
                if accelerator.device_placement:
                    batch = send_to_device(batch, accelerator.device, non_blocking=accelerator.non_blocking)
                self.end_of_dataloader = upcoming is None
                self.remainder = current.remainder
                position = Position(self.epoch, self._position.batches + 1, in_epoch=True)
                if upcoming is not None:
                    position = position._replace(ahead=True, state=ahead.state)
                self._position = position
                yield batch
                current = upcoming
            self._position = Position(self.epoch + 1)
        finally:
            accelerator.gradient_state._remove_dataloader(self)

    def _start(self) -> tuple[Iterator[Any], Round | None]:
        position = self._position
        resuming = self._resuming
        self._resuming = False
        rounds: Iterator[Any] = iter(())
        upcoming = None
        if resuming and position.ahead:
            with GENERATORS.kept():
                if position.state is not None:
                    self.loader.load_state_dict(position.state)  # again, for the generators of that moment
                    rounds = iter(self.loader)
                upcoming = self._read(rounds)
        if resuming and position.in_epoch:
            return rounds, upcoming
        self._end_epoch()
        if not self._position.ahead:
            self._position = self._position._replace(state=self._state())
        generator = self._share.generator
        rng_types = [name for name in self._accelerator.rng_types if name != "generator" or generator is not None]
        synchronize_rng_states(rng_types, generator)
        if self._reads:
            self.loader.set_epoch(self.epoch)
            rounds = iter(self.loader)
        return rounds, self._read(rounds)

    def _end_epoch(self) -> None:
        if self._position.in_epoch:
            self._position = self._position._replace(epoch=self.epoch + 1, batches=0, in_epoch=False)

    def _read(self, rounds: Iterator[Any]) -> Round | None:
        found: Round | None
        try:
            item = next(rounds)
        except StopIteration:
            found = None
        else:
            found = item if self._share.yields_rounds else Round([item], self._share.remainder)
        if self._share.dispatched:
            [found] = broadcast_object_list([found])
        return found

    def _state(self) -> dict[str, Any] | None:
        return self.loader.state_dict() if self._reads else None

    def _save(self, stem: Path) -> None:
        position = self._position
        position = position._replace(state=position.state or self._state())
        saved = {"processes": self._accelerator.num_processes, "position": position._asdict()}
        torch.save(saved, _file(stem, self._accelerator.process_index))

    def _load(self, stem: Path) -> None:
        here = self._accelerator.num_processes
        own = self._accelerator.process_index
        # Every save rewrites the first file, so it knows best. Without a shared disk, only one node has it.
        best = 0 if _file(stem, 0).exists() else own
        processes = _read_file(stem, best).processes
        position = _read_file(stem, own).position if processes == here else self._merge(stem, processes)
        if (position.state is not None) != self._reads:
            raise StateError(f"{_file(stem, own)} was saved with another dispatch_batches; set it as it was")
        with GENERATORS.kept():
            self.loader.load_state_dict(position.state or {})
        self._position = position if position.ahead else position._replace(state=None)
        self._resuming = True

    def _merge(self, stem: Path, processes: int) -> Position:
        here = self._accelerator.num_processes
        if not shards_itself(self.loader, here):
            raise StateError(
                f"the checkpoint is from {processes} processes, and there are {here} now. Resume on {processes}; "
                "only a loader with a DistributedSampler or a ShardedStream can change their number"
            )
        positions = [_read_file(stem, process).position for process in range(processes)]
        state = merge_states([position.state or {} for position in positions])
        return positions[0]._replace(state=state, ahead=any(position.ahead for position in positions))


def _file(stem: Path, process: int) -> Path:
    return stem.with_name(f"{stem.name}_rank{process}.pt")


def _read_file(stem: Path, process: int) -> Saved:
    file = _file(stem, process)
    if not file.exists():
        raise StateError(
            f"the checkpoint has no loader state: {file} is missing. It must be saved by every process, with the "
            "same loaders prepared in the same order"
        )
    try:
        saved = torch.load(file, weights_only=True)
        processes = check_integer("processes", saved["processes"])
        position = Position(*(saved["position"][name] for name in Position._fields))
        return Saved(processes, position)
    except Exception as error:
        raise StateError(
            f"{file} cannot be read as a loader's state: {error!r}. Load another checkpoint or, if the dataset's "
            "state holds a class of yours, allow it with torch.serialization.add_safe_globals"
        ) from error
