"""The scheduler on an inline pool, with several logical workers and no process or thread."""

import pytest

from stateful_dataloader import StatefulDataLoader
from stateful_dataloader.checkpoint.records import EpochConfig, EpochState, SamplerState, new_workers
from stateful_dataloader.engine.control.builder import EpochBuilder
from stateful_dataloader.engine.control.scheduler import MAX_FAILURES_IN_A_ROW, Delivery, FetchError
from stateful_dataloader.engine.control.user_objects import UserObjects
from stateful_dataloader.engine.pools import InlinePool
from stateful_dataloader.engine.rng.main import MainRng
from stateful_dataloader.engine.tuning.stats import Meter
from tests import data


@pytest.fixture(params=["asked one by one", "prefetching"], autouse=True)
def is_prefetching(request, monkeypatch):
    """An inline pool that does not say so is sent tasks ahead, as the others are."""
    monkeypatch.setattr(InlinePool, "is_inline", request.param != "prefetching")
    return request.param == "prefetching"


def scheduler_for(dataset, state=None, workers=3, **options):
    """A loader without workers runs the saved ones inline, if they have a state to keep."""
    settings = StatefulDataLoader(dataset, **{"batch_size": 2} | options)._loader_settings()
    objects = UserObjects(settings)
    builder = EpochBuilder(settings, objects, MainRng(settings, objects.generators), Meter(), pytest.fail, {})
    config = EpochConfig(epoch=0, num_workers=workers, batch_size=2)
    return builder.resume(state or EpochState(config, SamplerState(), new_workers(workers)), skip=0)


def deliveries(scheduler):
    return list(iter(scheduler.next, None))


def committed(scheduler, state):
    if not state.prefetched:
        return state
    return state._replace(sampler=scheduler.reader.batching.put_back(state.sampler, state.prefetched), prefetched=())


class Faulty(data.Counting):
    def __init__(self, length, bad):
        super().__init__(length)
        self.bad = bad

    def __getitem__(self, index):
        if index in self.bad:
            raise KeyError(index)
        return super().__getitem__(index)


def test_batches_come_in_the_samplers_order_and_the_workers_take_turns():
    found = deliveries(scheduler_for(data.Counting(9)))
    assert [each.indices for each in found] == [[0, 1], [2, 3], [4, 5], [6, 7], [8]]
    assert [each.state.turn for each in found] == [1, 2, 0, 1, 2]
    assert found[3].batch[:, 1].tolist() == [0 + 1 + 6, 0 + 1 + 6 + 7]  # what worker 0 alone has seen
    assert (found[-1].state.batches, found[-1].state.samples) == (5, 9)


def test_a_state_holds_no_step_that_was_only_prefetched(is_prefetching):
    state = scheduler_for(data.Counting(40)).next().state
    assert [worker.steps for worker in state.workers] == [1, 0, 0]
    assert len(state.prefetched) == (6 if is_prefetching else 0)


def test_a_stream_that_has_ended_loses_its_turn():
    found = deliveries(scheduler_for(data.Stream(11), workers=2))
    assert [each.batch[:, 0].tolist() for each in found] == [[0, 2], [1, 4], [3, 5], [7, 10], [6, 8], [9]]
    assert {each.indices for each in found} == {None}


@pytest.mark.slow
@pytest.mark.parametrize("kind", [data.Counting, data.Stream, data.Rewinding, data.OnIterator])
@pytest.mark.parametrize("interval", [1, 3])
def test_a_new_scheduler_from_any_state_goes_on_as_the_old_one_did(kind, interval):
    first = scheduler_for(kind(17, noisy=True), snapshot_every_n_steps=interval)
    found = deliveries(first)
    for done, delivery in enumerate(found, 1):
        second = scheduler_for(kind(17, noisy=True), committed(first, delivery.state), snapshot_every_n_steps=interval)
        assert [each.batch.tolist() for each in deliveries(second)] == [each.batch.tolist() for each in found[done:]]


def test_a_datasets_error_is_a_setback_that_costs_one_batch():
    outcomes = deliveries(scheduler_for(Faulty(6, bad={3})))
    assert list(map(type, outcomes)) == [Delivery, FetchError, Delivery]
    assert isinstance(outcomes[1].error, KeyError)
    assert (outcomes[2].state.batches, outcomes[2].state.samples) == (3, 4)


def test_a_samplers_error_is_raised_in_its_turn():
    def sampler():
        yield from range(4)
        raise OSError("no more")

    scheduler = scheduler_for(data.Counting(9), sampler=sampler())
    assert [scheduler.next().indices, scheduler.next().indices] == [[0, 1], [2, 3]]
    with pytest.raises(OSError, match="no more"):
        scheduler.next()


def test_skipped_samples_are_left_out_until_too_many_fail_in_a_row():
    scheduler = scheduler_for(Faulty(999, bad={1, *range(4, 4 + MAX_FAILURES_IN_A_ROW)}), on_error="skip")
    first = scheduler.next()
    assert (first.batch[:, 0].tolist(), first.state.samples, first.state.failures) == ([0], 1, 1)
    assert scheduler.next().state.failures == 0
    with pytest.raises(RuntimeError, match="100 samples in a row"):
        scheduler.next()


@pytest.mark.parametrize("batches", [1, 4, 8])
def test_skipped_tasks_reach_no_workers_state(batches):
    scheduler = scheduler_for(data.Counting(40))
    scheduler.skip_tasks(batches)
    delivery = scheduler.next()
    first = 2 * batches
    assert delivery.batch[:, :2].tolist() == [[first, first], [first + 1, 2 * first + 1]]
    assert (delivery.state.batches, delivery.state.turn) == (batches + 1, (batches + 1) % 3)
