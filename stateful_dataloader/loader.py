"""The loader: its arguments and its public methods. Only here do the add-ons and `compat` meet the engine."""

from __future__ import annotations

import copy
import operator
import types
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeGuard, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler

from . import torch_private
from .arguments import OwnArguments, check_before_iterating, check_together, show_arguments
from .checkpoint.codec import decode, encode, unseal
from .checkpoint.migrate import NOT_CHECKED
from .checkpoint.records import Saved
from .checkpoint.validation import changes_in_stream, describe_moved_state, validate, with_present_shards
from .checkpoint.values import UnloadableCheck
from .compat import ADAPTERS
from .compat.accelerate import ReplacementProbe
from .compat.torchdata import convert_torchdata, is_torchdata_state
from .engine.control import loops, peeking
from .engine.control.controller import Controller
from .engine.control.iterator import LoaderIterator
from .engine.control.lifecycle import IteratorId
from .engine.control.progress import Progress
from .engine.control.signature import destination_of
from .engine.settings import Interval, OnError, Resume, Settings, WorkerMethod, samplers_in
from .engine.tuning.stats import Stats
from .errors import ResumeWarning, StateError, check_integer, log_changes, logger
from .protocols import as_stream, follows_loader
from .sampler import PermutationSampler
from .streams import Partitioned, ShardedStream

T_co = TypeVar("T_co", covariant=True)
LoaderT = TypeVar("LoaderT", bound="StatefulDataLoader[Any]")

_FIRST_OF_OURS = Settings._fields.index("snapshot_every_n_steps")
OUR_ARGUMENTS = Settings._fields[_FIRST_OF_OURS : Settings._fields.index("adapters")]
_read_torchs_arguments = operator.attrgetter(*Settings._fields[:_FIRST_OF_OURS])


class StatefulDataLoader(DataLoader[T_co]):
    """torch's `DataLoader`, with `state_dict()` and `load_state_dict()`. It is also exported as `DataLoader`.

    It takes all of torch's arguments, and those below. Each is an attribute too. `seed` and `device` are fixed, and a
    change to the others applies from the next epoch.

    Args:
        snapshot_every_n_steps: How many batches a worker makes between two snapshots of a stateful dataset. A resume
            loads those in between again. "auto" is 1, plus 1 for each 16 KB of state, and at most 128. With 0 or None
            a resume replays from the start of the epoch.
        seed: Makes each sample of a map-style dataset, augmentation included, depend only on this seed, the epoch and
            its position. The shuffle is then not torch's, and the program's generators are left alone.
        resume: "auto" uses state where there is some, and a checked replay elsewhere. "state" refuses to replay from
            the start of an epoch, and makes no batch again as a check. "replay" disregards a stream's state, and is
            unchecked if the checkpoint has snapshots. "best_effort" is "auto", but only warns of data that differs,
            and does not replay a stream whose state proves lossy.
        worker_method: "multiprocessing" or "thread".
        max_worker_restarts: How often a dead worker is replaced for one batch, before `next()` raises.
        on_error: "skip" logs and drops a map-style dataset's failing sample, so its batch is shorter, or left out if
            it is empty. The 100th failure in a row is raised, and so is any in `collate_fn`.
        device: Delivers batches on this device.
        threads_per_worker: Calls of a map-style dataset's `__getitem__` that each worker keeps in flight, up to 1,024.
            The dataset must be thread-safe, so give each thread a file handle or connection of its own.
        max_workers: With `seed`, the pool grows up to this many workers while that shortens the trainer's wait.
        stall_timeout: Seconds of silence after which a worker is replaced, as a dead one is. It has no effect with
            `num_workers=0`.

    Examples:
        >>> loader = StatefulDataLoader(range(6), batch_size=2)
        >>> next(iter(loader))
        tensor([0, 1])
        >>> resumed = StatefulDataLoader(range(6), batch_size=2)
        >>> resumed.load_state_dict(loader.state_dict())
        >>> list(resumed)
        [tensor([2, 3]), tensor([4, 5])]
    """

    shuffle: bool | None
    snapshot_every_n_steps: Interval
    seed: int | None
    resume: Resume
    worker_method: WorkerMethod
    max_worker_restarts: int
    on_error: OnError
    device: torch.device | str | int | None
    threads_per_worker: int
    max_workers: int | None
    stall_timeout: float | None
    _is_accelerate_prepared = ReplacementProbe()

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
        threads_per_worker: int = 1,
        max_workers: int | None = None,
        stall_timeout: float | None = None,
    ) -> None:
        seed = None if seed is None else check_integer("seed", seed, bits=64)
        dataset = as_stream(dataset, seed or 0)
        given = {
            "snapshot_every_n_steps": snapshot_every_n_steps,
            "seed": seed,
            "resume": resume,
            "worker_method": worker_method,
            "max_worker_restarts": max_worker_restarts,
            "on_error": on_error,
            "device": device,
            "threads_per_worker": threads_per_worker,
            "max_workers": max_workers,
            "stall_timeout": stall_timeout,
        }
        # Mangled names, since subclasses written for other loaders have private attributes of their own.
        self.__arguments = OwnArguments(given, taken=show_arguments(self, given | {"shuffle": shuffle}))
        self.__arguments.has_prefetch_factor = prefetch_factor is not None
        makes_sampler = shuffle and sampler is None and batch_sampler is None
        if seed is not None and makes_sampler and not isinstance(dataset, IterableDataset):
            sampler = PermutationSampler._for_loader(dataset, seed)
            shuffle = None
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
        check_together(self.__settings())
        self.__start_engine()

    def __iter__(self) -> LoaderIterator:  # type: ignore[override]
        if isinstance(self.dataset, ShardedStream):
            self.dataset._warn_of_idle_workers(self.num_workers, stacklevel=3)
        iterator = self._get_iterator()
        self.__is_bypassed = torch_private.is_torchs_iterator(iterator)
        return iterator

    def _get_iterator(self) -> LoaderIterator:  # type: ignore[override]
        """Where torch's loader makes its iterator, and so where its subclasses get theirs."""
        return LoaderIterator(self.__controller, self, StatefulDataLoader.__settings_to_iterate)

    def state_dict(self, *, after_batch: int | None = None) -> dict[str, Any]:
        """The state as of the last delivered batch, for `torch.save`.

        It has no side effect, and is safe at any moment, in any thread or signal handler. It warns, once, of a
        class in the state that plain `torch.load` would refuse.

        Args:
            after_batch: For a wrapper that reads ahead: the state after this many batches of the epoch, counted as
                `progress.batches` is. It reaches 16 batches back, for which the loader keeps 17 snapshots. It cannot
                hold what the trainer has since changed in a sampler, or in a dataset without workers. A change in
                the present step is warned of.

        Raises:
            StateError: The dataset's state cannot be taken, or `after_batch` is out of reach.
        """
        if after_batch is not None:
            after_batch = check_integer("after_batch", after_batch, least=0)
        if self.__is_bypassed:
            raise StateError(
                f"no checkpoint can be taken: {type(self).__name__}._get_iterator() returns one of torch's iterators, "
                "whose batches are not counted. Return super()._get_iterator(), or a wrapper around it"
            )
        state = encode(Saved((self.__controller.checkpoint_to_save(self.__settings(), after_batch),)))
        self.__unloadable.warn_of(unseal(state)[1]["user"])
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], *, skip_finished_epoch: bool = False) -> None:
        """Go on from a state. An iterator that has given a batch can no longer be used. No global generator is touched.

        Args:
            state_dict: One rank's state, a merged one, or torchdata's. `{}` does nothing.
            skip_finished_epoch: A state from an epoch's last batch leaves an empty loop, so that the code after that
                loop still runs. True starts the next epoch instead. To find out, a stream is resumed during the load.

        Raises:
            StateError: The state is damaged, or of a newer format, or of another dataset length or kind, split, order,
                seed or rank. Nothing has changed then. A replay that differs raises later, at the first `next()`.
        """
        if isinstance(state_dict, Mapping) and not state_dict:
            return
        controller = self.__controller
        settings = self.__settings()
        controller.bind(settings)
        is_torchdatas = is_torchdata_state(state_dict)
        if is_torchdatas:
            adapters = controller.objects.dataset.adapters
            saved = convert_torchdata(state_dict, settings, controller.epoch, controller.rng, adapters)
        else:
            saved = decode(state_dict)
        destination = destination_of(settings, controller.rng, controller.objects)
        saved, changes = with_present_shards(saved, destination)
        checkpoint = validate(saved, destination)
        changes += changes_in_stream(checkpoint.state, destination)
        if changes:
            checkpoint = checkpoint.without_check_batches()
        if warning := describe_moved_state(checkpoint, controller.objects.names()):
            warnings.warn(warning, ResumeWarning, stacklevel=2)
        controller.load(settings, checkpoint, skip_finished_epoch, knows_its_epoch=not is_torchdatas, origin=state_dict)
        log_changes(changes)
        if saved.was_migrated:
            logger.warning(NOT_CHECKED)

    def epochs(self, n: int) -> Iterator[int]:
        """The epochs below `n` that are left, with `set_epoch` called for each: `for epoch in loader.epochs(10):`.

        Its first use starts from the load, the last `set_epoch`, or 0, so a pass before that to compute a mean does not
        count. Nor do further passes in its body. A load inside the loop rolls it back.
        """
        return loops.epochs(self.__handle(), check_integer("n", n))

    def cycle(self) -> Iterator[Any]:
        """Batches without end, with `set_epoch` called for each epoch. An empty epoch raises `ValueError`.

        Unless the loader was closed, a new cycle goes on where the last stopped. Put it last in a `zip`, or it loses
        a batch when the other side ends.
        """
        return loops.Cycle(self.__handle(), self.__cycling)

    def peek(self) -> Any:
        """The next batch. Nothing changes, the program's generators included.

        In mid-epoch the batch is made early, as a worker would make it, and the loop gets that one. It is made again
        if you meanwhile seed, or change the attributes or globals of a dataset without workers. Changes inside a
        model, shared memory or an array of over 131,072 items are not seen, and reach the batch after it.

        Between epochs, for a subclass with its own iterator, and where a sampler or a dataset without workers has
        state, this resumes a copy of the loader, with workers of its own.

        A stream that can be read only once cannot be peeked at. Nor, between epochs, can an object with state that
        cannot be copied; locks, and as a rule files from `open()`, are no obstacle. A subclass's `__iter__` begins
        anew in the copy, so there is a warning if it counts or reads ahead.
        """
        settings = self.__settings_to_iterate()
        own = StatefulDataLoader
        is_own = type(self).__iter__ is own.__iter__ and type(self)._get_iterator is own._get_iterator
        return peeking.peek(
            peeking.Peeking(self, self.__controller, settings, self.__twin, not is_own, self._loader_passed_on())
        )

    @property
    def epoch(self) -> int:
        """The epoch in progress or about to start."""
        epoch: int = vars(self)["epoch"] if "epoch" in vars(self) else self.__controller.shown_epoch(self.__settings)
        return epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        vars(self)["epoch"] = epoch  # a subclass's own count, as under torch; `set_epoch` is what moves the loader

    def set_epoch(self, epoch: int) -> None:
        """Number the next epoch, and tell the sampler, the dataset and their parts, in persistent workers too.

        A loaded epoch that has batches left is finished first, unless it was saved after a `break`. Once you call this,
        call it before every epoch: a `ShardedStream`, like a `DistributedSampler`, keeps its order until the next one.
        """
        self.__controller.set_epoch(check_integer("epoch", epoch))

    @property
    def progress(self) -> Progress:
        """How far this rank is through `epoch`, as in `tqdm(loader, initial=loader.progress.batches)`.

        After a change of batch size or world size, give such a bar `total=loader.progress.total_batches` too.
        """
        progress: Progress = vars(self)["progress"] if "progress" in vars(self) else self._loader_progress()
        return progress

    @progress.setter
    def progress(self, progress: Any) -> None:
        vars(self)["progress"] = progress  # a subclass's own

    @property
    def last_indices(self) -> Any:
        """The indices of the batch just delivered, without skipped samples, or its one index with `batch_size=None`.

        None for a stream, and until an epoch or a loaded state has given a batch.
        """
        return vars(self).get("last_indices", self.__controller.current.last_indices)

    @last_indices.setter
    def last_indices(self, indices: Any) -> None:
        vars(self)["last_indices"] = indices  # a subclass's own

    def skip(self, n_batches: int) -> None:
        """Leave out the next batches of `epoch`. That happens at the next `next()`, and is part of the state.

        A stream is read and discarded. A map-style dataset loads no skipped sample, unless it was already prefetched.
        Its later augmentations are those of an unskipped run only with `seed`.

        To skip in a new epoch after a `break`, call `set_epoch` first. A state saved before that epoch begins cannot
        hold the skip, and warns.
        """
        self.__controller.skip(check_integer("n_batches", n_batches, least=0))

    def stats(self) -> Stats:
        """Where the time has gone. Print it for a one-line verdict."""
        return self.__controller.stats(self.__settings())

    def close(self) -> None:
        """Stop the workers, as leaving a `with` block does. The state stays, and the loader can be iterated again.

        A process that is still in a sample after 0.4 s is killed, which leaves its locks held and its files as they
        are. A thread is left behind.
        """
        self.__controller.close()

    def check_worker_number_rationality(self) -> None:
        """torch's warning of more processes than cores, which does not concern threads."""
        if self.__arguments.read(self)["worker_method"] != "thread":
            super().check_worker_number_rationality()

    def __enter__(self: LoaderT) -> LoaderT:
        return self

    def __exit__(self, *exception: object) -> None:
        close = type(self).close  # not the attribute, which may be a subclass's own
        (close if callable(close) else StatefulDataLoader.close)(self)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no workers. It keeps the epoch's number, and a state that was loaded but not yet used."""
        legacy = self.__controller.legacy(self.__settings())
        return {"attributes": self.__attributes(), "arguments": self.__arguments, "legacy": legacy}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state["attributes"])
        self.__arguments = state["arguments"]
        self.__start_engine()
        self.__controller.inherit(self.__settings(), state["legacy"])

    def __start_engine(self, is_copy: bool = False) -> None:
        self.__controller = Controller(self.__settings(), is_copy=is_copy)
        self.__is_bypassed = False
        self.__cycling = loops.OpenEpoch()
        self.__unloadable = UnloadableCheck()

    def __twin(self, copies: dict[int, Any]) -> peeking.Twin:
        """A loader of the same class on those objects. It has copies of the other attributes, where they have any."""
        twin = object.__new__(type(self))
        copies[id(self)] = twin
        for name, value in self.__attributes().items():
            vars(twin)[name] = peeking.stand_in_for(name, value, lambda: StatefulDataLoader._get_iterator(twin), copies)
        twin.__arguments = self.__arguments
        twin.__start_engine(is_copy=True)
        return peeking.Twin(twin, twin.__controller, twin.__settings())

    def __attributes(self) -> dict[str, Any]:
        attributes = {name: value for name, value in vars(self).items() if "_StatefulDataLoader__" not in name}
        if isinstance(attributes["_iterator"], LoaderIterator):  # where torch's own `__iter__` keeps it
            attributes["_iterator"] = None
        return attributes

    def __handle(self) -> loops.Handle:
        set_epoch = type(self).set_epoch  # not the attribute, which may be a subclass's own
        own = types.MethodType(set_epoch if callable(set_epoch) else StatefulDataLoader.set_epoch, self)
        return loops.Handle(self, own, self.__controller, self.__settings)

    def __settings(self) -> Settings:
        arguments = self.__arguments.read(self)
        arguments["adapters"] = ADAPTERS
        arguments["may_prefetch_more"] = not self.__arguments.has_prefetch_factor and self.prefetch_factor == 2
        arguments["reported_length"] = torch_private.reported_length(self)
        settings = self._loader_adjust(Settings(*_read_torchs_arguments(self), **arguments))
        return settings.dataset._settings_for(settings) if _is_partitioned(settings.dataset) else settings

    def __settings_to_iterate(self) -> Settings:
        settings = self.__settings()
        check_before_iterating(settings)
        if _is_partitioned(self.dataset):
            self.dataset._before_epoch(settings.pool_size)
        return settings

    # For the rest of the package, which cannot rely on names that a subclass may have taken:

    def _loader_settings(self) -> Settings:
        return self.__settings()

    def _loader_adjust(self, settings: Settings) -> Settings:
        return settings

    def _loader_adopt(self, given: dict[str, Any], original: StatefulDataLoader[Any] | None) -> None:
        """In place of `__init__`, on an object that has been given the attributes of another loader.

        If that is one of ours, it is the `original`, and passes on what a copy of it would keep.
        """
        was_ours = original is not None
        seed = given["seed"] = None if given["seed"] is None else check_integer("seed", given["seed"], bits=64)
        if was_ours:
            for name in vars(self).keys() & given.keys():
                del vars(self)[name]
        shuffle = {} if was_ours else {"shuffle": None}  # The sampler does that by now.
        self.__arguments = OwnArguments(given, taken=show_arguments(self, given | shuffle))
        self.__arguments.has_prefetch_factor = original is not None and original.__arguments.has_prefetch_factor
        if seed is not None and _is_plain_shuffle(self.sampler, self):
            self.__replace_sampler(PermutationSampler._for_loader(self.dataset, seed))
        check_together(self.__settings())
        self.__start_engine()
        if original is not None:
            legacy = original.__controller.legacy(original.__settings())
            if legacy.checkpoint is not None and original.__settings().seed != seed:
                raise ValueError("the loader holds a loaded state, which another seed= does not fit; convert it first")
            self.__controller.inherit(self.__settings(), legacy)

    def __replace_sampler(self, sampler: Any) -> None:
        """The batch samplers around it are copied, since they are the other loader's too."""
        chain = list(samplers_in(self.sampler if self.batch_sampler is None else self.batch_sampler).values())
        inner = sampler
        for link in chain[1:]:
            link = copy.copy(link)
            link.sampler = inner
            inner = link
        if chain[0] is self.sampler:
            vars(self).update(sampler=sampler, batch_sampler=None if self.batch_sampler is None else inner)

    def _loader_followed_iterator(self) -> IteratorId:
        """Of the iterator that the state follows."""
        return self.__controller.iterator_id

    def _loader_last_iterator(self) -> IteratorId:
        """Of the iterator that was made last."""
        return self.__controller.last_iterator_id

    def _loader_passed_on(self) -> int | None:
        """The `after_batch` that the loop is at, if a subclass's iterator reads ahead."""
        return None

    def _loader_progress(self) -> Progress:
        return self.__controller.progress(self.__settings())

    def _loader_delivered(self) -> int:
        """The `after_batch` that leads back to this place."""
        return self.__controller.delivered

    def _loader_keeping_generators(self) -> AbstractContextManager[None]:
        """The program's are put back afterwards, and that does not count as seeding."""
        data = self.__controller.rng.data
        return nullcontext() if data is None else data.program.kept()

    def _loader_undo_look(self) -> None:
        self.__controller.begin_loop(self.__settings())

    def _loader_expect_read_ahead(self, batches: int) -> None:
        """Make `after_batch` reach that far back, and hold what the trainer changes between batches."""
        self.__controller.expect_read_ahead(batches)


def _is_partitioned(dataset: object) -> TypeGuard[Partitioned[Any]]:
    """A subclass with an `__iter__` of its own is a wrapper, and must not be passed by."""
    return getattr(type(dataset), "__iter__", None) is Partitioned.__iter__


def _is_plain_shuffle(sampler: Any, loader: Any) -> bool:
    """Whether it is what `shuffle=True` makes."""
    if follows_loader(sampler):
        return True
    is_torchs = type(sampler) is RandomSampler and sampler.data_source is loader.dataset and not sampler.replacement
    return is_torchs and sampler.generator is loader.generator and len(sampler) == len(sampler.data_source)
