"""Every integer argument is checked in the same way."""

import numpy as np
import pytest

from stateful_dataloader import ShardedStream, StatefulDataLoader, nodes
from stateful_dataloader.errors import check_integer
from stateful_dataloader.sampler import PermutationSampler
from stateful_dataloader.views import View

TAKERS = {
    "n_batches": lambda value: StatefulDataLoader(range(4)).skip(value),
    "epoch": lambda value: StatefulDataLoader(range(4)).set_epoch(value),
    "max_worker_restarts": lambda value: StatefulDataLoader(range(4), max_worker_restarts=value),
    "snapshot_every_n_steps": lambda value: StatefulDataLoader(range(4), snapshot_every_n_steps=value),
    "buffer_size": lambda value: ShardedStream(range, [1], buffer_size=value),
    "seed": lambda value: PermutationSampler(4, value),
    "batch_size": lambda value: nodes.Batcher(nodes.IterableWrapper(range(4)), value),
    "count": lambda value: View(range(4)).shard(0, value),
}


@pytest.mark.parametrize("name", TAKERS)
def test_numpys_integers_are_taken_and_a_fraction_is_named(name):
    TAKERS[name](np.int32(2))
    with pytest.raises(ValueError, match=f"{name} must be .*an integer.*2.5"):
        TAKERS[name](2.5)


def test_the_result_is_a_plain_int_within_its_limits():
    assert type(check_integer("n", np.uint64(2**64 - 1), least=0, bits=64)) is int
    for value, limits in [(0, {"least": 1}), (True, {"least": 1}), (-(2**64), {"bits": 64})]:
        with pytest.raises(ValueError, match=f"n must .* got {value}"):
            check_integer("n", value, **limits)
    with pytest.raises(TypeError):
        check_integer("n", "3")
