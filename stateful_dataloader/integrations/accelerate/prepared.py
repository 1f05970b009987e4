"""`prepare`, the loader that it returns, and the file in which each process saves that loader's position.

Accelerate must know that a batch is the epoch's last while it is being trained on, so as to sync the gradients and to
drop padding from the metrics. `PreparedLoader` therefore reads one batch ahead, and keeps a `Position` of its own.

For example, while the training loop has batch 3, the loader underneath has delivered batch 4. The position is
`Position(batches=3, in_epoch=True, ahead=True, after_batch=3)`, so a checkpoint holds
`loader.state_dict(after_batch=3)`, and the resumed run starts with batch 4.
"""

from __future__ import annotations

import contextlib
import itertools
import warnings
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list, send_to_device, synchronize_rng_states

from ...distributed import merge_states
from ...errors import ResumeWarning, StateError, check_integer, logger
from ...loader import StatefulDataLoader
from ...ranks import reading_for_all
from . import private
from .sharding import Round, shards_itself, share_of

_SAVED_FIELDS = ("epoch", "batches", "in_epoch", "ahead", "state")  # of a `Position`; they are keys in checkpoints

# Numbers each accelerator's loaders in the order in which they are prepared, to name their files.
_loader_numbers: weakref.WeakKeyDictionary[Accelerator, Iterator[int]] = weakref.WeakKeyDictionary()


def prepare(accelerator: Accelerator, loader: StatefulDataLoader[Any]) -> PreparedLoader:
    """Use in place of `accelerator.prepare(loader)`. `save_state` and `load_state` then include the loader.

    Every process must prepare the same loaders in the same order, before it reads from them. The data is split between
    the processes like this:

    - Map-style data is split as the newest `accelerator.prepare` splits it. A custom sampler must give the same order
      on every process, or have a `generator` attribute.
    - A stream is read by the main process, which sends each process its batch. A step with too few samples is padded
      by repeating them. With `dispatch_batches=False`, every process reads the whole stream, which must then be the
      same on all of them.
    - Data that has a `rank` and a `world_size` is used as it is, and must give every process the same number of
      batches. This applies to a distributed sampler, `ShardedStream`, `Partitioned` and a stream from
      `split_dataset_by_node`. The result of Hugging Face's `.shard()` has no rank, so it is split again, with a warning
      if it is a stream.
    - A `ShardedStream` that your dataset creates while it is being iterated reads every shard, and the dataset is split
      like any other stream. If you give that `ShardedStream` a `rank`, it raises, except in a spawned worker. If you
      read it on a thread of your own, it reads one rank's share, and warns.

    `gather_for_metrics` drops the padding of an epoch's last step. It does not drop the padding that a
    `DistributedSampler` adds, that of a stream with `batch_size=None`, or that of the earlier short steps of a stream
    with several workers.

    XLA and Megatron-LM are not supported.
    """
    prepared = PreparedLoader(accelerator, loader)
    numbers = _loader_numbers.setdefault(accelerator, itertools.count())
    name = f"stateful_dataloader_{next(numbers)}"

    def save(models: object, weights: object, folder: str) -> None:
        if prepared._position.in_epoch and not accelerator.sync_gradients:
            warnings.warn(
                "save_state() was called while gradients are being accumulated. Accelerate does not save them, so "
                "a resume loses those batches; save only when accelerator.sync_gradients is true",
                ResumeWarning,
                stacklevel=3,
            )
        prepared._save(Path(folder, name))

    def load(models: object, folder: str) -> None:
        private.allow_generators_file()
        prepared._load(Path(folder, name))
        if prepared._position.in_epoch and not prepared._position.ahead:
            logger.warning("Epoch %d has no batch left, because it was saved on its last one", prepared.epoch)

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)
    return prepared


class Position(NamedTuple):
    """Where the training loop is, which is up to one batch behind the loader, since `PreparedLoader` reads ahead.

    It is replaced in one assignment, so a signal handler may save it at any moment.
    """

    epoch: int = 0
    batches: int = 0  # how many batches the loop has received in this epoch
    in_epoch: bool = False  # whether the loop over `epoch` has begun and not ended; still true on its last batch
    ahead: bool = False  # whether the next batch has been read already, which shows that the epoch has one
    # The loader's state at this position. Usually None: it is taken only for a save, or before the loader moves so far
    # that `loader.state_dict(after_batch=after_batch)` could not return it.
    state: dict[str, Any] | None = None
    after_batch: int | None = None  # passed to `loader.state_dict`; None if the loader has not read past this position


class PreparedLoader:
    """The loader that `prepare` returns. Iterate it in place of the loader that you passed.

    It calls `set_epoch` on the sampler and the dataset for you. It reads one batch ahead, but a checkpoint counts only
    the batches that your loop has been given.

    Attributes:
        loader: The `StatefulDataLoader` underneath, for `stats()` and `close()`.
        dataset: The dataset of the loader that you passed.
        batch_size: The batch size of the loader that you passed.
        last_indices: The indices of the batch just delivered.
        end_of_dataloader: True during an epoch's last batch.
    """

    def __init__(self, accelerator: Accelerator, loader: StatefulDataLoader[Any]) -> None:
        private.check_release("prepare()")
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
        self._reads_data = accelerator.is_main_process or not self._share.dispatched
        self._position = Position()
        # Under `StatefulTrainer`, the position at the start of the current optimizer step. While this is set,
        # checkpoints hold it instead of `_position`, so that a resume repeats the unfinished step.
        self._pinned: Position | None = None
        self._resuming = False  # true from a load until the next iteration starts
        self._length_override: int | None = None
        self.loader = self._share.loader
        self.loader._loader_expect_read_ahead(2)
        if accelerator.num_processes > 1:
            self.loader._loader_rely_on_length()
        if self.loader is not loader:
            loader._loader_replaced(
                "prepare()", "Use accelerator.save_state(), which saves the loader that prepare() returned"
            )
        self.dataset = loader.dataset
        self.batch_size = loader.batch_size
        # The indices of the batch that the training loop has. `loader.last_indices` is one batch further on.
        self.last_indices: Any = None
        # Accelerate's `GradientState` reads these two.
        self.end_of_dataloader = False
        self.remainder = self._share.remainder

    def __len__(self) -> int:
        return len(self.loader) if self._length_override is None else self._length_override

    @property
    def epoch(self) -> int:
        """The epoch in progress or about to start."""
        return self._position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Set the number of the next epoch. If a loaded epoch has batches left, this call is ignored.

        After a checkpoint from the last batch of epoch 2, the next loop is the empty rest of epoch 2. `set_epoch(2)`
        keeps that empty loop, and `set_epoch(3)` goes straight on to epoch 3.
        """
        position = self._position
        if not (self._resuming and position.in_epoch and (position.ahead or epoch == position.epoch)):
            self._position = position._replace(epoch=check_integer("epoch", epoch), batches=0, in_epoch=False)

    def __iter__(self) -> Iterator[Any]:
        accelerator = self._accelerator
        self.end_of_dataloader = False
        iterator, current = self._start()
        with private.active_loader(accelerator, self):
            while current is not None:
                delivered = self.loader._loader_delivered()
                indices = self.loader.last_indices
                upcoming = self._next_round(iterator)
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
        """Go on with a loaded epoch, or begin a new one. Return the loader's iterator and the first step's batches."""
        position = self._position
        resuming = self._resuming
        self._resuming = False
        iterator: Iterator[Any] = iter(())  # stays empty on a process that is sent its batches
        upcoming = None
        if resuming and position.ahead:
            # The saved run had already read the next batch when Accelerate saved the global generators. So reading
            # that batch again must leave those generators as they were restored.
            with self.loader._loader_keeping_generators():
                if position.state is not None:
                    iterator = self._iterate_loader()
                upcoming = self._next_round(iterator)
        if resuming and position.in_epoch:
            return iterator, upcoming
        self._end_epoch()
        # Take the loader's state now: once the new epoch starts, the loader can no longer give a state from the
        # previous epoch.
        self._position = self._with_state(self._position)
        if self._pinned is not None:
            self._pinned = self._position
        generator = self._share.generator
        rng_types = [name for name in self._accelerator.rng_types if name != "generator" or generator is not None]
        synchronize_rng_states(rng_types, generator)
        if self._reads_data:
            self.loader.set_epoch(self.epoch)
            iterator = self._iterate_loader()
        first = self._next_round(iterator)
        if self._pinned is not None and first is not None:
            # `_pinned` is what a checkpoint holds during `Trainer`'s current optimizer step. Move it to batch 0 of the
            # epoch that has just started: the state taken above lacks the random draws made in starting the epoch.
            self._pinned = Position(self.epoch, in_epoch=True, ahead=True, after_batch=0)
        return iterator, first

    def _end_epoch(self) -> None:
        """Move on to the next epoch, if the loop left this one without running the iterator to its end."""
        if self._position.in_epoch:
            self._position = self._position._replace(epoch=self.epoch + 1, batches=0, in_epoch=False)

    def _iterate_loader(self) -> Iterator[Any]:
        with self._reading():
            return iter(self.loader)

    def _reading(self) -> contextlib.AbstractContextManager[None]:
        """Return the context in which to read from the loader.

        If we split the loader's stream between the processes, a `ShardedStream` that the dataset creates in `__iter__`
        must not split its shards by rank as well, or data would be lost. Such a stream does not exist yet when the
        loader is prepared, so `reading_for_all` tells it to read every shard.
        """
        return reading_for_all() if self._share.yields_rounds else contextlib.nullcontext()

    def _next_round(self, iterator: Iterator[Any]) -> Round | None:
        """Return the next step's batches, or None at the epoch's end.

        If process 0 reads for all, it broadcasts the batches here, so every process must call this together.
        """
        found: Round | None
        try:
            with self._reading():
                item = next(iterator)
        except StopIteration:
            found = None
        else:
            found = item if self._share.yields_rounds else Round([item], self._share.remainder)
        if self._share.dispatched:
            [found] = broadcast_object_list([found])
        return found

    def _with_state(self, position: Position) -> Position:
        """Return `position` with the loader's state filled in, unless this process is sent its batches by process 0."""
        if position.state is not None or not self._reads_data:
            return position
        return position._replace(state=self.loader.state_dict(after_batch=position.after_batch))

    # For `prepare` and `StatefulTrainer`. The names are private only because this class is public.

    def _pin(self) -> None:
        """Until `_unpin`, make checkpoints hold the present position, however many batches are taken meanwhile.

        Transformers' `Trainer` takes all the batches of an optimizer step before it trains on the first. A checkpoint
        from inside that step must not count them as done.
        """
        self._pinned = self._position

    def _unpin(self) -> None:
        self._pinned = None

    def _override_length(self, length: int | None) -> None:
        """Make `len(self)` return `length`, or the true length again if that is None."""
        self._length_override = length

    def _save(self, stem: Path) -> None:
        """Write this process's position to `{stem}_rank{process}.pt`."""
        position = self._with_state(self._pinned or self._position)
        fields = {name: getattr(position, name) for name in _SAVED_FIELDS}
        file = _file_of(stem, self._accelerator.process_index)
        torch.save({"processes": self._accelerator.num_processes, "position": fields}, file)

    def _load(self, stem: Path) -> None:
        """Load the position that `_save(stem)` wrote, so that the next iteration goes on from there."""
        processes = self._accelerator.num_processes
        own = self._accelerator.process_index
        saved_processes, position = read_own_file(stem, own, processes)
        if saved_processes != processes:
            position = self._merge_positions(stem, saved_processes)
        if (position.state is not None) != self._reads_data:
            raise StateError(f"{_file_of(stem, own)} was saved with another dispatch_batches; set it as it was")
        self.loader.load_state_dict(position.state or {})
        # If the epoch has another batch (`ahead`), the next iteration reads ahead and moves the loader past the loaded
        # state, so keep that state for a save. If not, the loader stays put and `loader.state_dict()` can return it.
        self._position = position if position.ahead else position._replace(state=None)
        self._resuming = True

    def _merge_positions(self, stem: Path, saved_processes: int) -> Position:
        """Return one position made from all the processes' files, for a resume on another number of processes."""
        processes = self._accelerator.num_processes
        if not shards_itself(self.loader, processes):
            raise StateError(
                f"the checkpoint is from {saved_processes} processes, and there are {processes} now. Resume on "
                f"{saved_processes}; only a distributed sampler, a ShardedStream or a Partitioned stream can change "
                "their number"
            )
        positions = [_read_file(stem, process).position for process in range(saved_processes)]
        state = merge_states([position.state or {} for position in positions])
        return positions[0]._replace(state=state, ahead=any(position.ahead for position in positions))


class PositionFile(NamedTuple):
    """The contents of the file that one process saves."""

    processes: int  # how many processes the saved run had
    position: Position


def read_own_file(stem: Path, process: int, processes: int) -> PositionFile:
    """Return this process's file, or process 0's if the checkpoint is from another number of processes."""
    # Every save rewrites process 0's file, while another process's may be left over from a larger run. So the number of
    # processes is read from process 0's file if it exists here. Without a shared disk, only one node has it.
    first = 0 if _file_of(stem, 0).exists() else process
    saved = _read_file(stem, first)
    return _read_file(stem, process) if saved.processes == processes and first != process else saved


def _read_file(stem: Path, process: int) -> PositionFile:
    file = _file_of(stem, process)
    if not file.exists():
        raise StateError(
            f"the checkpoint has no loader state: {file} is missing. It must be saved by every process, with the "
            "same loaders prepared in the same order"
        )
    try:
        saved = torch.load(file, weights_only=True)
        processes = check_integer("processes", saved["processes"])
        return PositionFile(processes, Position(*(saved["position"][name] for name in _SAVED_FIELDS)))
    except Exception as error:
        raise StateError(
            f"{file} cannot be read as a loader's state: {error!r}. Load another checkpoint or, if the dataset's "
            "state holds a class of yours, allow it with torch.serialization.add_safe_globals"
        ) from error


def _file_of(stem: Path, process: int) -> Path:
    return stem.with_name(f"{stem.name}_rank{process}.pt")
