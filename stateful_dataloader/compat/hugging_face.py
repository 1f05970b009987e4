"""The `IterableDataset` of Hugging Face's `datasets`. No other file uses its private names.

A stream is a tree of *steps*, such as a reader of files, a `.map()` or a shuffle buffer, with its root in
`_ex_iterable`. It shows its position in `_state_dict`. `load_state_dict` only notes a state in `_starting_state_dict`,
and the stream applies that whenever an iteration starts. The adapter works around these quirks:

| quirk                                                      | what the adapter does                       |
|------------------------------------------------------------|---------------------------------------------|
| the state leaves out a shuffle buffer                      | has the loader read the epoch again         |
| on some releases the state loses rows                      | has the loader read the epoch again         |
| in 2.21, a typed stream is empty on its second iteration   | rewinds the stream between epochs           |
| a loaded state is applied to every later iteration         | makes it expire after one                   |
| after a load, the old state is shown until iteration       | shows the loaded state                      |
| the last epoch's state is shown until the stream restarts  | has the loader ignore it until it changes   |
| `.shuffle()` orders the shards when it is called           | saves that order                            |
| the epoch is in memory that all the workers share          | gives each worker its own                   |
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ..checkpoint.fingerprint import fingerprint
from ..checkpoint.records import ShardOrders
from ..introspection.probing import attribute, version_numbers
from ..protocols import is_stateful
from ..ranks import Rank, shown_rank
from .library import REPLAYED, LibraryAdapter

# Every release of `datasets` in this range is tested. `_FAULTS` lists the releases that resume a stream wrongly.
OLDEST = "2.21.0"
NEWEST = "5.2.0"

_CONCATENATION = "VerticallyConcatenatedMultiSourcesExamplesIterable"  # the class that `concatenate_datasets` uses
_SHUFFLE_BUFFER = (
    "The dataset's own state is not used: a Hugging Face stream leaves the rows in its shuffle buffer out of it. "
    f"{REPLAYED} For a fast exact resume, read the files with ShardedStream and its buffer_size, or shuffle the "
    "rows when you write them and drop .shuffle(), or load without streaming and pass shuffle=True"
)
_MIXED_SOURCES = (
    "The dataset's own state is not used: where a Hugging Face stream concatenates mapped and unmapped sources, it can "
    f"count rows that a worker has not yielded. {REPLAYED} For a fast exact resume, concatenate first and then map"
)
_UPGRADE = f"For a fast exact resume, install datasets {NEWEST}"
_SHUFFLE_SEED = 'Keep the files as they were and give .shuffle() a seed, or pass resume="best_effort" to go on'


class HuggingFaceAdapter(LibraryAdapter):
    """The adapter for the Hugging Face streams that a dataset is, or holds.

    A stream's `state_dict()` is used only while it gives the true position, which it does not with a shuffle buffer or
    just after an epoch. A loaded state applies to the next iteration only.
    """

    package = "datasets"
    epoch_attribute = "epoch"

    def __init__(self, target: Any) -> None:
        super().__init__(target)
        self._worker_epochs: list[_WorkerEpoch] = []
        # An entry for each stream whose `state_dict()` will give the previous epoch's position until it yields again.
        self._stale_states: list[_ShownState] = []
        self._orders: ShardOrders | None = None  # caches `read_shard_orders`
        # Each stream's state at construction. `at_boundary` assumes that a stream still in that state was never read.
        self._initial_states = [_ShownState(stream) for stream in self._streams]

    @property
    def _streams(self) -> Iterable[Any]:
        return self._objects.values()

    def _steps(self) -> Iterator[Any]:
        return (step for stream in self._streams for step in _steps_of(stream._ex_iterable))

    def _belongs_to_library(self, value: object) -> bool:
        return super()._belongs_to_library(value) and _is_stream(value)

    def _write_epoch(self, part: Any, epoch: int) -> None:
        part.set_epoch(epoch)

    # Whether the streams' own states can be used:

    def starts_afresh(self) -> bool:
        target = self._target
        # A Hugging Face stream carries no state from one epoch to the next. A user's subclass that overrides
        # `state_dict` might, so it gets False.
        return _is_stream(target) and type(target).state_dict.__module__.startswith("datasets.")

    def state_is_stale(self) -> bool:
        if self._stale_states:
            self._stale_states = [shown for shown in self._stale_states if shown.is_unchanged]
        return bool(self._stale_states)

    def why_replayed(self) -> str | None:
        if self._is_shuffled():
            return _SHUFFLE_BUFFER
        if any(map(_mixes_tables_and_rows, self._steps())):
            return _MIXED_SOURCES
        if reason := self.why_release_is_distrusted():
            return f"The dataset's own state is not used: {reason}. {REPLAYED} {_UPGRADE}"
        return None

    def why_release_is_distrusted(self) -> str | None:
        version = getattr(sys.modules.get("datasets"), "__version__", "")
        reasons = (_fault_of_release(version, list(_steps_of(stream._ex_iterable))) for stream in self._streams)
        return next(filter(None, reasons), None)

    def replay_remedies(self) -> str | None:
        return _SHUFFLE_SEED if self._is_shuffled() else None

    def _is_shuffled(self) -> bool:
        return any(type(step).__name__ == "BufferShuffledExamplesIterable" for step in self._steps())

    # Ranks and shards:

    @staticmethod
    def rank_of(value: object) -> Rank | None:
        """Return the rank that `split_dataset_by_node` noted on a stream, or that a Transformers batch sampler has."""
        return shown_rank(attribute(value, "_distributed")) or shown_rank(value, ["dp_size"])

    def splits_by_worker(self) -> bool:
        return _is_stream(self._target)

    def fingerprint_sources(self) -> int | None:
        """Return a fingerprint of the files and other arguments that the streams read, or None if there is no stream.

        `.shard()` records no rank on a stream, but it removes some of those files, so the ranks' fingerprints differ.
        """
        sources = [vars(step).get("kwargs") for step in self._steps()]
        return fingerprint(sources) if sources else None

    def list_shards(self) -> list[list[Any]]:
        """Return each list of shards that the streams read, as values that can be compared between processes."""
        return [list(map(_plain_shard, shards)) for step in self._steps() for shards in _shard_lists(step)]

    def read_shard_orders(self) -> ShardOrders:
        if self._orders is None:
            self._orders = tuple(_shard_fingerprints(lists[0]) for lists in self._shuffled_lists())
        return self._orders

    def write_shard_orders(self, orders: ShardOrders) -> None:
        for lists, order in zip(self._shuffled_lists(), orders, strict=False):
            present = _shard_fingerprints(lists[0])
            if present != order and sorted(present) == sorted(order):
                indices: dict[int, list[int]] = {}  # by fingerprint, since a shard may be listed twice
                for index, shard in enumerate(present):
                    indices.setdefault(shard, []).append(index)
                permutation = [indices[shard].pop(0) for shard in order]
                for each in lists:
                    each[:] = [each[index] for index in permutation]
                self._orders = None

    def _shuffled_lists(self) -> Iterator[list[list[Any]]]:
        """Yield the lists that `.shuffle()` may have reordered, in groups that must be reordered together.

        Lists of equal length in one file reader's `kwargs` form a group, since they correspond item by item. This must
        stay a lazy generator, so that once `write_shard_orders` has reordered the sources of a concatenation, their
        lists are yielded in that new order.
        """
        if not self._is_shuffled():
            return
        for step in self._steps():
            if type(step).__name__ == _CONCATENATION:
                yield [step.ex_iterables]
            lists = _shard_lists(step)
            for length in sorted(set(map(len, lists))):
                yield list({id(each): each for each in lists if len(each) == length}.values())

    # Events:

    def in_worker(self) -> None:
        """Give this worker's streams their own epoch numbers.

        `datasets` keeps the epoch in shared memory, so restoring it in one worker would change it in all.
        """
        self._worker_epochs = [_WorkerEpoch(stream) for stream in self._streams]

    def at_boundary(self) -> None:
        self._forget_loaded_states()
        for stream in self._streams:
            _rewind_typed_steps(stream)
        # Until it is read again, a stream's `state_dict()` still gives the old epoch's position, so mark it as stale.
        # One that has never been read is exempt: its state is the beginning, which is right for the next epoch too.
        unread = {id(shown.stream) for shown in self._initial_states if shown.is_unchanged}
        self._stale_states = [_ShownState(stream) for stream in self._streams if id(stream) not in unread]

    def before_epoch(self) -> None:
        for epoch in self._worker_epochs:
            epoch.follow_main_process()

    def after_load(self) -> None:
        """Make a loaded stream's `state_dict()` return the loaded state at once, and apply it to one iteration only."""
        self.rescan()
        self._stale_states = []
        for stream in self._streams:
            loaded = stream._starting_state_dict
            if type(loaded) is dict and loaded:  # Check the type first, since a `_OneShotState` is truthy only once.
                stream._state_dict = loaded
                stream._starting_state_dict = _OneShotState(loaded)
                stream._iter_pytorch = _WorkerStart(stream)

    def after_end(self) -> None:
        self._forget_loaded_states()

    def _forget_loaded_states(self) -> None:
        """Undo `after_load`, whether or not the streams have started since."""
        for stream in self._streams:
            if isinstance(stream._starting_state_dict, _OneShotState):
                stream._starting_state_dict = None
            if isinstance(vars(stream).get("_iter_pytorch"), _WorkerStart):
                del stream._iter_pytorch


class _OneShotState(dict[str, Any]):
    """A loaded state for which `bool()` is True the first time, and False ever after.

    As each iteration starts, a stream applies its loaded state if `bool()` of that is True. So this state is applied to
    one iteration only. Clearing it from one of the adapter's hooks would not do: a user's wrapper may start the stream
    again in the middle of a batch, where no hook runs.
    """

    _is_spent = False

    def __bool__(self) -> bool:
        was_spent = self._is_spent
        self._is_spent = True
        return not was_spent

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()  # A copy of the stream, such as a new worker's, starts from the beginning.


class _WorkerStart:
    """Replaces one stream's `_iter_pytorch`, so that a loaded state is applied only to this worker's shards.

    That method starts a stream in a worker. It prepares the stream twice, each time applying the loaded state: first
    with all shards, and then with this worker's. The first time would use up a `_OneShotState`, which works only once.
    It could also raise, since the state of one worker's shards may not fit the whole stream.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __call__(self) -> Any:
        stream = self._stream
        stream._prepare_ex_iterable_for_iteration = self._prepare_without_state
        return type(stream)._iter_pytorch(stream)

    def _prepare_without_state(self, *args: Any, **kwargs: Any) -> Any:
        stream = self._stream
        # Remove this replacement at once, so that only this call runs without the loaded state. `stream.iter(n)` calls
        # the same method, but does not go on to select the worker's shards, so its call must see the state.
        del stream._prepare_ex_iterable_for_iteration
        loaded = stream._starting_state_dict
        stream._starting_state_dict = None
        try:
            return stream._prepare_ex_iterable_for_iteration(*args, **kwargs)
        finally:
            stream._starting_state_dict = loaded

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled copy of the stream gets the original method back in place of this replacement. When `getattr` runs,
        # the copy's instance attributes are not restored yet, so it finds the method of the class.
        return getattr, (self._stream, "_iter_pytorch")


class _ShownState:
    """A record of a stream's `state_dict()` at one moment, for telling later whether it has been iterated since."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self._original = stream._state_dict
        self._copy = stream.state_dict()

    @property
    def is_unchanged(self) -> bool:
        """Whether the stream has neither restarted, which replaces its dict, nor been read, which changes the dict."""
        return self.stream._state_dict is self._original and self._original == self._copy


class _WorkerEpoch:
    """Moves the epoch of a worker's stream out of shared memory, and still passes on the main process's changes."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._shared = stream._epoch  # the tensor that `set_epoch` writes to in the main process
        self._last_seen = 0
        stream._epoch = stream.epoch

    def follow_main_process(self) -> None:
        """Set the stream's epoch to the shared one, if that has changed since the last call."""
        if int(self._shared) != self._last_seen:
            self._last_seen = int(self._shared)
            self._stream.set_epoch(self._last_seen)


def _is_stream(value: object) -> bool:
    stream_class = getattr(sys.modules.get("datasets"), "IterableDataset", None)
    return stream_class is not None and isinstance(value, stream_class) and is_stateful(value)


def _steps_of(step: Any) -> Iterator[Any]:
    """Yield `step`, one stage of a stream such as a `.map()` or a file reader, and then the stages it reads from."""
    waiting = [step]
    while waiting:
        step = waiting.pop()
        yield step
        if hasattr(step, "ex_iterable"):
            waiting.append(step.ex_iterable)
        else:
            waiting += getattr(step, "ex_iterables", [])


def _rewind_typed_steps(stream: Any) -> None:
    """Reset the stages that apply `features`. In datasets 2.21 they keep their position, so a second epoch is empty."""
    for step in _steps_of(stream._ex_iterable):
        if type(step).__name__ == "TypedExamplesIterable":
            step._state_dict = None


def _mixes_tables_and_rows(step: Any) -> bool:
    """Whether `step` concatenates sources that yield Arrow tables with sources that yield single rows.

    A worker that gets only the sources of tables counts its position in whole tables, so its state can include rows
    that it has not yielded yet.
    """
    is_concatenation = type(step).__name__ == _CONCATENATION
    return is_concatenation and len({source.iter_arrow is None for source in step.ex_iterables}) > 1


def _shard_lists(step: Any) -> list[list[Any]]:
    """Return the lists of shards that one stage of a stream reads. They are the lists among its `kwargs`."""
    return [value for value in (vars(step).get("kwargs") or {}).values() if isinstance(value, list)]


def _shard_fingerprints(shards: list[Any]) -> tuple[int, ...]:
    """Return a fingerprint for each item, which is a shard or one source of a concatenation.

    A source's fingerprint is made from the shards inside it, and does not depend on their order.
    """

    def inside(step: Any) -> list[int]:
        lists = [shards for each in _steps_of(step) for shards in _shard_lists(each)]
        return sorted(shard for shards in lists for shard in _shard_fingerprints(shards))

    return tuple(
        fingerprint(inside(each) if hasattr(each, "shard_data_sources") else _plain_shard(each)) for each in shards
    )


def _plain_shard(shard: Any) -> Any:
    """Return a value that identifies `shard` without the `datasets` cache path, which may differ by process."""
    if isinstance(shard, sys.modules["datasets"].Dataset):
        return len(shard), shard.with_format("arrow")[:1].to_pylist()
    if isinstance(shard, list | tuple) and len(shard) == 1:
        return _plain_shard(shard[0])
    is_lazy_listing = type(shard).__module__.startswith("datasets.") and getattr(shard, "args", None)
    return shard.args[0] if is_lazy_listing else shard


# The releases of `datasets` whose states are wrong, as `tests/compat/test_hugging_face_releases.py` finds them:


class _Fault(NamedTuple):
    """A bug in how Hugging Face's `datasets` saves or resumes a stream, in releases `first` to `last` inclusive."""

    first: str
    last: str
    applies: Callable[[Sequence[Any]], bool]  # whether a stream made of these stages (`_steps_of`) has the bug
    description: str


def _reads_tables(steps: Sequence[Any]) -> bool:
    """Whether a stream reads Arrow tables, as those of Parquet, JSON, CSV and Arrow files do."""
    return any(type(step).__name__.endswith("ArrowExamplesIterable") for step in steps)


def _maps_tables(steps: Sequence[Any]) -> bool:
    return _reads_tables(steps) and any(map(_is_map_or_filter, steps))


def _regroups_tables(steps: Sequence[Any]) -> bool:
    """Whether a stream reads tables, and has a `.filter()` or a batched `.map()`."""
    regroups = (_is_filter(step) or (_is_map_or_filter(step) and step.batched) for step in steps)
    return _reads_tables(steps) and any(regroups)


def _is_map_or_filter(step: Any) -> bool:
    return type(step).__name__ == "MappedExamplesIterable" or _is_filter(step)


def _is_filter(step: Any) -> bool:
    return type(step).__name__ == "FilteredExamplesIterable"


_FAULTS = (
    _Fault("3.4.0", "3.5.1", _reads_tables, "a stream of tables loses rows at a resume"),
    _Fault("5.0.0", "5.0.0", lambda steps: True, "a stream's state stops moving once it has been loaded"),
    _Fault("3.3.0", "4.8.4", _maps_tables, "a stream of tables under .map() or .filter() loses rows at a resume"),
    _Fault("4.8.5", "5.0.1", _regroups_tables, "a stream of tables can lose rows under .filter() or a batched .map()"),
)


def _fault_of_release(version: str, steps: Sequence[Any]) -> str | None:
    """Return why the state of a stream with these `steps` cannot be trusted in this release, or None if it can.

    `steps` are its stages, such as a `.map()`. Even a patch release can break states, so no untested one is trusted.
    """
    release = version_numbers(version)
    if not version_numbers(OLDEST) <= release <= version_numbers(NEWEST):
        return f"it was tested on datasets {OLDEST} to {NEWEST}, and this is {version}"
    for fault in _FAULTS:
        if version_numbers(fault.first) <= release <= version_numbers(fault.last) and fault.applies(steps):
            return f"in datasets {version}, {fault.description}"
    return None
