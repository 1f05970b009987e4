"""A loader as an `Accelerator` wants it: on its device, and a batch ahead so as to know the last one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.utils import broadcast_object_list, send_to_device, synchronize_rng_states

from ..distributed import merge_states
from ..errors import StateError, check_integer
from ..loader import StatefulDataLoader
from ..ranks import reading_for_all
from . import accelerate_private
from .prepared_files import Position, Saved, file_of, read_file, read_own_file, write_file
from .sharding import Round, shards_itself, share_of


class PreparedLoader:
    """What `prepare` returns, to iterate in place of the loader. It tells the sampler and the dataset of each epoch.

    Its position counts only the batches that the trainer has had, though it reads one ahead.

    Attributes:
        loader: The `StatefulDataLoader` underneath, for `stats()` and `close()`.
        dataset: That of the loader that was passed.
        batch_size: Likewise.
        end_of_dataloader: True during the last batch.
    """

    def __init__(self, accelerator: Accelerator, loader: StatefulDataLoader[Any]) -> None:
        accelerate_private.check_release("prepare()")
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
        self._held: Position | None = None  # saved in its place, while a step's batches are in use
        self._resuming = False
        self._shown_length: int | None = None
        self.loader = self._share.loader
        self.loader._loader_expect_read_ahead(2)
        self.dataset = loader.dataset
        self.batch_size = loader.batch_size
        self.last_indices: Any = None  # The loader's own are those of the batch after.
        # Accelerate's `GradientState` reads these two.
        self.end_of_dataloader = False
        self.remainder = self._share.remainder

    def __len__(self) -> int:
        return len(self.loader) if self._shown_length is None else self._shown_length

    @property
    def epoch(self) -> int:
        """The epoch in progress or about to start."""
        return self._position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Number the next epoch. A loaded epoch that has batches left keeps its number.

        A checkpoint from an epoch's last batch leaves an empty loop. Another number drops that loop.
        """
        position = self._position
        if not (self._resuming and position.in_epoch and (position.ahead or epoch == position.epoch)):
            self._position = position._replace(epoch=check_integer("epoch", epoch), batches=0, in_epoch=False)

    def __iter__(self) -> Iterator[Any]:
        accelerator = self._accelerator
        self.end_of_dataloader = False
        rounds, current = self._start()
        with accelerate_private.active_loader(accelerator, self):
            while current is not None:
                delivered = self.loader._loader_delivered()
                indices = self.loader.last_indices
                upcoming = self._read(rounds)
                own = accelerator.process_index if self._share.yields_rounds else 0
                batch = current.batches[own]
                if accelerator.device_placement:
                    batch = send_to_device(batch, accelerator.device, non_blocking=accelerator.non_blocking)
                self.end_of_dataloader = upcoming is None
                self.remainder = current.remainder
                position = Position(self.epoch, self._position.batches + 1, in_epoch=True)
                if upcoming is not None:
                    position = position._replace(ahead=True, after_batch=delivered)
                self._position = position
                self.last_indices = indices
                yield batch
                current = upcoming
            self._position = Position(self.epoch + 1)

    def _start(self) -> tuple[Iterator[Any], Round | None]:
        position = self._position
        resuming = self._resuming
        self._resuming = False
        rounds: Iterator[Any] = iter(())
        upcoming = None
        if resuming and position.ahead:
            with (
                self.loader._loader_keeping_generators()
            ):  # The saved run had made this fetch before the model's were saved.
                if position.state is not None:
                    rounds = self._iterate()
                upcoming = self._read(rounds)
        if resuming and position.in_epoch:
            return rounds, upcoming
        self._end_epoch()
        self._position = self._with_state(self._position)  # The loader cannot go back into an earlier epoch.
        if self._held is not None:
            self._held = self._position
        generator = self._share.generator
        rng_types = [name for name in self._accelerator.rng_types if name != "generator" or generator is not None]
        synchronize_rng_states(rng_types, generator)
        if self._reads:
            self.loader.set_epoch(self.epoch)
            rounds = self._iterate()
        first = self._read(rounds)
        if self._held is not None and first is not None:  # Unlike the state above, this knows of later draws.
            self._held = Position(self.epoch, in_epoch=True, ahead=True, after_batch=0)
        return rounds, first

    def _end_epoch(self) -> None:
        if self._position.in_epoch:
            self._position = self._position._replace(epoch=self.epoch + 1, batches=0, in_epoch=False)

    def _iterate(self) -> Iterator[Any]:
        with self._reading():
            return iter(self.loader)

    def _reading(self) -> contextlib.AbstractContextManager[None]:
        """A stream that the dataset opens as it goes could not be seen beforehand, and must not take a share."""
        return reading_for_all() if self._share.yields_rounds else contextlib.nullcontext()

    def _read(self, rounds: Iterator[Any]) -> Round | None:
        found: Round | None
        try:
            with self._reading():
                item = next(rounds)
        except StopIteration:
            found = None
        else:
            found = item if self._share.yields_rounds else Round([item], self._share.remainder)
        if self._share.dispatched:
            [found] = broadcast_object_list([found])
        return found

    def _with_state(self, position: Position) -> Position:
        if position.state is not None or not self._reads:
            return position
        return position._replace(state=self.loader.state_dict(after_batch=position.after_batch))

    # For the adapters:

    def _hold(self) -> None:
        """Until `_release`, a checkpoint is from here, however many batches are taken."""
        self._held = self._position

    def _release(self) -> None:
        self._held = None

    def _show_length(self, length: int | None) -> None:
        self._shown_length = length

    def _save(self, stem: Path) -> None:
        position = self._with_state(self._held or self._position)
        write_file(stem, self._accelerator.process_index, Saved(self._accelerator.num_processes, position))

    def _load(self, stem: Path) -> None:
        here = self._accelerator.num_processes
        own = self._accelerator.process_index
        processes, position = read_own_file(stem, own, here)
        if processes != here:
            position = self._merge(stem, processes)
        if (position.state is not None) != self._reads:
            raise StateError(f"{file_of(stem, own)} was saved with another dispatch_batches; set it as it was")
        self.loader.load_state_dict(position.state or {})
        self._position = position if position.ahead else position._replace(state=None)
        self._resuming = True

    def _merge(self, stem: Path, processes: int) -> Position:
        here = self._accelerator.num_processes
        if not shards_itself(self.loader, here):
            raise StateError(
                f"the checkpoint is from {processes} processes, and there are {here} now. Resume on {processes}; "
                "only a distributed sampler, a ShardedStream or a Partitioned stream can change their number"
            )
        positions = [read_file(stem, process).position for process in range(processes)]
        state = merge_states([position.state or {} for position in positions])
        return positions[0]._replace(state=state, ahead=any(position.ahead for position in positions))
