"""Whatever works with torch's loader works with this one."""

import collections
import copy
import dataclasses
import gc
import inspect
import multiprocessing
import os
import pickle
import time

import numpy as np
import pytest
import torch
from torch.utils import data as torch_data
from torch.utils.data.datapipes.iter import IterableWrapper
from torch.utils.data.datapipes.map import SequenceWrapper

import stateful_dataloader
from stateful_dataloader import StatefulDataLoader, get_worker_info, torch_private
from tests import data
from tests.support import cut, epochs, eventually, output_of, plain, resumed, script, seed_all, take

TorchLoader = torch_data.DataLoader
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Example:
    pixels: torch.Tensor
    name: str


class Tagged(torch.Tensor):
    pass


def identity(value):
    return value


def test_the_signature_starts_with_torchs_and_every_argument_is_an_attribute():
    ours, theirs = (list(inspect.signature(kind).parameters.values()) for kind in (StatefulDataLoader, TorchLoader))
    assert [(p.name, p.kind, p.default) for p in ours[: len(theirs)]] == [(p.name, p.kind, p.default) for p in theirs]
    loader = stateful_dataloader.DataLoader(range(4), shuffle=True)
    assert isinstance(loader, TorchLoader)
    assert [p.name for p in ours if not hasattr(loader, p.name)] == []
    assert (type(loader.sampler), type(loader.batch_sampler)) == (torch_data.RandomSampler, torch_data.BatchSampler)


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": -1},
        {"timeout": -1},
        {"prefetch_factor": 2},
        {"persistent_workers": True},
        {"shuffle": True, "sampler": [0]},
        {"shuffle": True, "batch_sampler": [[0]]},
        {"batch_size": None, "drop_last": True},
        {"batch_size": 0},
    ],
)
def test_bad_arguments_get_torchs_errors(options, seed):
    with pytest.raises(ValueError) as theirs:
        TorchLoader(range(4), **options)
    with pytest.raises(ValueError) as ours:
        StatefulDataLoader(range(4), seed=seed, **options)
    assert str(ours.value) == str(theirs.value)


@pytest.mark.parametrize(
    "options",
    [
        {"resume": "maybe"},
        {"worker_method": "fiber"},
        {"on_error": "ignore"},
        {"on_error": "skip"},
        {"max_worker_restarts": -1},
        {"snapshot_every_n_steps": -1},
        {"snapshot_every_n_steps": "often"},
        {"snapshot_every_n_steps": None, "resume": "state"},
        {"seed": 1 << 70},
    ],
)
def test_our_own_bad_arguments_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        StatefulDataLoader(data.Stream(4), **options)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_every_start_method_gives_torchs_batches_and_resumes(method):
    def build(kind=StatefulDataLoader, context=method):
        return kind(
            data.Rewinding(30, True), 2, num_workers=2, multiprocessing_context=context, persistent_workers=True
        )

    seed_all(0)
    expected = epochs(build(TorchLoader, "fork"), 2)
    seed_all(0)
    first, state = cut(build(), 3)
    seed_all(1)
    rest, second = epochs(resumed(build(), state), 2)
    assert [first + rest, second] == expected


def odd_batches():
    big = torch.arange(2 * 3 * 64 * 64.0).reshape(2, 3, 64, 64)
    frozen = np.arange(20_000.0)
    frozen.flags.writeable = False
    return [
        None,
        "text",
        b"\0" * 200_000,
        list(range(50_000)),
        Pair(big, {"nested": (1, 2.5, big[0, 0, 0, 0])}),
        Example(big.to(torch.bfloat16), "half"),
        collections.OrderedDict(b=big.to(memory_format=torch.channels_last), a=big[:, 1, ::2].mT),
        [
            torch.empty(0, 3),
            torch.tensor(True),
            torch.ones(3).expand(9000, 3),
            torch.ones(2, dtype=torch.cfloat).conj(),
        ],
        [big.to_sparse(), big.clone().requires_grad_(), big.as_subclass(Tagged), torch.nn.Parameter(big)],
        [np.asfortranarray(big.numpy()), big.numpy()[..., ::2], frozen, np.float16(2), np.array(3), np.empty((0, 2))],
        [np.array(["a", "bc"]), np.array([{}, None]), np.zeros(2, "i4,f8"), np.arange(9000, dtype=">i4")],
        [torch.full((9000,), float(number)) for number in range(100)],
    ]


def odd_batch(number):
    return odd_batches()[number]


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert (found.dtype, found.requires_grad, found.layout) == (
            expected.dtype,
            expected.requires_grad,
            expected.layout,
        )
        assert torch.equal(found.to_dense(), expected.to_dense())
        if expected.layout is torch.strided and expected.is_contiguous(memory_format=torch.channels_last):
            assert found.stride() == expected.stride()
    elif isinstance(expected, np.ndarray):
        assert (found.dtype, found.shape, found.tolist()) == (expected.dtype, expected.shape, expected.tolist())
        assert found.flags.writeable
    elif isinstance(expected, dict | Example):
        assert_same(*(list((each if isinstance(each, dict) else vars(each)).items()) for each in (found, expected)))
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert found == expected


def test_any_picklable_batch_keeps_its_types():
    batches = odd_batches()
    # Made in the worker, since spawn's pickling of a dataset moves its tensors and changes its arrays' byte order.
    loader = StatefulDataLoader(range(len(batches)), None, num_workers=2, collate_fn=odd_batch)
    assert_same(list(loader), batches)


@pytest.mark.parametrize("workers", [0, 2])
def test_default_collate_gives_what_it_gives_under_torch(workers):
    def sample(index):
        image = torch.full((3, 64, 64), index).to(torch.uint8)
        return {
            "pair": Pair(image, np.full(5000, index / 2)),
            "rest": (index, index / 3, str(index), index > 2, np.int8(1)),
        }

    dataset = [sample(index) for index in range(10)]
    assert_same(list(StatefulDataLoader(dataset, 4, num_workers=workers)), list(TorchLoader(dataset, 4)))


@pytest.mark.forks
def test_the_short_cut_through_default_collate_keeps_its_errors_and_its_registry(monkeypatch):
    with pytest.raises(RuntimeError, match="equal size"):
        next(iter(StatefulDataLoader([(1, 2), (1,)], 2)))
    assert_same(list(StatefulDataLoader([1, 2.5], 2)), list(TorchLoader([1, 2.5], 2)))
    monkeypatch.setitem(torch_private.collate_functions(), int, lambda batch, collate_fn_map: sum(batch))
    assert list(StatefulDataLoader([(1,), (2,)], 2, num_workers=1)) == [[3]]


class Large(data.Numbers):
    def __getitem__(self, index):
        return torch.full((20_000,), index)


@pytest.mark.parametrize(
    "keep",
    [identity, lambda batch: batch[1, 5:], lambda batch: batch.numpy()[1][::2], lambda batch: batch.view(-1).detach()],
)
def test_a_batch_and_its_views_stay_intact_and_writable_for_ever(keep):
    loader = StatefulDataLoader(Large(120), 2, num_workers=2, persistent_workers=True)
    kept = [keep(batch) for index, batch in enumerate(loader) if index % 3 == 0]
    assert sum(1 for _ in loader) == 60
    del loader
    gc.collect()
    for number, part in enumerate(kept):
        part += 1
        assert part.reshape(-1)[-1] == part.max() == 6 * number + 2


def test_a_collate_function_that_reuses_its_buffer_cannot_change_a_delivered_batch():
    held = []

    def collate(samples):
        if not held:
            held.append(torch_data.default_collate(samples))
        return held[0].copy_(torch.stack(samples))

    batches = list(StatefulDataLoader(Large(12), 2, num_workers=1, collate_fn=collate))
    assert [batch[:, -1].tolist() for batch in batches] == [[n, n + 1] for n in range(0, 12, 2)]


def test_a_forked_child_keeps_a_batch_that_its_parent_has_dropped():
    iterator, context = iter(StatefulDataLoader(Large(60), 2, num_workers=1)), multiprocessing.get_context("fork")
    batch, go = next(iterator), context.Event()
    child = context.Process(target=lambda batch: os._exit(int(go.wait(30) and batch.max() != 1)), args=(batch,))
    child.start()
    del batch
    assert sum(1 for _ in iterator) == 29
    go.set()
    child.join()
    assert child.exitcode == 0


class AtOnce(data.Numbers):
    def __getitems__(self, indices):
        return {"all": torch.tensor(indices)}


@pytest.mark.parametrize("workers", [0, 2])
def test_getitems_and_lists_as_indices(workers):
    loader = StatefulDataLoader(AtOnce(5), 2, num_workers=workers, collate_fn=lambda batch: batch["all"])
    assert plain(loader) == [[0, 1], [2, 3], [4]]

    def build():
        lists = torch_data.BatchSampler([4, 3, 2, 1, 0], 2, False)
        return StatefulDataLoader(torch.arange(5), None, sampler=lists, num_workers=workers)

    first, state = cut(build(), 1)
    assert first + plain(resumed(build(), state)) == [[4, 3], [2, 1], [0]]


def test_keys_need_not_be_integers():
    def build():
        return StatefulDataLoader(
            {("k", n): n for n in range(9)}, 2, sampler=[("k", n) for n in range(9)], num_workers=1
        )

    first, state = cut(build(), 1)
    assert first + plain(resumed(build(), state)) == plain(build())


class Introspective(data.Numbers):
    mark = -1

    def __getitem__(self, index):
        theirs, ours = torch_data.get_worker_info(), get_worker_info()
        assert (ours.id, ours.num_workers, ours.seed, ours.dataset) == (theirs.id, 2, theirs.seed, self)
        return torch.tensor([theirs.id, theirs.num_workers, theirs.seed, self.mark, torch.get_num_threads()])


def mark_dataset(worker):
    torch_data.get_worker_info().dataset.mark = worker


def test_worker_info_and_worker_init_fn_are_torchs():
    results = []
    for kind in (StatefulDataLoader, TorchLoader):
        seed_all(0)
        results.append(plain(kind(Introspective(4), num_workers=2, worker_init_fn=mark_dataset)))
    assert results[0] == results[1]
    assert get_worker_info() is None


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}])
def test_two_live_iterators_behave_as_under_torch(options):
    results = []
    for kind in (StatefulDataLoader, TorchLoader):
        seed_all(0)
        loader = kind(range(12), 2, shuffle=True, **options)
        results.append([plain(pair) for pair in zip(loader, loader, strict=False)])
    assert results[0] == results[1]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "make", [lambda: IterableWrapper(range(20)).shuffle().sharding_filter(), lambda: SequenceWrapper(range(20))]
)
def test_datapipes_are_shuffled_sharded_and_resumed(make, workers):
    def build(kind=StatefulDataLoader):
        return kind(make(), 2, shuffle=True, num_workers=workers)

    seed_all(0)
    expected = epochs(build(TorchLoader), 2)
    seed_all(0)
    first, state = cut(build(), 3)
    seed_all(1)
    rest, second = epochs(resumed(build(), state), 2)
    assert [first + rest, second] == expected


class FirstIsSlow(data.Numbers):
    def __init__(self, length):
        super().__init__(length)
        self.may_finish = multiprocessing.Value("b", lock=False)

    def __getitem__(self, index):
        if index == 0:
            assert eventually(lambda: self.may_finish.value, 60)
        return index


@pytest.mark.parametrize("sampler", [None, range(40)])
@pytest.mark.parametrize("batch_size", [2, 3])
def test_out_of_order_delivery_loses_and_repeats_nothing_across_a_resume(sampler, batch_size):
    dataset = FirstIsSlow(40)
    first, state = cut(StatefulDataLoader(dataset, 2, sampler=sampler, num_workers=2, in_order=False), 6)
    assert [0, 1] not in first
    dataset.may_finish.value = True
    rest = plain(
        resumed(StatefulDataLoader(dataset, batch_size, sampler=sampler, num_workers=2, in_order=False), state)
    )
    assert sorted(index for batch in first + rest for index in batch) == list(range(40))


def test_an_out_of_order_stream_loses_and_repeats_nothing_across_a_resume():
    def build():
        return StatefulDataLoader(data.Deferred(41), 2, num_workers=3, in_order=False)

    first, state = cut(build(), 9)
    assert sorted(sample[0] for batch in first + plain(resumed(build(), state)) for sample in batch) == list(range(41))


def test_huge_tasks_and_a_deep_queue_do_not_deadlock():
    keys = [str(number) * 5000 for number in range(200)]
    loader = StatefulDataLoader({key: key for key in keys}, None, sampler=keys, num_workers=1, prefetch_factor=100)
    assert list(loader) == keys


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine without an accelerator")
def test_without_an_accelerator_pinning_warns_and_a_missing_device_is_an_error():
    with pytest.warns(UserWarning, match="pin_memory"):
        assert plain(StatefulDataLoader(range(4), 2, pin_memory=True, num_workers=1)) == [[0, 1], [2, 3]]
    with pytest.raises((AssertionError, RuntimeError), match=r"CUDA|NVIDIA"):
        iter(StatefulDataLoader(range(4), device="cuda"))


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_are_delivered_on_the_device_with_their_types(workers):
    dataset = [{"a": Pair(torch.ones(n), "x"), "b": Example(torch.ones(2), "y")} for n in range(8)]
    loader = StatefulDataLoader(dataset, None, num_workers=workers, device="meta")
    for number, batch in enumerate(loader):
        time.sleep(0.01)  # so that the next batch is staged ahead
        assert (batch["a"].left.device.type, batch["b"].pixels.device.type) == ("meta", "meta")
        assert (batch["a"].left.shape, batch["a"].right, loader.progress.batches) == ((number,), "x", number + 1)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("options", [{"pin_memory": True}, {"device": "cuda"}])
def test_pinned_and_copied_batches_are_right_and_resume(options):
    def build():
        return StatefulDataLoader(Large(200), 2, num_workers=2, **options)

    batches = list(build())
    assert all(batch.is_cuda if "device" in options else batch.is_pinned() for batch in batches)
    assert [batch[:, -1].tolist() for batch in batches] == [[n, n + 1] for n in range(0, 200, 2)]
    assert plain(resumed(build(), cut(build(), 97)[1])) == plain(batches[97:])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_a_loader_can_be_copied_with_a_state_that_it_has_loaded(duplicate):
    loader = StatefulDataLoader(range(10), 2, shuffle=True, num_workers=1, persistent_workers=True)
    iterator = iter(loader)
    take(iterator, 2)
    state = loader.state_dict()
    assert len(plain(duplicate(loader))) == 5
    rest = plain(iterator)
    assert plain(duplicate(resumed(loader, state))) == rest


def test_workers_end_with_the_loop_the_loader_or_the_with_block():
    before = set(multiprocessing.active_children())

    def workers():
        return set(multiprocessing.active_children()) - before

    loader = StatefulDataLoader(range(10), num_workers=2)
    for _ in loader:
        assert len(workers()) == 2
        break
    assert not workers()
    with StatefulDataLoader(range(10), num_workers=2, persistent_workers=True) as loader:
        epochs(loader, 1)
        pids = workers()
        epochs(loader, 1)
        assert workers() == pids != set()
    assert not workers()
    assert len(plain(loader)) == 10
    del loader
    assert eventually(lambda: not workers())


def test_a_sampler_or_generator_that_is_swapped_in_later_is_used_and_saved():
    loader = StatefulDataLoader(range(4), 2, sampler=[0, 1])
    plain(loader)
    loader.batch_sampler.sampler = [3, 2, 1]
    assert plain(loader) == [[3, 2], [1]]

    def build(seed):
        loader = StatefulDataLoader(range(20), 2, shuffle=True)
        loader.sampler.generator = torch.Generator().manual_seed(seed)
        return loader

    first, state = cut(build(0), 3)
    rest, second = epochs(resumed(build(1), state), 2)
    assert [first + rest, second] == epochs(build(0), 2)


def test_a_subclass_keeps_its_own_seed_device_and_epoch():
    def run(base):
        class Subclass(base):
            def __init__(self):
                self.device, self.epoch = "meta", 0
                super().__init__(data.Numbers(6), 2, shuffle=True)
                self.seed = 7

            def __iter__(self):
                self.epoch += 1
                return super().__iter__()

        seed_all(0)
        loader = Subclass()
        return epochs(loader, 2), loader.device, loader.epoch, loader.seed

    assert run(StatefulDataLoader) == run(TorchLoader)


def test_the_profiler_sees_next():
    with torch.profiler.profile() as profile:
        plain(StatefulDataLoader(range(2)))
    assert any("DataLoader" in event.name for event in profile.events())


@pytest.mark.slow
def test_importing_and_using_it_patches_nothing_and_imports_no_framework():
    source = """
        import signal, sys, copyreg, torch
        from multiprocessing.reduction import ForkingPickler
        from torch.utils.data._utils import collate, worker

        def look():
            tables = [collate.default_collate_fn_map, copyreg.dispatch_table, ForkingPickler._extra_reducers]
            tables += map(vars, [worker, torch.utils.data, torch.utils.data.DataLoader, torch.Tensor])
            return [dict(table) for table in tables], [signal.getsignal(n) for n in signal.Signals if n not in (9, 19)]

        before = look()
        import stateful_dataloader
        list(stateful_dataloader.DataLoader(torch.ones(4, 10000), 2, num_workers=1))
        print(look() == before, {"lightning", "accelerate", "transformers", "datasets", "torchdata"} & set(sys.modules))
    """
    assert output_of(script(source)).strip() == "True set()"
