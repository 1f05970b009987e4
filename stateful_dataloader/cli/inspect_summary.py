"""What `inspect` says about one state."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ..state.format import Saved
from ..state.records import Checkpoint, Signature
from ..state.torchdata import TorchdataState
from ..state.track import Track
from ..transport.codec import dumps

_LARGEST = 5
_LISTED_RANKS = 16
_ORDERS = {"sequential": "unshuffled", "sampler": "custom sampler", "batch_sampler": "custom batch sampler"}


class Line(NamedTuple):
    label: str
    text: str


class _Part(NamedTuple):
    name: str
    size: int


def summarise(saved: Saved) -> list[Line]:
    checkpoints = saved.checkpoints
    first, size = checkpoints[0].signature, checkpoints[0].signature.world_size
    ranks = f"rank {first.rank} of {size}"
    if saved.merged:
        ranks = f"all {size}, merged" + (" and in step" if len(checkpoints) < size else "")
    return [
        Line("data", ", ".join(_data(first))),
        *_by_rank("epoch", [str(checkpoint.epoch) for checkpoint in checkpoints]),
        *_by_rank("position", list(map(_position, checkpoints))),
        *_by_rank("workers", list(map(_workers, checkpoints))),
        Line("ranks", ranks),
        *_largest(part for checkpoint in checkpoints for part in _parts_of(checkpoint)),
    ]


def summarise_torchdata(state: TorchdataState) -> list[Line]:
    parts = [part for worker in state.workers for part in _user_parts("dataset", worker.parts)]
    return [
        Line("data", f"{'iterable' if state.is_stream else 'map-style'}, written by torchdata"),
        Line("epoch", "not saved"),
        Line("position", "between epochs" if state.finished else f"after batch {state.batches + state.since:,}"),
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


def _by_rank(label: str, texts: list[str]) -> list[Line]:
    if len(set(texts)) > 1:
        unlisted = [f"and {len(texts) - _LISTED_RANKS} more ranks"] if len(texts) > _LISTED_RANKS else []
        return _under(label, [f"rank {rank}: {text}" for rank, text in enumerate(texts[:_LISTED_RANKS])] + unlisted)
    return [Line(label, texts[0])]


def _under(label: str, texts: list[str]) -> list[Line]:
    return [Line("" if number else label, text) for number, text in enumerate(texts)]


def _position(checkpoint: Checkpoint) -> str:
    ledger, replayed = checkpoint.ledger, sum(track.since for track in checkpoint.ledger.tracks)
    text = "at its start" if ledger.finished else f"after batch {ledger.batches:,} ({ledger.samples:,} samples)"
    if checkpoint.skip:
        text += f", with {checkpoint.skip:,} more to skip"
    return f"{text}; a resume replays {replayed:,}" if replayed else text


def _workers(checkpoint: Checkpoint) -> str:
    plan = checkpoint.ledger.plan
    return f"{plan.workers}, persistent" if plan.persistent else str(plan.workers)


def _largest(parts: Iterable[_Part]) -> list[Line]:
    sizes: Counter[str] = Counter()
    for part in parts:
        sizes[part.name] += part.size
    largest = [f"{size:>11,} bytes  {name}" for name, size in sizes.most_common(_LARGEST) if size]
    return _under("largest parts", largest)


def _parts_of(checkpoint: Checkpoint) -> Iterator[_Part]:
    ledger, place = checkpoint.ledger, checkpoint.ledger.place
    yield _Part("the program's generators", sum(map(len, checkpoint.generators.values())))
    yield _Part("the generator of later epochs' seeds", len(checkpoint.seeds.copy) if checkpoint.seeds else 0)
    if ledger.plan.template:
        yield from _user_parts("dataset", ledger.plan.template.thaw())
    for track in ledger.tracks:
        yield from _track_parts("dataset", track)
    if place:
        yield _Part("the generator of this epoch's order", len(place.drawn or b""))
        yield _Part("prefetched indices", len(dumps([place.owed, place.keys])) if place.owed else 0)
        yield from _track_parts("sampler", place.track)


def _track_parts(role: str, track: Track | None) -> Iterator[_Part]:
    while track is not None:
        if track.objects:
            yield from _user_parts(role, track.objects.thaw())
        states = [track.generators, track.opening, *(track.draws or ())]
        yield _Part(f"the {role}'s global generators", sum(len(state) for each in states for state in each.values()))
        yield _Part("indices to replay", len(dumps(track.tasks)) if track.tasks else 0)
        track = track.lead_in


def _user_parts(role: str, snapshot: Any) -> Iterator[_Part]:
    for owner, name in {"object": role, "iterator": f"iter({role})"}.items():
        state = snapshot.get(owner) if isinstance(snapshot, Mapping) else None
        if isinstance(state, Mapping):
            yield from (_Part(f"{name}.state_dict()[{key!r}]", len(dumps(part))) for key, part in state.items())
        elif state is not None:
            yield _Part(f"{name}.state_dict()", len(dumps(state)))
