"""Readers for the samplers whose order the loader computes itself. They never iterate the sampler.

The state is a position, the generator state that the order was drawn from, and a fingerprint of the order. To resume
`shuffle=True` after 1,000 batches of 8, the reader draws the permutation again from the saved generator state, checks
its fingerprint, and goes on at position 8,000.
"""

from __future__ import annotations

import array
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence

import torch

from ...checkpoint.fingerprint import fingerprint, widened
from ...checkpoint.generators import derive_seed, generator_at
from ...checkpoint.migrate import is_order_of_format_1
from ...checkpoint.records import Remaining, SamplerState, new_record
from ...checkpoint.sharing import RankSlice
from ...errors import StateError, logger
from ...protocols import counts_indices, follows_loader
from ..messages import Task
from ..rng.main import MainRng
from ..worker.self_check import SAMPLER_DIFFERS
from .batching import Batching, SamplerReader
from .known_samplers import SeekableOrder, Take, shuffled

_FIRST_INDICES = 32  # how many indices the fingerprint of a seeded order covers


class SeekableReader(SamplerReader):
    """Reads a sampler by computing its order. That is done at the first `pull`, when torch's sampler would draw it."""

    def __init__(
        self,
        batching: Batching,
        state: SamplerState,
        rng: MainRng,
        seed: int | None,
        warn: Callable[[str], None] | None,
        epoch: int = 0,
        variant: int = 0,
    ) -> None:
        """Prepare to read from `state` on.

        `seed` is this epoch's seed under `seed=`. If the order differs from the saved one, `warn` is called, or
        `StateError` is raised if there is no `warn`. `epoch` is the loader's number for the epoch. `variant` is nonzero
        if `iter(loader)` is called again under the same number, and keeps that iterator from repeating the order.
        """
        assert batching.seekable is not None
        self.batching = batching
        self.state = state
        self._order = batching.seekable
        self._rng = rng
        self._seed = seed
        self._warn = warn
        self._epoch = epoch
        self._variant = variant
        self._measure()
        # A sampler whose `state_dict()` has a count of indices. It is never iterated, so the reader sets that count.
        self._counter = batching.sampler if counts_indices(batching.sampler) else None
        self._take: Take | None = None  # the epoch's order, once it is built

    def start(self) -> None:
        if self._counter is not None and not self.state.pulled:
            self.state = self.state._replace(pulled=min(self._size, self._counter._start_count()))

    def resume(self) -> None:
        if self._counter is not None:
            self._counter._start_count()

    def pull(self, worker: int) -> Task | None:
        if self._take is None:
            self._build()
        batching = self.batching
        positions = self._advance(batching.size)
        if not positions or (batching.drop_last and len(positions) < batching.size):
            return None
        return self._task_at(worker, positions)

    def _task_at(self, worker: int, positions: Sequence[int]) -> Task:
        take = self._take or self._build()
        places = positions if self._is_whole else self._slice.places(positions)
        return self.batching.task(worker, take(places), None if self._seed is None else places, positions)

    def skip(self, batches: int) -> tuple[int, int]:
        if self._take is None:
            self._build()
        size = self.batching.size
        samples = len(self._advance(batches * size))
        if self.batching.drop_last:
            return samples // size, samples - samples % size
        return -(-samples // size), samples

    def batches_before(self, task: Task) -> Iterator[Task]:
        size = len(task.positions)
        for stop in range(task.positions[0], 0, -size):
            yield self._task_at(task.worker, range(max(0, stop - size), stop))

    def may_run_ahead(self) -> bool:
        return not self._order.overrun or self._positions_left() >= self.batching.size

    def check_first_batch(self, is_left: bool = False) -> None:
        # Only a "sampled" order, drawn from weights or a list of indices, is checked here. Any other follows from a
        # seed and a length, which `load_state_dict` has already compared.
        if self._order.kind != "sampled" or self.state.fingerprint is None or (self._has_batch_left() and not is_left):
            return
        take, _ = self._draw_order()
        if not self._is_saved_order(_fingerprint(self._order, take), take):
            logger.warning(SAMPLER_DIFFERS)

    def _positions_left(self) -> int:
        return len(self.state.undelivered) + self._size - self.state.pulled

    def _measure(self) -> None:
        """Work out which part of the epoch's order over all ranks belongs to this rank."""
        self._slice = self._order.slice_of(self.state.remaining, self.state.length)
        self._size = self._slice.size
        # Whether this rank reads the whole order, so that its own positions are also positions in the global order.
        self._is_whole = self._slice == RankSlice(Remaining(), self._slice.length)

    def _advance(self, count: int) -> Sequence[int]:
        """Consume and return up to `count` positions in this rank's order.

        Positions that were prefetched but not delivered before a save or an interruption come first, then new ones.
        """
        state = self.state
        undelivered = state.undelivered
        start = state.pulled
        stop = start + (max(0, count - len(undelivered)) if undelivered else count)
        if stop > self._size:
            stop = self._size
            state = self._overrun()
            is_short = len(undelivered) + stop - start < count
            if is_short and self.batching.drop_last and count == self.batching.size:
                # `drop_last` drops this short batch. Leave its positions unconsumed, since a resume with a smaller
                # batch size can still use them.
                return ()
        self.state = new_record(SamplerState, (stop, undelivered[count:]) + state[2:])  # noqa: RUF005 - + is faster
        if self._counter is not None:
            self._counter._set_count(stop)
        if undelivered:
            return [*undelivered[:count], *range(start, stop)]
        return range(start, stop)

    def _overrun(self) -> SamplerState:
        """Make the unused draw that torch's `RandomSampler` makes as it ends, if not done yet. Return the new state."""
        if self._order.overrun and not self.state.overrun:
            if (given := self._given_generator()) is not None:
                self._rng.draw(self._order.overrun, given)
            self.state = self.state._replace(overrun=True)
        return self.state

    def _given_generator(self) -> torch.Generator | None:
        """Return the sampler's `generator`, or None if that is torch's global one and `seed=` replaces it."""
        given = getattr(self.batching.sampler, "generator", None)
        return None if self._seed is not None and given is torch.default_generator else given

    def _build(self) -> Take:
        """Build the epoch's order, and check it against the saved fingerprint if there is one."""
        take, generator = self._draw_order()
        found = _fingerprint(self._order, take)
        # A "sampled" order depends on the sampler's weights or indices. If the epoch has no batch left, the user may
        # already have set those for the next epoch, so a mismatch is no error. `check_first_batch` logs it.
        if self._order.kind != "sampled" or self._has_batch_left():
            self._check(found, take)
        self.state = self.state._replace(generator=generator, fingerprint=found)
        self._take = take
        return take

    def _has_batch_left(self) -> bool:
        return self._positions_left() >= (self.batching.size if self.batching.drop_last else 1)

    def _draw_order(self) -> tuple[Take, bytes | None]:
        """Return the epoch's order, and the generator state that it was drawn from, if a resume needs one."""
        order = self._order
        saved = self.state.generator
        given = self._given_generator()
        if not order.draws:
            epoch = getattr(self.batching.sampler, "epoch", 0)
            is_varied = self._variant and follows_loader(self.batching.sampler)
            return order.build(derive_seed(epoch, self._variant) if is_varied else epoch), saved
        # In a state converted from torchdata, the shuffle came straight from the generator, and not from a drawn seed.
        if saved is not None and self.state.shuffled_directly:
            return shuffled(order.length, generator_at(saved)), saved
        if saved is not None:
            return order.build(generator_at(saved, given.device if given else "cpu")), saved
        if given is None and self._seed is not None:
            return order.build(torch.Generator().manual_seed(derive_seed(self._seed, "order"))), None
        return self._rng.draw(order.build, given)

    def _is_saved_order(self, found: int, take: Take) -> bool:
        saved = self.state.fingerprint
        return saved is None or saved == found or is_order_of_format_1(saved, _first_indices(self._order, take))

    def _check(self, found: int, take: Take) -> None:
        if self._is_saved_order(found, take):
            return
        saved = self.state.fingerprint
        what = f"the sampler gives another order than the saved one (fingerprint {found}, saved {saved})"
        if self._warn is not None:
            self._warn(f"This resume is not exact: {what}.")
            return
        remedy = "Build it with the arguments that it had"
        if self._order.kind == "sampled":
            remedy = "Give it the weights or the indices that it had when this epoch began"
        raise StateError(f'cannot resume exactly: {what}. {remedy}, or pass resume="best_effort" to go on regardless')


class ShardedReader(SeekableReader):
    """Reads a `ShardedSampler`, whose length and batch sizes are known only once its order is built.

    Positions in the state count the sampler's items, so they count whole batches if it wraps a batch sampler.
    """

    # For each batch in the order over all ranks, how many samples precede it. Under `seed=`, this gives each sample
    # its number in the epoch, from which its random draws are seeded.
    _first_samples: list[int] | None = None

    def start(self) -> None:
        if self._counter is not None and not self.state.pulled:
            self.state = self.state._replace(pulled=self._counter._start_count())

    def _task_at(self, worker: int, positions: Sequence[int]) -> Task:
        task = super()._task_at(worker, positions)
        if not self.batching.yields_batches:
            return task
        [indices] = task.indices
        places: Sequence[int] | None = None
        if task.places is not None and self._first_samples is not None:
            places = range(self._first_samples[task.places[0]], self._first_samples[task.places[0] + 1])
        return task._replace(indices=indices, places=places)

    def skip(self, batches: int) -> tuple[int, int]:
        if not (batches and self.batching.yields_batches):
            return super().skip(batches)
        tasks = list(itertools.islice(iter(lambda: self.pull(0), None), batches))
        return len(tasks), sum(len(task.indices) for task in tasks)

    def _draw_order(self) -> tuple[Take, bytes | None]:
        order = self.batching.sampler._global_order(self._epoch)
        self._order = self._order._replace(length=order.length, kind="shuffled" if order.held is None else "sampled")
        # If the saved epoch has no batch left, keep its saved length. The user may already have set the next epoch's
        # weights, and the length that those give could make the finished epoch seem unfinished.
        if not self.state.length or self._has_batch_left():
            self.state = self.state._replace(length=order.length)
            self._measure()
        if self.batching.yields_batches and self._seed is not None:
            self._first_samples = list(itertools.accumulate((max(1, len(each)) for each in order.held), initial=0))
        return order.take, None


def _first_indices(order: SeekableOrder, take: Take) -> object:
    return take(range(min(order.length, _FIRST_INDICES)))


def _fingerprint(order: SeekableOrder, take: Take) -> int:
    """Return a checksum of the order.

    The low 32 bits cover the first few indices, which is enough for an order that follows from a seed. A "sampled"
    order, drawn from weights or a list of indices, can differ anywhere, so its high 32 bits cover every index.
    """
    first = fingerprint(_first_indices(order, take))
    if order.kind != "sampled":
        return first
    indices = take(range(order.length))
    try:
        whole = zlib.crc32(array.array("q", indices))
    except (TypeError, OverflowError):
        whole = fingerprint(indices)
    return widened(first, whole)
