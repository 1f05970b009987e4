"""The keys under which formats 1 to 3 saved each record: on the left today's attribute, on the right its old key.

Never change an old key: old states' checksums cover the keys, and users' values are stored under paths made of them.
An attribute that is not listed did not exist in those formats, and gets its default. So a new field needs no line here.
"""

# `dict(name="key")` is used and not `{"name": "key"}`, so that a tool which renames an attribute skips the quoted key.
# ruff: noqa: C408

from __future__ import annotations

from ..records import Checkpoint, EpochConfig, EpochState, PullAgain, Remaining, RngState, SamplerState, Signature
from ..worker_state import Proof, WorkerState

OLD_KEYS: dict[type, dict[str, str]] = {
    Checkpoint: dict(
        signature="signature",
        state="ledger",
        next_epoch="next_epoch",
        skip="skip",
        object_epochs="epochs",
    ),
    RngState: dict(
        salt="salt",
        generators="generators",
        seeds_private="seeds_private",
        set_epoch_number="named_epoch",
        before_set_epoch="before_naming",
    ),
    Signature: dict(
        kind="kind",
        length="length",
        order="order",
        order_length="order_length",
        order_seed="order_seed",
        distributed="distributed",
        seed="seed",
        rank="rank",
        world_size="world_size",
        shards="shards",
        buffer_size="buffer_size",
        shard_names="shard_names",
        partitions="partitions",
        unpadded="unpadded",
    ),
    EpochState: dict(
        config="plan",
        sampler="place",
        workers="tracks",
        turn="turn",
        batches="batches",
        samples="samples",
        failures="failures",
        finished="finished",
    ),
    EpochConfig: dict(
        epoch="epoch",
        num_workers="workers",
        persistent="persistent",
        batch_size="batch_size",
        base_seed="base_seed",
        shared_seed="pipe_seed",
        object_epochs="epochs",
        announce_epoch="announce_epoch",
        main_dataset_state="template",
        announced_parts="announced_parts",
        main_generators="main_generators",
        shard_count="shard_count",
    ),
    SamplerState: dict(
        pulled="pulled",
        undelivered="owed",
        generator="drawn",
        fingerprint="check",
        overrun="overrun",
        remaining="deal",
        shuffled_directly="direct",
        worker="track",
        pull_size="pull_size",
        undelivered_indices="keys",
        pull_again="pull_again",
        length="length",
    ),
    Remaining: dict(start="start", holes="holes"),
    PullAgain: dict(worker="worker", pulled="pulled", draws="draws", fingerprint="fingerprint"),
    WorkerState: dict(
        started="opened",
        ended="ended",
        steps="steps",
        epoch="epoch",
        user_state="objects",
        generators="generators",
        mid_epoch="inside",
        after_end="after_end",
        generators_at_iter="opening",
        previous_epoch_tail="lead_in",
        steps_to_replay="since",
        fingerprint="fingerprint",
        tasks="tasks",
        draws="draws",
        progress_mark="mark",
        part_epochs="part_epochs",
        converted="converted",
        proof="proof",
        first_uses="first_uses",
        present="present",
        tallies="tallies",
    ),
    Proof: dict(lead="lead", generators="generators", epoch_start="epoch_start"),
}
