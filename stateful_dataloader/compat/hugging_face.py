"""The `IterableDataset` of Hugging Face's `datasets`. Only this file and its table of releases know its insides.

| quirk                                                 | answer                    |
|-------------------------------------------------------|---------------------------|
| its state leaves out a shuffle buffer                 | replay                    |
| on some releases its state loses rows                 | replay                    |
| in 2.21 a typed stream is empty the second time       | make it start again       |
| a loaded state is applied to every later epoch        | make it expire            |
| it shows its old state until it is iterated           | show the loaded one       |
| it shows the last epoch's until it starts this one    | replay until it has moved |
| `.shuffle()` orders the shards as it is called        | save that order           |
| its epoch is in memory that all workers share         | give each worker its own  |
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Any

from ..checkpoint.fingerprint import fingerprint
from ..checkpoint.records import Orders
from ..introspection.probing import attribute
from ..protocols import is_stateful
from ..ranks import Rank, shown_rank
from . import hugging_face_releases as releases
from .library import REPLAYED, LibraryAdapter

_SHUFFLE_BUFFER = (
    "The dataset's own state is not used: a Hugging Face stream leaves the rows in its shuffle buffer out of it. "
    f"{REPLAYED} For a fast exact resume, read the files with ShardedStream and its buffer_size, or shuffle the "
    "rows when you write them and drop .shuffle(), or load without streaming and pass shuffle=True"
)
_MIXED_SOURCES = (
    "The dataset's own state is not used: where a Hugging Face stream concatenates mapped and unmapped sources, it can "
    f"count rows that a worker has not yielded. {REPLAYED} For a fast exact resume, concatenate first and then map"
)
_CONCATENATION = "VerticallyConcatenatedMultiSourcesExamplesIterable"
_UPGRADE = f"For a fast exact resume, install datasets {releases.NEWEST}"
_SHUFFLE_SEED = 'Keep the files as they were and give .shuffle() a seed, or pass resume="best_effort" to go on'


class HuggingFaceAdapter(LibraryAdapter):
    """A stream's state is used only while it says where the stream is, and a loaded one holds for one iteration."""

    package = "datasets"
    epoch_attribute = "epoch"

    def __init__(self, target: Any) -> None:
        super().__init__(target)
        self._shared_epochs: list[_SharedEpoch] = []
        self._left_over: list[_Shown] = []  # from the last epoch
        self._orders: Orders | None = None  # until they are first asked for
        self._unread = [_Shown(stream) for stream in self._streams]

    @staticmethod
    def rank_of(value: object) -> Rank | None:
        """Where `split_dataset_by_node` notes it, or else Transformers' batch samplers."""
        return shown_rank(attribute(value, "_distributed")) or shown_rank(value, ["dp_size"])

    def describe_sources(self) -> int | None:
        """`.shard()` leaves no mark on a stream, but takes some of these away."""
        sources = self._sources()
        return fingerprint(sources) if sources else None

    def list_shards(self) -> list[list[Any]]:
        """The lists that the streams share out, as plain values."""
        arguments = [value for source in self._sources() for value in (source or {}).values()]
        return [list(map(_plain_shard, value)) for value in arguments if isinstance(value, list)]

    def _sources(self) -> list[Any]:
        return [vars(step).get("kwargs") for stream in self._streams for step in _steps_of(stream._ex_iterable)]

    def read_orders(self) -> Orders:
        if self._orders is None:
            self._orders = tuple(_marks_of(lists[0]) for lists in self._shuffled_lists())
        return self._orders

    def write_orders(self, orders: Orders) -> None:
        for lists, order in zip(self._shuffled_lists(), orders, strict=False):
            marks = _marks_of(lists[0])
            if marks != order and sorted(marks) == sorted(order):
                places: dict[int, list[int]] = {}
                for place, mark in enumerate(marks):
                    places.setdefault(mark, []).append(place)
                moved = [places[mark].pop(0) for mark in order]
                for each in lists:
                    each[:] = [each[place] for place in moved]
                self._orders = None

    def _shuffled_lists(self) -> Iterator[list[list[Any]]]:
        """Each with those that go with it item by item. A list is read only after the one around it was ordered."""
        if self.why_replayed() != _SHUFFLE_BUFFER:
            return
        for step in (step for stream in self._streams for step in _steps_of(stream._ex_iterable)):
            if type(step).__name__ == _CONCATENATION:
                yield [step.ex_iterables]
            lists = [value for value in (vars(step).get("kwargs") or {}).values() if isinstance(value, list)]
            for length in sorted(set(map(len, lists))):
                yield list({id(each): each for each in lists if len(each) == length}.values())

    def starts_afresh(self) -> bool:
        target = self._target
        return _is_stream(target) and type(target).state_dict.__module__.startswith("datasets.")

    def shows_last_epoch(self) -> bool:
        if self._left_over:
            self._left_over = [shown for shown in self._left_over if shown.is_current]
        return bool(self._left_over)

    def why_replayed(self) -> str | None:
        steps = [step for stream in self._streams for step in _steps_of(stream._ex_iterable)]
        if any(type(step).__name__ == "BufferShuffledExamplesIterable" for step in steps):
            return _SHUFFLE_BUFFER
        if any(map(_mixes_tables_and_rows, steps)):
            return _MIXED_SOURCES
        if reason := self.why_distrusted():
            return f"The dataset's own state is not used: {reason}. {REPLAYED} {_UPGRADE}"
        return None

    def why_distrusted(self) -> str | None:
        version = getattr(sys.modules.get("datasets"), "__version__", "")
        reasons = (releases.why_distrusted(version, list(_steps_of(stream._ex_iterable))) for stream in self._streams)
        return next(filter(None, reasons), None)

    def splits_by_worker(self) -> bool:
        return _is_stream(self._target)

    def replay_remedies(self) -> str | None:
        return _SHUFFLE_SEED if self.why_replayed() == _SHUFFLE_BUFFER else None

    def in_worker(self) -> None:
        """A worker would otherwise change every other's epoch by restoring its own."""
        self._shared_epochs = [_SharedEpoch(stream) for stream in self._streams]

    def before_epoch(self) -> None:
        for shared in self._shared_epochs:
            shared.follow()

    def at_boundary(self) -> None:
        self._forget_positions()
        for stream in self._streams:
            _rewind_typed_steps(stream)
        unread = {id(shown.stream) for shown in self._unread if shown.is_current}
        self._left_over = [_Shown(stream) for stream in self._streams if id(stream) not in unread]

    def after_load(self) -> None:
        self.look_again()
        self._left_over = []
        for stream in self._streams:
            loaded = stream._starting_state_dict
            if type(loaded) is dict and loaded:  # The type comes first: to test a `_Position` is to spend it.
                stream._state_dict = loaded
                stream._starting_state_dict = _Position(loaded)
                stream._iter_pytorch = _WorkerStart(stream)

    def after_end(self) -> None:
        self._forget_positions()

    @property
    def _streams(self) -> Iterable[Any]:
        return self._found.values()

    def _forget_positions(self) -> None:
        """Undo `after_load`, whether or not the streams have started since."""
        for stream in self._streams:
            if isinstance(stream._starting_state_dict, _Position):
                stream._starting_state_dict = None
            if isinstance(vars(stream).get("_iter_pytorch"), _WorkerStart):
                del stream._iter_pytorch

    def _is_librarys(self, value: object) -> bool:
        return super()._is_librarys(value) and _is_stream(value)

    def _write_epoch(self, part: Any, epoch: int) -> None:
        part.set_epoch(epoch)


class _Position(dict[str, Any]):
    """A loaded state that is true the first time it is tested, and never again.

    A stream tests its loaded state as it starts, and applies it if it is true. So this one holds for one
    iteration, even if a wrapper starts the next in the middle of a batch.
    """

    _is_spent = False

    def __bool__(self) -> bool:
        was_spent = self._is_spent
        self._is_spent = True
        return not was_spent

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()  # A copy of the stream, such as a new worker's, starts from the beginning.


class _WorkerStart:
    """Stands in for one stream's `_iter_pytorch`, so that only the worker's own share sees the loaded state.

    That method prepares the whole stream before it takes the share. The whole would spend a `_Position`,
    and can raise on it, since a share's state may have another shape.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __call__(self) -> Any:
        stream = self._stream
        stream._prepare_ex_iterable_for_iteration = self._prepare_without_position
        return type(stream)._iter_pytorch(stream)

    def _prepare_without_position(self, *args: Any, **kwargs: Any) -> Any:
        stream = self._stream
        del stream._prepare_ex_iterable_for_iteration  # For one call only: `.iter()` takes no share, even in a worker.
        position = stream._starting_state_dict
        stream._starting_state_dict = None
        try:
            return stream._prepare_ex_iterable_for_iteration(*args, **kwargs)
        finally:
            stream._starting_state_dict = position

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._stream, "_iter_pytorch")  # A copy has no attributes yet, so it finds its class's method.


class _Shown:
    """The state that a stream shows now. Starting the stream replaces that dict, and reading it changes it."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self._original = stream._state_dict
        self._copy = stream.state_dict()

    @property
    def is_current(self) -> bool:
        return self.stream._state_dict is self._original and self._original == self._copy


class _SharedEpoch:
    """Takes a stream's epoch out of shared memory, and still passes on what the trainer sets there."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._shared = stream._epoch
        self._followed = 0
        stream._epoch = stream.epoch

    def follow(self) -> None:
        if int(self._shared) != self._followed:
            self._followed = int(self._shared)
            self._stream.set_epoch(self._followed)


def _is_stream(value: object) -> bool:
    stream_class = getattr(sys.modules.get("datasets"), "IterableDataset", None)
    return stream_class is not None and isinstance(value, stream_class) and is_stateful(value)


def _steps_of(step: Any) -> Iterator[Any]:
    """The transformations that a Hugging Face stream is made of."""
    waiting = [step]
    while waiting:
        step = waiting.pop()
        yield step
        if hasattr(step, "ex_iterable"):
            waiting.append(step.ex_iterable)
        else:
            waiting += getattr(step, "ex_iterables", [])


def _rewind_typed_steps(stream: Any) -> None:
    """In 2.21 such a step keeps its place from one iteration to the next. Later releases reset it themselves."""
    for step in _steps_of(stream._ex_iterable):
        if type(step).__name__ == "TypedExamplesIterable":
            step._state_dict = None


def _mixes_tables_and_rows(step: Any) -> bool:
    """A worker whose share of such a concatenation has only tables keeps its place by the table, not by the row."""
    is_concatenation = type(step).__name__ == _CONCATENATION
    return is_concatenation and len({source.iter_arrow is None for source in step.ex_iterables}) > 1


def _marks_of(shards: list[Any]) -> tuple[int, ...]:
    """Each is a shard, or a step of a concatenation with shards inside."""

    def inside(step: Any) -> list[int]:
        values = [value for each in _steps_of(step) for value in (vars(each).get("kwargs") or {}).values()]
        return sorted(mark for value in values if isinstance(value, list) for mark in _marks_of(value))

    return tuple(
        fingerprint(inside(each) if hasattr(each, "shard_data_sources") else _plain_shard(each)) for each in shards
    )


def _plain_shard(shard: Any) -> Any:
    """Without the folder of the cache, which may be each process's own."""
    if isinstance(shard, sys.modules["datasets"].Dataset):
        return len(shard), shard.with_format("arrow")[:1].to_pylist()
    if isinstance(shard, list | tuple) and len(shard) == 1:
        return _plain_shard(shard[0])
    is_lazy_listing = type(shard).__module__.startswith("datasets.") and getattr(shard, "args", None)
    return shard.args[0] if is_lazy_listing else shard
