"""Show the loader states inside a file that torch.save wrote."""

from __future__ import annotations

import argparse
import pickle
import re
import warnings
import zipfile
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..checkpoint.codec import decode, is_state
from ..checkpoint.generators import States, is_private
from ..checkpoint.records import Checkpoint, Saved, Signature
from ..checkpoint.worker_state import Tallies, WorkerState
from ..compat.torchdata import TorchdataState, is_torchdata_state, read_torchdata_state
from ..errors import StateError, UsageError, redact
from ..nodes import format as pipeline_format
from ..nodes.tallies import summed, tallies_in
from ..ranks import Rank
from ..transport.codec import dumps

_MAX_DEPTH = 32  # how many levels of containers are searched for states
_CONTAINERS = (Mapping, list, tuple)
_LISTED_PARTS = 5
_LISTED_RANKS = 16
# Plainer words for some values of `Signature.order`. The other values are shown as they are.
_ORDERS = {
    "sequential": "unshuffled",
    "sampler": "custom sampler",
    "batch_sampler": "custom batch sampler",
    "sharded": "ShardedSampler",
    "sharded_batches": "ShardedSampler of batches",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, help="it is read with weights_only=True, so no code in it runs")


def run(arguments: argparse.Namespace) -> int:
    path = arguments.checkpoint
    states = list(_find_states(_load(path)))
    if not states:
        raise UsageError(
            f"{path} holds no loader state within {_MAX_DEPTH} levels of dicts and lists "
            "(one that was pickled to bytes is not looked into)"
        )
    blocks = []
    problems = []
    for where, state in states:
        try:
            lines = _describe(state)
        except StateError as error:
            problems.append(f"{where}: {error}")
        else:
            blocks.append("\n".join([where, *(f"  {line.label:14}{line.text}" for line in lines)]))
    if blocks:
        print(redact("\n\n".join(blocks)))  # Redact, since the keys of a dataset's state may be signed URLs.
    if problems:
        raise UsageError(redact(f"{path}: {'; '.join(problems)}"))
    return 0


def _load(path: Path) -> Any:
    """Load a checkpoint without running code from it, or raise a `UsageError` that says what to do."""
    if path.is_dir():
        raise UsageError(
            f"{path} is a folder: name a file in it, or convert a distributed checkpoint with "
            "python -m torch.distributed.checkpoint.format_utils dcp_to_torch FOLDER FILE"
        )
    try:
        path.open("rb").close()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # With `mmap`, the model's weights in the same file are never read from disk.
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:
        refused = isinstance(error, pickle.UnpicklingError) and re.search(r"GLOBAL (\S+) ", str(error))
        if refused:
            raise UsageError(
                f"{path} holds a {refused[1]}, which weights_only=True refuses. If you trust the file, "
                "load it yourself and save the loader's state alone"
            ) from None
        raise UsageError(
            f"{path} is truncated, or was not written by torch.save ({type(error).__name__}). If you trust it and it "
            "is in torch's old file format, load it yourself and save it again"
        ) from None


def _find_states(root: Any) -> Iterator[tuple[str, Any]]:
    """Yield each state in `root`, shallowest first, with the expression for it, such as "checkpoint['loader']"."""
    waiting = deque([("checkpoint", root, 0)])
    seen = {id(root)}
    while waiting:
        where, value, depth = waiting.popleft()
        if is_state(value) or pipeline_format.is_state(value) or is_torchdata_state(value):
            yield where, value
        elif isinstance(value, _CONTAINERS) and depth < _MAX_DEPTH:
            parts = value.items() if isinstance(value, Mapping) else enumerate(value)
            for key, part in parts:
                if isinstance(part, _CONTAINERS) and id(part) not in seen:
                    seen.add(id(part))
                    waiting.append((f"{where}[{key!r}]", part, depth + 1))


# Describing one state.


class _Line(NamedTuple):
    """One line of output. A line with an empty label continues the line above."""

    label: str
    text: str


def _describe(state: Any) -> list[_Line]:
    if is_state(state):
        return _describe_loader(decode(state))
    if pipeline_format.is_state(state):
        return _describe_pipeline(pipeline_format.decode(state), pipeline_format.rank_in(state))
    return _describe_torchdata(read_torchdata_state(state))


def _describe_loader(saved: Saved) -> list[_Line]:
    checkpoints = saved.checkpoints
    first = checkpoints[0].signature
    size = first.world_size
    ranks = f"rank {first.rank} of {size}"
    if saved.merged:
        ranks = f"all {size}, merged"
        if len(checkpoints) < size:
            ranks += " and in step"
    return [
        _Line("data", ", ".join(_data(first))),
        *_by_rank("epoch", [str(checkpoint.epoch) for checkpoint in checkpoints]),
        *_by_rank("position", list(map(_position, checkpoints))),
        *_by_rank("workers", list(map(_workers, checkpoints))),
        _Line("ranks", ranks),
        *_sources([worker.tallies for checkpoint in checkpoints for worker in checkpoint.state.workers]),
        *_largest(part for checkpoint in checkpoints for part in _parts_of(checkpoint)),
    ]


def _describe_pipeline(root: Any, rank: Rank | None) -> list[_Line]:
    return [
        _Line("data", "a pipeline of nodes"),
        _Line("ranks", "not saved" if rank is None else f"rank {rank.rank} of {rank.world_size}"),
        *_sources([tallies_in(root)]),
    ]


def _describe_torchdata(state: TorchdataState) -> list[_Line]:
    parts = [part for worker in state.workers for part in _user_parts("dataset", worker.parts)]
    delivered = state.batches + state.since_snapshot
    return [
        _Line("data", f"{'iterable' if state.is_stream else 'map-style'}, written by torchdata"),
        _Line("epoch", "not saved"),
        _Line("position", "between epochs" if state.finished else f"after batch {delivered:,}"),
        _Line("workers", str(state.num_workers)),
        _Line("ranks", "not saved"),
        *_largest([*parts, *_user_parts("sampler", state.sampler)]),
    ]


def _data(signature: Signature) -> Iterator[str]:
    yield signature.kind
    if signature.length is not None:
        yield f"{signature.length:,} samples"
    if signature.order != "none":
        yield _ORDERS.get(signature.order, signature.order)
    if signature.seed is not None:
        yield f"seed={signature.seed}"
    if signature.partitions:
        yield f"partitioned into {signature.partitions:,} copies"


def _position(checkpoint: Checkpoint) -> str:
    state = checkpoint.state
    text = "at its start" if state.finished else f"after batch {state.batches:,} ({state.samples:,} samples)"
    if checkpoint.skip:
        text += f", with {checkpoint.skip:,} more to skip"
    if state.steps_to_replay:
        text += f"; a resume replays {state.steps_to_replay:,}"
    return text


def _workers(checkpoint: Checkpoint) -> str:
    config = checkpoint.state.config
    if checkpoint.signature.partitions:
        copies = checkpoint.signature.partitions // checkpoint.signature.world_size
        return f"{copies} logical, one for each copy on a rank"
    return f"{config.num_workers}, persistent" if config.persistent else str(config.num_workers)


def _sources(readers: list[Tallies]) -> list[_Line]:
    """Describe how much was taken from each source of a `Mixture`. `readers` has each worker's counts, to be summed."""
    texts = []
    for name, counts in summed(readers).items():
        tokens = f", {counts.tokens:,} tokens" if counts.tokens else ""
        texts.append(f"{name}: {counts.items:,} items{tokens}, {counts.epochs:.2f} epochs")
    return _labelled("sources", texts)


def _by_rank(label: str, texts: list[str]) -> list[_Line]:
    """Show one text for each rank, or a single line if all ranks have the same text."""
    if len(set(texts)) == 1:
        return [_Line(label, texts[0])]
    listed = [f"rank {rank}: {text}" for rank, text in enumerate(texts[:_LISTED_RANKS])]
    if len(texts) > _LISTED_RANKS:
        listed.append(f"and {len(texts) - _LISTED_RANKS} more ranks")
    return _labelled(label, listed)


def _labelled(label: str, texts: list[str]) -> list[_Line]:
    """Make a line of each text, with `label` on the first line only."""
    return [_Line("" if number else label, text) for number, text in enumerate(texts)]


# Finding what takes the most room in a state.


class _Part(NamedTuple):
    """A piece of a state, and its size in bytes. Pieces of the same name are added up over workers and ranks."""

    name: str
    size: int


def _largest(parts: Iterable[_Part]) -> list[_Line]:
    sizes: Counter[str] = Counter()
    for part in parts:
        sizes[part.name] += part.size
    largest = [f"{size:>11,} bytes  {name}" for name, size in sizes.most_common(_LISTED_PARTS) if size]
    return _labelled("largest parts", largest)


def _parts_of(checkpoint: Checkpoint) -> Iterator[_Part]:
    state = checkpoint.state
    yield from _generator_parts("the data's generators", checkpoint.rng.generators)
    if state.config.main_dataset_state:
        yield from _user_parts("dataset", state.config.main_dataset_state.thaw())
    for worker in state.workers:
        yield from _worker_parts("dataset", worker)
    sampler = state.sampler
    if sampler:
        yield _Part("the generator of this epoch's order", len(sampler.generator or b""))
        if sampler.undelivered:
            yield _Part("prefetched indices", len(dumps([sampler.undelivered, sampler.undelivered_indices])))
        yield from _worker_parts("sampler", sampler.worker)


def _worker_parts(role: str, worker: WorkerState | None) -> Iterator[_Part]:
    while worker is not None:
        if worker.user_state:
            yield from _user_parts(role, worker.user_state.thaw())
        for generators in (worker.generators, worker.generators_at_iter, *(worker.draws or ())):
            yield from _generator_parts(f"the {role}'s global generators", generators)
        if worker.tasks:
            yield _Part("indices to replay", len(dumps(worker.tasks)))
        worker = worker.previous_epoch_tail


def _generator_parts(shared_name: str, generators: States) -> Iterator[_Part]:
    """Yield each generator's size, named by its attribute path if a user's object holds it, else by `shared_name`."""
    for name, state in generators.items():
        yield _Part(f"the generator {name.partition(':')[0]}" if is_private(name) else shared_name, len(state))


def _user_parts(role: str, snapshot: Any) -> Iterator[_Part]:
    """Yield the sizes of the saved `state_dict()` of a dataset or sampler, of its iterator and of objects inside it.

    The first two are sized key by key if they are dicts, so that a large entry can be found.
    """
    for path, state in snapshot.get("parts", {}).items() if isinstance(snapshot, Mapping) else ():
        yield _Part(f"the state_dict() of {path}", len(dumps(state)))
    for owner, name in {"object": role, "iterator": f"iter({role})"}.items():
        state = snapshot.get(owner) if isinstance(snapshot, Mapping) else None
        if isinstance(state, Mapping):
            yield from (_Part(f"{name}.state_dict()[{key!r}]", len(dumps(part))) for key, part in state.items())
        elif state is not None:
            yield _Part(f"{name}.state_dict()", len(dumps(state)))
