"""Brings a state of formats 1 to 3 to the present format as it is loaded.

| up to format | a state                                             | and now                                        |
|--------------|-----------------------------------------------------|------------------------------------------------|
| 3            | held the program's generators                       | they become the data's                         |
| 3            | had fingerprints of batches yet to be delivered     | they are dropped, and no batch is made again   |
| 3            | let `read` see its worker, and lost a failed batch  | `reads_unguarded` keeps that for its epoch     |
| 1            | had fingerprints of another kind                    | they are dropped, so its replay is not checked |
| 1            | did not seed a dataset's generators under `seed=`   | `seeds_private=False` keeps that for its run   |

The state of a `ShardedStream`'s iterator, or of a node, may lie anywhere inside a user's own. So those are migrated as
their owners load them, by the functions at the end.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ...errors import StateError, logger
from ..fingerprint import LOW_HALF, fingerprint, widened
from ..format import CHECKPOINT, GENERATORS
from ..generators import GLOBAL_NAMES, States
from ..records import Checkpoint, RngState, SeedingNotes
from ..schema import BYTES, COUNT, FLAG, MAX_DEPTH, Field, Items, OrNone, Record, impossible, required
from .fingerprint_1 import fingerprint_1

NOT_CHECKED = "This resume is not fully checked, because the state is from an earlier release."

_ADDED: dict[str, Any] = {
    "data_rng": None,
    "identity": {"first": {}, "changed": {}},
    "shard_orders": "[]",
    "left": None,
}
_INSIDE_WORKER = ("lead_in", "proof")
_WAYS_TO_WORKERS = {  # by a record's name, those of its fields that hold or lead to a worker's state
    "loader": ("ledger",),
    "ledger": ("place",),
    "place": ("track", "pull_again"),
    "pull_again": ("worker",),
    "proof": ("lead", "epoch_start"),
}


class _Seeds(NamedTuple):
    """Later epochs were drawn from a copy of torch's generator, and the data drew from the program's."""

    copy: bytes
    seed: int
    first_seed: int
    renew: bool


_SEEDS = OrNone(
    Record(_Seeds, copy=("copy", BYTES), seed=("seed", COUNT), first_seed=("first_seed", COUNT), renew=("renew", FLAG))
)


class OldCheckpoint(Field):
    """Reads one rank's checkpoint of that `version`."""

    def __init__(self, version: int) -> None:
        self._version = version

    def read(self, saved: Any, path: str, user: Mapping[str, Any]) -> Checkpoint:
        if not isinstance(saved, Mapping):
            raise impossible(path, "a dict", saved)
        seeds = _SEEDS.read(required(saved, "seeds", path), f"{path}/seeds", user)
        read_ahead = Items(GENERATORS).read(saved.get("read_ahead", ()), f"{path}/read_ahead", user)
        fields = {"seeds_private": False} | _without(self._rewritten(saved), "seeds", "read_ahead") | _ADDED
        checkpoint: Checkpoint = CHECKPOINT.read(fields, path, user)
        state = checkpoint.state
        state = state._replace(config=state.config._replace(reads_unguarded=True))
        # A later release may have saved the order's fingerprint again just as it had loaded it from format 1.
        if state.sampler is not None and not checkpoint.rng.seeds_private:
            state = state._replace(sampler=state.sampler._replace(fingerprint=None))
        return checkpoint._replace(state=state, rng=_as_the_datas(checkpoint.rng, seeds, next(iter(read_ahead), {})))

    def _rewritten(self, saved: Any, name: str = "loader", depth: int = 0) -> Any:
        """A record and those inside it. Whatever is out of place stays, for the schema to refuse."""
        if not isinstance(saved, Mapping):
            return saved
        if depth > MAX_DEPTH:
            raise StateError(f"the state's field {name} is nested more than {MAX_DEPTH} levels deep")
        ways = filter(saved.__contains__, _WAYS_TO_WORKERS.get(name, _INSIDE_WORKER))
        record = {**saved, **{way: self._rewritten(saved[way], way, depth + 1) for way in ways}}
        if name == "ledger" and isinstance(record.get("tracks"), list | tuple):
            tracks = [self._rewritten(each, "track", depth + 1) for each in record["tracks"]]
            return _without(record, "waiting") | {"tracks": tracks, "check_batches": "[]"}
        return record if name in _WAYS_TO_WORKERS else self._worker(record)

    def _worker(self, worker: dict[str, Any]) -> dict[str, Any]:
        if self._version == 1:  # A snapshot from torchdata lacks a fingerprint or, at an epoch's end, generators.
            is_at_end = worker.get("after_end") is True and worker.get("generators") == {}
            worker["converted"] = worker.get("fingerprint") is None if worker.get("inside") is True else is_at_end
        if worker.pop("steps_of_format_1", worker.get("since") if self._version == 1 else 0):
            worker["fingerprint"] = None
        return worker


def _as_the_datas(rng: RngState, seeds: _Seeds | None, read_ahead: States) -> RngState:
    generators = rng.generators | read_ahead
    if seeds is None:
        return rng._replace(generators=generators)
    shared = tuple(sorted(GLOBAL_NAMES.intersection(generators)))
    order = seeds.copy if "torch" in shared else None
    data = SeedingNotes(first_seed=seeds.first_seed, seed=seeds.seed, shared=shared, order_generator=order)
    return rng._replace(generators={"torch": seeds.copy} | generators, data=data)


def _without(record: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in record.items() if name not in names}


# Inside users' states:


def checksum_of_shards(shards: Iterable[Any], checksum: int) -> int:
    """`checksum`, with format 1's as its low half, as formats 2 and 3 had it.

    It is in the iterator's state. A resume compares that with a saved one, so it must stay the same number.
    """
    return widened(functools.reduce(lambda before, shard: fingerprint_1(shard, before), shards, 0), checksum)


def are_same_shards(saved: int, found: int) -> bool:
    """By those checksums. Format 1 has only the low half."""
    return saved in (found, found & LOW_HALF)


def is_first_sample(saved: int, sample: Any) -> bool:
    """By a bookmark's fingerprint of it, whose high half is 1 except in format 1."""
    return saved & LOW_HALF == (fingerprint(sample) if saved > LOW_HALF else fingerprint_1(sample))


def checksum_in(cursor: Mapping[str, Any]) -> int | None:
    """Of the items that a pipeline's source has given. Format 1 does not say which kind it is."""
    if "fingerprints" not in cursor:
        logger.warning(NOT_CHECKED)
        return None
    checksum: int = cursor["checksum"]
    return checksum
