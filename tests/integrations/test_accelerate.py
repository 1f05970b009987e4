"""Every resumed loop must see the batches, and end with the weights, of the unbroken one."""

import inspect
import itertools
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset, RandomSampler

from stateful_dataloader import DataLoader, ResumeWarning, ShardedStream, StateError
from stateful_dataloader.sampler import ShardedSampler, TokenBudgetSampler
from tests.data import Numbers, Rewinding, Shuffled, Stream
from tests.integrations import support
from tests.integrations.support import RANK, WORLD_SIZE, Audited, ByEpoch, Endless, Replayed, noisy_numbers
from tests.support import indices, plain, seed_all

accelerate = pytest.importorskip("accelerate")

from stateful_dataloader.integrations.accelerate import prepare  # noqa: E402

LENGTH = 9 * WORLD_SIZE - 1 + WORLD_SIZE % 2  # five steps, the last one short and not to be shared evenly


class Seen(NamedTuple):
    epoch: int
    synced: bool
    batch: list


class Run(NamedTuple):
    seen: list
    weights: list
    cuts: dict  # from a checkpoint's name to the number of batches before it


def accelerator_with(accumulate=1, **config):
    accelerate.state.GradientState._reset_state()
    config = accelerate.DataLoaderConfiguration(**config)
    return accelerate.Accelerator(cpu=True, gradient_accumulation_steps=accumulate, dataloader_config=config)


def train(make_loader, folder=None, checkpoint=None, epochs=3, stop_at=None, **options):
    seed_all(RANK + (100 if checkpoint else 0))
    accelerator, model = accelerator_with(**options), support.tiny_model()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))
    loader, seen, cuts = prepare(accelerator, make_loader()), [], {}

    def save(name):
        if folder and accelerator.sync_gradients:
            cuts[name] = len(seen)
            accelerator.save_state(folder / name)

    if checkpoint:
        accelerator.load_state(checkpoint)
    save("start")
    for epoch in range(loader.epoch, epochs):
        for index, batch in enumerate(loader):
            with accelerator.accumulate(model):
                accelerator.backward(support.loss_of(model, batch))
                optimizer.step()
                optimizer.zero_grad()
            seen.append(Seen(epoch, accelerator.sync_gradients, batch.tolist()))
            save(f"{epoch}-last" if loader.end_of_dataloader else f"{epoch}-after{index}")
            if stop_at and batch[0, 0] % stop_at == 0:
                loader.set_epoch(epoch + 1)
                break
        torch.rand(())  # as an evaluation would
        save(f"{epoch}-end")
    accelerator.wait_for_everyone()
    return Run(seen, support.weights_of(model), cuts)


def numbers(**options):
    return lambda: DataLoader(noisy_numbers(LENGTH), 2, **{"shuffle": True} | options)


def stream(kind, batch_size=2, **options):
    return lambda: DataLoader(kind(LENGTH, noisy=True), batch_size, **options)


def distributed(length):
    return DataLoader(noisy_numbers(length), 2, sampler=DistributedSampler(range(length), WORLD_SIZE, RANK))


SCENARIOS = {
    "map-style": (numbers(), {}),
    "map-style, workers, accumulation": (numbers(num_workers=2), {"accumulate": 2}),
    "persistent workers": (numbers(num_workers=2, persistent_workers=True), {}),
    "seed=": (numbers(seed=3), {}),
    "seedable sampler": (numbers(), {"use_seedable_sampler": True, "data_seed": 5}),
    "custom sampler": (lambda: numbers(shuffle=False, sampler=Shuffled(LENGTH))(), {}),
    "distributed sampler": (lambda: distributed(LENGTH), {}),
    "split batches": (numbers(), {"split_batches": True}),
    "stream": (stream(Replayed), {}),
    "stream with set_epoch": (stream(ByEpoch), {}),
    "stateful stream, accumulation": (stream(Rewinding), {"accumulate": 2}),
    "stateful stream, workers": (stream(Rewinding, num_workers=2), {}),
    "stream on every process": (stream(Rewinding), {"dispatch_batches": False}),
    "sharded stream": (lambda: DataLoader(support.sharded_stream(), 2), {}),
}
CUTS = ["0-end", "1-after1", "1-last", "1-end"]


def check_scenario(name, folder):
    make_loader, options = SCENARIOS[name]
    unbroken = train(make_loader, folder, **options)
    for cut in CUTS[1:] if "workers" in name else CUTS:
        resumed = train(make_loader, checkpoint=folder / cut, **options)
        assert resumed.seen == unbroken.seen[unbroken.cuts[cut] :], (name, cut)
        assert resumed.weights == unbroken.weights, (name, cut)


@pytest.mark.parametrize("name", SCENARIOS)
def test_resume_equals_the_unbroken_run(name, tmp_path):
    check_scenario(name, tmp_path)


@pytest.mark.parametrize("make_loader", [numbers(), stream(Replayed)], ids=["map-style", "stream"])
def test_a_resumed_run_can_be_resumed(make_loader, tmp_path):
    unbroken, checkpoint, done = train(make_loader, tmp_path), tmp_path / "start", 0
    for number, cut in enumerate(["0-after1", "start", "0-after0", "0-last", "start", "0-end", "1-after2", "1-end"]):
        resumed = train(make_loader, tmp_path / str(number), checkpoint)
        assert resumed.seen == unbroken.seen[done:]
        checkpoint, done = tmp_path / str(number) / cut, done + resumed.cuts[cut]


def test_an_epoch_left_with_break_is_not_continued(tmp_path):
    unbroken = train(stream(Endless), tmp_path, stop_at=5)
    resumed = train(stream(Endless), checkpoint=tmp_path / "0-end", stop_at=5)
    assert resumed.seen == unbroken.seen[unbroken.cuts["0-end"] :] != []


def test_a_loop_that_numbers_its_own_epochs_gets_no_empty_one(tmp_path):
    train(numbers(), tmp_path, epochs=1)
    accelerator = accelerator_with()
    loader = prepare(accelerator, numbers()())
    accelerator.load_state(tmp_path / "0-last")
    loader.set_epoch(1)
    assert len(list(loader)) == 5


def test_each_of_several_loaders_resumes_without_rereading(tmp_path):
    def prepared():
        accelerator = accelerator_with()
        return accelerator, prepare(accelerator, DataLoader(Audited(6))), prepare(accelerator, DataLoader(Audited(6)))

    accelerator, first, second = prepared()
    iterators = iter(first), iter(second)
    for which in (0, 1, 1, 1):
        next(iterators[which])
    accelerator.save_state(tmp_path)
    accelerator, first, second = prepared()
    accelerator.load_state(tmp_path)
    assert (len(list(first)), len(list(second))) == (5, 3)
    # Each makes its last batch again, as a check.
    assert (first.dataset.read, second.dataset.read) == ([0, 1, 2, 3, 4, 5], [2, 3, 4, 5])


def test_a_state_is_taken_once_an_epoch_and_not_for_each_batch():
    loader = support.Asked(Rewinding(100))
    assert len(list(prepare(accelerator_with(), loader))) == 100
    assert loader.calls == 1


@pytest.mark.filterwarnings("error::stateful_dataloader.ResumeWarning")
@pytest.mark.parametrize("ballast", [0, 100_000], ids=["small state", "large state"])
@pytest.mark.parametrize("kind", [support.IndexedCurriculum, support.StreamedCurriculum])
@pytest.mark.parametrize("change", support.CHANGES)
def test_what_the_trainer_changes_in_the_dataset_is_saved(change, kind, ballast, tmp_path):
    def prepared():
        accelerator = accelerator_with()
        return accelerator, prepare(accelerator, DataLoader(kind(ballast)))

    (accelerator, loader), seen = prepared(), []
    for batch in loader:
        seen.append(batch.tolist())
        if len(seen) == 3:
            support.CHANGES[change](loader.dataset)
        elif len(seen) > 3:
            accelerator.save_state(tmp_path / str(len(seen)))
    for done in (4, 5, 6, 10):
        accelerator, loader = prepared()
        accelerator.load_state(tmp_path / str(done))
        assert plain(loader) == seen[done:]


@pytest.mark.parametrize("kind", [list, np.array, lambda values: dict(enumerate(values))])
def test_one_changed_number_among_many_is_saved(kind, tmp_path):
    def prepared():
        accelerator, dataset = accelerator_with(), support.StreamedCurriculum()
        dataset.weights = kind([0] * 50_000)
        return accelerator, prepare(accelerator, DataLoader(dataset))

    (accelerator, loader), seen = prepared(), []
    for batch in loader:
        seen.append(batch.tolist())
        if len(seen) == 3:
            loader.dataset.weights[1] = 7
        elif len(seen) == 5:
            accelerator.save_state(tmp_path)
    accelerator, loader = prepared()
    accelerator.load_state(tmp_path)
    assert plain(loader) == seen[5:] == [[[cursor, 7]] for cursor in range(6, 13)]


def test_a_streams_large_state_is_not_taken_for_each_batch():
    class Counted(support.StreamedCurriculum):
        calls = itertools.count()

        def state_dict(self):
            next(self.calls)
            return super().state_dict()

    assert len(list(prepare(accelerator_with(), DataLoader(Counted(1_000_000))))) == 12
    assert next(Counted.calls) < 10


def test_last_indices_are_not_those_that_were_read_ahead():
    loader = prepare(accelerator_with(), DataLoader(range(6), 2))
    assert [loader.last_indices for _ in loader] == [[0, 1], [2, 3], [4, 5]]


def test_batches_go_to_the_accelerators_device():
    class Elsewhere(accelerate.Accelerator):
        device = torch.device("meta")

    assert {batch.device.type for batch in prepare(Elsewhere(cpu=True), numbers()())} == {"meta"}
    assert {b.device.type for b in prepare(Elsewhere(cpu=True, device_placement=False), numbers()())} == {"cpu"}


def check_gradients_sync_at_the_end():
    for make_loader in (numbers(), stream(Replayed)):
        seen = train(make_loader, epochs=2, accumulate=3).seen
        assert [batch.synced for batch in seen] == [False, False, True, False, True] * 2


def check_metrics_count_each_sample_once():
    def by_batches(length):
        return DataLoader(
            torch.arange(length)[:, None], None, sampler=BatchSampler(RandomSampler(range(length)), 4, False)
        )

    makers = [lambda n: DataLoader(Numbers(n), 4, True), lambda n: DataLoader(Stream(n), 4), by_batches]
    for config in ({}, {"split_batches": True}, {"dispatch_batches": False}):
        for make_loader in makers:
            for length in (1, 13, 16, 18):
                accelerator = accelerator_with(**config)
                loader = prepare(accelerator, make_loader(length))
                gathered = torch.cat([accelerator.gather_for_metrics(batch[:, 0].contiguous()) for batch in loader])
                assert sorted(gathered.tolist()) == list(range(length)), (config, length)


def shuffles_alike_under_any_seed(accelerator):
    """As older releases do on several processes. `prepare` has the same order on every release."""
    orders = []
    for seed in (0, 1):
        seed_all(seed)
        orders.append(plain(accelerator.prepare(torch.utils.data.DataLoader(range(64), 2, True))))
    return orders[0] == orders[1]


def check_the_order_is_accelerates():
    for dataset, shuffle in ((Numbers(LENGTH), True), (Stream(8 * WORLD_SIZE), False)):
        for config in ({}, {"split_batches": True}, {"use_seedable_sampler": True}):
            accelerator = accelerator_with(**config)
            if shuffle and "use_seedable_sampler" not in config and shuffles_alike_under_any_seed(accelerator):
                continue
            seed_all(0)
            theirs = accelerator.prepare(torch.utils.data.DataLoader(dataset, 2, shuffle))
            expected = plain(theirs), plain(theirs)
            seed_all(0)
            ours = prepare(accelerator, DataLoader(dataset, 2, shuffle))
            assert (plain(ours), plain(ours)) == expected, config


def check_a_wrapped_sharded_stream_is_not_shared_out_again():
    class Wrapper(IterableDataset):
        def __init__(self, inner):
            self.inner = inner

        def __iter__(self):
            return iter(self.inner)

    class Opening(IterableDataset):
        def __init__(self, open_stream):
            self.open_stream = open_stream

        def __iter__(self):
            return iter(self.open_stream())

    stream = support.sharded_stream()
    for make_loader in (
        lambda: DataLoader(Wrapper(Wrapper(stream)), 2),
        lambda: DataLoader(Opening(lambda: stream), 2),
        lambda: DataLoader(Opening(support.sharded_stream), 2),
        lambda: DataLoader(Opening(support.sharded_stream), 2, num_workers=2),
        lambda: DataLoader(Opening(support.sharded_stream), 2, num_workers=2, worker_method="thread"),
        lambda: DataLoader(Numbers(24), 2, sampler=support.WrapsASampler(24)),
    ):
        accelerator = accelerator_with()
        loader = prepare(accelerator, make_loader())
        assert sorted(indices(plain(accelerator.gather(batch) for batch in loader))) == list(range(24))
    if WORLD_SIZE > 1:
        with ThreadPoolExecutor(1) as thread, pytest.warns(UserWarning, match="A thread has opened"):
            hidden = Opening(lambda: thread.submit(lambda: list(support.sharded_stream())).result())
            list(prepare(accelerator_with(dispatch_batches=False), DataLoader(hidden, 2)))
        ranked = Opening(lambda: ShardedStream(range, [4, 4], rank=RANK, world_size=WORLD_SIZE))
        with pytest.raises(ValueError, match="being shared out again"):
            list(prepare(accelerator_with(dispatch_batches=False), DataLoader(ranked, 2)))


def check_what_plain_prepare_breaks_is_reported():
    for replace in (accelerator_with().prepare, lambda loader: accelerate.skip_first_batches(loader, 1)):
        original = numbers()()
        original.sampler.generator = torch.Generator()  # An old Accelerate would add one, which the state lacks.
        accelerator_with()
        inspect.getmembers(original)
        state = original.state_dict()
        with warnings.catch_warnings():
            warnings.simplefilter("error", ResumeWarning)
            replacement = replace(original)
            assert list(replacement)  # as for a validation
        with pytest.raises(StateError, match=r"Accelerate has replaced this loader.*prepare\(accelerator, loader\)"):
            original.state_dict()
        with pytest.warns(ResumeWarning, match="loaded state has no effect"):
            original.load_state_dict(state)
        assert list(original) and original.state_dict()  # The script trains on the original after all.
    for config in ({}, {"dispatch_batches": False}):
        loader = accelerator_with(**config).prepare(torch.utils.data.DataLoader(support.sharded_stream(), 2))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in loader:
                list(support.sharded_stream())  # which is nobody's to share out
        assert sum("will never be read" in str(warning.message) for warning in caught) == (WORLD_SIZE > 1)


CHECKS = [
    check_gradients_sync_at_the_end,
    check_metrics_count_each_sample_once,
    check_the_order_is_accelerates,
    check_a_wrapped_sharded_stream_is_not_shared_out_again,
    check_what_plain_prepare_breaks_is_reported,
]


@pytest.mark.parametrize("check", CHECKS)
def test_accelerates_features_are_kept(check):
    check()


def test_saving_amid_accumulation_warns(tmp_path):
    accelerator = accelerator_with(accumulate=2)
    next(iter(prepare(accelerator, numbers()())))
    with accelerator.accumulate(), pytest.warns(ResumeWarning, match="being accumulated"):
        accelerator.save_state(tmp_path)


def test_a_wrong_loader_is_refused():
    with pytest.raises(TypeError, match="expected a stateful_dataloader"):
        prepare(accelerator_with(), torch.utils.data.DataLoader(Numbers(4)))
    used = numbers()()
    next(iter(used))
    with pytest.raises(ValueError, match="at batch 1 of epoch 0"):
        prepare(accelerator_with(), used)


def test_a_wrong_checkpoint_is_refused(tmp_path):
    train(numbers(), tmp_path, epochs=1)
    checkpoint = tmp_path / "0-after1"
    with pytest.raises(StateError, match="kind of dataset"):
        train(stream(Replayed), checkpoint=checkpoint)
    [file] = checkpoint.glob("stateful_dataloader*")
    whole = file.read_bytes()
    for damaged in (b"", whole[: len(whole) // 2], b"text", (checkpoint / "optimizer.bin").read_bytes()):
        file.write_bytes(damaged)
        with pytest.raises(StateError, match=f"{file.name} cannot be read"):
            train(numbers(), checkpoint=checkpoint)
    file.unlink()
    with pytest.raises(StateError, match=f"{file.name} is missing"):
        train(numbers(), checkpoint=checkpoint)


ELASTIC = {"sampler": lambda: distributed(24), "shards": lambda: DataLoader(support.sharded_stream(), 2)}
ELASTIC["partitioned"] = lambda: DataLoader(support.partitioned_stream(), 2)
ELASTIC["batches"] = lambda: DataLoader(Numbers(24), batch_sampler=ShardedSampler(TokenBudgetSampler([1] * 24, 2)))


def on_two_ranks(folder):
    class OwnInit(DataLoader):
        def __init__(self):
            super().__init__(Numbers(4))

    for name in SCENARIOS:
        check_scenario(name, folder / name)
    for check in CHECKS:
        check()
    for name, make_loader in ELASTIC.items():
        seen = train(make_loader, folder / name, folder / f"one-{name}" / "0-after3", epochs=1).seen
        torch.save([batch.batch for batch in seen[:2]], folder / f"{name}{RANK}.pt")
    for loader, config, message in [
        (OwnInit(), {}, "an __init__ of its own"),
        (DataLoader(Numbers(4), None), {}, "batch_size=None"),
        (DataLoader(Numbers(4)), {"dispatch_batches": True}, "iterable datasets only"),
        (DataLoader(Stream(4), seed=1), {"dispatch_batches": False}, "same stream"),
        (DataLoader(Stream(4), 3), {"split_batches": True}, "multiple of 2"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            prepare(accelerator_with(**config), loader)


@pytest.mark.timeout(420)
def test_two_processes_and_a_change_of_their_number(tmp_path):
    before = {name: train(make, tmp_path / f"one-{name}", epochs=1).seen[:4] for name, make in ELASTIC.items()}
    support.launch(2, "-m", __name__, tmp_path)

    for name, make_loader in ELASTIC.items():
        after = train(make_loader, checkpoint=tmp_path / name / "0-after1", epochs=1).seen
        batches = [seen.batch for seen in before[name] + after]
        batches += torch.load(tmp_path / f"{name}0.pt") + torch.load(tmp_path / f"{name}1.pt")
        assert sorted(indices(batches)) == list(range(24))
        next_epoch = train(make_loader, checkpoint=tmp_path / name / "0-last", epochs=2).seen
        assert indices(seen.batch for seen in next_epoch) == indices(s.batch for s in train(make_loader).seen[12:24])
    with pytest.raises(StateError, match="from 2 processes, and there are 1 now"):
        train(numbers(), checkpoint=tmp_path / "map-style" / "1-after1")


if __name__ == "__main__":
    on_two_ranks(Path(sys.argv[1]))
