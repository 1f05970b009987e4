"""What a call returns decides whether it is awaited, and wrappers change neither that nor the seeding."""

import asyncio
import random
import threading

import pytest
import torch
from torch.utils.data import ConcatDataset, IterableDataset, StackDataset, Subset, random_split

from stateful_dataloader import StatefulDataLoader, get_worker_info, nodes
from stateful_dataloader.views import View
from tests.support import plain, seed_all


class Remote:
    def __len__(self):
        return 6

    async def __getitem__(self, index):
        await asyncio.sleep(0)
        return index


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


class AsyncWrapper(Wrapper):
    async def __getitem__(self, index):
        return self.inner[index]


class ManyAtOnce(Wrapper):
    def __getitems__(self, indices):
        return [self.inner[index] for index in indices]


class Split(Subset):
    pass


class Joined(ConcatDataset):
    pass


class Named(View):
    pass


async def later(item):
    return item


WRAPPERS = {
    "subset": lambda data: Subset(data, range(6)),
    "subclass of subset": lambda data: Split(Subset(data, range(6)), range(6)),
    "subclass of concat": lambda data: Joined([Subset(data, range(2)), Subset(data, range(2, 6))]),
    "subclass of view": Named,
    "views joined": lambda data: View(Subset(data, range(2))).concat(Split(data, range(2, 6))),
}
OPAQUE = {
    "plain": Wrapper,
    "async": AsyncWrapper,
    "getitems": ManyAtOnce,
    "around a map": lambda data: Wrapper(View(data).map(int)),
    "async map": lambda data: View(data).map(later),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("wrapper", WRAPPERS | OPAQUE)
@pytest.mark.parametrize("is_mapped", [False, True])
@pytest.mark.parametrize("options", [{}, {"seed": 0}, {"threads_per_worker": 3}])
def test_an_async_dataset_is_awaited_behind_anything(wrapper, is_mapped, options):
    dataset = (WRAPPERS | OPAQUE)[wrapper](Remote())
    dataset = View(dataset).map(int) if is_mapped else dataset
    assert plain(StatefulDataLoader(dataset, 3, **options)) == [[0, 1, 2], [3, 4, 5]]


def test_the_names_in_a_collate_fn_make_no_difference():
    def collate(samples):
        return torch.gather(torch.tensor(samples), 0, torch.tensor([1, 0]))

    assert plain(StatefulDataLoader(Remote(), 2, collate_fn=collate)) == [[1, 0], [3, 2], [5, 4]]


def test_a_collate_fns_own_error_is_raised():
    with pytest.raises(ZeroDivisionError):
        list(StatefulDataLoader(Remote(), 2, collate_fn=lambda samples: [each == 0 and 1 / 0 for each in samples]))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_collate_fn_may_await_on_its_own_loop_and_catch_errors(workers):
    class Failing(Remote):
        async def __getitem__(self, index):
            assert threading.current_thread() is threading.main_thread()
            return 60 // index

    async def or_none(coroutine):
        try:
            return await coroutine
        except Exception:
            return None

    def collate(coroutines):
        return [asyncio.run(or_none(each)) for each in coroutines]

    loader = StatefulDataLoader(Failing(), 3, collate_fn=collate, num_workers=workers)
    assert list(loader) == [[None, 60, 30], [20, 15, 12]]


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"seed": 0}])
def test_finding_out_whether_a_collate_fn_awaits_leaves_no_trace(options):
    class Collate:
        def __init__(self):
            self.calls, self.generator = 0, random.Random(0)

        def __call__(self, samples):
            self.calls += 1
            return self.calls, self.generator.random(), random.random(), sum(samples)

    def run(dataset):
        seed_all(0)
        return list(StatefulDataLoader(dataset, 2, collate_fn=Collate(), **options))

    assert run(Remote()) == run(range(6))


def test_a_coroutine_sees_its_thread_worker():
    class Asking(Remote):
        async def __getitem__(self, index):
            return get_worker_info().id

    assert plain(StatefulDataLoader(Wrapper(Asking()), 3, num_workers=2, worker_method="thread")) == [[0] * 3, [1] * 3]


def draws(dataset, size, **options):
    view = View(dataset).map(lambda item: item + random.random())
    return [item for batch in plain(StatefulDataLoader(view, size, seed=0, **options)) for item in batch]


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(("size", "options"), [(3, {}), (4, {"threads_per_worker": 3})])
def test_each_sample_is_seeded_behind_torchs_wrappers(wrapper, size, options):
    assert draws(WRAPPERS[wrapper](range(6)), size, **options) == draws(range(6), 2)


@pytest.mark.parametrize("stack", [lambda data: StackDataset(data, data), lambda data: StackDataset(**{"0": data})])
def test_each_sample_of_a_stack_is_seeded(stack):
    def run(size):
        view = View(stack(Subset(range(6), range(6)))).map(lambda item: random.random())
        return torch.cat(list(StatefulDataLoader(view, size, seed=0))).tolist()

    assert run(2) == run(3)


def test_the_reads_of_a_random_split_overlap_inside_one_batch():
    together = threading.Barrier(3, timeout=20)

    class Meeting(Wrapper):
        def __getitem__(self, index):
            return together.wait()

    [split] = random_split(Meeting(range(3)), [3])
    [batch] = StatefulDataLoader(View(split).map(int), 3, threads_per_worker=3)
    assert sorted(batch.tolist()) == [0, 1, 2]


class Cancelling(Remote):
    async def __getitem__(self, index):
        if index == 2:
            request = asyncio.ensure_future(asyncio.sleep(9))
            request.cancel()
            await request
        return index


class RunningItsOwnLoop(Wrapper):
    def __getitem__(self, index):
        return asyncio.run(self.inner[index])


@pytest.mark.parametrize("wrap", [Wrapper, ManyAtOnce, RunningItsOwnLoop])
@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, "threads_per_worker": 3}])
def test_a_cancelled_read_is_that_samples_error(wrap, options):
    assert plain(StatefulDataLoader(wrap(Cancelling()), 2, on_error="skip", **options)) == [[0, 1], [3], [4, 5]]
    with StatefulDataLoader(wrap(Cancelling()), 2, **options) as loader:
        batches = iter(loader)
        next(batches)
        with pytest.raises(RuntimeError, match="a read was cancelled"):
            next(batches)
        assert (plain(batches), loader.stats().restarts) == ([[4, 5]], 0)


def test_a_cancelled_read_of_a_stream_does_not_kill_its_worker():
    class Stream(IterableDataset):
        def __iter__(self):
            return (asyncio.run(Cancelling()[index]) for index in range(6))

    with pytest.raises(RuntimeError, match="a read was cancelled"):
        list(StatefulDataLoader(Stream(), num_workers=1, max_worker_restarts=0))


def fetch(index):
    return asyncio.run(Cancelling()[index])


@pytest.mark.parametrize(
    "build",
    [
        lambda: StatefulDataLoader(range(6), None, collate_fn=fetch, num_workers=1, max_worker_restarts=0),
        lambda: nodes.Loader(nodes.ParallelMapper(nodes.IterableWrapper(range(6)), fetch, 2, method="thread")),
        lambda: nodes.Loader(nodes.ParallelMapper(nodes.IterableWrapper(range(6)), fetch, 2, method="process")),
        lambda: nodes.Loader(nodes.Prefetcher(nodes.Mapper(nodes.IterableWrapper(range(6)), fetch), 2)),
    ],
)
def test_a_cancelled_read_in_a_collate_fn_or_a_node_costs_one_item(build):
    items = iter(build())
    assert [next(items), next(items)] == [0, 1]
    with pytest.raises((RuntimeError, asyncio.CancelledError)):
        next(items)
    assert list(items) == [3, 4, 5]


@pytest.mark.parametrize("options", [{}, {"seed": 0}, {"threads_per_worker": 2}, {"num_workers": 1}])
def test_the_fields_of_a_stacked_sample_are_awaited(options):
    pairs = StatefulDataLoader(StackDataset(Remote(), range(6)), 3, collate_fn=list, **options)
    assert [sample for batch in pairs for sample in batch] == [(index, index) for index in range(6)]
    named = StatefulDataLoader(StackDataset(a=Remote(), b=Remote()), 6, **options)
    assert next(iter(named))["b"].tolist() == list(range(6))


def test_a_coroutine_may_await_an_item_of_a_view():
    class Awaiting(Wrapper):
        async def __getitem__(self, index):
            return await self.inner[index] + 1

    assert list(StatefulDataLoader(Awaiting(View(Remote()).map(lambda item: 2 * item)), None)) == [1, 3, 5, 7, 9, 11]
