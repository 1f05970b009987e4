"""What cannot be saved is said: by the resume's check of itself, or at the first save."""

import multiprocessing
import random
import time

import pytest
import torch
from torch.utils.data import IterableDataset

from stateful_dataloader import DataLoader, ResumeWarning, StateError
from stateful_dataloader.distributed import merge_states
from tests import data
from tests.support import cut, plain, resumed, take, through_disk

pytestmark = [pytest.mark.forks, pytest.mark.filterwarnings("error::stateful_dataloader.ResumeWarning")]

CALLS = 0


class CountsInAModule(data.Numbers):
    def __getitem__(self, index):
        global CALLS
        CALLS += 1
        return self.sample(index, CALLS)


class FromFiles(data.Numbers):
    def __init__(self, folder):
        super().__init__(20)
        self.path = folder / "offset"

    def __getitem__(self, index):
        return self.sample(index + int(self.path.read_text()))


class LosesItsBuffer(IterableDataset):
    position = 0

    def __iter__(self):
        while self.position < 100:
            self.position += 5
            yield from range(self.position - 5, self.position)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def state_with_evidence(loader, batches=3):
    """It looks once in each place, so it goes on until every worker has had a batch ready."""
    for count, _ in enumerate(loader, 1):
        if count >= batches:
            time.sleep(0.1)
            state = loader.state_dict()
            if len(state["loader"]["ledger"].get("waiting", ())) == 2 * loader.num_workers:
                return through_disk(state)
    raise AssertionError("no batch was ever waiting")


def the_one_warning(loader, state):
    with pytest.warns(ResumeWarning, match="by its own check: worker [01] ") as caught:
        plain(resumed(loader, state))
    [warning] = [each for each in caught if each.category is ResumeWarning]
    return str(warning.message)


@pytest.mark.parametrize("seed", [None, 1])
def test_a_counter_in_a_module(seed):
    def build():
        return DataLoader(CountsInAModule(40), 2, num_workers=2, seed=seed)

    message = the_one_warning(build(), state_with_evidence(build()))
    assert "a counter in a module" in message
    assert "seed=" not in message


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"worker_method": "thread"}, {"device": "cpu"}])
def test_changed_files(options, tmp_path):
    def build():
        return DataLoader(FromFiles(tmp_path), num_workers=2, **options)

    (tmp_path / "offset").write_text("0")
    loader = build()
    iterator = iter(loader)
    take(iterator, 3)
    time.sleep(0.5)
    state = loader.state_dict()
    assert plain(resumed(build(), state)) == plain(iterator)
    (tmp_path / "offset").write_text("1")
    assert "files or code that have changed" in the_one_warning(build(), state)


def test_a_state_that_leaves_out_a_buffer():
    def build():
        return DataLoader(LosesItsBuffer(), 7, num_workers=1)

    assert "leaves out a buffer" in the_one_warning(build(), state_with_evidence(build()))


def test_the_evidence_survives_a_state_that_is_saved_again_before_it_is_used():
    def build():
        return DataLoader(CountsInAModule(40), 2, num_workers=2)

    assert the_one_warning(build(), resumed(build(), state_with_evidence(build())).state_dict())


def test_the_check_loads_no_extra_sample():
    loaded = multiprocessing.Value("i", 0)

    class Counted(data.Numbers):
        def __getitem__(self, index):
            with loaded.get_lock():
                loaded.value += 1
            return index

    with DataLoader(Counted(20), num_workers=2) as loader:
        state = state_with_evidence(loader)
    loaded.value = 0
    assert len(plain(resumed(DataLoader(Counted(20), num_workers=2), state))) == loaded.value


def test_a_save_does_not_wait_for_a_batch():
    release = multiprocessing.Event()

    class Stuck(data.Numbers):
        def __getitem__(self, index):
            assert not index or release.wait(60)
            return index

    loader = DataLoader(Stuck(4), num_workers=1)
    iterator = iter(loader)
    next(iterator)
    assert "waiting" not in loader.state_dict()["loader"]["ledger"]
    release.set()
    assert plain(iterator) == [[1], [2], [3]]


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"num_workers": 1}, {"num_workers": 0}, {"batch_size": 3}])
@pytest.mark.parametrize("seed", [None, 1])
def test_a_resume_on_other_hardware_is_no_cause(change, seed):
    options = {"batch_size": 2, "num_workers": 2, "seed": seed}
    state = state_with_evidence(DataLoader(data.Numbers(40, noisy=True), **options))
    assert plain(resumed(DataLoader(data.Numbers(40, noisy=True), **options | change), state))[-1][-1][0] == 39


def test_states_at_one_place_merge_whatever_they_carry():
    def build(rank):
        dataset = data.Numbers(80)
        return DataLoader(dataset, 2, sampler=torch.utils.data.DistributedSampler(dataset, 2, rank), num_workers=2)

    first = state_with_evidence(build(0))
    batches = first["loader"]["ledger"]["batches"]
    merged = merge_states([first, cut(build(1), batches)[1]])
    for rank in (0, 1):
        assert plain(resumed(build(rank), merged)) == plain(build(rank))[batches:]


def test_a_replay_does_not_depend_on_what_the_model_draws():
    loader = DataLoader(data.Stream(20, noisy=True))
    steps = [(batch.tolist(), data.noise(), loader.state_dict()) for batch in loader]
    assert plain(resumed(DataLoader(data.Stream(20, noisy=True)), steps[2][2])) == [step[0] for step in steps[3:]]


def test_a_state_that_its_own_loader_would_refuse_is_warned_of():
    with pytest.warns(ResumeWarning, match="This state will not load"):
        cut(DataLoader(data.Stream(20), resume="state"), 3)


def test_seed_is_not_recommended_where_it_would_not_help():
    class Unrepeatable(data.Shuffled):
        def __iter__(self):
            return iter(random.Random().sample(range(self.length), self.length))

    def build():
        return DataLoader(range(100), sampler=Unrepeatable(100))

    _, state = cut(build(), 10)
    with pytest.raises(StateError, match="gave other data") as caught:
        plain(resumed(build(), state))
    assert "pass seed=" not in str(caught.value)
