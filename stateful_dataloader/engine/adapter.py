"""The hooks through which the engine handles other libraries' datasets, without knowing any of those libraries.

For each copy of a user's dataset or sampler, the engine builds one instance of every adapter class in
`Settings.adapters`, and calls them together through `AllAdapters`. An adapter overrides only the hooks that its library
needs. For example, a shuffled Hugging Face stream leaves its buffer out of its `state_dict()`. Its adapter's
`why_replayed` returns a sentence that says so, and the engine then warns with that sentence, ignores the state, and
resumes by *replay*: it reads the epoch again up to the checkpoint.

To support a new library, follow the steps in `compat/__init__.py`. Nothing in the engine has to change, unless no hook
fits. In that case, add a hook to `StateAdapter` with a default that changes nothing, and call it on
`UserState.adapters`.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

from ..checkpoint.records import ShardOrders
from ..ranks import Rank


class StateAdapter:
    """What the engine must know about one library in order to resume its datasets exactly.

    The *target* is a user's dataset or sampler. It may be one of the library's objects, may hold some, or may have
    nothing to do with the library. Every adapter is built for every target, so in that last case each hook must behave
    as its default does.
    """

    def __init__(self, target: Any) -> None:
        self._target = target

    # Whether the target's own `state_dict()` can be used:

    def starts_afresh(self) -> bool:
        """Whether the dataset or sampler carries nothing between epochs, so that only a mid-epoch state is saved."""
        return False

    def state_is_stale(self) -> bool:
        """Whether the target's state still describes the previous epoch. While it does, no snapshot is taken."""
        return False

    def why_replayed(self) -> str | None:
        """If the target's state cannot say where in an epoch it is, return a warning that says why and what to do.

        The engine then resumes by reading the epoch again up to the checkpoint. Leave out the last full stop, since the
        engine adds a sentence.
        """
        return None

    def why_release_is_distrusted(self) -> str | None:
        """If the library's installed release may resume wrongly from a state, return a clause that says why.

        Asked when a mid-epoch state is loaded, since that state may have been saved under another release.
        """
        return None

    def why_unrepeatable(self) -> str | None:
        """If rereading an epoch is known to give other data, as after a shuffle seeded by the clock, say so."""
        return None

    def replay_remedies(self) -> str | None:
        """Return advice for when a resume rereads the epoch and gets other data, or None for the general advice."""
        return None

    # What has to be saved beside the target's own `state_dict()`:

    def read_epochs(self) -> dict[str, int]:
        """Return the epoch counters inside the target that its state leaves out, keyed by their paths from it.

        For a map-style dataset, the counters are saved only if it has a `state_dict()`.
        """
        return {}

    def write_epochs(self, epochs: dict[str, int]) -> None:
        """Restore the counters from `read_epochs`. Ignore unknown paths in `epochs`: they are other adapters'."""

    def align_epochs(self, number: int, is_new_copy: bool, was_set: bool) -> None:
        """Have a stream that counts its own epochs read the loader's epoch `number` at its next `iter()`.

        `is_new_copy` says that the target was copied for this epoch from a dataset that is never iterated.
        `was_set` says that the script has called `set_epoch` for this epoch, on the objects that have that method.
        """

    def has_hidden_state(self) -> bool:
        """Whether the target is a map-style dataset whose samples depend on earlier ones, and has no `state_dict()`."""
        return False

    def read_hidden_state(self) -> dict[str, Any]:
        """If `has_hidden_state`, return that state as plain data."""
        return {}

    def write_hidden_state(self, state: dict[str, Any]) -> None:
        """Restore the result of `read_hidden_state`."""

    def read_signals(self) -> tuple[int, ...] | None:
        """If the target is a batch sampler that queues a signal for the trainer with each batch, return that queue.

        The engine may iterate a sampler for batches that it never delivers, as in a replay. It then sets the queue to
        the signals of the batches that are still to come, with `write_signals`.
        """
        return None

    def write_signals(self, signals: tuple[int, ...]) -> None:
        """Replace the queue that `read_signals` reads."""

    def why_save_is_inexact(self) -> str | None:
        """If the library is at a point that no checkpoint can go on from, return a warning that says so."""
        return None

    def read_shard_orders(self) -> ShardOrders:
        """Return the order of each list of shards that the library shuffled as it built the target.

        If that shuffle had no seed, a restarted script builds the target with another order.
        """
        return ()

    def write_shard_orders(self, orders: ShardOrders) -> None:
        """Put the target's shards in the orders that `read_shard_orders` returned, if they are the same shards."""

    # How the target splits its data:

    @staticmethod
    def rank_of(value: object) -> Rank | None:
        """If `value` is a stream or sampler of the library's that reads one rank's share, return that rank."""
        return None

    def shares_one_order(self) -> bool:
        """Whether the target is a sampler that goes through one order on all ranks, and yields this rank's part."""
        return False

    def starts_together(self) -> bool:
        """Whether the target is a stream whose copies in all workers wait for each other at their first item.

        No worker can then read it alone, as for a check or after another's death.
        """
        return False

    def splits_by_worker(self) -> bool:
        """Whether the target is a stream of the library's that takes a worker's share by `get_worker_info()`."""
        return False

    def why_split_by_rank(self) -> str | None:
        """If the target splits its data by the process group's rank, return a clause for a message that says how.

        `rank_of` cannot detect such a split.
        """
        return None

    # Events:

    def rescan(self) -> None:
        """Look for the library's streams inside the target again, since it may have opened new ones.

        Called before an epoch, and after the first batch if the target has state.
        """

    def in_worker(self) -> None:
        """Called once when a worker is given the target, unless `num_workers=0`."""

    def at_boundary(self) -> None:
        """Called before each new epoch, and after a state that was saved between two epochs has been restored."""

    def before_epoch(self) -> None:
        """Called after `at_boundary`, when an epoch is about to start from its beginning."""

    def after_load(self) -> None:
        """Called just after `load_state_dict` of the target or of its iterator."""

    def after_end(self) -> None:
        """Called when the target's iterator is exhausted."""

    # For datasets that torch's loader itself shards and seeds, as it does DataPipes:

    def is_sharded_by_loader(self) -> bool:
        """Whether the loader must call `shard` on the target, and draw a seed for `apply_seed` in each epoch."""
        return False

    def shard(self, worker: int, num_workers: int, rank: Rank) -> None:
        """Restrict the target to one worker's share. Called once in each worker, before `worker_init_fn`."""

    def agree_on_seed(self, seed: int) -> int:
        """Return the seed that all ranks use for an epoch, given this rank's draw. Called in the main process."""
        return seed

    def apply_seed(self, seed: int) -> None:
        """Seed the target with the result of `agree_on_seed`. Called in each worker as each epoch starts."""


AdapterTypes = Sequence[type[StateAdapter]]


class AllAdapters(StateAdapter):
    """Every library's adapter for one target, behind the hooks of `StateAdapter`.

    A hook goes to each adapter in turn, until one gives a true or non-empty answer. So a question gets the first answer
    that is not the default, and an event reaches them all. The hooks below combine the answers instead.
    """

    def __init__(self, target: Any, kinds: AdapterTypes) -> None:
        self._adapters = [kind(target) for kind in kinds]
        self._overriding = _overriding(*cast("Sequence[Hashable]", kinds))

    def read_epochs(self) -> dict[str, int]:
        """Return all the adapters' counters together, since one target may hold streams of several libraries."""
        epochs: dict[str, int] = {}
        for number in self._overriding["read_epochs"]:
            epochs |= self._adapters[number].read_epochs()
        return epochs

    def read_signals(self) -> tuple[int, ...] | None:
        """Return the first answer that is not None. An empty queue is an answer."""
        return next((queue for adapter in self._adapters if (queue := adapter.read_signals()) is not None), None)

    def agree_on_seed(self, seed: int) -> int:
        """Pass the seed through each adapter in turn."""
        for adapter in self._adapters:
            seed = adapter.agree_on_seed(seed)
        return seed


@functools.cache
def _overriding(*kinds: Any) -> dict[str, list[int]]:
    """For each hook, return the places in `kinds` of the adapters that override it. Some hooks run for every batch."""
    hooks = {name: default for name, default in vars(StateAdapter).items() if inspect.isfunction(default)}
    return {name: [at for at, kind in enumerate(kinds) if getattr(kind, name) is not hooks[name]] for name in hooks}


def _forwarding(default: Callable[..., Any]) -> Callable[..., Any]:
    """Return the method of `AllAdapters` for the hook whose default implementation is `default`."""
    name = default.__name__

    def hook(self: AllAdapters, *arguments: Any) -> Any:
        for number in self._overriding[name]:
            if answer := getattr(self._adapters[number], name)(*arguments):
                return answer
        return default(self, *arguments)

    return hook


for _name, _default in vars(StateAdapter).items():
    if inspect.isfunction(_default) and _name not in vars(AllAdapters):
        setattr(AllAdapters, _name, _forwarding(_default))
