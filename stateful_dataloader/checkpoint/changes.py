"""The ways in which the data may differ from the saved run's without the state being refused.

Say a `ShardedStream` had 4 shards at the save, and has 6 now. `with_present_shards` rewrites the state as if it had
been saved with 6, but keeps the running epoch at 4, and returns a sentence for the log. `validate` then accepts it.
"""

from __future__ import annotations

from itertools import filterfalse

from ..errors import StateError
from ..protocols import Sharding, checks_state, sharding_of
from .generators import is_private
from .migrate import are_same_shards
from .records import Checkpoint, Destination, EpochState, Saved, Signature


def changes_in_stream(state: EpochState, loader: Destination) -> list[str]:
    """Return descriptions of how the stream has changed since the save, or `[]` if it has no `_check_state`.

    All workers have the same stream, so only one worker's saved state is checked. A worker with batches to make again
    is preferred, since fewer changes are allowed for it. `_check_state` raises if a change is not allowed.
    """
    running = [worker for worker in state.workers if worker.mid_epoch and worker.user_state]
    if not (running and checks_state(loader.dataset)):
        return []
    worker = max(running, key=lambda worker: worker.needs_replay)
    assert worker.user_state is not None
    return loader.dataset._check_state(worker.user_state.thaw().get("iterator"), worker.needs_replay)


def describe_moved_state(checkpoint: Checkpoint, names: set[str]) -> str | None:
    """Return a warning if a generator or a stateful object inside the dataset or sampler seems to have been renamed.

    `names` are the attribute paths of such objects in the present loader. A rename is suspected if a saved path is not
    in `names` and one of `names` was not saved. A missing path alone is not enough, since the dataset may create that
    object on first use.
    """
    state = checkpoint.state
    snapshots = [state.config.main_dataset_state, *(worker.user_state for worker in state.workers[:1])]
    snapshots += [state.sampler.worker.user_state] if state.sampler and state.sampler.worker else []
    generators = set(filter(is_private, checkpoint.rng.generators))
    parts = set()
    # The saved paths of stateful objects are inside the pickled states. Unpickling a large state is slow, so skip it
    # if `names` has only generators.
    if not all(map(is_private, names)):
        parts = {name for snapshot in snapshots if snapshot for name in snapshot.thaw().get("parts", ())}
    for saved, found in (generators, set(filter(is_private, names))), (parts, {*filterfalse(is_private, names)}):
        if saved - found and found - saved:
            return (
                f"This resume may not be exact: the state is for {min(saved - found)}, which is not there, and has "
                f"nothing for {min(found - saved)}. Keep the names and the order of attributes and transforms."
            )
    return None


# A `ShardedStream` may differ from the saved one in two ways: shards were appended, or their folder has moved.


def with_present_shards(saved: Saved, loader: Destination) -> tuple[Saved, list[str]]:
    """Return the state as if the loader's present stream had saved it, and descriptions of what has changed.

    If the shards differ in a way that is not allowed, the state is returned unchanged, for `validate` to refuse.
    """
    here = loader.signature
    there = saved.checkpoints[0].signature
    then = sharding_of(loader.dataset, there.order_length or 0)
    if then is None or there.shards is None:
        return saved, []
    changes = changes_since(_sharding_in(there), then, here.order_length or 0)
    if not changes:
        return saved, []
    if there.order_length != here.order_length and len({each.state.finished for each in saved.checkpoints}) > 1:
        raise StateError(
            "shards cannot be appended at this state, because some ranks had begun its epoch and others had not. "
            "Resume with the shards as they were, and append them at a later checkpoint"
        )
    checkpoints = tuple(_with_shards_of(checkpoint, here) for checkpoint in saved.checkpoints)
    return saved._replace(checkpoints=checkpoints), changes


def changes_since(saved: Sharding, then: Sharding, count: int) -> list[str] | None:
    """Return descriptions of the allowed changes to a stream's shards since the save: more shards, or new paths.

    Return None if the shards have changed in any other way. The stream now has `count` shards, and `then` describes
    only the first `saved.shards` of them.
    """
    is_in_place = are_same_shards(saved.checksum, then.checksum)
    if saved.shards != then.shards or not (is_in_place or saved.names == then.names):
        return None
    changes = [] if is_in_place else ["a ShardedStream: its shards have the same names under another root or signature"]
    if count > saved.shards:
        changes.append(f"a ShardedStream: its shards have grown from {saved.shards} to {count}, from its next epoch on")
    return changes


def _sharding_in(signature: Signature) -> Sharding:
    """Return a `Sharding` with only the fields that `changes_since` compares filled in."""
    return Sharding(signature.order_length or 0, signature.shards or 0, False, 0, 0, signature.shard_names)


def _with_shards_of(checkpoint: Checkpoint, here: Signature) -> Checkpoint:
    """Return `checkpoint` with its description of the shards replaced by that of the present stream, `here`.

    If shards were appended, an epoch in progress still reads only as many as it began with.
    """
    there = checkpoint.signature
    state = checkpoint.state
    if there.order_length != here.order_length and not (state.finished or state.config.shard_count):
        state = state._replace(config=state.config._replace(shard_count=there.order_length or 0))
    signature = there._replace(order_length=here.order_length, shards=here.shards, shard_names=here.shard_names)
    return checkpoint._replace(signature=signature, state=state)
