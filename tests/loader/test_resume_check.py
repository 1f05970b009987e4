"""A resume makes a delivered batch again. What no state holds is then mended or said, and an exact resume is quiet."""

import itertools
import os
import random
import time
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.utils.data import DistributedSampler, IterableDataset

from stateful_dataloader import DataLoader, ResumeWarning, ShardedStream, StateError, nodes
from stateful_dataloader.distributed import merge_states
from tests import data
from tests.compat.support import WORKERS
from tests.support import cut, epochs, indices, plain, resumed, seed_all, take, through_disk

pytestmark = [pytest.mark.forks, pytest.mark.filterwarnings("error::stateful_dataloader.ResumeWarning")]

LENGTH = 16
DIFFERS = "not exact, by its own check"


class Hidden:
    """What a sample gets from outside the state."""

    def __init__(self, kind, folder):
        self.kind, self.path, self.count, self.recent = kind, folder / "offset", 0, []

    def __call__(self, index):
        self.count += 1
        self.recent = [*self.recent[-5:], index]
        return {
            "nothing": lambda: 0,
            "counter": lambda: self.count,
            "buffer": lambda: sum(self.recent) + len(self.recent),
            "generator": lambda: int.from_bytes(os.urandom(3), "big"),
            "files": lambda: int(self.path.read_text()),
        }[self.kind]()


class Indexed(data.Numbers):
    def __getitem__(self, index):
        return torch.tensor([index, self.hidden(index), data.noise()])


class Streamed(data.Deferred):
    def sample(self, item, laps=0):
        return torch.tensor([item, self.hidden(item), data.noise()])


def job(loader, first_epoch):
    """Each batch or end of an epoch, with a state and the epoch to go on from."""
    for epoch in range(first_epoch, 3):
        for batch in loader:
            yield batch.tolist(), loader.state_dict(), epoch
        yield None, loader.state_dict(), epoch + 1


@pytest.mark.slow
@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("dataset", [Indexed, Streamed])
@pytest.mark.parametrize("kind", ["nothing", "counter", "buffer", "generator", "files"])
def test_no_hidden_state_that_shows_is_silent_at_any_cut(kind, dataset, workers, tmp_path):
    def run(state, epoch):
        seed_all(0)
        made = dataset(LENGTH)
        made.hidden = Hidden(kind, tmp_path)
        with DataLoader(made, 2, dataset is Indexed, **WORKERS[workers]) as loader:
            return list(job(resumed(loader, through_disk(state)), epoch))

    (tmp_path / "offset").write_text("0")
    steps = run({}, 0)
    (tmp_path / "offset").write_text("1")
    end, second_end, _ = (place for place, step in enumerate(steps) if step[0] is None)
    for place in (0, 4, end - 1, end, end + 4, second_end):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            found = run(*steps[place][1:])
        is_exact = [step[0] for step in found] == [step[0] for step in steps[place + 1 :]]
        said = [str(each.message) for each in caught if each.category is ResumeWarning]
        assert is_exact or any(DIFFERS in each for each in said), place
        assert not said or kind != "nothing", place


@pytest.mark.parametrize("after", [4, None])
def test_what_new_workers_would_not_have_had_either_is_no_cause(after, tmp_path):
    def build():
        dataset = Indexed(8)
        dataset.hidden = Hidden("counter", tmp_path)
        return DataLoader(dataset, 2, num_workers=2)

    batches = iter(loader := build())
    list(itertools.islice(batches, after))
    state = loader.state_dict()
    list(batches)
    expected = plain(loader)
    assert plain(resumed(build(), state, skip_finished_epoch=True)) == expected


def test_a_capped_epoch_is_checked_as_the_next_begins(tmp_path):
    def build(offset):
        (tmp_path / "offset").write_text(offset)
        dataset = Indexed(8)
        dataset.hidden = Hidden("files", tmp_path)
        return DataLoader(dataset, 2)

    take(loader := build("0"), 2)
    loader = resumed(build("1"), loader.state_dict())
    with pytest.warns(ResumeWarning, match="files or code that have changed"):
        loader.set_epoch(1)


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 2, "worker_method": "thread"},
        {"num_workers": 2, "in_order": False},
        {"num_workers": 2, "seed": 1, "max_workers": 3},
        {"threads_per_worker": 2},
        {"device": "cpu"},
    ],
)
def test_changed_files_show_under_any_option(options, tmp_path):
    class FromFiles(data.Numbers):
        def __getitem__(self, index):
            return self.sample(index + int((tmp_path / "offset").read_text()))

    (tmp_path / "offset").write_text("0")
    _, state = cut(DataLoader(FromFiles(20), **options), 3)
    assert len(plain(resumed(DataLoader(FromFiles(20), **options), state))) == 17
    (tmp_path / "offset").write_text("1")
    with pytest.warns(ResumeWarning, match=DIFFERS):
        plain(resumed(DataLoader(FromFiles(20), **options), state))


class LosesItsBuffer(IterableDataset):
    position = 0

    def __iter__(self):
        items = data.share(100)
        while self.position < len(items):
            self.position += 5
            yield from (torch.tensor([item, data.noise()]) for item in items[self.position - 5 : self.position])
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class KeepsItsBuffer(LosesItsBuffer):
    """What is left in it outlasts an iterator, and a load."""

    def __init__(self):
        self.buffer = []

    def __iter__(self):
        items = data.share(100)
        while self.buffer or self.position < len(items):
            if not self.buffer:
                self.buffer += items[self.position : self.position + 5]
                self.position += 5
            yield torch.tensor([self.buffer.pop(0), data.noise()])
        self.position = 0


@pytest.mark.parametrize("workers", WORKERS)
def test_the_check_neither_moves_nor_doubts_a_stream_that_keeps_its_position_between_epochs(workers):
    class RewindsAtItsEnd(data.Rewinding):
        state_dict = load_state_dict = None

        def sample(self, item, laps=0):
            return torch.tensor(item)

    with DataLoader(RewindsAtItsEnd(LENGTH), 2, **WORKERS[workers]) as loader:
        expected, state = cut(loader, None)
    with DataLoader(RewindsAtItsEnd(LENGTH), 2, **WORKERS[workers]) as loader:
        assert plain(resumed(loader, state)) == expected


@pytest.mark.parametrize("dataset", [LosesItsBuffer, KeepsItsBuffer])
@pytest.mark.parametrize("interval", [1, 3])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_state_that_leaves_out_a_buffer_loses_no_sample_through_two_resumes(workers, interval, dataset):
    def run(state):
        seed_all(0)
        loader = resumed(
            DataLoader(dataset(), 7, num_workers=workers, snapshot_every_n_steps=interval), through_disk(state)
        )
        return [(batch.tolist(), loader.state_dict()) for batch in loader]

    batches, states = zip(*run({}), strict=True)
    for step in range(1, 12):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This resume is exact, but slow")
            once = run(states[step - 1])
            twice = run(once[1][1])
        assert tuple(batch for batch, _ in once) == batches[step:], step
        assert tuple(batch for batch, _ in twice) == batches[step + 2 :], step


def test_nor_when_its_worker_dies(tmp_path):
    class Dies(LosesItsBuffer):
        def __iter__(self):
            for sample in super().__iter__():
                if sample[0] == 30 and not (tmp_path / "died").exists():
                    (tmp_path / "died").touch()
                    os._exit(1)
                yield sample

    with pytest.warns(ResumeWarning, match="exact, but slow"):
        assert indices(plain(DataLoader(Dies(), 7, num_workers=1))) == list(range(100))


def test_nor_after_ctrl_c():
    class Interrupted(LosesItsBuffer):
        def __iter__(self):
            for sample in super().__iter__():
                if sample[0] == 30 and interrupts:
                    raise interrupts.pop()
                yield sample

    interrupts = [KeyboardInterrupt()]
    batches = iter(DataLoader(Interrupted(), 7))
    before = take(batches, 4)
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    with pytest.warns(ResumeWarning, match="exact, but slow"):
        assert indices(before + plain(batches)) == list(range(100))


def test_nor_does_peek_miss_what_was_in_that_buffer():
    take(batches := iter(loader := DataLoader(LosesItsBuffer(), 7)), 3)
    assert loader.peek().equal(next(batches))


@pytest.mark.parametrize(("resume", "message"), [("auto", "exact, but slow.* 3 batches"), ("best_effort", DIFFERS)])
def test_what_that_costs_is_said_once_and_can_be_declined(resume, message):
    _, state = cut(DataLoader(LosesItsBuffer(), 7), 3)
    with pytest.warns(ResumeWarning, match=message) as caught:
        rest = plain(resumed(DataLoader(LosesItsBuffer(), 7, resume=resume), state))
    assert (len(caught), rest[0][0][0]) == (1, 21 if resume == "auto" else 25)


@pytest.mark.parametrize("batches", [3, 700])
def test_the_check_loads_one_batch_wherever_the_save_was(batches):
    class Counted(data.Numbers):
        def __getitem__(self, index):
            loads.append(index)
            return index

    loads = []
    _, state = cut(DataLoader(Counted(2000), 2), batches)
    loads.clear()
    loader = resumed(DataLoader(Counted(2000), 2), state)
    next(iter(loader))
    assert len(loads) == 4


@pytest.mark.parametrize("batches", [3, None])
def test_it_leaves_a_count_that_the_script_has_restored_as_it_is(batches):
    class Scales:
        def __init__(self, step):
            self.step = step

        def __call__(self, samples):
            self.step += 1
            return torch.tensor(samples) * (1 + self.step // 8)

    _, state = cut(loader := DataLoader(range(10), 2, collate_fn=Scales(0)), batches)
    step = loader.collate_fn.step
    loader = resumed(DataLoader(range(10), 2, collate_fn=Scales(step)), state)
    next(iter(loader))
    assert loader.collate_fn.step == step + 1


def test_two_runs_at_one_place_have_equal_states_however_far_their_workers_are_ahead():
    def state(pause):
        seed_all(0)
        batches = iter(loader := DataLoader(data.Numbers(40, noisy=True), 2, True, num_workers=2))
        take(batches, 3)
        time.sleep(pause)
        return loader.state_dict()

    assert state(0) == state(0.3)


@pytest.mark.parametrize("batches", [3, None])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("dataset", [data.Numbers, data.Counting, data.Stream, data.Rewinding])
def test_a_state_straight_after_a_load_is_the_one_that_was_loaded(dataset, workers, batches):
    def build():
        return DataLoader(dataset(LENGTH, noisy=True), 2, num_workers=workers)

    _, state = cut(build(), batches)
    assert through_disk(resumed(build(), state).state_dict()) == state


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"num_workers": 1}, {"num_workers": 0}, {"num_workers": 3}, {"batch_size": 3}])
@pytest.mark.parametrize("seed", [None, 1])
def test_a_resume_on_other_hardware_is_no_cause(change, seed):
    options = {"batch_size": 2, "num_workers": 2, "seed": seed}
    _, state = cut(DataLoader(data.Numbers(40, noisy=True), **options), 3)
    assert plain(resumed(DataLoader(data.Numbers(40, noisy=True), **options | change), state))[-1][-1][0] == 39


def test_a_merged_state_is_checked_too():
    def build(rank, first=0):
        dataset = range(first, first + 80)
        return DataLoader(dataset, 2, sampler=DistributedSampler(dataset, 2, rank), seed=0)

    merged = merge_states([cut(build(rank), 3)[1] for rank in (0, 1)])
    for rank in (0, 1):
        assert plain(resumed(build(rank), merged)) == plain(build(rank))[3:]
    with pytest.warns(ResumeWarning, match=DIFFERS):
        plain(resumed(build(0, first=1), merged))


def test_neither_a_generator_of_the_systems_nor_a_deep_trie_is_a_cause():
    dataset = data.Numbers(8)
    dataset.jitter = random.SystemRandom()
    node = dataset.trie = {}
    for letter in 40 * "x":
        node = node.setdefault(letter, {})
    _, state = cut(DataLoader(dataset, 2), 1)
    assert len(plain(resumed(DataLoader(dataset, 2), state))) == 3


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    "build",
    [
        lambda: DataLoader(data.Counting(LENGTH, noisy=True), 2, True),
        lambda: DataLoader(ShardedStream(range, [7, 9, 11], buffer_size=4), 2, num_workers=2),
        lambda: nodes.Loader(nodes.Mapper(nodes.Shuffler(nodes.IterableWrapper(range(9)), 3, seed=0), torch.tensor)),
    ],
)
def test_a_fresh_loaders_state_has_the_keys_that_the_distributed_checkpoint_loads_into(build, tmp_path):
    batches = iter(loader := build())
    take(batches, 3)
    dcp.save({"loader": loader}, checkpoint_id=tmp_path)
    dcp.load({"loader": (fresh := build())}, checkpoint_id=tmp_path)
    assert plain(fresh) == plain(batches)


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


class Levelled:
    level = cursor = 0

    def state_dict(self):
        return {"level": self.level, "cursor": self.cursor}

    def load_state_dict(self, state):
        vars(self).update(state)


class LevelledIndex(Levelled):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.tensor([index, self.level])


class LevelledStream(Levelled, IterableDataset):
    def __iter__(self):
        while self.cursor < 6:
            self.cursor += 1
            yield torch.tensor([self.cursor, self.level])
        self.cursor = 0


@pytest.mark.parametrize("dataset", [LevelledIndex, LevelledStream])
@pytest.mark.parametrize("changes_at", [[2], [4], range(6)], ids=["early", "before the last batch", "every step"])
def test_what_the_trainer_changes_before_a_save_is_no_alarm(dataset, changes_at):
    def run(loader, step, saves_at=None):
        seen, state = [], None
        for _ in range(step // 6, 2):
            for batch in loader:
                seen.append(batch.tolist())
                loader.dataset.level += step % 6 in changes_at
                if step == saves_at:
                    state = through_disk(loader.state_dict())
                step += 1
        return seen, state

    for step in range(5):
        seen, state = run(DataLoader(dataset()), 0, step)
        loader = resumed(DataLoader(dataset()), state)
        assert run(loader, step + 1)[0] == seen[step + 1 :]


@pytest.mark.parametrize("dataset", [LevelledIndex, LevelledStream])
def test_nor_is_it_in_a_state_from_between_epochs(dataset):
    loader = DataLoader(dataset())
    for _ in loader:
        loader.dataset.level += 1
    assert plain(resumed(DataLoader(dataset()), through_disk(loader.state_dict()))) == plain(loader)


@pytest.mark.parametrize("batches", [3, None])
@pytest.mark.parametrize(("resume", "remade"), [("state", 0), ("auto", 2)])
def test_only_resume_state_makes_no_batch_again(resume, remade, batches, tmp_path):
    class Logged(data.Numbers):
        def __getitem__(self, index):
            with open(tmp_path / "reads", "a") as file:
                file.write(".")
            return index

    loader = DataLoader(Logged(8), 2, resume=resume)
    list(itertools.islice(iterator := iter(loader), batches))
    (tmp_path / "reads").write_text("")
    rest = plain(resumed(DataLoader(Logged(8), 2, resume=resume), loader.state_dict()))
    assert len((tmp_path / "reads").read_text()) == 2 * len(rest) + remade
    assert rest == plain(iterator if batches else loader)


def test_a_long_replay_logs_its_progress(caplog, monkeypatch):
    monkeypatch.setattr("stateful_dataloader.engine.worker.replay._LOG_EVERY", 0.0)
    batches = iter(loader := DataLoader(data.Stream(8), 2, resume="replay"))
    next(batches), next(batches)
    assert plain(resumed(DataLoader(data.Stream(8), 2, resume="replay"), loader.state_dict())) == plain(batches)
    assert "Replaying to resume: 2 of 2 batches of the dataset" in caplog.text


class SavesItsEpoch(torch.utils.data.DistributedSampler):
    def __init__(self):
        super().__init__(range(LENGTH), 1, 0)

    def state_dict(self):
        return {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]


class SavesItsPosition:
    position = 0

    def __iter__(self):
        order = torch.randperm(LENGTH).tolist()
        while self.position < LENGTH:
            self.position += 1
            yield order[self.position - 1]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("batches", [1, 3, 4])
@pytest.mark.parametrize("sampler", [SavesItsEpoch, SavesItsPosition])
def test_a_sampler_whose_state_is_lossy_loses_no_sample(sampler, batches, workers):
    def build():
        return DataLoader(range(LENGTH), 2, sampler=sampler(), num_workers=workers)

    iterator = iter(loader := build())
    list(itertools.islice(iterator, batches))
    state = through_disk(loader.state_dict())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This resume is exact, but slow: the sampler's")
        again = resumed(build(), state)
        assert plain(again) + plain(again) == plain(iterator) + plain(loader)


class CountsVisits(SavesItsPosition):
    """Its visits are not in its state."""

    def __init__(self):
        self.visits = []

    def __iter__(self):
        while self.position < LENGTH:
            self.position += 1
            self.visits.append(self.position)
            yield self.position - 1


def test_a_sampler_whose_state_is_whole_is_not_itself_asked_again():
    iterator = iter(loader := DataLoader(range(LENGTH), 2, sampler=CountsVisits()))
    next(iterator), next(iterator)
    again = resumed(DataLoader(range(LENGTH), 2, sampler=CountsVisits()), loader.state_dict())
    assert plain(again) == plain(iterator)
    assert again.sampler.visits == loader.sampler.visits[4:]


class ShufflesItsBins(torch.utils.data.IterableDataset):
    def __init__(self):
        self.bins = [[number, -number] for number in range(2000)]

    def __iter__(self):
        for each in self.bins[:20]:
            random.shuffle(each)
            yield from each

    def state_dict(self):
        return {"bins": self.bins[:20]}

    def load_state_dict(self, state):
        for each, saved in zip(self.bins, state["bins"], strict=False):
            each[:] = saved


def in_a_closure():
    consumed = 0

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            nonlocal consumed
            for _ in range(8 - consumed % 8):
                consumed += 1
                yield consumed

        def state_dict(self):
            return {"consumed": consumed}

        def load_state_dict(self, state):
            nonlocal consumed
            consumed = state["consumed"]

    return Stream()


@pytest.mark.parametrize("stream", [ShufflesItsBins, in_a_closure])
def test_the_check_between_epochs_leaves_the_real_stream_as_it_was_loaded(stream):
    loader = DataLoader(stream(), 4)
    list(loader), list(loader)
    again = resumed(DataLoader(stream(), 4), through_disk(loader.state_dict()))
    assert plain(again) == plain(loader)


class ShufflesItsFiles(torch.utils.data.IterableDataset):
    def __init__(self):
        self.files = list(range(2000))

    def __iter__(self):
        random.shuffle(self.files)
        yield from self.files


class CountsItsEpochs(torch.utils.data.IterableDataset):
    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(range(self.epoch, 400))


class RewindsAtItsEnd(CountsItsEpochs):
    def __iter__(self):
        while self.epoch < 400:
            self.epoch += 1
            yield self.epoch
        self.epoch = 0


@pytest.mark.parametrize("stream", [ShufflesItsFiles, CountsItsEpochs])
def test_a_long_stream_that_carries_something_over_is_warned_of_after_its_first_epoch(stream):
    list(loader := DataLoader(stream(), 4))
    again = DataLoader(stream(), 4)
    with pytest.warns(ResumeWarning, match=DIFFERS):
        again.load_state_dict(loader.state_dict())
    assert vars(again.dataset) == vars(stream())


def test_one_that_rewinds_at_its_end_is_not():
    list(loader := DataLoader(RewindsAtItsEnd(), 4))
    assert plain(resumed(DataLoader(RewindsAtItsEnd(), 4), loader.state_dict())) == plain(loader)


class DrawsNegatives(data.Numbers):
    def set_epoch(self, epoch):
        self.calls = [*getattr(self, "calls", ()), epoch]
        self.negatives = torch.rand(len(self))

    def __getitem__(self, index):
        return torch.tensor([self.negatives[index], len(self.calls)])


@pytest.mark.parametrize("workers", [0, 2])
def test_set_epoch_is_called_once_for_each_epoch(workers):
    loader = DataLoader(DrawsNegatives(4), 4, num_workers=workers)
    assert [batch[0, 1].item() for _ in loader.epochs(3) for batch in loader] == [1, 2, 3]


def test_a_table_that_set_epoch_draws_is_no_cause_between_epochs():
    def build():
        return DataLoader(DrawsNegatives(4), 2, collate_fn=lambda rows: torch.stack(rows)[:, 0])

    loader = build()
    _, (_, state), (third, _) = ((plain(loader), loader.state_dict()) for _ in loader.epochs(3))
    again = resumed(build(), state)
    assert [plain(again) for _ in again.epochs(3)] == [third]


def test_a_sampler_that_holds_a_large_dataset_is_checked_too():
    def build():
        dataset, sampler = data.Numbers(LENGTH), SavesItsEpoch()
        dataset.records = [[number] for number in range(60_000)]
        sampler.records_of = dataset
        return DataLoader(dataset, 2, sampler=sampler)

    iterator = iter(loader := build())
    next(iterator), next(iterator)
    with pytest.warns(ResumeWarning, match="exact, but slow"):
        assert plain(resumed(build(), loader.state_dict())) == plain(iterator)


class Resamples(data.Numbers):
    epoch, offset = 0, 0

    def set_epoch(self, epoch):
        self.epoch, self.offset = epoch, 100 * (epoch + 1)

    def __getitem__(self, index):
        return index + self.offset


@pytest.mark.parametrize("workers", [0, 2])
def test_a_first_set_epoch_that_the_dataset_does_not_show_is_no_cause(workers):
    def run(state):
        loader = resumed(DataLoader(Resamples(8), 2, num_workers=workers), state)
        return [cut(loader, None) for _ in loader.epochs(3)]

    batches, states = zip(*run({}), strict=True)
    for epoch in (1, 2):
        assert tuple(each for each, _ in run(states[epoch - 1])) == batches[epoch:]


@pytest.mark.parametrize("steps", [1, 3, 4])
def test_the_check_does_not_repeat_a_first_set_epoch_that_shuffles(steps):
    class ShufflesWhenTold(list):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch
            random.Random(epoch).shuffle(self)

    def run(state):
        loader = resumed(DataLoader(ShufflesWhenTold(range(6)), 2), state)
        for _ in loader.epochs(2):
            for batch in loader:
                yield batch.tolist(), loader.state_dict()
            yield None, loader.state_dict()

    batches, states = zip(*run({}), strict=True)
    assert tuple(batch for batch, _ in run(states[steps - 1])) == batches[steps:]


class ShufflesItsState:
    """A sampler, or a dataset, whose `set_epoch` shuffles the order that its state holds."""

    def __init__(self, source):
        self.order, self.position, self.source, self.generator = list(range(6)), 0, source, random.Random(0)

    def set_epoch(self, epoch):
        {"epoch": random.Random(epoch), "global": random}.get(self.source, self.generator).shuffle(self.order)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return self.order[index]

    def __iter__(self):
        while self.position < 6:
            self.position += 1
            yield self.order[self.position - 1]
        self.position = 0

    def state_dict(self):
        generator = self.generator.getstate() if self.source == "saved" else None
        return {"order": self.order, "position": self.position, "generator": generator}

    def load_state_dict(self, state):
        self.order, self.position = state["order"], state["position"]
        if state["generator"]:
            self.generator.setstate(state["generator"])


@pytest.mark.parametrize("source", ["epoch", "held", "saved", "global"])
@pytest.mark.parametrize(("role", "workers"), [("sampler", 0), ("dataset", 0), ("sampler", 1)])
def test_the_check_does_not_repeat_a_set_epoch_that_shuffles_the_state(role, workers, source):
    def run(state):
        seed_all(0)
        objects = {"dataset": range(6), role: ShufflesItsState(source)}
        loader = resumed(DataLoader(batch_size=3, num_workers=workers, **objects), state)
        for _ in loader.epochs(3):
            for batch in loader:
                yield batch.tolist(), loader.state_dict()
            yield None, loader.state_dict()

    batches, states = zip(*run({}), strict=True)
    for place in range(6):
        assert tuple(batch for batch, _ in run(states[place])) == batches[place + 1 :], place


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("noisy", [False, True])
@pytest.mark.parametrize("snapshots", ["auto", None])
def test_the_check_leaves_no_load_waiting_in_a_stream_that_saves_the_generators(snapshots, noisy, seed, caplog):
    def build():
        return DataLoader(data.DefersGenerators(4, noisy), 2, snapshot_every_n_steps=snapshots, seed=seed)

    epochs(loader := build(), 2)
    again = resumed(build(), loader.state_dict())
    assert epochs(again, 2) == epochs(loader, 2)
    assert "not checked" not in caplog.text
