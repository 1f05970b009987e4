"""The loader: its arguments and its public methods."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from .arguments import check_arguments, check_before_iterating, check_count
from .engine.capture import require_snapshots, warn_of_hidden_state
from .engine.hosts import await_busy_workers
from .engine.iterator import LoaderIterator
from .engine.progress import Progress, progress_of
from .engine.run import Run
from .engine.settings import Interval, OnError, Resume, Settings, WorkerMethod
from .engine.stats import Stats
from .fitting.adopt import adopt
from .fitting.fit import fit
from .nodes.dataset import as_dataset
from .sampler import PermutationSampler
from .state.format import Saved, decode, encode
from .state.torchdata import is_torchdata_state

T_co = TypeVar("T_co", covariant=True)
LoaderT = TypeVar("LoaderT", bound="StatefulDataLoader[Any]")

_read_settings = operator.attrgetter(*Settings._fields)


class StatefulDataLoader(DataLoader[T_co]):
    """torch's `DataLoader`, with `state_dict()` and `load_state_dict()`.

    It takes torch's arguments, and these:

    Args:
        snapshot_every_n_steps: How many batches a worker makes between two snapshots of a stateful
            dataset; a resume replays those in between. "auto" goes by the state's size. 0 or None: none.
        seed: Makes each sample of a map-style dataset, augmentation included, depend only on this seed,
            the epoch and its position. The program's generators are then left alone.
        resume: "auto" uses state where there is some and a checked replay elsewhere. "state" forbids
            replay, "replay" disregards the dataset's state, and "best_effort" only warns of a mismatch.
        worker_method: "multiprocessing" or "thread".
        max_worker_restarts: How often a dead worker is replaced for one batch.
        on_error: "skip" drops a map-style dataset's failing sample instead of raising.
        device: Delivers batches on this device.
    """

    seed: int | None
    device: torch.device | str | int | None

    def __init__(
        self,
        dataset: Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        snapshot_every_n_steps: Interval = "auto",
        seed: int | None = None,
        resume: Resume = "auto",
        worker_method: WorkerMethod = "multiprocessing",
        max_worker_restarts: int = 3,
        on_error: OnError = "raise",
        device: torch.device | str | int | None = None,
    ) -> None:
        dataset = as_dataset(dataset, seed)
        self.shuffle = shuffle
        self.snapshot_every_n_steps = snapshot_every_n_steps
        self.resume = resume
        self.worker_method = worker_method
        self.max_worker_restarts = max_worker_restarts
        self.on_error = on_error
        # Subclasses of torch's loader often have a `seed` or a `device` of their own, which must not steer it.
        seed = None if seed is None else operator.index(seed)
        self.__fixed: dict[str, Any] = {"seed": seed, "device": device}
        for name, value in self.__fixed.items():
            if value is not None or not hasattr(self, name):
                setattr(self, name, value)
        makes_sampler = shuffle and sampler is None and batch_sampler is None
        if seed is not None and makes_sampler and not isinstance(dataset, IterableDataset):
            permutation = PermutationSampler(dataset, seed)
            permutation.follows_loader = True
            sampler, shuffle = permutation, None
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        check_arguments(self.__settings())
        # Mangled names, since subclasses written for other loaders have private attributes of their own.
        self.__run = Run(self.__settings())
        self.__persistent_iterator: LoaderIterator | None = None

    def __iter__(self) -> LoaderIterator:  # type: ignore[override]
        settings, kept = self.__settings(), self.__persistent_iterator
        check_before_iterating(settings)
        if kept is not None and kept.generation == self.__run.generation:
            kept.restart(settings)
            return kept
        iterator = LoaderIterator(self.__run, settings)
        self.__persistent_iterator = iterator if self.persistent_workers else None
        return iterator

    def state_dict(self) -> dict[str, Any]:
        """The state as of the last delivered batch. Safe at any moment, in any thread or signal handler."""
        settings = self.__settings()
        checkpoint = self.__run.checkpoint(settings)
        warn_of_hidden_state(settings, self.__run.commons)
        require_snapshots(checkpoint)
        return encode(Saved((checkpoint,)))

    def load_state_dict(self, state_dict: Mapping[str, Any], *, skip_finished_epoch: bool = False) -> None:
        """Go on from a state, ours or torchdata's. Raises `StateError`, and changes nothing, if it does not fit.

        A state saved on an epoch's last batch leaves an empty pass, unless `skip_finished_epoch` is set.
        """
        if isinstance(state_dict, Mapping) and not state_dict:
            return
        run, settings = self.__run, self.__settings()
        run.commons.bind(settings)
        is_torchdata = is_torchdata_state(state_dict)
        saved = adopt(state_dict, settings, run.commons, run.epoch) if is_torchdata else decode(state_dict)
        run.load(settings, fit(saved, settings, run.commons), skip_finished_epoch)

    @property
    def epoch(self) -> int:
        """The epoch in progress or about to start."""
        epoch: int = vars(self).get("epoch", self.__run.epoch)
        return epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        vars(self)["epoch"] = epoch  # a subclass's own count, as under torch; `set_epoch` is what moves the loader

    def set_epoch(self, epoch: int) -> None:
        """Number the next epoch, and tell the sampler and the dataset, in persistent workers too."""
        self.__run.commons.epochs.set(operator.index(epoch))
        self.__run.number_epoch(operator.index(epoch))

    @property
    def progress(self) -> Progress:
        return progress_of(self.__run, self.__settings())

    def skip(self, n_batches: int) -> None:
        """Pass over the next batches of this epoch. A map-style dataset loads none of their samples."""
        check_count("n_batches", n_batches)
        self.__run.current.skip += n_batches

    def stats(self) -> Stats:
        """Where the time has gone. Print it for a one-line verdict."""
        scheduler = self.__run.current.scheduler
        if scheduler is not None:
            scheduler.read_transport()
        return self.__run.commons.meter.read(self.num_workers)

    def close(self) -> None:
        """Stop the workers. The state stays, and the loader can be iterated again."""
        self.__run.close()
        await_busy_workers(self.dataset, kill=True)

    def __enter__(self: LoaderT) -> LoaderT:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no workers. It keeps the epoch's number, and a state that was loaded but not yet used."""
        run, settings = self.__run, self.__settings()
        attributes = {name: value for name, value in vars(self).items() if "_StatefulDataLoader__" not in name}
        loaded = run.checkpoint(settings) if run.awaits_start else None
        return {"attributes": attributes, "fixed": self.__fixed, "next_epoch": run.next_epoch, "loaded": loaded}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state["attributes"])
        self.__fixed = state["fixed"]
        self.__run, self.__persistent_iterator = Run(self.__settings()), None
        self.__run.next_epoch = state["next_epoch"]
        if state["loaded"] is not None:
            self.__run.load(self.__settings(), state["loaded"], skip_finished_epoch=False)

    def __settings(self) -> Settings:
        return Settings._make(_read_settings(self))._replace(**self.__fixed)
