"""Objects with a state or an epoch inside a dataset, a sampler or a `collate_fn`."""

import itertools
import pickle
import threading

import pytest
import torch
from torch.utils.data import ChainDataset, ConcatDataset, StackDataset, Subset

from stateful_dataloader import DataLoader, ResumeWarning, StateError, sampler
from tests import data
from tests.compat.support import WORKERS, assert_resumes
from tests.support import body, cut, plain, resumed

pytestmark = [pytest.mark.forks, pytest.mark.filterwarnings("error::stateful_dataloader.ResumeWarning")]


def as_lists(samples):
    return torch.utils.data.default_collate(
        [sample[0] if type(sample) is tuple else sample for sample in samples]
    ).tolist()


class Wrapper:
    def __init__(self, inner):
        self.sources = {"train": inner}

    def __len__(self):
        return len(self.sources["train"])

    def __getitem__(self, index):
        return self.sources["train"][index]


WRAPPERS = {
    "subset": lambda: Subset(data.Counting(12), range(1, 11)),
    "concat": lambda: ConcatDataset([data.Counting(5), data.Counting(5)]),
    "stack": lambda: StackDataset(data.Counting(10), range(10)),
    "own": lambda: Wrapper(Wrapper(data.Counting(10))),
    "chain": lambda: ChainDataset([data.Rewinding(6), data.Deferred(5)]),
}


@pytest.mark.slow
@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_state_behind_a_wrapper_resumes(wrapper, workers):
    assert_resumes(lambda: DataLoader(WRAPPERS[wrapper](), 2, collate_fn=as_lists, **WORKERS[workers]))


class Curriculum(torch.nn.Module):
    calls = 0

    def forward(self, samples):
        self.calls += 1
        return [*samples, self.calls]

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


@pytest.mark.slow
@pytest.mark.parametrize("workers", WORKERS)
def test_a_collate_fn_with_state_resumes(workers):
    assert_resumes(lambda: DataLoader(range(10), 2, collate_fn=Curriculum(), **WORKERS[workers]))


def test_an_object_with_a_state_answers_for_its_parts():
    class Answers(Wrapper):
        def state_dict(self):
            return {"nothing": 0}

        def load_state_dict(self, state):
            pass

    _, state = cut(DataLoader(Answers(data.Counting(10))), 3)
    assert resumed(DataLoader(Answers(data.Counting(10))), state).peek().tolist() == [[3, 3, 0]]


def test_weights_are_neither_saved_nor_overwritten():
    def build():
        dataset = data.Numbers(10)
        dataset.teacher = torch.nn.Linear(500, 500)
        dataset.optimizer = torch.optim.SGD(dataset.teacher.parameters())
        return DataLoader(dataset)

    _, state = cut(build(), 3)
    loader = build()
    weights = loader.dataset.teacher.weight.clone()
    assert len(plain(resumed(loader, state))) == 7
    assert loader.dataset.teacher.weight.equal(weights)
    assert len(pickle.dumps(state)) < 50_000


class Table:
    """Its `state_dict` has a module's arguments and returns the data, as tensor containers' do."""

    def __init__(self, value):
        self.rows = torch.full((10,), value)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]

    def keys(self):
        return ["rows"]

    def state_dict(self, destination=None, prefix="", keep_vars=False):
        return {"rows": self.rows}

    def load_state_dict(self, state):
        self.rows = state["rows"]


def test_nor_is_data():
    _, state = cut(DataLoader(Table(0), 2), 3)
    assert body(state)["user"] == {}
    with pytest.warns(ResumeWarning, match="harmless if you have changed the dataset"):
        assert plain(resumed(DataLoader(Table(1), 2), state)) == [[1, 1]] * 2


def test_a_part_whose_state_fails_is_named():
    class Broken(data.Counting):
        def state_dict(self):
            return {"callback": lambda: None}

    loader = DataLoader(Wrapper(Broken(4)))
    with pytest.warns(UserWarning, match="dataset/sources/train"):
        next(iter(loader))
    with pytest.raises(StateError, match=r"\['callback'\] of dataset/sources/train"):
        loader.state_dict()


class Told:
    epoch = 0

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.epoch

    def set_epoch(self, epoch):
        self.epoch = epoch


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("who", ["loader", "part"])
def test_an_epoch_reaches_a_part(who, workers):
    part = Told()
    loader = DataLoader(ConcatDataset([part]), **WORKERS[workers])
    for epoch in range(3):
        (part if who == "part" else loader).set_epoch(epoch)
        assert plain(loader) == [[epoch]] * 2


def test_only_the_outermost_part_is_told():
    class Doubles(Wrapper):
        def set_epoch(self, epoch):
            self.sources["train"].set_epoch(2 * epoch)

    loader = DataLoader(Subset(Doubles(Told()), [0, 1]), **WORKERS["persistent"])
    assert [plain(loader) for _ in loader.epochs(3)] == [[[epoch]] * 2 for epoch in (0, 2, 4)]


@pytest.mark.parametrize("workers", WORKERS)
def test_a_parts_epoch_is_restored(workers):
    def build():
        return DataLoader(ConcatDataset([Told(), Told()]), **WORKERS[workers])

    loader = build()
    loader.dataset.datasets[1].set_epoch(5)
    _, state = cut(loader, 1)
    assert plain(resumed(build(), state)) == [[0], [5], [5]]


@pytest.mark.slow
@pytest.mark.parametrize("workers", WORKERS)
def test_indices_that_are_the_users_objects_stay_out_of_the_checkpoint(workers):
    assert_resumes(
        lambda: DataLoader(data.Counting(10), 2, sampler=data.KeySampler(10), collate_fn=as_lists, **WORKERS[workers])
    )


class Vocabulary:
    def state_dict(self):
        return {"words": ["a", "b"]}

    def load_state_dict(self, state):
        pass


def holding(part):
    dataset = data.Numbers(8)
    dataset.part, dataset.lock = part, threading.Lock()
    return dataset


def test_a_part_that_never_changes_does_not_tie_a_state_to_its_workers_or_rank():
    def build(rank, workers):
        sampler = torch.utils.data.DistributedSampler(range(8), 2, rank, shuffle=False)
        return DataLoader(holding(Vocabulary()), sampler=sampler, num_workers=workers)

    _, state = cut(build(0, 2), 2)
    assert plain(resumed(build(0, 1), state)) == [[[4, 0]], [[6, 0]]]
    assert plain(resumed(build(1, 2), state)) == [[[5, 0]], [[7, 0]]]


def test_threads_share_parts_that_cannot_be_copied_and_a_save_says_so():
    loader = DataLoader(holding(Vocabulary()), num_workers=2, worker_method="thread")
    assert len(plain(loader)) == 8
    with pytest.warns(UserWarning, match="share the dataset's stateful parts"):
        loader.state_dict()


def test_methods_of_other_protocols_are_left_alone():
    class Abstract(Vocabulary):
        def state_dict(self):
            raise NotImplementedError

        def set_epoch(self, epoch, total):
            raise AssertionError

    loader = DataLoader(holding(Abstract()))
    loader.set_epoch(1)
    assert len(plain(resumed(DataLoader(holding(Abstract())), cut(loader, 3)[1]))) == 5


@pytest.mark.parametrize("workers", [0, 1])
def test_the_object_that_owns_the_loader_is_no_part(workers):
    class Owner:
        def __init__(self):
            self.loader = DataLoader(range(4), collate_fn=self.collate, num_workers=workers)

        def collate(self, samples):
            return torch.tensor(samples)

        def __iter__(self):
            return iter(self.loader)

        def set_epoch(self, epoch):
            self.loader.set_epoch(epoch)

        def state_dict(self):
            return self.loader.state_dict()

        def load_state_dict(self, state):
            self.loader.load_state_dict(state)

    owner = Owner()
    owner.set_epoch(1)
    assert plain(resumed(Owner(), cut(owner, 2)[1])) == [[2], [3]]


def test_a_modules_extra_state_is_a_position():
    class Counts(torch.nn.Module):
        count = 0

        def __len__(self):
            return 4

        def __getitem__(self, index):
            self.count += 1
            return self.count

        def get_extra_state(self):
            return self.count

        def set_extra_state(self, state):
            self.count = state

    assert plain(resumed(DataLoader(Counts()), cut(DataLoader(Counts()), 2)[1])) == [[3], [4]]


class Listing(torch.utils.data.Sampler):
    """Reads the sampler inside it to its end as each epoch starts, and passes on no epoch."""

    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(list(self.inner)[::2])


@pytest.mark.parametrize("steps", [None, 3, 2], ids=["to the end", "to the last batch", "with a break"])
@pytest.mark.parametrize("kind", [sampler.PermutationSampler, sampler.RandomSampler])
def test_a_sampler_around_one_with_a_position(kind, steps):
    def build():
        torch.manual_seed(0)
        return DataLoader(range(12), 2, sampler=Listing(kind(range(12))))

    def rest(loader, done=0):
        for epoch in loader.epochs(3):
            for batch in itertools.islice(loader, steps and steps - done):
                yield batch.tolist(), loader.state_dict(), loader.progress.batches, epoch
            done = 0

    unbroken = list(rest(build()))
    for place, (_, state, done, _) in enumerate(unbroken):
        if done != steps:
            later = [batch for batch, *_ in rest(resumed(build(), state), done)]
            assert later == [batch for batch, *_ in unbroken[place + 1 :]], place
