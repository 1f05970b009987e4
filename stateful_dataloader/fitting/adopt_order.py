"""The sampler's side of adopting a state of torchdata's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from ..engine.commons import Commons
from ..engine.epochs import samplers_of
from ..engine.messages import Task
from ..engine.order import ComputedOrder, Layout, layout_of
from ..engine.order.computed import hand_of
from ..engine.settings import Settings
from ..errors import StateError
from ..sampler import RandomSampler
from ..sampler.counting import CountingSampler
from ..state.generators import States, TorchGenerator
from ..state.protocol import is_stateful
from ..state.records import Place
from ..state.torchdata import Parts, TorchdataState, track_at_end, track_inside
from ..state.track import Track

_SAME_LOADER = "Build the loader as it was, or start without the state"


class AdoptedOrder(NamedTuple):
    """A place, the batches and samples that lie before it, and the batches to skip from it."""

    place: Place | None
    batches: int = 0
    samples: int = 0
    skip: int = 0


def refusal(why: str, remedy: str = _SAME_LOADER) -> StateError:
    return StateError(f"this loader cannot finish the epoch in torchdata's state: {why}. {remedy}")


def adopt_order(old: TorchdataState, settings: Settings, doubt: Callable[[str], None]) -> AdoptedOrder:
    """`doubt` is told why the rest of the epoch will not be the saved run's."""
    layout = layout_of(settings)
    parts, samples = _state_for(layout, old, settings.batch_size is not None), _samples_before(old, layout)
    if old.finished and layout.table is not None and not old.since:
        return AdoptedOrder(None)
    if old.batching and old.batching.samples and not old.pulled and old.since and old.batching.sampler:
        raise refusal(
            "0.10 saved the sampler as it was in the epoch before, as it does until an epoch's first snapshot",
            "Load another checkpoint",
        )
    if layout.table is not None:
        place = _computed_place(layout, parts, samples, doubt if not old.finished else lambda why: None, old)
        return AdoptedOrder(place, old.pulled, place.pulled, old.since)
    if not parts:
        if settings.resume == "state" and not old.finished and old.pulled + old.since:
            raise refusal('it has no state for the sampler, and resume="state" forbids replay', 'Pass resume="auto"')
        return AdoptedOrder(Place(), skip=_batches_before(old, layout, samples) + old.since)
    if "object" in parts and not is_stateful(layout.sampler):
        raise refusal(f"it has a state for the sampler, and {type(layout.sampler).__name__} has no load_state_dict()")
    return AdoptedOrder(Place(samples, track=_track(old, layout, parts, samples)), old.pulled, samples, old.since)


def tasks_since_snapshot(
    old: TorchdataState, settings: Settings, commons: Commons, place: Place | None
) -> tuple[list[Task], Place | None]:
    """The batches that were delivered after the snapshot, and the place after them."""
    layout = layout_of(settings)
    if not old.since:
        return [], place
    if place is None or layout.table is None or hasattr(layout.sampler, "set_epoch") or _is_redrawn(layout, place):
        raise refusal(
            f"the dataset's state is {old.since} batches older than the checkpoint, and this sampler cannot say "
            "which samples those held",
            "Load a checkpoint from a step that is a multiple of snapshot_every_n_steps",
        )
    order = ComputedOrder(layout, place._replace(overrun=True), commons.seeding, None, None)
    tasks: list[Task] = []
    while len(tasks) < old.since and (task := order.pull(0)):
        tasks.append(task)
    return tasks, order.place


def generators_after(old: TorchdataState, settings: Settings, commons: Commons) -> States:
    """The generators that the user gave, with the saved shuffle drawn, so that the next epoch has another."""
    given, sampler = commons.program.given, samplers_of(settings).get("sampler")
    states = commons.program.read(given)
    shuffle = _shuffle_in(old.batching.sampler if old.batching else old.sampler)
    for name, generator in given.items():
        if shuffle and generator is getattr(sampler, "generator", None) and hasattr(sampler, "replacement"):
            assert sampler is not None
            twin = RandomSampler(sampler.data_source, sampler.replacement, sampler.num_samples, torch.Generator())
            iter(twin).load_state_dict(shuffle)
            states[name] = TorchGenerator(twin.generator).read()
    return states


def _state_for(layout: Layout, old: TorchdataState, batches_itself: bool) -> Parts:
    """The state of the sampler that this loader reads, which may be the one inside torchdata's `BatchSampler`."""
    if old.batching is None and batches_itself:
        raise refusal("it was written with batch_size=None or a batch_sampler, and this loader has neither")
    if old.batching is None:
        return old.sampler
    if not layout.yields_batches and layout.lazy:
        return old.batching.sampler
    if not isinstance(layout.sampler, torch.utils.data.BatchSampler):
        raise refusal("its indices were batched by a BatchSampler, and this loader's are not")
    (state,) = old.sampler.values()
    return {"object" if is_stateful(layout.sampler) else "iterator": state}


def _samples_before(old: TorchdataState, layout: Layout) -> int:
    # Before an epoch's first batch, and straight after a load, 0.10's own count is out of date.
    counted = old.batching.samples if old.batching and old.pulled else 0
    return counted or old.pulled * layout.size


def _batches_before(old: TorchdataState, layout: Layout, samples: int) -> int:
    batches, rest = divmod(samples, layout.size)
    if rest and batches + 1 != old.pulled and not old.finished:
        raise refusal(f"it had delivered {samples} samples, which batches of {layout.size} cannot skip")
    return batches + bool(rest)


def _shuffle_in(parts: Parts) -> Mapping[str, Any] | None:
    """The state of the iterator of torchdata's `RandomSampler`."""
    state = parts.get("iterator")
    if not isinstance(state, Mapping) or state.keys() != {"generator", "yielded"}:
        return None
    try:
        torch.Generator().set_state(state["generator"])
    except (RuntimeError, TypeError) as error:
        raise StateError(f"the field 'generator' of torchdata's state is impossible: {error}") from error
    return state


def _is_redrawn(layout: Layout, place: Place) -> bool:
    return layout.table is not None and layout.table.draws and place.drawn is None


def _computed_place(
    layout: Layout, parts: Parts, samples: int, doubt: Callable[[str], None], old: TorchdataState
) -> Place:
    table, sampler, shuffle = layout.table, layout.sampler, _shuffle_in(parts)
    assert table is not None
    size = hand_of(table, Place()).size
    if old.batching and samples > size:
        raise refusal(f"it had delivered {samples} samples, and an epoch has {size} now")
    place = Place(min(samples, size))
    if shuffle:
        if not isinstance(sampler, torch.utils.data.RandomSampler):
            raise refusal(
                f"it was shuffled by a RandomSampler, and this loader has a {type(sampler).__name__}",
                "Finish this epoch with shuffle=True and without seed=",
            )
        if sampler.replacement or table.length != len(sampler.data_source):
            raise refusal(
                "torch's RandomSampler cannot take the state of torchdata's",
                "Import it from stateful_dataloader.sampler",
            )
        return place._replace(drawn=shuffle["generator"].numpy().tobytes(), direct=True, overrun=True)
    if parts and not (isinstance(sampler, CountingSampler) and parts.keys() == {"object"}):
        raise refusal(f"it has a state for the sampler, and {type(sampler).__name__} has no load_state_dict()")
    if table.draws and old.pulled + old.since:
        doubt(f"it does not hold the order that {type(sampler).__name__} drew, or was not shuffled at all")
    elif not parts and isinstance(sampler, CountingSampler) and not table.distributed:
        doubt(f"it was not written with a {type(sampler).__name__}")
    return place


def _track(old: TorchdataState, layout: Layout, parts: Parts, samples: int) -> Track:
    # A sampler may rewind itself when exhausted, so only a short batch shows that it was.
    ran_out = layout.lazy and samples % layout.size > 0 and samples // layout.size + 1 == old.pulled
    if old.finished and old.num_workers and not ran_out:  # Its snapshot is from before the end.
        return Track(ended=True, lead_in=track_inside(parts, old.pulled, since=old.since + 1))
    return track_at_end(parts) if old.finished or ran_out else track_inside(parts, old.pulled)
