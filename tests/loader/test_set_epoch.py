"""A `set_epoch` that decides the epoch's order, from its number, from a generator, or by shuffling in place."""

import contextlib
import copy
import itertools
import os
import random
import signal
import threading

import pytest
from torch.utils.data import ChainDataset, DistributedSampler, IterableDataset

from stateful_dataloader import DataLoader, get_worker_info
from tests.support import cut, global_states, plain, resumed, seed_all, through_disk

pytestmark = [pytest.mark.forks, pytest.mark.filterwarnings("error::stateful_dataloader.ResumeWarning")]

LENGTH = 8
PERSISTENT = {"num_workers": 2, "persistent_workers": True}


class Ordered:
    def __init__(self, source, in_place=False):
        self.source, self.in_place = source, in_place
        self.epoch, self.order, self.rng = 0, list(range(LENGTH)), random.Random(3)

    def set_epoch(self, epoch):
        self.epoch = epoch
        if not self.in_place:
            self.order = list(range(LENGTH))
        {"number": random.Random(epoch), "global": random, "own": self.rng}[self.source].shuffle(self.order)

    def __len__(self):
        return LENGTH


class Dataset(Ordered):
    def __getitem__(self, index):
        return self.order[index]


class Sampler(Ordered):
    def __iter__(self):
        return iter(self.order)


class Stream(Ordered, IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return iter(self.order[worker.id :: worker.num_workers] if worker else self.order)


class Positioned(Stream):
    """Its state is its position, without the order."""

    position = 0

    def __iter__(self):
        share = list(super().__iter__())
        while self.position < len(share):
            self.position += 1
            yield share[self.position - 1]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def build(target, **options):
    if isinstance(target, Sampler):
        return DataLoader(range(LENGTH), 2, sampler=target, **options)
    return DataLoader(target, 2, **options)


def train(loader, sets_twice):
    """Yield each batch, and None at the top and the end of each epoch. The model draws at every step."""
    for epoch in loader.epochs(3):
        if sets_twice:
            loader.set_epoch(epoch)
        yield None
        for batch in loader:
            random.random()
            yield batch.tolist()
        yield None


def assert_resumes_everywhere(make, every=1, sets_twice=False):
    seed_all(0)
    with contextlib.closing(make()) as loader:
        steps, states = zip(
            *[(step, through_disk(loader.state_dict())) for step in train(loader, sets_twice)], strict=True
        )
    for place in range(0, len(steps), every):
        seed_all(0)
        with contextlib.closing(resumed(make(), states[place])) as loader:
            assert list(filter(None, train(loader, sets_twice))) == list(filter(None, steps[place + 1 :])), place


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("source", ["number", "global", "own"])
@pytest.mark.parametrize("kind", [Dataset, Sampler, Stream])
def test_an_order_that_is_drawn_for_each_epoch_resumes(kind, source, seed):
    assert_resumes_everywhere(lambda: build(kind(source), seed=seed))


@pytest.mark.parametrize("source", ["number", "global", "own"])
def test_a_samplers_list_that_is_shuffled_in_place_resumes(source):
    assert_resumes_everywhere(lambda: build(Sampler(source, in_place=True)))


def test_both_resume_with_persistent_workers():
    assert_resumes_everywhere(lambda: build(Sampler("number", in_place=True), **PERSISTENT), every=3)
    assert_resumes_everywhere(lambda: build(Dataset("global"), seed=1, **PERSISTENT), every=3)


@pytest.mark.parametrize("source", ["global", "own"])
def test_a_script_may_set_each_epoch_twice(source):
    assert_resumes_everywhere(lambda: build(Dataset(source)), sets_twice=True)


@pytest.mark.parametrize("method", ["multiprocessing", "thread"])
def test_a_worker_that_had_ended_at_the_save_gets_the_next_epoch(method):
    class ShowsNoEpoch(Stream):
        def set_epoch(self, epoch):
            super().set_epoch(epoch)
            del self.epoch

    def make():
        stream = ShowsNoEpoch("global")
        del stream.epoch
        return DataLoader(stream, 3, worker_method=method, **PERSISTENT)

    assert_resumes_everywhere(make)


class Refills(Sampler):
    def set_epoch(self, epoch):
        self.order[:] = random.Random(epoch).sample(range(LENGTH), LENGTH // 2)


@pytest.mark.parametrize(
    ("sampler", "is_saved"), [(Sampler("number"), False), (Refills(""), False), (Sampler("number", True), True)]
)
def test_a_samplers_list_is_saved_only_if_it_was_shuffled_in_place(sampler, is_saved):
    """One that is made anew may be a rank's share, which another rank must not load."""
    loader = build(sampler)
    loader.set_epoch(1)
    assert ("sampler/order" in repr(loader.state_dict())) == is_saved


def test_a_state_that_lacks_the_list_leaves_it_as_set_epoch_made_it():
    """A release did not save the list."""
    loader = build(Sampler("number"))
    loader.set_epoch(1)
    _, state = cut(loader, 1)
    again = build(Sampler("number", in_place=True))
    again.set_epoch(1)
    assert plain(resumed(again, state)) == plain(loader)[1:]


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("source", ["global", "own"])
@pytest.mark.parametrize("make", [Dataset, Sampler, Stream, lambda source: Sampler(source, in_place=True)])
def test_the_next_epoch_may_be_set_after_loading_a_last_batch(make, source, seed):
    seed_all(0)
    loader = build(make(source), seed=seed)
    for epoch in range(2):
        loader.set_epoch(epoch)
        for _ in loader:
            state = through_disk(loader.state_dict())
    loader.set_epoch(2)
    expected = plain(loader)
    seed_all(0)
    again = resumed(build(make(source), seed=seed), state)
    random.random()  # Otherwise the loader would move the freshly seeded generator on.
    again.set_epoch(2)
    before = random.getstate()
    assert plain(again) == expected
    assert random.getstate() == before


def test_an_epoch_that_was_saved_at_its_cap_leaves_the_generators_as_they_were():
    class Draws(Dataset):
        def __getitem__(self, index):
            return self.order[index] + random.random()

    def capped(loader):
        for _ in loader.epochs(2):
            for batch in itertools.islice(loader, 2 - loader.progress.batches):
                yield batch.tolist(), loader.state_dict()

    batches, states = zip(*capped(build(Draws("global"))), strict=True)
    assert tuple(batch for batch, _ in capped(resumed(build(Draws("global")), states[1]))) == batches[2:]


@pytest.mark.parametrize("kind", [Dataset, Stream])
def test_the_next_epoch_may_be_set_before_the_save_without_a_call_for_the_first(kind):
    plain(loader := build(kind("number")))
    loader.set_epoch(1)
    state = through_disk(loader.state_dict())
    assert plain(resumed(build(kind("number")), state)) == plain(loader)


def test_on_another_thread_the_models_generators_are_left_alone():
    class Reports(Dataset):
        def set_epoch(self, epoch):
            self.found = global_states()

    loader = build(Reports(""), seed=1)
    thread = threading.Thread(target=loader.set_epoch, args=(1,))
    thread.start()
    thread.join()
    assert loader.dataset.found == global_states()


def test_under_seed_its_draws_depend_on_the_seed_and_the_epoch_alone():
    def order(script_seed, seed, epoch, **options):
        seed_all(script_seed)
        before = global_states()
        with contextlib.closing(build(Dataset("global"), seed=seed, **options)) as loader:
            plain(loader)
            loader.set_epoch(epoch)
            assert global_states() == before
            return plain(loader)

    assert order(0, 1, 5) == order(7, 1, 5) == order(0, 1, 5, **PERSISTENT)
    assert order(0, 2, 5) != order(0, 1, 5) != order(0, 1, 6)


@pytest.mark.parametrize("source", ["number", "global", "own"])
@pytest.mark.parametrize("kind", [Dataset, Sampler, Stream])
def test_the_first_epoch_goes_on_without_another_call(kind, source):
    """A new object shows epoch 0, though it lacks what set_epoch(0) did."""
    loader = build(kind(source))
    loader.set_epoch(0)
    batches = iter(loader)
    next(batches)
    again = resumed(build(kind(source)), through_disk(loader.state_dict()))
    rest = plain(batches)
    assert again.peek().tolist() == rest[0]
    assert plain(again) == rest


@pytest.mark.parametrize("calls_again", [False, True])
@pytest.mark.parametrize("is_stateful", [False, True])
@pytest.mark.parametrize("source", ["number", "global", "own"])
@pytest.mark.parametrize("kind", [Dataset, Sampler, Stream])
def test_a_save_between_the_first_call_and_the_first_batch(kind, source, is_stateful, calls_again):
    class Stateful(kind):
        def state_dict(self):
            return {"order": list(self.order)}

        def load_state_dict(self, state):
            self.order = list(state["order"])

    def make():
        return build((Stateful if is_stateful else kind)(source, in_place=True))

    (loader := make()).set_epoch(0)
    again = resumed(make(), through_disk(loader.state_dict()))
    if calls_again:
        again.set_epoch(0)
    assert plain(again) == plain(loader)


@pytest.mark.parametrize("kind", [Dataset, Stream])
def test_the_first_call_reaches_persistent_workers_that_have_made_a_pass(kind):
    with contextlib.closing(build(kind("number"), **PERSISTENT)) as loader:
        plain(loader)
        loader.set_epoch(0)
        state = through_disk(loader.state_dict())
        found = plain(loader)
    assert found == plain(build(loader.dataset, num_workers=2))
    with contextlib.closing(resumed(build(kind("number"), **PERSISTENT), state)) as again:
        assert plain(again) == found


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_call_with_the_same_number_rewinds_a_stream_in_persistent_workers(is_inside):
    class Position:
        epoch = value = 0

        def set_epoch(self, epoch):
            self.epoch, self.value = epoch, 0

        def state_dict(self):
            return {"value": self.value}

        def load_state_dict(self, state):
            vars(self).update(state)

    class Reads(IterableDataset):
        def __iter__(self):
            position = getattr(self, "position", self)
            while position.value < LENGTH:
                position.value += 1
                yield position.value

    class Holds(Reads):
        def __init__(self):
            self.position = Position()

        def state_dict(self):
            return self.position.state_dict()

        def load_state_dict(self, state):
            self.position.load_state_dict(state)

    class Is(Position, Reads):
        pass

    def make():
        return contextlib.closing(build(Holds() if is_inside else Is(), **PERSISTENT))

    with make() as loader, make() as again:
        whole = plain(loader)
        loader.set_epoch(0)
        again.load_state_dict(through_disk(loader.state_dict()))
        assert plain(loader) == plain(again) == whole


class OnlyNumber:
    def state_dict(self):
        return {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("epoch", [0, 2])
def test_a_dataset_whose_state_is_only_its_epoch_gets_the_call_in_mid_epoch(epoch, workers):
    class SavesNumber(OnlyNumber, Dataset):
        pass

    (loader := build(SavesNumber("number"), num_workers=workers)).set_epoch(epoch)
    next(batches := iter(loader))
    again = resumed(build(SavesNumber("number"), num_workers=workers), through_disk(loader.state_dict()))
    state = loader.state_dict()
    assert plain(again) == (rest := plain(batches))
    loader.set_epoch(5)
    assert plain(resumed(loader, state)) == rest


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("source", ["number", "global"])
@pytest.mark.parametrize("kind", [Dataset, Sampler, Stream])
def test_an_object_whose_state_is_only_its_epoch_gets_the_next_call_after_a_break(kind, source, workers):
    class SavesNumber(OnlyNumber, kind):
        pass

    (loader := build(SavesNumber(source), num_workers=workers)).set_epoch(0)
    next(iter(loader))
    loader.set_epoch(1)
    again = resumed(build(SavesNumber(source), num_workers=workers), through_disk(loader.state_dict()))
    assert plain(again) == plain(loader)


def test_a_sampler_that_begins_its_pass_as_it_loads_is_moved_on_after_a_break():
    class Eager:
        """Its load makes the next iterator at once, and only another epoch discards that."""

        epoch, ready = 0, None

        def set_epoch(self, epoch):
            self.epoch, self.ready = epoch, self.ready if epoch == self.epoch else None

        def __iter__(self):
            ready, self.ready = self.ready, None
            if ready is None:
                self.rng = random.Random(self.epoch)
            return ready or (self.rng.randrange(LENGTH) for _ in range(LENGTH))

        def state_dict(self):
            return {"epoch": self.epoch}

        def load_state_dict(self, state):
            self.epoch, self.ready = state["epoch"], None
            self.ready = iter(self)

    (loader := DataLoader(range(LENGTH), 2, sampler=Eager())).set_epoch(0)
    next(iter(loader))
    loader.set_epoch(1)
    again = resumed(DataLoader(range(LENGTH), 2, sampler=Eager()), through_disk(loader.state_dict()))
    assert plain(again) == plain(loader)


def test_that_call_does_not_undo_a_later_epoch_of_the_scripts():
    def make():
        return DataLoader(range(LENGTH), 2, sampler=DistributedSampler(range(LENGTH), 1, 0))

    (loader := make()).set_epoch(0)
    again = resumed(make(), cut(loader, 1)[1])
    again.sampler.set_epoch(1)
    loader.set_epoch(1)
    assert [len(plain(again)), plain(again)] == [3, plain(loader)]


def test_a_copy_of_the_loader_does_not_make_that_call_again():
    (loader := build(Dataset("number", in_place=True))).set_epoch(0)
    again = resumed(build(Dataset("number", in_place=True)), cut(loader, 1)[1])
    again.set_epoch(0)
    assert plain(copy.deepcopy(again)) == plain(loader)[1:]


@pytest.mark.parametrize("through_loader", [True, False])
def test_thread_workers_all_draw_one_order(through_loader):
    stream = Stream("global")
    with contextlib.closing(build(stream, worker_method="thread", **PERSISTENT)) as loader:
        for epoch in range(4):
            (loader if through_loader else stream).set_epoch(epoch)
            before = random.getstate()
            assert sorted(item for batch in plain(loader) for item in batch) == list(range(LENGTH))
            assert random.getstate() == before


@pytest.mark.parametrize("options", [{}, {"worker_init_fn": abs}])
def test_the_scripts_draws_before_a_first_batch_are_not_blamed_on_thread_workers(options):
    def make():
        return build(Stream("number"), worker_method="thread", **PERSISTENT, **options)

    with contextlib.closing(make()) as loader:
        batches = iter(loader)
        random.random()
        whole = [next(batches).tolist() for _ in range(4)]
        state = loader.state_dict()
    with contextlib.closing(resumed(make(), state)) as loader:
        assert plain(loader) == []
        random.random()
        assert plain(loader) == whole


@pytest.mark.parametrize("options", [{}, {"skip_finished_epoch": True}])
def test_asking_which_epoch_is_loaded_does_not_call_set_epoch(options):
    (loader := build(Stream("number", in_place=True))).set_epoch(0)
    for number, _ in enumerate(loader):
        if number:
            break
    again = resumed(build(Stream("number", in_place=True)), through_disk(loader.state_dict()), **options)
    again.set_epoch(again.epoch)
    assert plain(again) == plain(loader)[2:]


def test_a_repeated_call_does_not_rewind_a_generator_that_it_never_drew_from():
    model_draws = []

    class Slow(Dataset):
        def set_epoch(self, epoch):
            super().set_epoch(epoch)
            if threading.current_thread() is not threading.main_thread():
                model_draws.append(random.random())  # what the model would draw meanwhile, on the main thread

    (loader := build(Slow("own"), seed=1)).set_epoch(1)
    again = resumed(build(Slow("own"), seed=1), cut(loader, 1)[1])
    again.set_epoch(2)
    prefetcher = threading.Thread(target=lambda: [list(again) for _ in range(2)])
    prefetcher.start()
    prefetcher.join()
    assert len(set(model_draws)) == len(model_draws) > 1


@pytest.mark.parametrize("source", ["global", "own"])
@pytest.mark.parametrize(
    "options", [{}, PERSISTENT, PERSISTENT | {"seed": 1}, PERSISTENT | {"worker_method": "thread"}], ids=str
)
def test_a_stream_that_saves_only_its_position_keeps_the_order_that_was_drawn(source, options):
    assert_resumes_everywhere(lambda: build(Positioned(source), **options), sets_twice=not options)


def test_so_does_one_whose_worker_dies_at_the_start_of_an_epoch(tmp_path):
    class Dying(Positioned):
        def __iter__(self):
            if self.epoch == 1 and get_worker_info().id == 0 and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            yield from super().__iter__()

    with contextlib.closing(build(Dying("global"), **PERSISTENT)) as loader:
        for _ in loader.epochs(2):
            assert sorted(item for batch in plain(loader) for item in batch) == list(range(LENGTH))
    assert (tmp_path / "died").exists()


class Unnumbered(Positioned):
    """It has no `epoch` attribute."""

    def __init__(self, source):
        super().__init__(source)
        del self.epoch

    def set_epoch(self, epoch):
        super().set_epoch(epoch)
        del self.epoch


class PassesItOn(Unnumbered):
    def __init__(self, source):
        super().__init__(source)
        self.transform = Ordered(source)

    def set_epoch(self, epoch):
        super().set_epoch(epoch)
        self.transform.set_epoch(epoch)

    def __iter__(self):
        return (self.transform.order[item] for item in super().__iter__())


@pytest.mark.parametrize("options", [{}, PERSISTENT], ids=str)
@pytest.mark.parametrize(
    "make", [lambda: ChainDataset([Unnumbered("global"), Positioned("global")]), lambda: PassesItOn("global")]
)
def test_each_object_gets_its_own_numbers_again_though_only_some_show_their_epoch(make, options):
    assert_resumes_everywhere(lambda: build(make(), **options))


class Remapped:
    def __init__(self):
        self.transform = Ordered("global")

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        return self.transform.order[index]


def test_a_transform_that_draws_after_the_sampler_has_one_order_in_all_workers():
    assert_resumes_everywhere(lambda: DataLoader(Remapped(), 2, sampler=Sampler("global"), **PERSISTENT))


@pytest.mark.parametrize("method", ["multiprocessing", "thread"])
def test_a_call_after_iter_reaches_a_resumes_workers_only_if_it_reached_the_saved_ones(method):
    def make():
        return build(Dataset("number"), num_workers=2, worker_method=method)

    loader = make()
    batches = iter(loader)
    loader.set_epoch(0)
    next(batches)
    assert plain(resumed(make(), loader.state_dict())) == plain(batches)


def test_an_object_gets_its_own_numbers_again_whatever_its_path_is_called():
    class Keyed(Remapped):
        def __init__(self):
            self.transforms = {"en->de": Ordered("global")}

        def __getitem__(self, index):
            return self.transforms["en->de"].order[index]

    assert_resumes_everywhere(lambda: DataLoader(Keyed(), 2, sampler=Sampler("global"), **PERSISTENT))
