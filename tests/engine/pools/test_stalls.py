"""A silent worker has its stack logged, and under `stall_timeout` is replaced."""

import ctypes
import itertools
import multiprocessing
import os
import signal
import time

import pytest
from torch.utils.data import IterableDataset

from stateful_dataloader import ShardedStream, StatefulDataLoader, get_worker_info, nodes
from tests import data
from tests.engine.tuning.support import Uneven, own_draw
from tests.support import cut, eventually, plain, resumed, seed_all

pytestmark = pytest.mark.slow


def asleep():
    time.sleep(60)


def in_native_code_with_the_gil():
    libc = ctypes.PyDLL(None)
    while True:
        libc.sleep(60)


def stopped():
    os.kill(os.getpid(), signal.SIGSTOP)


def stuck_once(mark, how):
    """Return a dataset that calls `how` the first time that index 5 is loaded, and writes its pid to `mark`."""

    def extra(index):
        if index == 5 and not mark.exists():
            mark.write_text(str(os.getpid()))
            how()
        return own_draw()

    return Uneven(16, extra)


def batches(dataset, **options):
    seed_all(0)
    with StatefulDataLoader(dataset, 2, num_workers=2, collate_fn=list, **options) as loader:
        return list(loader), loader.stats().restarts


@pytest.mark.parametrize("how", [asleep, in_native_code_with_the_gil, stopped])
@pytest.mark.parametrize("options", [{}, {"seed": 0}, {"seed": 0, "threads_per_worker": 4}])
def test_a_stalled_process_shows_its_stack_and_is_replaced(tmp_path, caplog, how, options):
    dataset = stuck_once(tmp_path / "mark", how)
    found, restarts = batches(dataset, stall_timeout=1, **options)
    assert restarts >= 1
    assert found == batches(dataset, **options)[0]
    assert ("has been stopped" if how is stopped else f"in {how.__name__}") in caplog.text
    assert "has been silent for" in caplog.text
    assert "threads_per_worker" in options or "indices [4, 5]" in caplog.text
    assert not os.path.exists(f"/proc/{(tmp_path / 'mark').read_text()}")


def test_a_stalled_thread_is_left_behind_and_its_late_batch_is_not_heard(tmp_path, caplog):
    tries = []

    def until_replaced(index):
        if index == 5:
            tries.append(index)
            eventually(lambda: len(tries) > 1)
        time.sleep(0.02)

    dataset = Uneven(32, until_replaced)
    assert batches(dataset, stall_timeout=1, worker_method="thread")[0] == batches(dataset, worker_method="thread")[0]
    assert "in until_replaced" in caplog.text


def test_a_stream_goes_on_from_where_its_stalled_worker_was(tmp_path):
    class Stalling(data.Rewinding):
        def __iter__(self):
            for count, sample in enumerate(super().__iter__()):
                if count == 5 and not (tmp_path / "mark").exists():
                    (tmp_path / "mark").touch()
                    asleep()
                yield sample

    def run():
        seed_all(0)
        return plain(StatefulDataLoader(Stalling(30, noisy=True), 2, num_workers=2, stall_timeout=1))

    assert run() == run()


def test_without_a_limit_a_silence_is_reported_once_and_disturbs_nothing(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("stateful_dataloader.engine.pools.restarts.REPORT_AFTER", 1.0)

    def native_wait(index):
        return ctypes.CDLL(None).usleep(3_000_000 * (index == 5))  # A signal would cut it short, and give -1.

    found, restarts = batches(Uneven(8, native_wait))
    assert (found[2], restarts) == ([[4, 0], [5, 0]], 0)
    [report] = [message for message in caplog.messages if "indices [4, 5]" in message]
    assert "in native_wait" in report
    assert "stall_timeout=" in report


def test_a_batch_that_always_stalls_is_an_error_that_names_it():
    dataset = Uneven(8, lambda index: index == 3 and asleep())
    with pytest.raises(RuntimeError, match=r"worker 1 .*stall_timeout=0.5 .*indices \[2, 3\].*raise stall_timeout"):
        batches(dataset, stall_timeout=0.5, max_worker_restarts=1)


def test_time_in_which_the_trainer_does_not_wait_is_no_silence():
    dataset = Uneven(2, lambda index: time.sleep(2.5 * index) or 0)
    with StatefulDataLoader(dataset, num_workers=1, stall_timeout=2) as loader:
        for count, _ in enumerate(loader):
            time.sleep(2 * (not count))
        assert loader.stats().restarts == 0


def test_a_process_is_not_given_up_for_the_time_that_its_imports_take():
    loader = StatefulDataLoader(range(4), 2, num_workers=1, stall_timeout=0.5, multiprocessing_context="spawn")
    assert (plain(loader), loader.stats().restarts) == ([[0, 1], [2, 3]], 0)


def start_slowly(worker):
    time.sleep(0.5)


class SlowToLoad(data.Numbers):
    def __setstate__(self, state):
        time.sleep(2 * (multiprocessing.current_process().name != "MainProcess"))
        self.__dict__.update(state)


def test_the_limit_counts_from_when_a_new_process_has_loaded_its_dataset():
    options = {"worker_init_fn": start_slowly, "multiprocessing_context": "spawn", "max_worker_restarts": 0}
    assert len(list(StatefulDataLoader(SlowToLoad(4), 2, num_workers=1, stall_timeout=1.5, **options))) == 2


def test_thread_workers_are_not_warned_of_as_too_many_processes(recwarn):
    count = 2 * os.cpu_count() + 1
    assert len(list(StatefulDataLoader(range(4), num_workers=count, worker_method="thread"))) == 4
    assert not recwarn.list
    with pytest.warns(UserWarning, match="This DataLoader will create"):
        StatefulDataLoader(range(4), num_workers=count)


def slowly(shard):
    for row in range(100):
        time.sleep(0.03)
        yield row


class SlowStream(IterableDataset):
    def __iter__(self):
        get_worker_info()
        return slowly(0)


class SkipsForward(IterableDataset):
    """A stream that skips to a loaded position only when it is iterated, as Hugging Face's streams do."""

    taken = 0

    def __iter__(self):
        get_worker_info()
        for row in itertools.islice(slowly(0), self.taken, None):
            self.taken += 1
            yield row

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.taken = state["taken"]


RESUMED = {
    "own skipping": SkipsForward,
    "node's own skipping": lambda: nodes.IterableWrapper(SkipsForward(), sharded=True),
    "shard": lambda: ShardedStream(slowly, [0]),
    "replayed stream": SlowStream,
    "prefetched shard": lambda: nodes.Prefetcher(nodes.IterableWrapper(ShardedStream(slowly, [0])), 2),
    "node's replay": lambda: nodes.IterableWrapper(SlowStream(), sharded=True),
}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {"stall_timeout": 1}) for kind in RESUMED),
        ("shard", {"stall_timeout": 1, "worker_method": "thread"}),
        ("shard", {"timeout": 1}),
    ],
)
def test_going_back_to_a_place_deep_in_the_data_is_no_silence(kind, options):
    loader, other = (StatefulDataLoader(RESUMED[kind](), 2, num_workers=1, **each) for each in ({}, options))
    with loader, other:
        _, state = cut(loader, 30)
        assert next(iter(resumed(other, state))).tolist() == [60, 61]
        assert other.stats().restarts == 0


def test_a_stall_on_the_way_back_is_still_one(tmp_path):
    def read(shard):
        for row in slowly(shard):
            yield asleep() if row == 5 and (tmp_path / "mark").exists() else row

    options = {"num_workers": 1, "stall_timeout": 0.5, "max_worker_restarts": 0}
    _, state = cut(StatefulDataLoader(ShardedStream(read, [0]), 10, **options), 1)
    (tmp_path / "mark").touch()
    with pytest.raises(RuntimeError, match=r"stall_timeout=0\.5"):
        next(iter(resumed(StatefulDataLoader(ShardedStream(read, [0]), 10, **options), state)))
