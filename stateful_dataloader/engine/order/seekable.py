"""Reads an order that the loader computes. Its state is a position and the generator that it was drawn from."""

from __future__ import annotations

import array
import itertools
import zlib
from collections.abc import Callable, Sequence

import torch

from ...checkpoint.fingerprint import fingerprint, widened
from ...checkpoint.generators import derive_seed, generator_at
from ...checkpoint.records import Remaining, SamplerState, new_record
from ...checkpoint.sharing import RankSlice
from ...errors import StateError
from ...protocols import counts_indices, follows_loader
from ..messages import Task
from ..rng.main import MainRng
from .batching import Batching, SamplerReader
from .known_samplers import SeekableOrder, Take, shuffled

_FIRST_INDICES = 32


class SeekableReader(SamplerReader):
    """It never iterates the sampler. The order is built at the first pull, which is when torch's sampler draws."""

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
        """`seed` is this epoch's, under `seed=`. `warn` is given if a mismatch is only to be warned of."""
        assert batching.seekable is not None
        self.batching = batching
        self.state = state
        self._order = batching.seekable
        self._rng = rng
        self._seed = seed
        self._warn = warn
        self._epoch = epoch  # the loader's
        self._variant = variant
        self._measure()
        self._counter = batching.sampler if counts_indices(batching.sampler) else None
        self._take: Take | None = None

    def start(self) -> None:
        if self._counter is not None and not self.state.pulled:
            self.state = self.state._replace(pulled=min(self._size, self._counter._start_count()))

    def resume(self) -> None:
        if self._counter is not None:
            self._counter._start_count()

    def pull(self, worker: int) -> Task | None:
        take = self._take or self._build()
        batching = self.batching
        positions = self._advance(batching.size)
        if not positions or (batching.drop_last and len(positions) < batching.size):
            return None
        places = positions if self._is_whole else self._slice.places(positions)
        return batching.task(worker, take(places), None if self._seed is None else places, positions)

    def skip(self, batches: int) -> tuple[int, int]:
        if self._take is None:
            self._build()
        size = self.batching.size
        samples = len(self._advance(batches * size))
        if self.batching.drop_last:
            return samples // size, samples - samples % size
        return -(-samples // size), samples

    def may_run_ahead(self) -> bool:
        return not self._order.overrun or self._left() >= self.batching.size

    def _left(self) -> int:
        return len(self.state.undelivered) + self._size - self.state.pulled

    def _measure(self) -> None:
        self._slice = self._order.slice_of(self.state.remaining, self.state.length)
        self._size = self._slice.size
        self._is_whole = self._slice == RankSlice(Remaining(), self._slice.length)

    def _advance(self, count: int) -> Sequence[int]:
        """The next positions: first those that were left undelivered, and then new ones."""
        state = self.state
        undelivered = state.undelivered
        start = state.pulled
        stop = start + (max(0, count - len(undelivered)) if undelivered else count)
        if stop > self._size:
            stop = self._size
            state = self._overrun()
            is_short = len(undelivered) + stop - start < count
            if is_short and self.batching.drop_last and count == self.batching.size:
                return ()  # They are left where they are, for a resume with a smaller batch.
        self.state = new_record(SamplerState, (stop, undelivered[count:], *state[2:]))
        if self._counter is not None:
            self._counter._set_count(stop)
        if undelivered:
            return [*undelivered[:count], *range(start, stop)]
        return range(start, stop)

    def _overrun(self) -> SamplerState:
        if self._order.overrun and not self.state.overrun:
            if (given := self._given()) is not None:
                self._rng.draw(self._order.overrun, given)
            self.state = self.state._replace(overrun=True)
        return self.state

    def _given(self) -> torch.Generator | None:
        """The sampler's generator. `seed=` takes the place of torch's global one."""
        given = getattr(self.batching.sampler, "generator", None)
        return None if self._seed is not None and given is torch.default_generator else given

    def _build(self) -> Take:
        take, generator = self._draw_order()
        found = _fingerprint(self._order, take)
        if self._order.kind != "sampled" or self._has_batch_left():  # The next epoch's weights may be in place.
            self._check(found)
        self.state = self.state._replace(generator=generator, fingerprint=found)
        self._take = take
        return take

    def _has_batch_left(self) -> bool:
        return self._left() >= (self.batching.size if self.batching.drop_last else 1)

    def _draw_order(self) -> tuple[Take, bytes | None]:
        """The order, and the generator's state that would give it again if nothing else does."""
        order = self._order
        saved = self.state.generator
        given = self._given()
        if not order.draws:
            epoch = getattr(self.batching.sampler, "epoch", 0)
            is_varied = self._variant and follows_loader(self.batching.sampler)
            return order.build(derive_seed(epoch, self._variant) if is_varied else epoch), saved
        if saved is not None and self.state.shuffled_directly:
            return shuffled(order.length, generator_at(saved)), saved
        if saved is not None:
            return order.build(generator_at(saved, given.device if given else "cpu")), saved
        if given is None and self._seed is not None:
            return order.build(torch.Generator().manual_seed(derive_seed(self._seed, "order"))), None
        return self._rng.draw(order.build, given)

    def _check(self, found: int) -> None:
        saved = self.state.fingerprint
        if saved in (None, found):
            return
        what = f"the sampler gives another order than the saved one (fingerprint {found}, saved {saved})"
        if self._warn is not None:
            self._warn(f"This resume is not exact: {what}.")
            return
        remedy = "Build it with the arguments that it had"
        if self._order.kind == "sampled":
            remedy = "Give it the weights or the indices that it had when this epoch began"
        raise StateError(f'cannot resume exactly: {what}. {remedy}, or pass resume="best_effort" to go on regardless')


def _fingerprint(order: SeekableOrder, take: Take) -> int:
    """Its low half covers the first indices, which settle an order that follows from a seed.

    Weights or a list of indices can differ anywhere, so for those its high half covers the whole order.
    """
    first = fingerprint(take(range(min(order.length, _FIRST_INDICES))))
    if order.kind != "sampled":
        return first
    indices = take(range(order.length))
    try:
        whole = zlib.crc32(array.array("q", indices))
    except (TypeError, OverflowError):
        whole = fingerprint(indices)
    return widened(first, whole)


# Reads a `ShardedSampler`. Only its order, once built, says how long it is and how large its batches are.


class ShardedReader(SeekableReader):
    """A position is one of the sampler's items, and so a whole batch if it is a batch sampler."""

    _first_samples: list[int] | None = None  # of each batch of the global order, which seed the samples

    def start(self) -> None:
        if self._counter is not None and not self.state.pulled:
            self.state = self.state._replace(pulled=self._counter._start_count())

    def pull(self, worker: int) -> Task | None:
        task = super().pull(worker)
        if task is None or not self.batching.yields_batches:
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
        if not self.state.length or self._has_batch_left():  # Otherwise the next epoch's weights may be in place.
            self.state = self.state._replace(length=order.length)
            self._measure()
        if self.batching.yields_batches and self._seed is not None:
            self._first_samples = list(itertools.accumulate((max(1, len(each)) for each in order.held), initial=0))
        return order.take, None
