"""The two ways in which a `ShardedStream` may differ from the one that was saved: appended shards, and a moved root."""

from __future__ import annotations

from ..errors import StateError
from ..protocols import Sharding, sharding_of
from .destination import Destination
from .migrate import are_same_shards
from .records import Checkpoint, Saved, Signature


def changes_since(saved: Sharding, then: Sharding, count: int) -> list[str] | None:
    """None if they are other shards. `then` describes as many of the present `count` shards as were saved."""
    is_in_place = are_same_shards(saved.checksum, then.checksum)
    if saved.shards != then.shards or not (is_in_place or saved.names == then.names):
        return None
    changes = [] if is_in_place else ["a ShardedStream: its shards have the same names under another root or signature"]
    if count > saved.shards:
        changes.append(f"a ShardedStream: its shards have grown from {saved.shards} to {count}, from its next epoch on")
    return changes


def with_present_shards(saved: Saved, loader: Destination) -> tuple[Saved, list[str]]:
    """The state as if this stream had saved it, and what has changed. Other changes are left for the caller to find."""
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
    checkpoints = tuple(_signed_anew(checkpoint, here) for checkpoint in saved.checkpoints)
    return saved._replace(checkpoints=checkpoints), changes


def _sharding_in(signature: Signature) -> Sharding:
    return Sharding(signature.order_length or 0, signature.shards or 0, False, 0, 0, signature.shard_names)


def _signed_anew(checkpoint: Checkpoint, here: Signature) -> Checkpoint:
    there = checkpoint.signature
    state = checkpoint.state
    if there.order_length != here.order_length and not (state.finished or state.config.shard_count):
        state = state._replace(config=state.config._replace(shard_count=there.order_length or 0))
    signature = there._replace(order_length=here.order_length, shards=here.shards, shard_names=here.shard_names)
    return checkpoint._replace(signature=signature, state=state)
