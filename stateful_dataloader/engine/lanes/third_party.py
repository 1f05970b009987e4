"""What the streams of other libraries need in order to resume exactly. None of those libraries is imported.

| library    | quirk                                                 | answer                          |
|------------|-------------------------------------------------------|---------------------------------|
| datasets   | its state leaves out a shuffle buffer                 | replay                          |
|            | a loaded state is applied to every later pass         | make it expire                  |
|            | it shows its old state until it is iterated           | show the loaded one             |
|            | it shows the last pass's until it starts this one     | replay until it has moved       |
|            | its epoch is in memory that all workers share         | give each worker its own        |
| litdata    | `state_dict` wants counts that its own loader keeps   | replay                          |
| webdataset | some stages are seeded by the clock                   | warn                            |
| all three  | passes are counted deep inside, where no state looks  | save those counts in a snapshot |
"""

from __future__ import annotations

import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from ...probing import attribute
from ...state.protocol import is_stateful, needs_arguments
from ..epochs import read_epoch
from ..walk import walk

_EPOCH_ATTRIBUTES = {"datasets": "epoch", "litdata": "current_epoch", "webdataset": "epoch"}

_REPLAYED = "A resume reads the epoch again up to the checkpoint, which is exact but takes as long as loading it did."
_SHUFFLE_BUFFER = (
    "The dataset's own state is not used: a Hugging Face stream leaves the rows in its shuffle buffer out of it. "
    f"{_REPLAYED} For a fast exact resume, read the files with ShardedStream and its buffer_size, or shuffle the "
    "rows when you write them and drop .shuffle(), or load without streaming and pass shuffle=True"
)
_MIXED_SOURCES = (
    "The dataset's own state is not used: where a Hugging Face stream concatenates mapped and unmapped sources, it can "
    f"count rows that a worker has not yielded. {_REPLAYED} For a fast exact resume, concatenate first and then map"
)
_ARGUMENTS = (
    "The dataset's own state is not used: its state_dict() takes arguments, as litdata's does, which only its own "
    f"loader can supply. {_REPLAYED} For a fast resume, use that loader"
)
_CLOCK = (
    "This webdataset cannot be resumed in mid-epoch: {stage} is seeded by the clock, so a replay gives other "
    "samples. Use {remedy}"
)
_WEBDATASET_SEEDS = (
    "Give WebDataset a seed=, use webdataset.detshuffle(size, seed=...) for .shuffle(size), and resample only with "
    'ResampledShards(urls, deterministic=True); or pass resume="best_effort" to go on regardless'
)


class Quirks:
    """The third-party objects that a stream is, or holds, by their paths from it."""

    def __init__(self, target: Any) -> None:
        self._target = target
        self._found: dict[str, Any] = {}
        self._shared_epochs: list[_SharedEpoch] = []
        self._left_over: list[_Shown] = []
        self.survey()
        self._unread = [_Shown(stream) for stream in self._streams()]

    def survey(self) -> None:
        """Look again, since a dataset may open its streams late."""
        if isinstance(self._target, torch.utils.data.IterableDataset) and _EPOCH_ATTRIBUTES.keys() & sys.modules:
            self._found = {path: part for path, part in walk(self._target) if _library_of(part)}

    @property
    def is_bare(self) -> bool:
        """The target's state is a Hugging Face stream's and no more, so it means nothing between passes."""
        target = self._target
        return _is_hugging_face(target) and type(target).state_dict.__module__.startswith("datasets.")

    def why_replayed(self) -> str | None:
        """Why the target's own state cannot say where in a pass it is, if it has one and that is so."""
        if needs_arguments(attribute(self._target, "state_dict")):
            return _ARGUMENTS
        steps = [step for stream in self._streams() for step in _steps_of(stream._ex_iterable)]
        if any(type(step).__name__ == "BufferShuffledExamplesIterable" for step in steps):
            return _SHUFFLE_BUFFER
        return _MIXED_SOURCES if any(map(_mixes_tables_and_rows, steps)) else None

    def why_unrepeatable(self) -> str | None:
        for stage in self._of("webdataset"):
            if getattr(getattr(stage, "f", None), "__name__", "") == "_shuffle" and stage.kw.get("seed") is None:
                return _CLOCK.format(stage=".shuffle(size)", remedy=".compose(webdataset.detshuffle(size, seed=...))")
            if getattr(stage, "deterministic", True) is False:
                return _CLOCK.format(stage="resampling", remedy="ResampledShards(urls, deterministic=True)")
        return None

    @property
    def remedies(self) -> str | None:
        """For a replay that gave other data."""
        if self._of("webdataset"):
            return _WEBDATASET_SEEDS
        if self.why_replayed() == _SHUFFLE_BUFFER:
            return 'Give .shuffle() a seed and keep the files as they were, or pass resume="best_effort" to go on'
        return None

    def read_epochs(self) -> dict[str, int]:
        """Counts of passes, except those that the target's own `set_epoch` is in charge of."""
        if not self._found:
            return {}
        in_charge = read_epoch(self._target) is not None
        return {
            path: epoch
            for path, part in self._found.items()
            if type(epoch := getattr(part, _EPOCH_ATTRIBUTES[_library_of(part)], None)) is int
            and not (in_charge and hasattr(part, "set_epoch"))
        }

    def write_epochs(self, epochs: dict[str, int]) -> None:
        for path in epochs.keys() & self._found.keys():
            part = self._found[path]
            if _is_hugging_face(part):
                part.set_epoch(epochs[path])
            else:
                setattr(part, _EPOCH_ATTRIBUTES[_library_of(part)], epochs[path])

    def unshare_epochs(self) -> None:
        """For a worker, which would otherwise change every other's epoch by restoring its own."""
        self._shared_epochs = [_SharedEpoch(stream) for stream in self._streams()]

    def follow_shared_epochs(self) -> None:
        for shared in self._shared_epochs:
            shared.follow()

    def note_positions(self) -> None:
        """To be called after the target's `load_state_dict`."""
        self.survey()
        self._left_over = []
        for stream in self._streams():
            if type(stream._starting_state_dict) is dict and stream._starting_state_dict:
                stream._state_dict = stream._starting_state_dict
                stream.load_state_dict(_Position(stream._state_dict))

    def forget_positions(self) -> None:
        for stream in self._streams():
            if isinstance(stream._starting_state_dict, _Position):
                stream.load_state_dict({})

    def note_boundary(self) -> None:
        """To be called between two passes."""
        self.forget_positions()
        unread = {id(shown.stream) for shown in self._unread if shown.is_current}
        self._left_over = [_Shown(stream) for stream in self._streams() if id(stream) not in unread]

    @property
    def shows_last_pass(self) -> bool:
        """A stream has yet to move in this pass, so nothing says whether it will go on or start again."""
        self._left_over = [shown for shown in self._left_over if shown.is_current]
        return bool(self._left_over)

    def _of(self, library: str) -> list[Any]:
        return [part for part in self._found.values() if _library_of(part) == library]

    def _streams(self) -> list[Any]:
        return [part for part in self._found.values() if _is_hugging_face(part)]


class _Position(dict[str, Any]):
    """A loaded state that is true for one iteration of its stream, and false for any later one.

    A stream tests its loaded state for truth as it starts, once or more, and a wrapper may start it again
    in the middle of a batch. Only the frame of the stream's `__iter__` tells one start from the next.
    """

    _used_by: types.FrameType | None = None

    def __bool__(self) -> bool:
        frame, callers = sys._getframe(), []
        while frame.f_back and frame.f_back.f_globals.get("__name__") == "datasets.iterable_dataset":
            frame = frame.f_back
            callers.append(frame.f_code.co_name)
        if callers[:2] == ["_prepare_ex_iterable_for_iteration", "_iter_pytorch"]:
            return False  # A worker would try it on the whole stream, which can raise, before its own share.
        if frame.f_code.co_flags & inspect.CO_GENERATOR and self._used_by is None:
            self._used_by = frame
        return self._used_by in (None, frame)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()  # A copy of the stream, such as a new worker's, starts from the beginning.


class _Shown:
    """The state that a stream shows now. Starting the stream replaces that dict, and reading it changes it."""

    def __init__(self, stream: Any) -> None:
        self.stream, self._original, self._copy = stream, stream._state_dict, stream.state_dict()

    @property
    def is_current(self) -> bool:
        return self.stream._state_dict is self._original and self._original == self._copy


class _SharedEpoch:
    """Takes a stream's epoch out of shared memory, and still passes on what the trainer sets there."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._shared, self._followed = stream, stream._epoch, 0
        stream._epoch = stream.epoch

    def follow(self) -> None:
        if int(self._shared) != self._followed:
            self._followed = int(self._shared)
            self._stream.set_epoch(self._followed)


def _library_of(value: object) -> str:
    packages = (str(kind.__module__).partition(".")[0] for kind in type(value).__mro__)
    library = next((package for package in packages if package in _EPOCH_ATTRIBUTES), "")
    return "" if library == "datasets" and not _is_hugging_face(value) else library


def _is_hugging_face(value: object) -> bool:
    stream_class = getattr(sys.modules.get("datasets"), "IterableDataset", None)
    return stream_class is not None and isinstance(value, stream_class) and is_stateful(value)


def _steps_of(step: Any) -> Iterator[Any]:
    """The transformations that a Hugging Face stream is made of."""
    waiting = [step]
    while waiting:
        yield (step := waiting.pop())
        waiting += [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", [])


def _mixes_tables_and_rows(step: Any) -> bool:
    """A worker whose share of such a concatenation has only tables keeps its place by the table, not by the row."""
    is_concatenation = type(step).__name__ == "VerticallyConcatenatedMultiSourcesExamplesIterable"
    return is_concatenation and len({source.iter_arrow is None for source in step.ex_iterables}) > 1
