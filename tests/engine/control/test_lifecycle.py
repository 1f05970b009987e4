"""The life cycle alone: values in, values out, and no dataset or process anywhere."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stateful_dataloader.checkpoint.records import Checkpoint, EpochConfig, EpochState, RngState, Signature
from stateful_dataloader.engine.control.lifecycle import (
    TRANSITIONS,
    EpochStatus,
    Event,
    IteratorId,
    LoaderStatus,
    Phase,
    phase_after,
)
from tests.support import ROOT

FIRST_TRY = RngState({"torch": b"first"})
SECOND_TRY = RngState({"torch": b"second"})


def state(batches=0, epoch=3, finished=False):
    return EpochState(EpochConfig(epoch), batches=batches, finished=finished)


def ready(batches=2):
    return EpochStatus(Phase.READY, state(batches), fetches=batches)


def loaded(batches=2, finished=False):
    return EpochStatus(Phase.LOADED, state(batches, finished=finished))


def after_a_batch(status):
    return status.fetching(FIRST_TRY).delivered(state(status.state.batches + 1))


def checkpoint(finished=False, skip=0):
    return Checkpoint(Signature(), state(2, finished=finished), next_epoch=4, skip=skip)


IN_EPOCH_3 = LoaderStatus().started(3)


def test_every_phase_can_be_stopped_and_stopping_twice_changes_nothing():
    for phase in Phase:
        once = phase_after(phase, Event.STOP)
        assert phase_after(once, Event.STOP) is once
        assert once in (Phase.IDLE, Phase.LOADED, Phase.STOPPED)


def test_a_fetch_has_an_outcome_even_if_a_signal_handler_stops_it_half_way():
    fetching = [moves[Event.FETCH] for moves in TRANSITIONS.values() if Event.FETCH in moves]
    for phase, outcome in itertools.product(fetching, (Event.DELIVER, Event.FAIL, Event.END)):
        assert phase_after(phase, outcome) in (Phase.READY, Phase.FAILED, Phase.IDLE)
        assert phase_after(phase_after(phase, Event.STOP), outcome) not in (Phase.READY, Phase.FAILED)


@pytest.mark.parametrize(("phase", "event"), [(Phase.IDLE, Event.FETCH), (Phase.READY, Event.DELIVER)])
def test_an_impossible_transition_is_an_error_that_names_it(phase, event):
    with pytest.raises(RuntimeError, match=f"{phase.name} cannot {event.name}"):
        phase_after(phase, event)


def test_the_docs_draw_every_phase():
    diagram = (ROOT / "docs" / "internals.md").read_text()
    assert [phase.name for phase in Phase if phase.name not in diagram] == []


def test_only_a_delivery_moves_the_state():
    fetching = ready().fetching(FIRST_TRY)
    assert fetching.state == fetching.failed().state == ready().state
    assert not fetching.objects_are_current
    delivered = fetching.delivered(state(3))
    assert (delivered.phase, delivered.state, delivered.objects_are_current) == (Phase.READY, state(3), True)


def test_the_generators_of_the_first_try_are_kept_until_a_batch_is_delivered():
    again = ready().fetching(FIRST_TRY).failed().fetching(SECOND_TRY)
    assert again.rng_before == again.stopped(again.state).rng_before == FIRST_TRY
    assert again.delivered(state(3)).rng_before is None


def test_a_fetch_that_was_cut_short_spoils_the_scheduler_and_one_that_failed_does_not():
    fetching = ready().fetching(FIRST_TRY)
    assert not fetching.can_keep_scheduler
    assert fetching.failed().can_keep_scheduler


def test_a_loaded_epoch_waits_for_an_iterator_until_a_fetch_has_an_outcome():
    starting = loaded().fetching(FIRST_TRY)
    assert loaded().stopped(state()).awaits_iterator
    assert starting.awaits_iterator
    assert starting.stopped(state()).awaits_iterator
    assert not any(after.awaits_iterator for after in (starting.delivered(state()), starting.failed()))


def test_the_objects_are_restored_at_the_load_only_between_epochs():
    assert loaded(finished=True).objects_are_current
    assert not loaded().objects_are_current


def test_the_epoch_is_the_running_one_and_then_the_next():
    assert IN_EPOCH_3.epoch(ready()) == 3
    assert IN_EPOCH_3.epoch(ready().stopped(state(2))) == 3
    assert IN_EPOCH_3.epoch(ready().fetching(FIRST_TRY).ended(state(2))) == 4


def test_naming_the_next_epoch_leaves_this_one_until_it_is_read_again():
    named = IN_EPOCH_3.named(7, ready(), {})
    assert named.epoch(ready()) == named.epoch(ready().stopped(state(2))) == 7
    assert named.epoch(after_a_batch(ready())) == 3
    assert named.next_epoch == 7


@pytest.mark.parametrize(("name", "next_epoch", "is_later"), [(3, 4, False), (4, 4, True), (1, 1, False)])
def test_a_loaded_epoch_is_finished_first_whatever_is_named(name, next_epoch, is_later):
    named = LoaderStatus().loaded(checkpoint(), is_unused=True).named(name, loaded(), {})
    assert (named.epoch(loaded()), named.next_epoch, named.names_later_epoch(loaded())) == (3, next_epoch, is_later)


@pytest.mark.parametrize("is_unused", [True, False])
def test_a_naming_from_before_the_load_counts_on_an_unused_loader_only(is_unused):
    status = LoaderStatus().named(4, ready(), {}).loaded(checkpoint(), is_unused)
    assert status.names_later_epoch(loaded()) == is_unused


def test_its_own_number_between_iter_and_next_means_this_epoch():
    status = IN_EPOCH_3.named(3, ready(0), {}).at_first_fetch(ready(0))
    assert status == IN_EPOCH_3


def test_a_skip_belongs_to_the_epoch_that_was_current_when_it_was_asked_for():
    before = ready().skipping(5)
    assert IN_EPOCH_3.skip_in_next_epoch(before) == 0
    named = IN_EPOCH_3.named(4, before, {})
    assert named.skip_in_next_epoch(before) == 0
    assert named.skip_in_next_epoch(before.skipping(2)) == 2
    ended = before.fetching(FIRST_TRY).ended(state(2))
    assert named.skip_in_next_epoch(ended) == 0
    assert named.skip_in_next_epoch(ended.skipping(1)) == 1


def test_the_checkpoint_served_while_starting_follows_what_the_user_asks_meanwhile():
    idle = EpochStatus(Phase.IDLE, state(finished=True))
    failed = IN_EPOCH_3.pinning(checkpoint(finished=True)).start_failed(idle)
    status = failed.named(9, idle, {"sampler": 9}).skipping(2, idle)
    assert (
        status.pinned_checkpoint.next_epoch,
        status.pinned_checkpoint.object_epochs,
        status.pinned_checkpoint.skip,
    ) == (9, {"sampler": 9}, 2)
    assert status.started(9).pinned_checkpoint is None
    assert status.start_failed(ready()).pinned_checkpoint is None


@given(st.lists(st.sampled_from(["iter", "close", "start", "name"])))
def test_an_iterator_is_accepted_until_the_next_close_and_only_the_last_is_the_newest(actions):
    status, live, dead = LoaderStatus(), [], []
    for action in actions:
        if action == "iter":
            status = status.following(IteratorId(status.followed_id.generation, len(live + dead) + 1))
            live.append(status.followed_id)
        elif action == "close":
            status, live, dead = status.closed(), [], dead + live
        else:
            status = status.started(1) if action == "start" else status.named(1, ready(), {})
    assert all(map(status.accepts, live))
    assert not any(map(status.accepts, dead))
    assert [iterator_id for iterator_id in live + dead if iterator_id == status.followed_id] == live[-1:]
