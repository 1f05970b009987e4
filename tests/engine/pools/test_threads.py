"""Workers in threads (`worker_method="thread"`) give the batches that processes give."""

import threading
import warnings

import pytest
import torch

from stateful_dataloader import ResumeWarning, StatefulDataLoader, get_worker_info
from tests import data
from tests.support import cut, epochs, eventually, plain, resumed, seed_all


def draw():
    return int(torch.randint(1 << 30, (), generator=get_worker_info().generator))


class Augmented(data.Numbers):
    def __getitem__(self, index):
        return torch.tensor([index, get_worker_info().id, draw()])


class Sharded(data.Stream):
    def __iter__(self):
        info = get_worker_info()
        return data.Cursor(range(info.id, self.length, info.num_workers), lambda item: torch.tensor([item, draw()]))


@pytest.mark.slow
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("kind", [Augmented, Sharded])
def test_threads_give_what_processes_give_and_resume(kind, seed, persistent):
    def build(method):
        options = {"num_workers": 3, "persistent_workers": persistent, "seed": seed, "worker_method": method}
        return StatefulDataLoader(kind(31), 2, shuffle=kind is Augmented, **options)

    seed_all(0)
    expected = epochs(build("multiprocessing"), 2)
    seed_all(0)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ResumeWarning)
        first, state = cut(build("thread"), 5)
        for method in ("thread", "multiprocessing"):
            rest, second = epochs(resumed(build(method), state), 2)
            assert [first + rest, second] == expected


def test_samples_are_loaded_side_by_side():
    class Meeting(data.Numbers):
        barrier = threading.Barrier(4, timeout=30)

        def __getitem__(self, index):
            self.barrier.wait()
            return index

    assert plain(StatefulDataLoader(Meeting(8), num_workers=4, worker_method="thread")) == [[n] for n in range(8)]


def test_a_global_draw_warns_once_and_the_trainers_own_draws_do_not():
    with pytest.warns(ResumeWarning, match="global random generator") as caught:
        epochs(StatefulDataLoader(data.Numbers(8, noisy=True), num_workers=2, worker_method="thread"), 2)
    assert len([warning for warning in caught if warning.category is ResumeWarning]) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error", ResumeWarning)
        for _ in StatefulDataLoader(data.Numbers(30), shuffle=True, num_workers=2, worker_method="thread"):
            data.noise()


def test_a_stream_that_threads_would_duplicate_is_refused():
    with pytest.raises(RuntimeError, match=r"whole stream.*stateful_dataloader.get_worker_info"):
        next(iter(StatefulDataLoader(data.Stream(8), num_workers=2, worker_method="thread")))
    assert len(plain(StatefulDataLoader(data.Stream(8), num_workers=1, worker_method="thread"))) == 8


def test_a_stream_that_cannot_be_copied_says_what_to_do():
    dataset = Sharded(4)
    dataset.lock = threading.Lock()
    with pytest.raises(TypeError, match="__deepcopy__"):
        iter(StatefulDataLoader(dataset, num_workers=2, worker_method="thread"))


def test_errors_keep_their_type_and_threads_end_with_the_loop():
    before = threading.active_count()
    iterator = iter(StatefulDataLoader({0: 0, 2: 2}, None, sampler=range(3), num_workers=2, worker_method="thread"))
    assert next(iterator) == 0
    with pytest.raises(KeyError, match="index 1"):
        next(iterator)
    assert next(iterator) == 2
    del iterator
    assert eventually(lambda: threading.active_count() <= before)


def test_threads_never_set_a_shared_dataset_back_to_an_earlier_epoch():
    class Epochal(data.Numbers):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __getitem__(self, index):
            return self.epoch

    with StatefulDataLoader(Epochal(4), 2, num_workers=2, persistent_workers=True, worker_method="thread") as loader:
        loader.set_epoch(1)
        iter(loader)
        loader.set_epoch(2)
        assert plain(loader) == [[2, 2], [2, 2]]
