"""Reads states of formats 1 to 3, which earlier releases wrote, into today's records.

`OldCheckpoint` does the conversion, `old_keys.py` lists the keys of those formats, and `fingerprint_1.py` keeps the
fingerprint (checksum) function of format 1. Apart from their keys, old states differ in these ways:

- They hold the training script's global generators. These become the loader's own copies, which the dataset draws from.
- They record no delivered batch for a resume to make again as a check. Formats 2 and 3 hold fingerprints of undelivered
  batches instead, which are dropped.
- In their runs, a `ShardedStream`'s `read` saw the real worker info, and a failed batch lost its samples.
  `has_old_read_rules` keeps both rules until the interrupted epoch ends.
- Format 1's fingerprints come from another function. Those of batches are dropped, so a replay is not checked.
- In format 1, `seed=` did not seed a dataset's own generators. `seeds_private=False` keeps it so for the whole run.

The state of a `ShardedStream`'s iterator, or of a node, may lie anywhere inside a user's own state, out of reach of
`OldCheckpoint`. So streams and nodes call the functions at the end of this file as they load their own states.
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
from ..schema import BYTES, COUNT, FLAG, MAX_DEPTH, Field, Items, OrNone, Record, Source, impossible, required
from .fingerprint_1 import fingerprint_1
from .old_keys import OLD_KEYS

NOT_CHECKED = "This resume is not fully checked, because the state is from an earlier release."

# Where `WorkerState`s are nested in an old state. Each entry maps a record's key to the keys inside that record which
# lead to a `WorkerState`. A key with no entry of its own, such as "track", holds a `WorkerState` itself. The list under
# "tracks" is handled separately.
_KEYS_TOWARDS_WORKERS = {
    "loader": ("ledger",),
    "ledger": ("place",),
    "place": ("track", "pull_again"),
    "pull_again": ("worker",),
    "proof": ("lead", "epoch_start"),
}
_KEYS_INSIDE_WORKER = ("lead_in", "proof")


class _Seeds(NamedTuple):
    """The "seeds" entry of an old state that was saved without `seed=`.

    The releases that wrote formats 1 to 3 drew later epochs' shuffles and worker seeds from a separate copy of torch's
    global generator, while the dataset drew from the global generator itself.
    """

    copy: bytes  # the state of that separate copy
    seed: int
    first_seed: int
    renew: bool  # not used, but part of the old format


_SEEDS = OrNone(Record(_Seeds, copy=BYTES, seed=COUNT, first_seed=COUNT, renew=FLAG))


class OldCheckpoint(Field):
    """Reads one rank's checkpoint of an earlier format `version`. Errors name each field by its old key."""

    def __init__(self, version: int) -> None:
        self._version = version

    def read(self, saved: Any, path: str, source: Source) -> Checkpoint:
        if not isinstance(saved, Mapping):
            raise impossible(path, "a dict", saved)
        seeds = _SEEDS.read(required(saved, "seeds", path), f"{path}/seeds", source)
        read_ahead = Items(GENERATORS).read(saved.get("read_ahead", ()), f"{path}/read_ahead", source)
        fields = {"seeds_private": False} | _without(self._upgrade_record(saved), "seeds", "read_ahead")
        checkpoint: Checkpoint = CHECKPOINT.read(fields, path, source._replace(old_keys=OLD_KEYS))
        state = checkpoint.state
        state = state._replace(config=state.config._replace(has_old_read_rules=True))
        return checkpoint._replace(state=state, rng=_upgrade_rng(checkpoint.rng, seeds, next(iter(read_ahead), {})))

    def _upgrade_record(self, saved: Any, key: str = "loader", depth: int = 0) -> Any:
        """Return a copy of the record saved under `key`, with all the workers' states inside it upgraded.

        Keys are not renamed. Anything malformed is left as it is, so that the schema's error can name the bad field.
        """
        if not isinstance(saved, Mapping):
            return saved
        if depth > MAX_DEPTH:
            raise StateError(f"the state's field {key} is nested more than {MAX_DEPTH} levels deep")
        inner_keys = filter(saved.__contains__, _KEYS_TOWARDS_WORKERS.get(key, _KEYS_INSIDE_WORKER))
        record = {**saved, **{inner: self._upgrade_record(saved[inner], inner, depth + 1) for inner in inner_keys}}
        if key == "ledger" and isinstance(plan := record.get("plan"), Mapping):
            record["plan"] = {name: _with_plain_type(name, value) for name, value in plan.items()}
        if key == "ledger" and isinstance(record.get("tracks"), list | tuple):
            workers = [self._upgrade_record(each, "track", depth + 1) for each in record["tracks"]]
            return _without(record, "waiting") | {"tracks": workers}
        return record if key in _KEYS_TOWARDS_WORKERS else self._upgrade_worker(record)

    def _upgrade_worker(self, worker: dict[str, Any]) -> dict[str, Any]:
        """Upgrade one worker's saved state in place. Its keys are still the old ones, which `old_keys.py` lists."""
        # "converted" marks a snapshot that came from torchdata. Format 1 lacks the flag, so infer it: such a snapshot
        # has no fingerprint if it is from mid-epoch ("inside"), and no generators if it is from an epoch's end.
        if self._version == 1:
            is_at_end = worker.get("after_end") is True and worker.get("generators") == {}
            worker["converted"] = worker.get("fingerprint") is None if worker.get("inside") is True else is_at_end
        # "fingerprint" covers the batches since the snapshot, which "since" counts. Drop it if any of them was hashed
        # with format 1's function, because a replay with today's function would not match.
        if worker.pop("steps_of_format_1", worker.get("since") if self._version == 1 else 0):
            worker["fingerprint"] = None
        return worker


def _upgrade_rng(rng: RngState, seeds: _Seeds | None, read_ahead: States) -> RngState:
    """Convert the global generators in a state of format 1 to 3 into the loader's own copies, which the dataset uses.

    Without `seed=`, the releases that wrote those formats drew shuffles from a separate torch generator, `seeds.copy`.
    Keep it too, or later epochs would get different orders. If a framework had prefetched batches, `read_ahead` has
    the generators' states from before the first batch not yet trained on, and overrides those in `rng`.
    """
    generators = rng.generators | read_ahead
    if seeds is None:
        return rng._replace(generators=generators)
    shared = tuple(sorted(GLOBAL_NAMES.intersection(generators)))
    order = seeds.copy if "torch" in shared else None
    notes = SeedingNotes(first_seed=seeds.first_seed, seed=seeds.seed, shared=shared, order_generator=order)
    return rng._replace(generators={"torch": seeds.copy} | generators, data=notes)


def _with_plain_type(key: str, value: Any) -> Any:
    """Convert the two arguments that were saved as the user had passed them, as in `persistent_workers=1`."""
    if key == "persistent" and (value is None or type(value) is int):
        return bool(value)
    return int(value) if key == "workers" and type(value) is bool else value


def _without(record: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in record.items() if key not in keys}


def is_order_of_format_1(saved: int, first_indices: Any) -> bool:
    """Whether `saved` is format 1's fingerprint of an order. That can be told only once the order is drawn again."""
    return saved == fingerprint_1(first_indices)


# Called by streams and nodes as they load old states, which `OldCheckpoint` cannot reach inside a user's state:


def checksum_of_shards(shards: Iterable[Any], checksum: int) -> int:
    """Return a stream's 64-bit shard checksum: `checksum` in the high half, and format 1's checksum in the low half.

    Formats 2 and 3 defined the number that way. It is part of the iterator's state, which a resume compares with a
    saved one, so it cannot change.
    """
    return widened(functools.reduce(lambda before, shard: fingerprint_1(shard, before), shards, 0), checksum)


def are_same_shards(saved: int, found: int) -> bool:
    """Whether two results of `checksum_of_shards` match. A `saved` one from format 1 has only the low half."""
    return saved in (found, found & LOW_HALF)


def is_first_sample(saved: int, sample: Any) -> bool:
    """Whether `sample` matches `saved`, the fingerprint that a state holds of the first sample of an open shard.

    The high half of `saved` says which function made the low half: 0 for format 1's, and 1 for today's.
    """
    return saved & LOW_HALF == (fingerprint(sample) if saved > LOW_HALF else fingerprint_1(sample))


def checksum_in(cursor: Mapping[str, Any]) -> int | None:
    """Return the saved checksum of the items that a pipeline's source has yielded, to check its replay against.

    A `cursor` of format 1, known by its lack of a "fingerprints" key, used another hash function. For that, log that
    the resume is not fully checked, and return None.
    """
    if "fingerprints" not in cursor:
        logger.warning(NOT_CHECKED)
        return None
    checksum: int = cursor["checksum"]
    return checksum
