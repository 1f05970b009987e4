"""What a resume checks and repeats when its epoch has no batch left: the sampler's order, and `set_epoch`."""

import itertools
import multiprocessing
import os
import random
import signal

import pytest
import torch

from stateful_dataloader import DataLoader, ResumeWarning
from tests.distributed.support import on_ranks
from tests.nodes.parts import Restarting
from tests.support import plain, resumed, seed_all, take, through_disk

pytestmark = [pytest.mark.forks, pytest.mark.filterwarnings("error::stateful_dataloader.ResumeWarning")]

LENGTH = 12
DOUBT = "a batch of the sampler's indices came out differently"


def shuffled(seed):
    return random.Random(seed).sample(range(LENGTH), LENGTH)


class Seeded:
    """A sampler that counts its epochs. `seed` is called for each."""

    def __init__(self, seed):
        self.seed, self.calls = seed, 0

    def __len__(self):
        return LENGTH

    def __iter__(self):
        yield from shuffled(self.seed() + self.calls)
        self.calls += 1


class SeededWithState(Seeded):
    def __iter__(self):
        order = shuffled(self.seed() + self.calls // LENGTH)
        for index in order[self.calls % LENGTH :]:
            self.calls += 1
            yield index

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def saved(loader, where):
    """A state from the end of epoch 1, or from where its sampler has no index left."""
    list(loader)
    batches = iter(loader)
    list(itertools.islice(batches, {"after": None, "last batch": 3, "prefetched": 2}[where]))
    return through_disk(loader.state_dict()), batches


@pytest.mark.parametrize(("where", "workers"), [("after", 0), ("last batch", 1), ("prefetched", 1)])
@pytest.mark.parametrize("sampler", [Seeded, SeededWithState])
def test_a_sampler_is_checked_once_it_has_no_index_left(sampler, where, workers, caplog):
    def build(seed):
        return DataLoader(range(LENGTH), 4, sampler=sampler(seed), num_workers=workers)

    state, batches = saved(loader := build(lambda: 1), where)
    again = resumed(build(lambda: 1), state)
    assert plain(again) + plain(again) == plain(batches) + plain(loader) + (plain(loader) if where == "after" else [])
    assert DOUBT not in caplog.text
    list(resumed(build(lambda: 2), state))
    assert caplog.text.count(DOUBT) == 1


@pytest.mark.parametrize("seed", [lambda: int.from_bytes(os.urandom(4), "big"), itertools.count().__next__])
def test_a_sampler_with_a_foreign_generator_or_counter_is_warned_of(seed):
    def build():
        return DataLoader(range(LENGTH), 4, sampler=Seeded(lambda: seed()))

    state, _ = saved(build(), "after")
    with pytest.warns(ResumeWarning, match="other indices each time from the same state"):
        build().load_state_dict(state)


def test_a_resumed_epoch_ends_in_the_state_of_the_unbroken_one():
    def build():
        seed_all(0)
        return DataLoader(range(LENGTH), 4, sampler=Seeded(lambda: random.randrange(99)))

    next(batches := iter(loader := build()))
    state = through_disk(loader.state_dict())
    list(batches)
    end = loader.state_dict()
    list(again := resumed(build(), state))
    assert again.state_dict() == end


def test_the_check_leaves_lists_that_the_sampler_shares_with_its_dataset_as_they_were_loaded():
    class Grouped(list):
        def __init__(self):
            super().__init__(range(4000))
            self.groups = {label: [label, label + 2000] for label in range(2000)}

    class ShufflesGroups:
        def __init__(self, dataset):
            self.groups = dataset.groups

        def __iter__(self):
            for label in range(LENGTH):
                random.shuffle(self.groups[label])
                yield self.groups[label][0]

    def build():
        dataset = Grouped()
        return DataLoader(dataset, 4, sampler=ShufflesGroups(dataset))

    state, _ = saved(loader := build(), "after")
    assert plain(resumed(build(), state)) == plain(loader)


def test_a_sampler_that_can_reach_a_model_is_not_run():
    model = torch.nn.BatchNorm1d(1)

    def build():
        return DataLoader(range(LENGTH), 4, sampler=Seeded(lambda: len(model(torch.ones(2, 1)))))

    state, _ = saved(build(), "after")
    build().load_state_dict(state)
    assert model.num_batches_tracked == 2


def test_a_sampler_that_waits_for_other_ranks_is_run_equally_often_on_all():
    def on_each():
        calls = []

        def seed():
            torch.distributed.barrier()
            calls.append(0)
            return len(calls) * torch.distributed.get_rank()  # Only rank 1's order changes.

        state, _ = saved(DataLoader(range(LENGTH), 4, sampler=Seeded(seed)), "after")
        DataLoader(range(LENGTH), 4, sampler=Seeded(seed)).load_state_dict(state)
        return len(calls)

    assert on_ranks(2, on_each) == [3, 3]


class Ordered:
    """A dataset whose `set_epoch` derives an order, and keeps the epoch under a name of its own."""

    def __init__(self):
        self.order = list(range(LENGTH))

    def set_epoch(self, epoch):
        self.order = shuffled(epoch)

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        return torch.tensor(self.order[index])


class OrderedWithState(Ordered):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch, self.order = epoch, shuffled(epoch)

    def state_dict(self):
        return {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]


class ShufflesItsOrder(OrderedWithState):
    def set_epoch(self, epoch):
        self.epoch = epoch
        random.Random(epoch).shuffle(self.order)

    def state_dict(self):
        return {"order": self.order}

    def load_state_dict(self, state):
        self.order = state["order"]


def steps(dataset, workers, is_called_directly, state, first):
    """Each batch, or None at an epoch's top and end, with a state and the epoch to go on from."""
    loader = resumed(DataLoader(dataset(), 6, num_workers=workers), state)
    for epoch in range(first, 3):
        (loader.dataset if is_called_directly else loader).set_epoch(epoch)
        yield None, loader.state_dict(), epoch
        for batch in loader:
            yield batch.tolist(), loader.state_dict(), epoch
        yield None, loader.state_dict(), epoch + 1


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("dataset", "is_called_directly"),
    [(Ordered, True), (OrderedWithState, True), (OrderedWithState, False), (ShufflesItsOrder, False)],
)
def test_what_set_epoch_does_resumes_quietly_from_any_cut(dataset, is_called_directly, workers, caplog):
    unbroken = list(steps(dataset, workers, is_called_directly, {}, 0))
    for place in (0, 3, 5) if workers else range(8):
        found = steps(dataset, workers, is_called_directly, *unbroken[place][1:])
        assert [step[0] for step in found if step[0]] == [step[0] for step in unbroken[place + 1 :] if step[0]], place
    assert is_called_directly or dataset is OrderedWithState or "This resume" not in caplog.text


@pytest.mark.parametrize("is_called_directly", [False, True])
def test_a_set_epoch_that_builds_on_its_last_call_without_a_state_is_reported(is_called_directly, caplog, recwarn):
    class Forgets(Ordered):
        def set_epoch(self, epoch):
            random.Random(epoch).shuffle(self.order)

    _, state, _ = list(steps(Forgets, 0, is_called_directly, {}, 0))[7]
    DataLoader(Forgets(), 6).load_state_dict(state)
    assert "came out differently" in (caplog.text if is_called_directly else str(recwarn.pop(ResumeWarning).message))


class SharesItsEpoch(Ordered):
    def __init__(self):
        self.shared = multiprocessing.Value("i", 0)

    def set_epoch(self, epoch):
        self.shared.value = epoch

    def __getitem__(self, index):
        return torch.tensor(100 * self.shared.value + index)


class SavesItsSeed(Ordered):
    def __init__(self):
        self.seed = int.from_bytes(os.urandom(4), "big")

    def set_epoch(self, epoch):
        self.order = shuffled(self.seed + epoch)

    def state_dict(self):
        return {"seed": self.seed}

    def load_state_dict(self, state):
        self.seed = state["seed"]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("dataset", [SharesItsEpoch, SavesItsSeed])
def test_an_epoch_that_was_set_before_the_save_needs_no_second_call(dataset, workers):
    loader = DataLoader(dataset(), 6, num_workers=workers)
    loader.set_epoch(1), list(loader), loader.set_epoch(2)
    assert plain(resumed(DataLoader(dataset(), 6, num_workers=workers), loader.state_dict())) == plain(loader)


def test_the_check_leaves_a_dataset_alone_whose_state_the_sampler_changes(caplog):
    class Groups(list):
        def __init__(self):
            super().__init__(range(4000))
            self.groups = {label: [label, label + 2000] for label in range(2000)}

        def state_dict(self):
            return {"groups": self.groups}

        def load_state_dict(self, state):
            self.groups = state["groups"]

    class Rotates:
        def __init__(self, dataset):
            self.dataset = dataset

        def __iter__(self):
            for label in range(LENGTH):
                self.dataset.groups[label].reverse()
                yield self.dataset.groups[label][0]

    def build():
        return DataLoader(dataset := Groups(), 4, sampler=Rotates(dataset))

    state, _ = saved(loader := build(), "after")
    assert plain(resumed(build(), state)) == plain(loader)
    assert DOUBT not in caplog.text


class ShufflesItsWholeState(ShufflesItsOrder):
    def __iter__(self):
        return iter(self.order)

    def state_dict(self):
        return {"order": self.order, "epoch": self.epoch}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("batches", [1, None])
@pytest.mark.parametrize("role", ["dataset", "sampler"])
def test_a_state_from_after_the_next_set_epoch_is_not_shuffled_again(role, batches):
    def build():
        return DataLoader(batch_size=4, **{"dataset": range(LENGTH), role: ShufflesItsWholeState()})

    loader = build()
    loader.set_epoch(0), list(itertools.islice(loader, batches)), loader.set_epoch(1)
    again = resumed(build(), through_disk(loader.state_dict()))
    again.set_epoch(1)
    assert plain(again) == plain(loader)


def test_a_set_epoch_that_the_script_had_called_itself_draws_from_the_scripts_generators():
    class Draws(Ordered):
        def set_epoch(self, epoch):
            self.order = torch.randperm(LENGTH).tolist()

    torch.manual_seed(1)
    (loader := DataLoader(Draws(), 4)).dataset.set_epoch(0)
    next(batches := iter(loader))
    again = resumed(DataLoader(Draws(), 4), loader.state_dict())
    torch.manual_seed(1)
    again.set_epoch(0)
    assert plain(again) == plain(batches)


class DrawsItsOrder(ShufflesItsOrder):
    def set_epoch(self, epoch):
        self.epoch, self.order = epoch, random.sample(range(LENGTH), LENGTH)


def test_a_look_before_the_repeated_set_epoch_changes_nothing():
    loader = DataLoader(DrawsItsOrder(), 6)
    loader.set_epoch(0), list(loader), loader.set_epoch(1)
    again = resumed(DataLoader(DrawsItsOrder(), 6), loader.state_dict())
    next(iter(again))
    again.set_epoch(1)
    assert plain(again) == plain(loader)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("calls", ["look", "set look", "look set", "set look set"])
@pytest.mark.parametrize("batches", [0, 2])
def test_a_look_after_the_load_never_has_a_saved_list_shuffled_again(workers, calls, batches):
    loader = DataLoader(ShufflesItsOrder(), 2, num_workers=workers)
    loader.set_epoch(0), list(loader), loader.set_epoch(1)
    rest = iter(loader) if batches else loader
    if batches:
        take(rest, batches)
    again = resumed(DataLoader(ShufflesItsOrder(), 2, num_workers=workers), loader.state_dict())
    for call in calls.split():
        next(iter(again)) if call == "look" else again.set_epoch(1)
    assert plain(again) == plain(rest)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_look_before_the_next_epoch_is_named_has_it_shuffled_once(workers):
    loader = DataLoader(ShufflesItsOrder(), 2, num_workers=workers)
    loader.set_epoch(0), list(loader)
    again = resumed(DataLoader(ShufflesItsOrder(), 2, num_workers=workers), loader.state_dict())
    next(iter(again))
    loader.set_epoch(1), again.set_epoch(1)
    assert plain(again) == plain(loader)


def test_a_look_at_start_up_leaves_the_look_in_each_epoch_to_count():
    def run(state):
        torch.manual_seed(0)
        loader = resumed(DataLoader(range(LENGTH), 2, shuffle=True), state)
        first = loader.epoch
        next(iter(loader))
        for epoch in range(first, 3):
            loader.set_epoch(epoch), next(iter(loader))
            yield plain(loader), loader.state_dict()

    (_, state), *later = run({})
    assert [batches for batches, _ in run(state)] == [batches for batches, _ in later]


class Shifted(list):
    def __init__(self, shift):
        super().__init__(range(4))
        self.shift = shift

    def __getitem__(self, index):
        return index + self.shift.by


class Shift:
    by = 0

    def __init__(self):
        self.calls, self.generator = [], random.Random(0)

    def set_epoch(self, epoch):
        self.calls.append(epoch)
        self.by = self.generator.randrange(1000)


def test_a_part_without_an_epoch_attribute_is_called_once_for_each_epoch():
    loader = DataLoader(Shifted(Shift()), 2)
    for _ in loader.epochs(2):
        list(loader)
    again = resumed(DataLoader(Shifted(Shift()), 2), loader.state_dict())
    assert loader.dataset.shift.calls == [0, 1]
    assert [plain(again) for _ in again.epochs(3)] == [plain(loader) for _ in loader.epochs(3)]


class ByEpoch:
    by = 0

    def set_epoch(self, epoch):
        self.by = 100 * epoch


def rebuild_shift(worker):
    torch.utils.data.get_worker_info().dataset.shift = ByEpoch()


@pytest.mark.parametrize("persistent", [False, True])
def test_a_part_that_worker_init_fn_builds_anew_gets_its_epoch(persistent):
    options = {"num_workers": 1, "worker_init_fn": rebuild_shift, "persistent_workers": persistent}
    loader = DataLoader(Shifted(ByEpoch()), 4, **options)
    loader.set_epoch(1)
    assert [plain(loader)[0][0] for _ in loader.epochs(3)] == [100, 200]


class ShufflesForEachEpoch(list):
    def __init__(self, is_global):
        super().__init__(range(12))
        self.generator = None if is_global else random.Random(0)

    def set_epoch(self, epoch):
        self[:] = (self.generator or random).sample(range(12), 12)

    def __getitem__(self, index):
        (self.generator or random).sample(range(12), index)  # The workers' generators drift apart.
        return super().__getitem__(index)


@pytest.mark.filterwarnings("ignore:All workers draw the same")
@pytest.mark.parametrize("is_global", [True, False])
def test_persistent_workers_shuffle_in_set_epoch_as_the_trainer_does(is_global):
    loader = DataLoader(dataset := ShufflesForEachEpoch(is_global), None, num_workers=2, persistent_workers=True)
    for _ in loader.epochs(3):
        assert list(loader) == list(dataset)


def test_persistent_workers_shuffle_alike_if_set_epoch_is_called_directly():
    class ShowsItsEpoch(ShufflesForEachEpoch):
        def set_epoch(self, epoch):
            super().set_epoch(epoch)
            self.epoch = epoch

    loader = DataLoader(dataset := ShowsItsEpoch(is_global=True), None, num_workers=2, persistent_workers=True)
    orders = [dataset.set_epoch(epoch) or tuple(loader) for epoch in range(3)]
    assert len(set(orders)) == 3 and all(sorted(order) == list(range(12)) for order in orders)


class SplitsAShuffle(torch.utils.data.IterableDataset):
    """Relies on `set_epoch` to seed all workers alike."""

    epoch = 0

    def __init__(self, is_global):
        self.generator = None if is_global else random.Random(0)

    def set_epoch(self, epoch):
        self.epoch = epoch
        (self.generator or random).seed(epoch)

    def __iter__(self):
        generator, worker = self.generator or random, torch.utils.data.get_worker_info()
        for item in generator.sample(range(9), 9)[worker.id :: 2]:
            generator.random()
            yield item


def repeat_set_epoch(worker):
    dataset = torch.utils.data.get_worker_info().dataset
    dataset.set_epoch(dataset.epoch)


@pytest.mark.parametrize("is_global", [True, False])
def test_a_set_epoch_that_seeds_still_steers_persistent_workers(is_global):
    options = {"num_workers": 2, "persistent_workers": True, "worker_init_fn": repeat_set_epoch}
    loader = DataLoader(SplitsAShuffle(is_global), None, **options)
    for epoch in loader.epochs(3):
        assert list(loader) == random.Random(epoch).sample(range(9), 9)


class ShowsItsProcess(ByEpoch):
    def __init__(self):
        self.part = ByEpoch()

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.by + self.part.by, os.getpid()


class HoldsAPart(ShowsItsProcess):
    set_epoch = None


@pytest.mark.parametrize("kind", [ShowsItsProcess, HoldsAPart])
def test_a_replaced_worker_finishes_its_epoch_though_the_next_is_set(kind):
    loader = DataLoader(kind(), None, num_workers=1)
    loader.set_epoch(1)
    _, pid = next(batches := iter(loader))
    loader.set_epoch(2)
    os.kill(pid, signal.SIGKILL)
    shifts, pids = zip(*batches, strict=True)
    assert shifts == (100,) * 11 and pids[-1] != pid


def test_a_part_whose_state_is_its_epoch_is_no_cause_on_a_last_batch():
    class Derived(OrderedWithState):
        by = property(lambda self: self.order[0])

    def run(state):
        loader = resumed(DataLoader(Shifted(Derived()), 4, num_workers=1), state)
        return [(batch.tolist(), loader.state_dict()) for _ in loader.epochs(3) for batch in loader]

    _, (_, state), (third, _) = run({})
    assert [batch for batch, _ in run(state)] == [third]


class Weighted(torch.utils.data.WeightedRandomSampler):
    def __init__(self, accumulates):
        super().__init__([1.0] * LENGTH, LENGTH)
        self.accumulates = accumulates

    def set_epoch(self, epoch):
        base = self.weights if self.accumulates else torch.ones(LENGTH, dtype=torch.double)
        self.weights = base + 50 * (torch.arange(LENGTH) == epoch)


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("batches", [1, 3, None], ids=["left", "last batch", "after"])
@pytest.mark.parametrize("accumulates", [False, True])
def test_a_weighted_order_is_drawn_again_once_its_epoch_is_over(accumulates, batches, seed, caplog):
    def build():
        return DataLoader(range(LENGTH), 4, sampler=Weighted(accumulates), seed=seed)

    loader = build()
    for epoch in range(3):
        loader.set_epoch(epoch), take(loader, batches)
    again = resumed(build(), through_disk(loader.state_dict()))
    loader.set_epoch(3), again.set_epoch(3)
    assert (plain(again) == plain(loader)) != accumulates
    assert caplog.text.count(DOUBT) == accumulates


@pytest.mark.parametrize("options", [{}, {"seed": 1}, {"num_workers": 1, "persistent_workers": True}], ids=str)
def test_a_state_from_just_after_a_set_epoch_that_draws_is_checked(options, caplog):
    class Draws(Ordered):
        offset = 0

        def set_epoch(self, epoch):
            self.epoch, self.order = epoch, [self.offset + each for each in random.sample(range(LENGTH), LENGTH)]

    loader = DataLoader(Draws(), 4, **options)
    loader.set_epoch(1), list(loader), loader.set_epoch(2)
    state = through_disk(loader.state_dict())
    again = resumed(DataLoader(Draws(), 4, **options), state)
    assert plain(resumed(DataLoader(Draws(), 4, **options), again.state_dict())) == plain(again) == plain(loader)
    assert "This resume" not in caplog.text
    Draws.offset = 100
    with pytest.warns(ResumeWarning, match="by its own check"):
        DataLoader(Draws(), 4, **options).load_state_dict(state)


def test_a_drawing_set_epoch_that_the_script_called_itself_is_no_cause_for_alarm():
    loader = DataLoader(DrawsItsOrder(), 4)
    loader.dataset.set_epoch(1), list(loader), loader.set_epoch(2)
    assert plain(resumed(DataLoader(DrawsItsOrder(), 4), loader.state_dict())) == plain(loader)


def test_an_epoch_keeps_the_draws_of_its_set_epoch_though_the_next_is_set():
    class Draws(Ordered):
        def set_epoch(self, epoch):
            self.epoch, self.order = epoch, random.sample(range(LENGTH), LENGTH)

    loader = DataLoader(Draws(), 4, num_workers=1)
    loader.set_epoch(1)
    next(batches := iter(loader))
    loader.set_epoch(2)
    again = resumed(DataLoader(Draws(), 4, num_workers=1), through_disk(loader.state_dict()))
    assert plain(again) + plain(again) == plain(batches) + plain(loader)


@pytest.mark.parametrize("batches", [1, None])
def test_a_stream_that_the_script_had_looked_into_is_no_cause_for_alarm(batches):
    class Stream(Restarting, torch.utils.data.IterableDataset):
        pass

    next(iter(stream := Stream(6)))
    loader = DataLoader(stream, 2)
    take(running := iter(loader), batches)
    state = loader.state_dict()
    rest = plain(running) or plain(loader)
    assert plain(resumed(DataLoader(Stream(6), 2), state)) == plain(resumed(loader, state)) == rest
