"""`StatefulDataLoader`, the class that users import. Each method checks its arguments, and calls the engine.

`arguments.py` turns the loader's attributes into the `Settings` that the engine runs on. The `Controller` in
`engine/control` does the rest. `checkpoint/` turns its checkpoints into dicts and back.
"""

from __future__ import annotations

import types
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeGuard, TypeVar, cast

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from . import torch_private
from .arguments import OwnArguments, check_argument, check_before_iterating, check_seed, check_together, show_argument
from .checkpoint.changes import changes_in_stream, describe_moved_state, with_present_shards
from .checkpoint.codec import decode, encode
from .checkpoint.migrate import NOT_CHECKED
from .checkpoint.records import Saved
from .checkpoint.validation import validate
from .checkpoint.values import UnloadableCheck
from .compat import HOSTS
from .compat.torchdata import convert_torchdata, is_torchdata_state
from .engine.control import loops, peeking, resuming
from .engine.control.controller import Controller
from .engine.control.iterator import LoaderIterator
from .engine.control.loaded import LoadedCheckpoint
from .engine.control.manager import EpochManager
from .engine.control.progress import Progress
from .engine.control.signature import destination_of
from .engine.settings import Interval, OnError, Resume, Settings, WorkerMethod
from .engine.tuning.stats import Stats
from .errors import ResumeWarning, check_integer, log_changes, logger
from .protocols import as_stream
from .replacement import PROBES, Usage, forget_probes, note_calls_of_iter
from .sampler import PermutationSampler
from .streams import Partitioned, ShardedStream
from .tallies import Tallies

T_co = TypeVar("T_co", covariant=True)
LoaderT = TypeVar("LoaderT", bound="StatefulDataLoader[Any]")


class StatefulDataLoader(DataLoader[T_co]):
    """torch's `DataLoader`, with `state_dict()` and `load_state_dict()`. It is also exported as `DataLoader`.

    It takes all of torch's arguments, and those below. Each is an attribute too. `seed` and `device` are fixed. You can
    set the others later: the new value is checked as the argument is, and applies from the next epoch.

    Args:
        snapshot_every_n_steps: How many batches a worker makes between two calls of the dataset's `state_dict()`. A
            resume reloads the batches made since the last call. "auto" is 1, plus 1 for each 16 KB of state, and at
            most 128. With 0 or None, a resume replays the epoch from its start.
        seed: Makes each sample of a map-style dataset, with its augmentations, depend only on this seed, the epoch and
            the sample's position. The shuffle is then not torch's, and the global random generators are left alone.
        resume: How a resume finds its position in the data.

            - "auto" uses the state of a dataset or sampler that has one. It replays any other, and checks the result.
            - "state" never replays an epoch from its start, and makes no batch again as a check. Use it for a source
              that can be read only once.
            - "replay" ignores a stream's state, and reads the epoch again from its start. If the checkpoint holds a
              state of the stream, those batches are not compared with the saved run's.
            - "best_effort" is "auto", but data that differs gives a warning instead of an error, and a stream whose
              state leaves something out is not replayed.
        worker_method: Whether workers are processes ("multiprocessing") or threads ("thread").
        max_worker_restarts: How many times a dead worker is replaced for one batch, before `next()` raises.
        on_error: With "skip", a map-style dataset's failing sample is logged and dropped. Its batch is shorter, or is
            left out if it is empty. But where other ranks or a framework count on the epoch's length, an empty batch is
            replaced by an earlier one, which a validation then counts twice. The 100th failure in a row is still
            raised, and so is any in `collate_fn`.
        device: Delivers batches on this device. It moves the tensors in a batch, and calls an object's own `to()`.
        threads_per_worker: How many calls of a map-style dataset's `__getitem__` each worker keeps in flight, up to
            1,024. The dataset must be thread-safe, so give each thread its own file handle or connection.
        max_workers: Lets the pool grow to this many workers while that shortens the trainer's wait. It needs `seed`.
            In an added worker, `get_worker_info().num_workers` is `max_workers`.
        stall_timeout: Replaces a worker that has been silent for this many seconds, as a dead one is replaced. A
            thread cannot be killed, and is left running. It has no effect with `num_workers=0`.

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
    __unused_state: Mapping[str, Any] | None = None  # what `load_state_dict` was given, until the next `iter()`
    __is_in_framework = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__iter__ is not StatefulDataLoader.__iter__:
            note_calls_of_iter(cls)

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
        seed = check_seed(seed)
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
        # Our private names begin with two underscores, so that they cannot clash with a subclass's.
        self.__arguments = OwnArguments(self, given, has_prefetch_factor=prefetch_factor is not None)
        show_argument(self, "shuffle", shuffle)
        makes_sampler = shuffle and sampler is None and batch_sampler is None
        if seed is not None and makes_sampler and not isinstance(dataset, IterableDataset):
            sampler = PermutationSampler._for_loader(dataset, seed)
            shuffle = None
        # Lightning records a loader's arguments by wrapping the `__init__` of the classes that it finds. If ours was
        # imported later, it records only the call below, and would rebuild the loader without our arguments.
        is_recorded = not PROBES.keys().isdisjoint(vars(self))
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
        if not is_recorded:
            forget_probes(self)
        check_together(self.__settings())
        self.__start_engine()

    def __setattr__(self, name: str, value: Any) -> None:
        is_built = "_StatefulDataLoader__engine" in vars(self)
        if is_built and self.__arguments.is_adjustable(name):
            self.__check(check_argument, name, value)
        super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        # Leave out the probes, or a debugger that reads every attribute would make the loader seem replaced.
        return [name for name in super().__dir__() if name not in PROBES]

    def __iter__(self) -> LoaderIterator:  # type: ignore[override]
        if isinstance(self.dataset, ShardedStream):
            self.dataset._warn_of_idle_workers(self.num_workers, stacklevel=3)
        for host in HOSTS:
            host.before_iter(self)
        iterator = self._get_iterator()
        self.__usage.uses_torchs_iterator = torch_private.is_torchs_iterator(iterator)
        return cast(LoaderIterator, self.__tallies.going_in(iterator))

    def _get_iterator(self) -> LoaderIterator:  # type: ignore[override]
        """Make the iterator. It has the name of torch's private method, since subclasses call or override that."""
        self.__unused_state = None
        return LoaderIterator(self.__controller, self, StatefulDataLoader.__settings_to_iterate)

    def state_dict(self, *, after_batch: int | None = None) -> dict[str, Any]:
        """Return the state as of the last delivered batch, for `torch.save`.

        It has no side effect, and is safe at any moment, in any thread or signal handler. If the state holds a class
        that plain `torch.load` would refuse, it warns once. If a subclass's `__iter__` is a generator that reads ahead,
        the state is as of the last batch that it has yielded, unless that subclass overrides this method.

        Args:
            after_batch: Gives the state after this many batches of the epoch instead, counted as `progress.batches` is.
                Use it if a wrapper, such as a prefetcher, has read ahead of your model. It reaches 16 batches back, for
                which the loader keeps 17 snapshots. The state lacks any change that you have made since that batch to a
                sampler, or to a dataset without workers. You get a warning if the change came after the latest batch.

        Raises:
            StateError: The dataset's state cannot be taken, `after_batch` is out of reach, or the training's batches
                do not come through this loader, as after `accelerator.prepare(loader)`.
        """
        if after_batch is not None:
            after_batch = check_integer("after_batch", after_batch, least=0)
        self.__usage.before_save(self)
        if after_batch is None or self.__is_in_framework:  # A framework's count comes from `_loader_delivered`.
            self.__tallies.warn_if_uncounted(type(self).__name__)
        is_asked = after_batch is not None
        if not is_asked:
            after_batch = self.__tallies.after_batch(is_for_save=True)
        user: dict[str, Any] = {}
        checkpoint = self.__controller.checkpoint_to_save(self.__settings(), after_batch, keeps_break=not is_asked)
        state = encode(Saved((checkpoint,)), user)
        if user:
            self.__unloadable.warn_of(user)
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], *, skip_finished_epoch: bool = False) -> None:
        """Make the next loop go on from a state. The global random generators are not touched.

        An iterator that has given a batch can no longer be used afterwards.

        Args:
            state_dict: One rank's state, a merged one, or torchdata's. `{}` does nothing.
            skip_finished_epoch: By default, a state that was saved on an epoch's last batch resumes with an empty loop,
                so that the code after that loop still runs. With True, the next epoch starts instead. A stream is then
                resumed during the load, to find out whether it has a batch left.

        Raises:
            StateError: The state is damaged or of a newer format, or it was saved with another length or kind of
                dataset, or another split, order, seed or rank. The loader is then unchanged. If replayed batches differ
                from the saved run's, the error comes later, at the first `next()`.
        """
        if isinstance(state_dict, Mapping) and not state_dict:
            return
        manager = self.__manager
        settings = self.__settings()
        manager.bind(settings)
        is_torchdata = is_torchdata_state(state_dict)
        if is_torchdata:
            adapters = manager.objects.dataset.adapters
            saved = convert_torchdata(state_dict, settings, manager.epoch_number, manager.rng, adapters)
        else:
            saved = decode(state_dict)
        destination = destination_of(settings, manager.rng, manager.objects)
        saved, changes = with_present_shards(saved, destination)
        checkpoint = validate(saved, destination)
        changes += changes_in_stream(checkpoint.state, destination)
        if changes:  # The data has changed, so do not check the resume by making earlier batches again.
            checkpoint = checkpoint.without_check_batches()
        if warning := describe_moved_state(checkpoint, manager.objects.names()):
            warnings.warn(warning, ResumeWarning, stacklevel=2)
        self.__controller.load(
            settings, checkpoint, skip_finished_epoch, knows_its_epoch=not is_torchdata, state_dict=state_dict
        )
        self.__unused_state = state_dict
        self.__usage.warn_of_lost_load()
        log_changes(changes)
        if saved.was_migrated:
            logger.warning(NOT_CHECKED)

    @property
    def next_iter_state(self) -> Mapping[str, Any] | None:
        """A read-only view of the loaded state until the next `iter()`, and otherwise None, as in torchdata.

        Setting it to None cancels that load, and setting it to a state loads that one.
        """
        if "next_iter_state" in vars(self):
            return cast("Mapping[str, Any]", vars(self)["next_iter_state"])
        # Not a `dict`: some code cancels the load if it finds one without torchdata's private keys.
        return None if self.__unused_state is None else types.MappingProxyType(self.__unused_state)

    @next_iter_state.setter
    def next_iter_state(self, state: Mapping[str, Any] | None) -> None:
        vars(self).pop("next_iter_state", None)
        if not isinstance(state, Mapping | None):
            vars(self)["next_iter_state"] = state  # A subclass may use this name for something else.
        elif state is not None:
            StatefulDataLoader.load_state_dict(self, state)
        elif self.__unused_state is not None:
            self.__controller.cancel_load(self.__settings())
            self.__unused_state = None
            logger.warning("next_iter_state = None has cancelled the load, so the data does not resume.")

    def epochs(self, n: int) -> Iterator[int]:
        """Yield the numbers of the epochs below `n` that are left, and call `set_epoch` for each.

        ```python
        for epoch in loader.epochs(10):  # After a load, it begins with the saved epoch.
            for batch in loader:
                ...
        ```

        In each run of the `for epoch` body, the first loop over the loader is the epoch. A further loop, as for an
        evaluation, does not count as an epoch. Nor does a loop before the first use of `epochs()`, as to compute a
        mean. The numbers start from the loaded state's epoch, the last `set_epoch`, or 0. If the body calls
        `load_state_dict`, they go on from the loaded epoch.
        """
        return loops.epochs(self.__handle(), check_integer("n", n))

    def cycle(self) -> Iterator[Any]:
        """Return an endless iterator of batches, which calls `set_epoch` for each epoch.

        A new cycle goes on where the last one stopped, unless the loader was closed. In a `zip`, put it last, or it
        loses a batch when the other side ends. An empty epoch raises `ValueError`.
        """
        return loops.Cycle(self.__handle(), self.__cycling)

    def peek(self) -> Any:
        """Return the batch that the loop will get next. Nothing changes, not even the global random generators.

        **In mid-epoch**, the batch is made early and kept for the loop. It is made again if you then seed a generator,
        or change the attributes or globals of a dataset without workers. A change inside a model, shared memory or an
        array of over 131,072 items is not noticed, and so affects only the batches after the peeked one.

        **Between epochs**, the batch comes from a temporary copy of the loader, with workers of its own. A copy is also
        used in mid-epoch if the sampler or a dataset without workers has state, or if a subclass has its own iterator.

        The copy has some limits. Between epochs, an object with state must allow `copy.deepcopy`, although locks and
        most files from `open()` are no obstacle. A stream that can be read only once cannot be peeked at. A subclass's
        `__iter__` begins anew in the copy, so you get a warning if it counts batches, or reads ahead and changes them.
        """
        settings = self.__settings_to_iterate()
        own = StatefulDataLoader
        is_own = type(self).__iter__ is own.__iter__ and type(self)._get_iterator is own._get_iterator
        after_batch = self.__tallies.after_batch(is_for_save=False)
        return peeking.peek(peeking.Peeking(self, self.__controller, settings, self.__twin, not is_own, after_batch))

    @property
    def epoch(self) -> int:
        """The number of the epoch that is in progress or about to start."""
        if "epoch" in vars(self):
            return cast(int, vars(self)["epoch"])
        return resuming.shown_epoch(self.__manager, self.__settings)

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        # Only store the value, as torch's loader would. It hides the property, and does not change the loader's epoch:
        # `set_epoch` does that.
        vars(self)["epoch"] = epoch

    def set_epoch(self, epoch: int) -> None:
        """Set the number of the next epoch, and pass it on to the sampler, the dataset and the objects inside them.

        It reaches the copies in persistent workers too. After `load_state_dict`, the next loop still gives the rest of
        the saved epoch first, unless the state was saved after a `break`.

        If you call this at all, call it before every epoch. A `ShardedStream`, like a `DistributedSampler`, keeps its
        order until the next call.

        Under `seed=`, what the objects draw from the global generators follows from that seed and the epoch, alike on
        all ranks, if you call this on the thread that made the loader.

        The loader reads an object's epoch from its attribute `epoch`, `_epoch` or `current_epoch`. Apart from passing
        on this call, it calls an object's `set_epoch` only to restore or check a state.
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
        vars(self)["progress"] = progress  # A subclass may use this name for something else.

    @property
    def last_indices(self) -> Any:
        """The indices of the batch just delivered, without skipped samples, or its one index with `batch_size=None`.

        None for a stream, and until an epoch or a loaded state has given a batch.
        """
        return vars(self).get("last_indices", self.__manager.described_epoch.last_indices)

    @last_indices.setter
    def last_indices(self, indices: Any) -> None:
        vars(self)["last_indices"] = indices  # A subclass may use this name for something else.

    def skip(self, n_batches: int) -> None:
        """Skip the next `n_batches` of `loader.epoch`, at the next `next()`. A state saved meanwhile skips them too.

        A stream reads the skipped batches and discards them. A map-style dataset does not load them, unless they were
        prefetched. So the skip may change its later random augmentations, unless the loader has a `seed`.

        To skip in a new epoch after a `break`, call `set_epoch` first. A state that is saved before that epoch begins
        cannot hold the skip, and warns.
        """
        self.__controller.skip(check_integer("n_batches", n_batches, least=0))

    def stats(self) -> Stats:
        """Return where the loader's time has gone. Print the result for a one-line verdict."""
        return self.__manager.stats(self.__settings())

    def close(self) -> None:
        """Stop the workers, as leaving a `with` block does. The state stays, and the loader can be iterated again.

        A worker process that is still loading a sample after 0.4 s is killed, so it releases no locks and finishes no
        files. A worker thread cannot be killed, and is left running.
        """
        self.__manager.close()

    def check_worker_number_rationality(self) -> None:
        """Give torch's warning about more workers than cores, unless the workers are threads."""
        if self.__arguments.read(self)["worker_method"] != "thread":
            super().check_worker_number_rationality()

    def __enter__(self: LoaderT) -> LoaderT:
        return self

    def __exit__(self, *exception: object) -> None:
        # Not `self.close()`: a subclass written for torch's loader may store a value under that name.
        close = type(self).close
        (close if callable(close) else StatefulDataLoader.close)(self)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle or copy the loader without its workers. The epoch number and any loaded but unused state are kept."""
        copied = resuming.copied_state(self.__manager, self.__settings())
        return {"attributes": self.__attributes(), "arguments": self.__arguments, "copied": copied}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state["attributes"])
        self.__arguments = state["arguments"]
        self.__start_engine()
        resuming.inherit(self.__manager, self.__settings(), state["copied"])

    def __start_engine(self, is_copy: bool = False) -> None:
        self.__engine = Controller(self.__settings(), is_copy=is_copy)
        self.__usage = Usage(self.__engine.manager)
        self.__tallies = Tallies(self.__engine.manager)
        self.__cycling = loops.OpenEpoch()
        self.__unloadable = UnloadableCheck()

    @property
    def __controller(self) -> Controller:
        controller = self.__engine
        if controller.collected:
            controller.drop_collected()
        return controller

    @property
    def __manager(self) -> EpochManager:
        return self.__controller.manager

    def __twin(self, copies: dict[int, Any]) -> peeking.Twin:
        """Return a throwaway loader of the same class for `peek()`. `copies` maps objects' ids to their copies."""
        twin = object.__new__(type(self))
        copies[id(self)] = twin
        for name, value in self.__attributes().items():
            vars(twin)[name] = peeking.stand_in_for(name, value, lambda: StatefulDataLoader._get_iterator(twin), copies)
        twin.__arguments = self.__arguments
        twin.__start_engine(is_copy=True)
        return peeking.Twin(twin, twin.__controller, twin.__settings())

    def __attributes(self) -> dict[str, Any]:
        """Return the attributes that a copy of this loader gets: all but our private ones, such as the controller."""
        attributes = {name: value for name, value in vars(self).items() if "_StatefulDataLoader__" not in name}
        if isinstance(attributes["_iterator"], LoaderIterator):  # torch's own `__iter__` keeps its iterator there.
            attributes["_iterator"] = None
        return attributes

    def __handle(self) -> loops.Handle:
        # `epochs()` and `cycle()` must call a subclass's override of `set_epoch`. But torch's loader has no such
        # method, so a subclass may store a plain value under that name. Look on the class, and fall back to ours.
        set_epoch = type(self).set_epoch
        own = types.MethodType(set_epoch if callable(set_epoch) else StatefulDataLoader.set_epoch, self)
        return loops.Handle(self, own, self.__controller, self.__settings)

    def __settings(self) -> Settings:
        settings = self._loader_adjust(self.__arguments.settings_of(self))
        return settings.dataset._settings_for(settings) if _is_partitioned(settings.dataset) else settings

    def __check(self, check: Callable[..., object], *arguments: Any) -> None:
        """Run `check` on arguments that were assigned as attributes after `__init__`.

        In a subclass a `ValueError` is only logged, since the subclass may use the same names for something else.
        """
        try:
            check(*arguments)
        except ValueError as error:
            if type(self) is StatefulDataLoader:
                raise
            self.__manager.warn.log(f"Unless {type(self).__name__} uses that attribute for something else: {error}")

    def __settings_to_iterate(self) -> Settings:
        settings = self.__settings()
        check_before_iterating(settings)
        self.__check(check_together, settings)
        if _is_partitioned(self.dataset):
            self.dataset._before_epoch(settings.pool_size)
        return settings

    # The methods below are for `make_stateful` and the framework integrations. They use these in place of public names
    # such as `progress`, which a subclass may have taken for something else.

    def _loader_settings(self) -> Settings:
        return self.__settings()

    def _loader_manager(self) -> EpochManager:
        return self.__manager

    def _loader_progress(self) -> Progress:
        return resuming.progress(self.__manager, self.__settings())

    def _loader_delivered(self) -> int:
        """Return the `n` for which `state_dict(after_batch=n)` will later give the present state."""
        passed_on = self.__tallies.passed_on()
        return self.__manager.delivered if passed_on is None else passed_on

    def _loader_expect_read_ahead(self, batches: int) -> None:
        """Prepare for a framework that fetches up to `batches` ahead of the step that it trains on.

        `state_dict(after_batch=...)` can then go back that far. Such a state also includes what the trainer had changed
        in the dataset or the sampler before the next batch was fetched.
        """
        self.__manager.expect_read_ahead(batches)
        self.__is_in_framework = True

    def _loader_rely_on_length(self) -> None:
        """Prepare for a framework that expects `len(loader)` batches, so that `on_error="skip"` leaves none out."""
        self.__manager.objects.length_is_relied_on = True

    def _loader_resumes_from(self) -> LoadedCheckpoint | None:
        return self.__controller.loaded_for_next_iterator()

    def _loader_replaced(self, library: str, remedy: str) -> bool:
        """Note that `library` builds another loader in this one's place, so that this one must not be saved.

        Returns False, and notes nothing, if this one is still being built.
        """
        if is_built := "_StatefulDataLoader__usage" in vars(self):
            self.__usage.note_replaced(library, remedy)
        return is_built

    def _loader_iterated(self, batches: Any, is_generator: bool) -> Any:
        """Note that a subclass's `__iter__` has returned `batches`. Return what its caller is to get."""
        if "_StatefulDataLoader__usage" in vars(self):  # A subclass need not have called our `__init__`.
            # A subclass with a `state_dict` of its own may save the batches that it holds.
            if is_generator and type(self).state_dict is StatefulDataLoader.state_dict:
                batches = self.__tallies.going_out(batches)
            self.__usage.note_iterated(batches)
        return batches

    def _loader_undo_look(self) -> None:
        """Undo any `next(iter(loader))` from before the training loop, so that it does not count as an epoch."""
        self.__controller.begin_loop(self.__settings())

    def _loader_keeping_generators(self) -> AbstractContextManager[None]:
        """Return a context that restores the global random generators on exit.

        Use it in place of `set_rng_state`, which the loader could mistake for seeding and so change later batches.
        """
        data = self.__manager.rng.data
        return nullcontext() if data is None else data.program.kept()

    @property
    def _loader_arguments(self) -> OwnArguments:
        return self.__arguments

    @_loader_arguments.setter
    def _loader_arguments(self, arguments: OwnArguments) -> None:
        # This is a property because Lightning repeats a loader's assignments on the one that it builds in its place.
        # That loader thus gets the same arguments, and an engine of its own.
        self.__arguments = arguments
        check_together(self.__settings())
        self.__start_engine()

    def _loader_take_arguments(self, original: StatefulDataLoader[Any]) -> None:
        """Give this new loader our arguments of `original`, in whose place a library has built it without them."""
        arguments = original.__arguments
        if (given := arguments.read(original)) != self.__arguments.read(self):
            self._loader_arguments = OwnArguments(self, given, arguments.has_prefetch_factor)

    def _loader_adopt(self, given: dict[str, Any], original: StatefulDataLoader[Any] | None) -> None:
        """Do the work of `__init__` for `make_stateful`, which has copied another loader's attributes to this object.

        `original` is that loader if it is a `StatefulDataLoader`. Its epoch number, and any state that it has loaded
        but not yet used, are then taken over.
        """
        has_prefetch_factor = original is not None and original.__arguments.has_prefetch_factor
        self._loader_arguments = OwnArguments(self, given, has_prefetch_factor)
        if original is not None:
            copied = resuming.copied_state(original.__manager, original.__settings())
            if copied.checkpoint is not None and original.__settings().seed != given["seed"]:
                raise ValueError("the loader holds a loaded state, which another seed= does not fit; convert it first")
            resuming.inherit(self.__manager, self.__settings(), copied)

    def _loader_adjust(self, settings: Settings) -> Settings:
        """Return the settings that the engine is to run on. `make_stateful` overrides this for some classes."""
        return settings


for _name, _probe in PROBES.items():
    setattr(StatefulDataLoader, _name, _probe)


def _is_partitioned(dataset: object) -> TypeGuard[Partitioned[Any]]:
    """Whether `dataset` is a `Partitioned` that does not override `__iter__`.

    Only then may the loader bypass `__iter__`, and run each copy of the inner stream as a worker.
    """
    return getattr(type(dataset), "__iter__", None) is Partitioned.__iter__
