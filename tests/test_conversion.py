"""`make_stateful`."""

import copy
import multiprocessing
import pickle
import threading
import types

import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader as TorchdataLoader

from stateful_dataloader import ResumeWarning, StatefulDataLoader, make_stateful
from tests import data
from tests.compat.support import assert_resumes
from tests.support import cut, epochs, eventually, plain, resumed, seed_all

pytestmark = pytest.mark.filterwarnings("error::stateful_dataloader.ResumeWarning")

TorchLoader = torch.utils.data.DataLoader


def as_lists(samples):
    return [sample.tolist() for sample in samples]


class Scaled(TorchLoader):
    """Its constructor has other arguments than torch's."""

    def __init__(self, factor, workers=0):
        self.factor = factor
        super().__init__(data.Numbers(10, noisy=True), 2, True, num_workers=workers)

    def __iter__(self):
        return (batch * self.factor for batch in super().__iter__())


class Forever:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


class KeepsItsWorkers(TorchLoader):
    """Takes an epoch's worth of batches at a time from one endless iterator."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        vars(self)["batch_sampler"] = Forever(self.batch_sampler)
        self.endless = super().__iter__()

    def __len__(self):
        return len(self.batch_sampler.sampler)

    def __iter__(self):
        return (next(self.endless) for _ in range(len(self)))

    def restart(self):
        self.endless = self._get_iterator()


@pytest.mark.parametrize("workers", [0, 2])
def test_it_is_of_both_classes_and_gives_the_same_batches(workers):
    original = Scaled(3, workers)
    attributes = dict(vars(original))
    loader = make_stateful(original)
    assert isinstance(loader, Scaled)
    assert isinstance(loader, StatefulDataLoader)
    seed_all(0)
    batches = plain(loader)
    assert (type(original), vars(original)) == (Scaled, attributes)
    seed_all(0)
    assert plain(original) == batches


@pytest.mark.slow
@pytest.mark.parametrize("kind", [TorchLoader, StatefulDataLoader, TorchdataLoader, KeepsItsWorkers])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("seed", [None, 1])
def test_it_resumes(kind, workers, seed):
    def build():
        return make_stateful(kind(data.Numbers(10, True), 2, True, num_workers=workers, collate_fn=as_lists), seed=seed)

    assert len(assert_resumes(build)) == 10


def test_with_a_seed_it_is_as_if_built_with_it():
    original = TorchLoader(data.Numbers(10, True), 2, True)
    expected = epochs(StatefulDataLoader(original.dataset, 2, True, seed=4), 2)
    assert epochs(make_stateful(original, seed=4), 2) == expected
    assert type(original.batch_sampler.sampler) is torch.utils.data.RandomSampler


def test_a_loader_that_keeps_its_workers_still_does_until_it_restarts_them():
    loader = make_stateful(KeepsItsWorkers(data.Numbers(4), 2, num_workers=1))
    before = plain(loader)
    loader.dataset.noisy = True
    assert plain(loader) == before
    loader.restart()
    assert plain(loader) != before
    assert loader.epoch == 3


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
@pytest.mark.parametrize("make", [lambda: Scaled(2), lambda: KeepsItsWorkers(range(10), 2)])
def test_a_copy_of_it_resumes(make, duplicate):
    loader = make_stateful(make())
    _, state = cut(loader, 2)
    twin = duplicate(make_stateful(make()))
    assert isinstance(twin, type(make()))
    assert plain(resumed(twin, state)) == plain(resumed(loader, state))


def test_a_wrapper_is_told_what_to_convert():
    with pytest.raises(TypeError, match=r"x.inner = make_stateful\(x.inner\)"):
        make_stateful(types.SimpleNamespace(inner=Scaled(1)))


def test_torchs_arguments_are_refused():
    with pytest.raises(TypeError, match="batch_size"):
        make_stateful(Scaled(1), batch_size=3)


def test_a_state_dict_that_hides_ours_is_warned_of():
    class Own(TorchLoader):
        def state_dict(self):
            return {}

    with pytest.warns(ResumeWarning, match="hides ours"):
        make_stateful(Own(range(4)))


def test_one_of_ours_keeps_a_loaded_state():
    loader = resumed(StatefulDataLoader(range(4)), cut(StatefulDataLoader(range(4)), 2)[1])
    assert plain(make_stateful(loader)) == [[2], [3]]
    with pytest.raises(ValueError, match="holds a loaded state"):
        make_stateful(loader, seed=1)


class OneAhead(TorchLoader):
    change = staticmethod(lambda batch: batch)

    def __iter__(self):
        batches = super().__iter__()
        waiting = next(batches, None)
        for batch in batches:
            yield self.change(waiting)
            waiting = batch
        if waiting is not None:
            yield self.change(waiting)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_generator_that_reads_ahead_is_saved_as_of_its_last_batch(workers):
    assert_resumes(lambda: make_stateful(OneAhead(data.Numbers(10, True), 2, num_workers=workers, collate_fn=as_lists)))


def test_one_that_also_changes_the_batches_is_warned_of():
    loader = make_stateful(OneAhead(range(10)))
    loader.change = torch.neg
    with pytest.warns(ResumeWarning, match="OneAhead.__iter__ reads ahead"):
        cut(loader, 3)


def test_a_context_of_threads_is_refused():
    class Threads(multiprocessing.context.SpawnContext):
        Process = threading.Thread

    with pytest.raises(ValueError, match='worker_method="thread"'):
        make_stateful(TorchLoader(range(4), num_workers=1, multiprocessing_context=Threads()))


class Lazy(KeepsItsWorkers):
    """Asks for its iterator at the first loop, and stops its workers through torch's private names."""

    def __init__(self, *arguments, **options):
        TorchLoader.__init__(self, *arguments, **options)
        vars(self).update(batch_sampler=Forever(self.batch_sampler), endless=None)

    def __iter__(self):
        self.endless = self.endless or self._get_iterator()
        yield from super().__iter__()

    def restart(self):
        if hasattr(self.endless, "_workers"):
            self.endless._shutdown_workers()
        self.endless = None


@pytest.mark.parametrize("workers", [0, 2])
def test_a_repeating_loader_may_ask_for_its_iterator_late(workers):
    def build():
        return make_stateful(Lazy(data.Numbers(10, True), 2, True, num_workers=workers, collate_fn=as_lists))

    assert len(assert_resumes(build)) == 10
    loader, others = build(), set(multiprocessing.active_children())
    assert len(list(loader)) == 5
    assert len(set(multiprocessing.active_children()) - others) == workers
    loader.restart()
    assert eventually(lambda: set(multiprocessing.active_children()) <= others)
    assert (len(list(loader)), loader.epoch) == (5, 2)


@pytest.mark.parametrize("attributes", [vars, lambda inner: {}, lambda inner: vars(TorchLoader(inner.dataset))])
def test_a_subclass_that_only_wraps_a_loader_is_refused(attributes):
    class Wrapper(TorchLoader):
        def __init__(self, inner):
            vars(self).update(attributes(inner), inner=inner)

        def __iter__(self):
            return iter(self.inner)

    with pytest.raises(TypeError, match=r"only wraps another loader.*x.inner = make_stateful\(x.inner\)"):
        make_stateful(Wrapper(TorchLoader(range(4))))


def test_a_subclass_that_holds_another_loader_is_converted():
    original = Scaled(1)
    original.validation = TorchLoader(range(4))
    loader = make_stateful(original)
    assert len(plain(resumed(make_stateful(original), cut(loader, 2)[1]))) == 3


def test_a_generators_state_holds_a_skip():
    class Passing(TorchLoader):
        def __iter__(self):
            yield from super().__iter__()

    loader = make_stateful(Passing(range(6)))
    batches = iter(loader)
    next(batches)
    loader.skip(2)
    assert plain(resumed(make_stateful(Passing(range(6))), loader.state_dict())) == plain(batches) == [[3], [4], [5]]
