"""States that the real torchdata wrote, and code that was written for it."""

import copy
import functools
import gzip
import io
import itertools
import pickle
from abc import ABC, abstractmethod
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint.stateful import Stateful
from torch.utils import data

from stateful_dataloader import DataLoader, ResumeWarning, StateError, sampler
from tests.data import Numbers, Rewinding, Stream
from tests.fixtures.torchdata.cases import ARGUMENTS, LENGTH, WORKERS, build, numbers
from tests.support import body, cut, indices, plain, resumed, through_disk

VERSIONS = ["0.10.1", "0.11.0"]
# torchdata reads these again from their start after an epoch's short last batch. We go on as the unbroken run did.
REWINDING = ("rewinding_sampler", "rewinding_stream")


@functools.cache
def records(version):
    file = Path(__file__).parent.parent / "fixtures" / "torchdata" / f"{version}.pt.gz"
    return torch.load(io.BytesIO(gzip.decompress(file.read_bytes())), weights_only=True)


def saved(case, workers="none", at=4, version="0.11.0"):
    return copy.deepcopy(records(version)[f"{case}/{workers}"][at])


def ours(case, workers="none", **changes):
    return build(DataLoader, sampler, case, workers, **changes)


@pytest.fixture
def their_samplers():
    return pytest.importorskip("torchdata.stateful_dataloader.sampler")


@pytest.mark.slow
@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("case", ARGUMENTS)
def test_finishes_the_epoch_as_torchdata_would_have(case, workers):
    for version, at in itertools.product(VERSIONS, (2, 4, 6, 7)):
        if workers != "none" and (version, at) not in {("0.10.1", 4), ("0.11.0", 2), ("0.11.0", 7)}:
            continue  # starting workers is what takes the time
        record = saved(case, workers, min(at, 6) if case == "shuffled_drop_last" else at, version)
        with resumed(ours(case, workers), record["state"]) as loader:
            assert plain(loader) == record["unbroken" if case in REWINDING else "resumed"], (version, at)


@pytest.mark.parametrize("workers", ["none", "interval"])
@pytest.mark.parametrize("case", ARGUMENTS)
def test_an_adopted_state_can_be_saved_again_at_once_and_later(case, workers):
    record = saved(case, workers)
    at_once = through_disk(resumed(ours(case, workers), record["state"]).state_dict())
    # Without workers the saved ones take their turns in this process, which is quicker.
    first, later = cut(resumed(ours(case), at_once), 1)
    assert first + plain(resumed(ours(case), later)) == record["unbroken" if case in REWINDING else "resumed"]


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("case", ["random_sampler", "replacement", "distributed", "batch_sampler"])
def test_with_torchdatas_own_sampler_classes(their_samplers, version, case):
    for workers in WORKERS:
        record = saved(case, workers, version=version)
        assert plain(resumed(build(DataLoader, their_samplers, case, "none"), record["state"])) == record["resumed"]


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["none", "two"])
@pytest.mark.parametrize("case", ["random_sampler", "replacement", "distributed", "batch_sampler"])
def test_torchdatas_samplers_resume_from_our_states(their_samplers, case, workers):
    def make_loader(seed):
        torch.manual_seed(seed)
        return build(DataLoader, their_samplers, case, workers)

    loader = make_loader(0)
    steps = [(batch.tolist(), loader.state_dict()) for _ in range(2) for batch in loader]
    for done in (3, 7, 9):
        loader = resumed(make_loader(1), through_disk(steps[done - 1][1]))
        rest = [batch for _ in range(loader.epoch, 2) for batch in plain(loader)]
        assert rest == [batch for batch, _ in steps[done:]]


@pytest.mark.parametrize("at", [4, "end"])
@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("case", ["shuffled", "shuffled_generator", "random_sampler", "batch_sampler"])
def test_the_next_epoch_is_whole_and_has_a_new_order(case, version, at):
    record = saved(case, at=at, version=version)
    torch.manual_seed(0)  # as the saved run began
    loader = resumed(ours(case), record["state"])
    rest = [] if at == "end" else plain(loader)
    following = plain(loader)
    assert sorted(indices(following)) == list(range(LENGTH))
    assert following[:3] != record["before"][:3] and following[4:] != rest


@pytest.mark.slow
@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("case", ["distributed", "rewinding_sampler", "rewinding_stream", "own_iterator"])
def test_a_state_saved_after_the_loop_starts_the_next_epoch(case, version, workers):
    record = saved(case, workers, "end", version)
    with resumed(ours(case, workers), record["state"]) as loader:
        assert plain(loader) == record["unbroken"]


def test_the_epoch_is_numbered_by_set_epoch_before_the_load():
    loader, record = ours("distributed"), saved("distributed")
    loader.set_epoch(3)
    loader.load_state_dict(record["state"])
    assert (loader.epoch, loader.progress.batches) == (3, 4)
    assert plain(loader) == record["resumed"]
    assert loader.epoch == 4


def test_a_samplers_epoch_may_be_set_after_the_load():
    loader, record = ours("distributed"), saved("distributed")
    loader.sampler.set_epoch(0)
    loader.load_state_dict(record["state"])
    loader.sampler.set_epoch(3)
    first, state = cut(loader, 1)
    fresh = ours("distributed")
    fresh.sampler.set_epoch(0)
    assert first + plain(resumed(fresh, state)) == record["resumed"]


def test_another_batch_size_and_number_of_workers():
    record = saved("shuffled", "two")
    loader = resumed(ours("shuffled", batch_size=5, num_workers=1), record["state"])
    assert indices(plain(loader)) == indices(record["resumed"])


def test_loading_leaves_the_state_as_it_was():
    state = saved("stateful_map")["state"]
    plain(resumed(ours("stateful_map"), state))
    assert state["dataset_state"] == saved("stateful_map")["state"]["dataset_state"]


@pytest.mark.parametrize(
    ("written_by", "make_loader", "message"),
    [
        ("sequential", lambda: ours("stateless_stream"), "was map-style, and this one is iterable"),
        ("shuffled", lambda: ours("sequential"), "shuffled by a RandomSampler.*SequentialSampler"),
        ("sequential", lambda: ours("shuffled"), "not shuffled at all"),
        ("shuffled", lambda: ours("shuffled", seed=1), "without seed="),
        ("sequential", lambda: ours("shuffled", seed=1), "not written with a PermutationSampler"),
        ("sequential", lambda: ours("sequential", dataset=Numbers(5)), "12 samples, and an epoch has 5"),
        ("sequential", lambda: ours("sequential", batch_size=None), "batched by a BatchSampler"),
        ("shuffled_unbatched", lambda: ours("shuffled"), "batch_size=None"),
        ("stateful_sampler", lambda: ours("sequential"), "has a state for the sampler"),
        ("stateful_sampler", lambda: ours("stateless_sampler"), "has a state for the sampler"),
        ("stateless_sampler", lambda: ours("stateless_sampler", batch_size=5), "batches of 5 cannot skip"),
        ("stateless_sampler", lambda: ours("stateless_sampler", resume="state"), "forbids replay"),
        ("stateless_stream", lambda: ours("stateless_stream", resume="state"), "forbids replay"),
        ("stateless_stream", lambda: ours("stateless_stream", batch_size=2), "batches of 3"),
        ("rewinding_stream", lambda: ours("stateless_stream"), "has a state for the dataset"),
        (
            "replacement",
            lambda: ours("replacement", sampler=data.RandomSampler(numbers(), True, 75)),
            "stateful_dataloader.sampler",
        ),
    ],
)
def test_what_cannot_be_finished_is_refused(written_by, make_loader, message):
    loader = make_loader()
    before = loader.state_dict()
    with pytest.raises(StateError, match=message):
        loader.load_state_dict(saved(written_by)["state"])
    assert body(loader.state_dict())["checksum"] == body(before)["checksum"]


def test_an_order_that_was_never_saved_can_be_drawn_again_on_request():
    weighted = data.WeightedRandomSampler([1.0] * LENGTH, LENGTH)
    with pytest.warns(ResumeWarning, match="WeightedRandomSampler"):
        loader = resumed(ours("sequential", sampler=weighted, resume="best_effort"), saved("sequential")["state"])
    assert len(indices(plain(loader))) == LENGTH - 12


def test_out_of_order_delivery_is_refused():
    with pytest.raises(StateError, match="in_order=False"):
        resumed(ours("sequential", "two", in_order=False), saved("sequential", "two")["state"])


def test_a_dataset_state_behind_a_custom_samplers_position_is_refused():
    state = saved("stateful_sampler", "interval")["state"]
    for worker in state["_snapshot"]["_worker_snapshots"].values():
        worker["dataset_state"] = {"seen": []}
    with pytest.raises(StateError, match="multiple of snapshot_every_n_steps"):
        resumed(ours("stateful_sampler", dataset=ours("stateful_map").dataset), state)


def paths(value, path=()):
    for key, part in value.items() if isinstance(value, dict) else ():
        yield (*path, key)
        yield from paths(part, (*path, key))


@pytest.mark.parametrize("workers", ["none", "interval"])
def test_a_damaged_state_is_refused_or_was_not_damaged_where_it_matters(workers):
    record = saved("shuffled", workers)
    for (*parents, key), damage in itertools.product(paths(record["state"]), ["removed", "text", -1, 1 << 70]):
        state = saved("shuffled", workers)["state"]
        parent = functools.reduce(dict.__getitem__, parents, state)
        parent.pop(key) if damage == "removed" else parent.update({key: damage})
        try:
            loader = resumed(ours("shuffled"), state)
        except StateError:
            continue
        assert plain(loader) == record["resumed"], (parents, key, damage)


class BaseLoader(Stateful, ABC):
    @abstractmethod
    def __iter__(self): ...


class RankedLoader(DataLoader, BaseLoader):
    """Keeps its state pickled under its rank, as trainers that use torch.distributed.checkpoint do."""

    def __init__(self, dataset, rank, batch_size, **options):
        self.rank_id, self.batch_size = f"rank_{rank}", batch_size
        super().__init__(dataset, batch_size, **options)

    def state_dict(self):
        return {self.rank_id: pickle.dumps(super().state_dict()), "world_size": 1}

    def load_state_dict(self, state_dict):
        super().load_state_dict(pickle.loads(state_dict[self.rank_id]))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("dataset", [Rewinding, Stream])
def test_a_subclass_that_mixes_in_an_abc_and_overrides_both_methods(dataset, workers):
    def make_loader():
        return RankedLoader(dataset(LENGTH), 0, 3, num_workers=workers)

    first, state = cut(make_loader(), 3)
    assert isinstance(make_loader(), Stateful)
    assert first + plain(resumed(make_loader(), state)) == plain(make_loader())


def test_such_a_subclass_loads_what_it_saved_under_torchdata():
    record = saved("rewinding_stream")
    loader = resumed(RankedLoader(Rewinding(LENGTH), 0, 3), {"rank_0": pickle.dumps(record["state"])})
    assert plain(loader) == record["resumed"]
