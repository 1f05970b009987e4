"""What happens when a worker dies, a sample raises, or a dataset's state cannot be saved."""

import errno
import multiprocessing
import os
import signal
import threading
import time
import traceback
import warnings

import psutil
import pytest
import torch

from stateful_dataloader import ResumeWarning, StateError, StatefulDataLoader
from tests import data
from tests.loader.test_checkpoints import Metered, Unrepeatable
from tests.support import cut, epochs, eventually, indices, plain, resumed, seed_all, take


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def sabotaged(kind, action, at=13, times=1, length=40):
    """Return a dataset that calls `action` the first `times` times that any process loads item `at`."""
    left = multiprocessing.Value("i", times, lock=False)

    class Sabotaged(kind):
        def sample(self, item, *fields):
            sample = super().sample(item, *fields)
            if item == at and left.value:
                left.value -= 1
                action()
            return sample

    return Sabotaged(length, noisy=True)


def fail(error):
    def action():
        raise error

    return action


def start(loader):
    """Return a new iterator of the loader, and the worker processes that it started."""
    before = set(multiprocessing.active_children())
    iterator = iter(loader)
    return iterator, [psutil.Process(child.pid) for child in set(multiprocessing.active_children()) - before]


@pytest.mark.slow
@pytest.mark.parametrize("interval", ["auto", 3, None])
@pytest.mark.parametrize("kind", [data.Numbers, data.Counting, data.Stream, data.Deferred, data.OnIterator])
def test_a_worker_killed_in_a_sample_is_replaced_and_the_stream_is_unchanged(kind, interval, caplog):
    def run(times):
        seed_all(0)
        options = {"num_workers": 2, "persistent_workers": True, "snapshot_every_n_steps": interval}
        with StatefulDataLoader(sabotaged(kind, die, times=times), 2, **options) as loader:
            return epochs(loader, 2), loader.stats().restarts

    assert run(3) == (run(0)[0], 3)
    assert "was killed by SIGKILL" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("kind", [data.Counting, data.Deferred, data.Stream])
def test_idle_workers_killed_in_and_between_epochs_are_replaced(kind):
    def build():
        seed_all(0)
        return StatefulDataLoader(kind(30, noisy=True), 2, num_workers=2, persistent_workers=True)

    expected, loader = epochs(build(), 2), build()
    iterator, workers = start(loader)
    first = take(iterator, 3)
    workers[0].kill()
    time.sleep(0.1)  # No error may surface here, in the training step.
    first += plain(iterator)
    workers[1].kill()
    assert [first, plain(loader)] == expected
    assert loader.stats().restarts == 2


def test_a_worker_killed_while_sending_8_mb_is_replaced():
    class Heavy(data.Numbers):
        def __getitem__(self, index):
            return torch.full((1 << 20,), index)

    def without_shared_memory(worker):
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))  # so the batch is left half written in the socket

    for init in (None, without_shared_memory):
        loader = StatefulDataLoader(Heavy(8), None, num_workers=1, worker_init_fn=init)
        iterator, [worker] = start(loader)
        batches = [next(iterator)]
        time.sleep(0.2)
        worker.kill()
        batches += iterator
        assert [(int(batch.min()), int(batch.max())) for batch in batches] == [(n, n) for n in range(8)]
        assert loader.stats().restarts == 1


@pytest.mark.forks
def test_a_dead_worker_is_noticed_though_its_own_child_holds_its_socket():
    def fork_and_die():
        if os.fork() == 0:
            time.sleep(3)
            os._exit(0)
        die()

    loader = StatefulDataLoader(sabotaged(data.Numbers, fork_and_die), 2, num_workers=1, timeout=2.5)
    assert indices(plain(loader)) == list(range(40))


@pytest.mark.parametrize("restarts", [0, 2])
def test_too_many_deaths_on_one_batch_raise_and_lose_nothing(restarts):
    dataset = sabotaged(data.Numbers, die, times=restarts + 1)
    loader = StatefulDataLoader(dataset, 2, num_workers=2, max_worker_restarts=restarts)
    iterator = iter(loader)
    batches = take(iterator, 6)
    with pytest.raises(RuntimeError, match=r"worker 0 .*SIGKILL.*indices \[12, 13\]"):
        next(iterator)
    state = loader.state_dict()
    rest = plain(iterator)
    assert indices(batches + rest) == list(range(40))
    assert plain(resumed(loader, state)) == rest


@pytest.mark.parametrize("kind", [data.Numbers, data.Counting])
@pytest.mark.parametrize("dying", [0, 0.2])
def test_deaths_ahead_of_their_turn_count_for_their_batch_and_raise_in_its_place(kind, dying):
    class SlowStart(kind):
        def sample(self, item, *fields):
            time.sleep(0.3 if item in (2, 6) else 0)  # Meanwhile the other worker runs ahead, to its death.
            return super().sample(item, *fields)

    def die_slowly():
        time.sleep(dying)
        die()

    torch.manual_seed(0)
    loader = StatefulDataLoader(sabotaged(SlowStart, die_slowly, times=3), 2, num_workers=2, max_worker_restarts=2)
    iterator = iter(loader)
    batches = take(iterator, 6)
    with pytest.raises(RuntimeError, match=r"worker 0 .*SIGKILL.*indices \[12, 13\]"):
        next(iterator)
    found = batches + plain(iterator)
    torch.manual_seed(0)
    assert found == plain(StatefulDataLoader(kind(40, noisy=True), 2, num_workers=2))


def test_recovery_checks_its_replay_too():
    iterator, [worker] = start(StatefulDataLoader(Unrepeatable(50), num_workers=1))
    take(iterator, 3)
    worker.kill()
    with pytest.raises(StateError, match="other data"):
        plain(iterator)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["multiprocessing", "thread"])
@pytest.mark.filterwarnings("ignore::stateful_dataloader.ResumeWarning")
@pytest.mark.forks
def test_a_timeout_names_the_worker_and_the_indices_and_the_wait_can_go_on(method):
    go = multiprocessing.Value("b", lock=False)
    dataset = sabotaged(data.Numbers, lambda: eventually(lambda: go.value, 60), at=3)
    iterator = iter(StatefulDataLoader(dataset, 2, num_workers=2, timeout=1.5, worker_method=method))
    batches = take(iterator, 1)
    with pytest.raises(RuntimeError, match=r"timed out after 1.5 seconds.*worker 1.*\[2, 3\]"):
        next(iterator)
    go.value = True
    assert indices(batches + plain(iterator)) == list(range(40))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["multiprocessing", "thread"])
@pytest.mark.parametrize("is_stream", [False, True])
def test_leaving_a_loop_cancels_between_samples(method, is_stream):
    class Slow(Metered):
        def __getitem__(self, index):
            time.sleep(0.05 * (index >= 400))
            return self.sample(index)

    samples = Slow(2000)

    class Stream(data.Stream):
        def __iter__(self):
            return map(samples.__getitem__, range(2000))

    iterator = iter(StatefulDataLoader(Stream(0) if is_stream else samples, 400, num_workers=1, worker_method=method))
    next(iterator)
    del iterator
    loaded = sum(samples.loaded.get_obj())
    time.sleep(0.3)
    assert sum(samples.loaded.get_obj()) <= loaded + 1 < 500


@pytest.mark.timeout(30)
@pytest.mark.forks
def test_close_does_not_wait_for_a_sample_that_never_returns_and_wakes_a_waiting_thread():
    loader = StatefulDataLoader(sabotaged(data.Numbers, threading.Event().wait, at=2), 2, num_workers=2)
    iterator, workers = start(loader)
    next(iterator)
    threading.Timer(0.3, loader.close).start()
    with pytest.raises(RuntimeError, match="closed"):
        next(iterator)
    assert eventually(lambda: not any(worker.is_running() for worker in workers))
    assert loader.progress.batches == 1


class Fussy(Exception):
    """An exception that cannot be pickled: it has a custom constructor, and holds a lock."""

    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")
        self.code, self.lock = code, threading.Lock()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "make",
    [lambda: ValueError("bad"), lambda: KeyError("bad"), lambda: OSError(errno.EIO, "bad"), lambda: Fussy(7, "bad")],
)
@pytest.mark.forks
def test_an_exception_keeps_its_type_and_gains_the_traceback_and_the_index(make, workers):
    error = make()
    with pytest.raises(type(error)) as caught:
        plain(StatefulDataLoader(sabotaged(data.Numbers, fail(error)), 2, num_workers=workers))
    assert type(caught.value) is type(error)
    shown = "".join(traceback.format_exception(caught.value))
    assert all(part in shown for part in ("bad", "index 13", "in action"))
    assert [getattr(caught.value, name, None) for name in ("errno", "code")] == [
        getattr(error, name, None) for name in ("errno", "code")
    ]


@pytest.mark.parametrize("workers", [0, 2])
def test_stop_iteration_from_a_sample_does_not_end_the_epoch_in_silence(workers):
    with pytest.raises(RuntimeError, match="StopIteration"):
        plain(StatefulDataLoader(sabotaged(data.Numbers, fail(StopIteration())), 2, num_workers=workers))


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("interval", ["auto", 3])
@pytest.mark.parametrize("kind", [data.Numbers, data.Counting, data.OwnIterator])
def test_an_error_costs_one_batch_and_a_checkpoint_taken_then_retries_it(kind, interval, workers):
    def build(times):
        seed_all(0)
        dataset = sabotaged(kind, fail(ValueError("bad")), times=times, length=48)
        return StatefulDataLoader(dataset, 2, num_workers=workers, snapshot_every_n_steps=interval)

    clean, loader, before = plain(build(0)), build(1), []
    iterator = iter(loader)
    with pytest.raises(ValueError, match="bad"):
        for batch in iterator:
            before.append(batch.tolist())
    at_error, after = loader.state_dict(), take(iterator, 1)
    later = loader.state_dict()
    after += plain(iterator)
    assert set(range(48)) - set(indices(before + after)) <= set(indices([clean[len(before)]]))
    assert before + plain(resumed(build(0), at_error)) == clean
    assert plain(resumed(build(0), later)) == after[1:]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_checkpoint_after_a_generator_has_raised_retries_the_batch(workers):
    def build(times):
        seed_all(0)
        return StatefulDataLoader(sabotaged(data.Rewinding, fail(OSError()), times=times), 2, num_workers=workers)

    clean, loader, batches = plain(build(0)), build(1), []
    with pytest.raises(OSError, match="of its stream"):
        for batch in loader:
            batches.append(batch.tolist())
    state = loader.state_dict()
    assert batches + plain(resumed(build(0), state)) == clean


@pytest.mark.parametrize("workers", [0, 2])
def test_a_samplers_error_comes_in_its_turn_and_loses_nothing(workers):
    class Flaky(data.Shuffled):
        failures = 1

        def __iter__(self):
            for index in range(20):
                if index == 11 and self.failures:
                    self.failures -= 1
                    raise OSError("flaky")
                yield index

    iterator = iter(StatefulDataLoader(data.Numbers(20), 2, sampler=Flaky(20), num_workers=workers))
    batches = take(iterator, 5)
    with pytest.raises(OSError, match="flaky"):
        next(iterator)
    assert indices(batches + plain(iterator)) == list(range(20))


def test_an_error_in_worker_init_fn_is_raised_by_iter():
    with pytest.raises(ZeroDivisionError, match="while starting"):
        iter(StatefulDataLoader(range(4), num_workers=2, worker_init_fn=lambda worker: 1 / worker))


def test_iter_leaves_a_timeout_in_worker_init_fn_to_next():
    loader = StatefulDataLoader(range(4), num_workers=1, timeout=0.05, worker_init_fn=lambda worker: time.sleep(1))
    batches = iter(loader)
    with pytest.raises(RuntimeError, match="timed out"):
        next(batches)


class Holey(data.Numbers):
    def __init__(self, length, bad):
        super().__init__(length, noisy=True)
        self.bad = bad

    def __getitem__(self, index):
        if index in self.bad:
            raise OSError(f"corrupt {index}")
        return self.sample(index)


class HoleyAtOnce(Holey):
    def __getitems__(self, chosen):
        return [self[index] for index in chosen]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [Holey, HoleyAtOnce])
def test_skip_drops_only_the_failing_samples_and_resumes(kind, workers, caplog):
    bad = {1, 6, 7, 8, 19}

    def build():
        seed_all(0)
        return StatefulDataLoader(kind(20, bad), 3, num_workers=workers, on_error="skip")

    loader = build()
    batches = plain(loader)
    assert indices(batches) == sorted(set(range(20)) - bad)
    assert loader.stats().skipped_samples == caplog.text.count("corrupt") == 5
    for count in (1, 2, 3):
        assert plain(resumed(build(), cut(build(), count)[1])) == batches[count:]


def test_skip_gives_up_after_a_hundred_failures_in_a_row():
    assert len(plain(StatefulDataLoader(Holey(300, set(range(300)) - {99, 199, 299}), 7, on_error="skip"))) == 3
    with pytest.raises(RuntimeError, match=r"100 samples in a row.*corrupt 104"):
        plain(StatefulDataLoader(Holey(300, range(5, 300)), 7, num_workers=2, on_error="skip"))


@pytest.mark.forks
def test_an_unpicklable_sample_says_where_it_is_and_costs_one_batch():
    dataset = [{"meta": [0, threading.Lock() if index == 3 else 0]} for index in range(6)]
    iterator = iter(StatefulDataLoader(dataset, 2, num_workers=1, collate_fn=list))
    next(iterator)
    with pytest.raises(TypeError, match=r"(?s)batch\[1\]\['meta'\]\[1\] cannot be pickled.*indices \[2, 3\]"):
        next(iterator)
    assert list(iterator) == [dataset[4:]]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("extra", "message"), [(lambda: {"io": {"lock": threading.Lock()}}, r"\['io'\]\['lock'\]"), (lambda: 1 / 0, "Zero")]
)
def test_a_state_that_cannot_be_taken_still_trains_with_one_warning(extra, message, workers):
    class Broken(data.Rewinding):
        def state_dict(self):
            return super().state_dict() | extra()

    loader = StatefulDataLoader(Broken(20), 2, num_workers=workers)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert sorted(indices(plain(loader))) == list(range(20))
        with pytest.raises(StateError, match=message):
            loader.state_dict()
        take(loader, 3)
    assert [warning.category for warning in caught].count(ResumeWarning) == 1
    with pytest.raises(StateError, match=message):
        loader.state_dict()


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_a_snapshot_that_fails_once_drops_no_batch_and_spoils_no_checkpoint(workers):
    class Hiccup(data.Rewinding):
        def state_dict(self):
            if self.cursor == 6:
                raise OSError("busy")
            return super().state_dict()

    def build():
        seed_all(0)
        return StatefulDataLoader(Hiccup(24, noisy=True), 2, num_workers=workers)

    loader = build()
    with pytest.warns(ResumeWarning, match="busy"):
        batches, states = zip(*((batch.tolist(), loader.state_dict()) for batch in loader), strict=True)
        assert sorted(indices(batches)) == list(range(24))
        for done, state in enumerate(states, 1):
            assert plain(resumed(build(), state)) == list(batches[done:])
