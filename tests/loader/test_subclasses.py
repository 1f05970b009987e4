"""Subclasses work as they do on torch's loader."""

import copy

import pytest
import torch
from torch.utils.data import dataloader

from stateful_dataloader import StateError, StatefulDataLoader, make_stateful
from tests import data
from tests.support import cut, epochs, plain, resumed, seed_all, take

WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


class Direct(StatefulDataLoader):
    def __iter__(self):
        return self._get_iterator()


class ThroughTorch(StatefulDataLoader):
    __iter__ = torch.utils.data.DataLoader.__iter__


class Wrapping(StatefulDataLoader):
    def _get_iterator(self):
        return (batch.clone() for batch in super()._get_iterator())


@pytest.mark.slow
@pytest.mark.parametrize("options", WORKERS)
@pytest.mark.parametrize("kind", [Direct, ThroughTorch, Wrapping])
def test_every_route_to_an_iterator_gives_the_same_batches_and_is_counted(kind, options):
    def build(kind):
        seed_all(0)
        return kind(data.Counting(8, noisy=True), 2, True, **options)

    with build(StatefulDataLoader) as loader:
        expected = epochs(loader, 3)
    with build(kind) as loader:
        assert plain(loader) == expected[0]
        _, state = cut(loader, 1)
        assert copy.copy(loader).epoch == 2
        assert epochs(resumed(loader, state), 2) == [expected[1][1:], expected[2]]


def test_an_override_of_get_iterator_is_used_in_every_epoch():
    class Negating(StatefulDataLoader):
        def _get_iterator(self):
            return map(torch.neg, super()._get_iterator())

    with Negating(range(1, 3), 2, num_workers=1, persistent_workers=True) as loader:
        assert epochs(loader, 2) == [[[-1, -2]]] * 2


def test_a_subclass_that_keeps_one_endless_iterator_resumes():
    class Repeat:
        def __init__(self, sampler):
            self.sampler = sampler

        def __iter__(self):
            while True:
                yield from self.sampler

    class Endless(StatefulDataLoader):
        iterator = None

        def __init__(self):
            super().__init__(range(6), 2)
            object.__setattr__(self, "batch_sampler", Repeat(self.batch_sampler))

        def __iter__(self):
            self.iterator = self._get_iterator() if self.iterator is None else self.iterator
            return (next(self.iterator) for _ in range(3))

    assert take(resumed(Endless(), cut(Endless(), 2)[1]), 2) == [[4, 5], [0, 1]]


def test_a_subclass_that_makes_torchs_own_iterator_trains_but_cannot_be_saved():
    class Bypassing(StatefulDataLoader):
        def _get_iterator(self):
            return dataloader._SingleProcessDataLoaderIter(self)

    loader = Bypassing(range(4), 2)
    assert plain(loader) == [[0, 1], [2, 3]]
    with pytest.raises(StateError, match=r"Bypassing._get_iterator\(\) returns one of torch's"):
        loader.state_dict()


OURS = "epoch progress skip stats close set_epoch shuffle seed device resume on_error worker_method"
OURS += " snapshot_every_n_steps max_worker_restarts"


@pytest.mark.slow
@pytest.mark.parametrize("name", OURS.split())
@pytest.mark.parametrize("how", ["before", "after", "on the class", "as a method", "as a property"])
def test_a_subclass_may_use_any_name_that_we_added(name, how):
    own = 0.5
    members = {"on the class": own, "as a method": lambda self: own, "as a property": property(lambda self: own)}

    def build(self):
        if how == "before":
            setattr(self, name, own)
        StatefulDataLoader.__init__(self, data.Counting(6), 2, num_workers=1)
        if how == "after":
            setattr(self, name, own)

    kind = type("Mine", (StatefulDataLoader,), {"__init__": build} | ({name: members[how]} if how in members else {}))
    with kind() as loader:
        first, state = cut(loader, 1)
        assert first + plain(resumed(kind(), state)) == plain(StatefulDataLoader(data.Counting(6), 2))
        found = getattr(loader, name)
        assert (found() if how == "as a method" else found) == own


WRONG = {
    "resume": "repaly",
    "on_error": True,
    "worker_method": "threads",
    "snapshot_every_n_steps": -1,
    "max_worker_restarts": 1.5,
    "threads_per_worker": 0,
    "max_workers": 0,
    "stall_timeout": "5",
}


@pytest.mark.parametrize("name", WRONG)
@pytest.mark.parametrize("remake", [lambda loader: loader, copy.deepcopy, make_stateful])
def test_an_attribute_that_is_set_later_is_checked_as_its_argument_is(remake, name):
    with pytest.raises(ValueError, match=name) as as_argument:
        StatefulDataLoader(range(4), **{name: WRONG[name]})
    loader = remake(StatefulDataLoader(range(4)))
    before = getattr(loader, name)
    with pytest.raises(ValueError, match=name) as as_attribute:
        setattr(loader, name, WRONG[name])
    assert (str(as_attribute.value), getattr(loader, name)) == (str(as_argument.value), before)


def test_attributes_are_checked_together_at_iter_so_they_may_be_set_in_any_order():
    loader = StatefulDataLoader(range(4), 2, resume="state")
    loader.snapshot_every_n_steps = 0
    with pytest.raises(ValueError, match="needs snapshots"):
        iter(loader)
    loader.resume = "auto"
    assert plain(loader) == [[0, 1], [2, 3]]


def test_on_a_subclass_a_wrong_value_is_logged_since_the_attribute_may_be_its_own(caplog):
    loader = Direct(range(4), 2)
    loader.resume = "last.pt"
    assert (loader.resume, plain(loader)) == ("last.pt", [[0, 1], [2, 3]])
    assert "Unless Direct uses that attribute for something else: resume must be one of" in caplog.text


def test_a_change_to_one_of_torchs_attributes_is_checked_against_ours():
    loader = StatefulDataLoader(range(4), num_workers=1, seed=0, max_workers=2)
    loader.num_workers = 0
    with pytest.raises(ValueError, match="max_workers"):
        iter(loader)


def test_a_change_reaches_persistent_workers_and_they_keep_their_states():
    def build(dataset, **options):
        seed_all(0)
        return StatefulDataLoader(dataset, 3, num_workers=1, persistent_workers=True, **options)

    with build({0: 5, 2: 7, "spare": 0}, on_error="skip") as loader:
        assert plain(loader) == [[5, 7]]
        loader.on_error = "raise"
        with pytest.raises(KeyError):
            plain(loader)
    with build(data.Counting(7, noisy=True)) as loader:
        expected = epochs(loader, 3)
    with build(data.Counting(7, noisy=True)) as loader:
        first = plain(loader)
        loader.stall_timeout = 100
        assert [first, *epochs(loader, 2)] == expected


def test_a_streams_persistent_workers_go_on_as_they_were_and_say_so(recwarn):
    class CountsItsEpochs(torch.utils.data.IterableDataset):
        epochs = 0

        def __iter__(self):
            self.epochs += 1
            yield self.epochs

    with StatefulDataLoader(CountsItsEpochs(), num_workers=1, persistent_workers=True) as loader:
        assert plain(loader) == [[1]]
        loader.stall_timeout = 100
        with pytest.warns(UserWarning, match="persistent workers keep its old value"):
            assert plain(loader) == [[2]]
        loader.num_workers, loader.stall_timeout = 2, 200  # New workers start, and they have the new value.
        assert plain(loader) == [[1], [1]]
    assert not [each for each in recwarn if "old value" in str(each.message)]


def test_an_argument_that_is_changed_later_applies_from_the_next_epoch():
    loader = StatefulDataLoader({0: 5, 2: 7, "spare": 0}, 3)
    with pytest.raises(KeyError):
        plain(loader)
    loader.on_error = "skip"
    assert plain(loader) == [[5, 7]]
