"""What `inspect` says about one state."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ..checkpoint.generators import States, is_private
from ..checkpoint.records import Checkpoint, Saved, Signature
from ..checkpoint.worker_state import Tallies, WorkerState
from ..compat.torchdata import TorchdataState
from ..nodes.tallies import summed, tallies_in
from ..ranks import Rank
from ..transport.codec import dumps

_LARGEST = 5
_LISTED_RANKS = 16
_ORDERS = {
    "sequential": "unshuffled",
    "sampler": "custom sampler",
    "batch_sampler": "custom batch sampler",
    "sharded": "ShardedSampler",
    "sharded_batches": "ShardedSampler of batches",
}


class Line(NamedTuple):
    """One line of output. With an empty label it continues the line above."""

    label: str
    text: str


class _Part(NamedTuple):
    """The bytes that one piece of a state takes. Parts of the same name are added up."""

    name: str
    size: int


def summarise(saved: Saved) -> list[Line]:
    checkpoints = saved.checkpoints
    first = checkpoints[0].signature
    size = first.world_size
    ranks = f"rank {first.rank} of {size}"
    if saved.merged:
        ranks = f"all {size}, merged"
        if len(checkpoints) < size:
            ranks += " and in step"
    return [
        Line("data", ", ".join(_data(first))),
        *_by_rank("epoch", [str(checkpoint.epoch) for checkpoint in checkpoints]),
        *_by_rank("position", list(map(_position, checkpoints))),
        *_by_rank("workers", list(map(_workers, checkpoints))),
        Line("ranks", ranks),
        *_sources([worker.tallies for checkpoint in checkpoints for worker in checkpoint.state.workers]),
        *_largest(part for checkpoint in checkpoints for part in _parts_of(checkpoint)),
    ]


def summarise_pipeline(root: Any, rank: Rank | None) -> list[Line]:
    return [
        Line("data", "a pipeline of nodes"),
        Line("ranks", "not saved" if rank is None else f"rank {rank.rank} of {rank.world_size}"),
        *_sources([tallies_in(root)]),
    ]


def summarise_torchdata(state: TorchdataState) -> list[Line]:
    parts = [part for worker in state.workers for part in _user_parts("dataset", worker.parts)]
    delivered = state.batches + state.since_snapshot
    return [
        Line("data", f"{'iterable' if state.is_stream else 'map-style'}, written by torchdata"),
        Line("epoch", "not saved"),
        Line("position", "between epochs" if state.finished else f"after batch {delivered:,}"),
        Line("workers", str(state.num_workers)),
        Line("ranks", "not saved"),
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


def _sources(readers: list[Tallies]) -> list[Line]:
    texts = []
    for name, counts in summed(readers).items():
        tokens = f", {counts.tokens:,} tokens" if counts.tokens else ""
        texts.append(f"{name}: {counts.items:,} items{tokens}, {counts.epochs:.2f} epochs")
    return _under("sources", texts)


def _by_rank(label: str, texts: list[str]) -> list[Line]:
    if len(set(texts)) == 1:
        return [Line(label, texts[0])]
    listed = [f"rank {rank}: {text}" for rank, text in enumerate(texts[:_LISTED_RANKS])]
    if len(texts) > _LISTED_RANKS:
        listed.append(f"and {len(texts) - _LISTED_RANKS} more ranks")
    return _under(label, listed)


def _under(label: str, texts: list[str]) -> list[Line]:
    return [Line("" if number else label, text) for number, text in enumerate(texts)]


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


def _largest(parts: Iterable[_Part]) -> list[Line]:
    sizes: Counter[str] = Counter()
    for part in parts:
        sizes[part.name] += part.size
    largest = [f"{size:>11,} bytes  {name}" for name, size in sizes.most_common(_LARGEST) if size]
    return _under("largest parts", largest)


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


def _generator_parts(others: str, generators: States) -> Iterator[_Part]:
    for name, state in generators.items():
        yield _Part(f"the generator {name.partition(':')[0]}" if is_private(name) else others, len(state))


def _user_parts(role: str, snapshot: Any) -> Iterator[_Part]:
    for path, state in snapshot.get("parts", {}).items() if isinstance(snapshot, Mapping) else ():
        yield _Part(f"the state_dict() of {path}", len(dumps(state)))
    for owner, name in {"object": role, "iterator": f"iter({role})"}.items():
        state = snapshot.get(owner) if isinstance(snapshot, Mapping) else None
        if isinstance(state, Mapping):
            yield from (_Part(f"{name}.state_dict()[{key!r}]", len(dumps(part))) for key, part in state.items())
        elif state is not None:
            yield _Part(f"{name}.state_dict()", len(dumps(state)))
