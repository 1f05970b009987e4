"""What a resumed script's seeding means, with several loaders, several restarts and several ranks."""

import functools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader as TorchLoader
from torch.utils.data import DistributedSampler

from stateful_dataloader import DataLoader, ResumeWarning
from tests import data
from tests.loader.test_data_generators import noisy
from tests.support import cut, epochs, global_states, plain, resumed, seed_all, take

pytestmark = pytest.mark.filterwarnings("error::stateful_dataloader.ResumeWarning")

VALIDATIONS = {
    "torch's loader": lambda: list(TorchLoader(range(4))),
    "ours": lambda: list(noisy()),
    "one number": random.random,
}


@pytest.mark.parametrize("validate", VALIDATIONS.values(), ids=VALIDATIONS)
@pytest.mark.parametrize("makes_weights", [False, True])
@pytest.mark.parametrize("dropout", [0, 3])
def test_jobs_that_draw_the_same_numbers_from_their_start_up_seed_are_not_taken_to_have_seeded(
    dropout, makes_weights, validate
):
    def job(state, steps):
        seed_all(42)
        if makes_weights:
            data.noise()
        loader, found = resumed(noisy(), state), []
        for _ in loader.epochs(9):
            for batch in loader:
                torch.rand(dropout)
                found.append(batch.tolist())
                if len(found) == steps:
                    return found, loader.state_dict()
            validate()

    found, state = job({}, 8)
    for _ in range(4):
        more, state = job(state, 6)
        found += more
    assert found == job({}, 32)[0]


@pytest.mark.parametrize("before_epoch", [lambda epoch: 100 + epoch, lambda epoch: 42, None])
@pytest.mark.parametrize("start_up", ["before the load", "after the load"])
def test_seeding_just_before_a_save_between_epochs(start_up, before_epoch):
    def run(state):
        seed_all(42)
        loader = resumed(noisy(), state)
        if start_up == "after the load":
            seed_all(42)
        for epoch in loader.epochs(4):
            if before_epoch:
                seed_all(before_epoch(epoch))
            batches = plain(loader)
            seed_all(7 if before_epoch else 7 + epoch)
            torch.randn(4)
            yield batches, loader.state_dict()

    batches, states = zip(*run({}), strict=True)
    for epoch in (2, 3):
        assert tuple(each for each, _ in run(states[epoch - 1])) == batches[epoch:]


@pytest.mark.parametrize("seeds_epochs", [False, True])
def test_seeding_now_and_then_with_one_number_through_two_restarts(seeds_epochs):
    def run(state, step):
        seed_all(42)
        loader = resumed(noisy(), state)
        for epoch in loader.epochs(3):
            if seeds_epochs:
                torch.manual_seed(100 + epoch)
            for batch in loader:
                step += 1
                torch.rand(3)
                if step % 4 == 3:
                    torch.manual_seed(7)
                    torch.randn(2)
                yield batch.tolist(), loader.state_dict()

    batches, states = zip(*run({}, 0), strict=True)
    for step in range(1, 16):
        once, later = zip(*run(states[step - 1], step), strict=True)
        assert once == batches[step:]
        assert tuple(batch for batch, _ in run(later[1], step + 2)) == batches[step + 2 :], step


@pytest.mark.parametrize("restores", [False, True])
@pytest.mark.parametrize("follow", [DataLoader.cycle, lambda loader: (batch for _ in range(9) for batch in loader)])
def test_zipped_loaders_that_are_saved_just_after_seeding(follow, restores):
    def run(states, generators, done):
        seed_all(42)
        loaders = [resumed(noisy(), state) for state in states]
        if generators and restores:
            data.write_generators(generators)
        for step, pair in zip(range(done + 1, 15), zip(*map(follow, loaders), strict=True), strict=False):
            torch.manual_seed(1000 + step)
            yield plain(pair), [loader.state_dict() for loader in loaders], data.read_generators()

    pairs, states, generators = zip(*run([{}, {}], None, 0), strict=True)
    for step in range(2, 14):
        assert tuple(pair for pair, _, _ in run(states[step - 1], generators[step - 1], step)) == pairs[step:], step


@pytest.mark.parametrize("saved_at", [0, 3])
def test_a_loader_that_had_not_begun_takes_over_what_the_program_has_restored(saved_at):
    def run(saved):
        seed_all(1 if saved else 0)
        first, second = noisy(), noisy()
        if saved:
            first.load_state_dict(saved[0]), second.load_state_dict(saved[1])
            data.write_generators(saved[2])
        batches = iter(first) if saved_at else first
        if saved_at and not saved:
            take(batches, saved_at)
        saved = first.state_dict(), second.state_dict(), data.read_generators()
        return [(batch.tolist(), data.noise()) for batch in batches], plain(second), saved

    *expected, saved = run(None)
    assert list(run(saved)[:2]) == expected


@pytest.mark.parametrize("start_up", [0, 1])
def test_a_look_after_loading_the_state_of_a_new_loader_does_not_count(start_up):
    seed_all(0)
    loader = noisy()
    state = loader.state_dict()
    expected = epochs(loader, 2)
    seed_all(start_up)
    loader = resumed(noisy(), state)
    assert take(loader, 1) == expected[0][:1]
    assert epochs(loader, 2) == expected


@pytest.mark.parametrize("seed", [np.random.seed, random.seed])
def test_rank_zeros_state_gives_other_numbers_from_a_generator_that_was_seeded_by_rank(seed):
    class Floats(data.Numbers):
        def __getitem__(self, index):
            return torch.tensor(np.random.rand() if seed is np.random.seed else random.random())

    def build(rank):
        seed_all(42)
        seed(42 + rank)
        return DataLoader(Floats(12), None, sampler=DistributedSampler(range(12), 2, rank))

    loader = build(0)
    plain(loader)
    state = loader.state_dict()
    assert not set(plain(loader)) & set(plain(resumed(build(1), state)))


@pytest.mark.parametrize("looks", ["after the load", "in each epoch"])
@pytest.mark.parametrize("draws", [0, 3])
def test_seeding_before_each_epoch_resumes_between_epochs_beside_a_look(draws, looks):
    def run(state):
        seed_all(42)
        loader = resumed(noisy(), state)
        first = loader.epoch
        if looks == "after the load":
            next(iter(loader))
        for epoch in range(first, 4) if looks == "after the load" else loader.epochs(4):
            seed_all(100 + epoch)
            torch.rand(draws)
            loader.set_epoch(epoch)
            if looks == "in each epoch":
                next(iter(loader))
            yield plain(loader), loader.state_dict()

    batches, states = zip(*run({}), strict=True)
    assert tuple(each for each, _ in run(states[1])) == batches[2:]


@pytest.mark.parametrize("saved", ["before it", "after it"])
def test_a_validation_with_the_start_up_seed_or_another(saved):
    def run(state):
        loader = resumed(noisy(), state)
        seed_all(42)
        last = state
        for _ in loader.epochs(5):
            for batch in loader:
                data.noise()
                found.append(batch.tolist())
                last = loader.state_dict()
            if saved == "after it":
                torch.manual_seed(0)
            plain(noisy())
            yield len(found), loader.state_dict() if saved == "after it" else last

    found = []
    saves = list(run({}))
    whole = found
    for count, state in saves[1:4]:
        found = []
        list(run(state))
        assert found == whole[count:]


def test_the_start_up_seed_is_known_at_the_first_epochs_end_though_a_look_came_first():
    def run(state):
        loader = resumed(noisy(), state)
        seed_all(42)
        next(iter(loader))
        return [(plain(loader), loader.state_dict()) for _ in range(loader.epoch if state else 0, 2)]

    (_, state), (expected, _) = run({})
    assert run(state)[0][0] == expected


def test_a_validation_after_the_load_changes_no_batch_of_a_run_that_seeded_before_it_saved():
    seed_all(0)
    train, validation = noisy(), noisy()
    plain(train), plain(validation)
    seed_all(1)
    states = train.state_dict(), validation.state_dict()
    expected = plain(train)
    seed_all(0)
    train, validation = (resumed(noisy(), state) for state in states)
    plain(validation)
    assert plain(train) == expected


def test_seed_takes_the_place_of_torchs_global_generator():
    def build():
        sampler = torch.utils.data.RandomSampler(range(12), generator=torch.default_generator)
        return noisy(sampler=sampler, generator=torch.default_generator, seed=3)

    before = global_states()
    expected = epochs(build(), 2)
    assert epochs(resumed(build(), cut(build(), 2)[1]), 2) == [expected[0][2:], expected[1]]
    assert global_states() == before


def test_a_look_at_a_new_loader_leaves_the_first_epoch_torchs_whatever_is_drawn_after_it():
    def run(kind):
        seed_all(0)
        loader = kind(range(12), 2, True)
        next(iter(loader)), data.noise()
        return plain(loader)

    assert run(DataLoader) == run(TorchLoader)


def test_a_draw_between_iter_and_next_changes_no_later_shuffle_with_workers():
    def run(draws):
        seed_all(0)
        loader = DataLoader(range(12), 2, True, num_workers=1)
        batches = iter(loader)
        torch.rand(draws)
        return plain(batches), plain(loader)

    assert run(0) == run(3)


def test_a_loader_that_is_zipped_with_itself_draws_apart():
    loader = DataLoader(data.Numbers(12, noisy=True), 2)
    plain(loader)
    one, other = plain(next(zip(loader, loader, strict=True)))
    assert one != other


def test_seeding_a_given_generator_counts_after_a_loaded_epoch_with_no_batch_left():
    def next_epoch(loader):
        loader.generator.manual_seed(1)
        loader.set_epoch(1)
        return plain(loader)

    loader = noisy(generator=torch.Generator())
    *_, state = (loader.state_dict() for _ in loader)
    assert next_epoch(resumed(noisy(generator=torch.Generator()), state)) == next_epoch(loader)


def test_a_validation_loader_that_has_not_run_since_the_load_saves_the_epochs_seeding():
    def run(saved):
        seed_all(0)
        train, validation = (resumed(noisy(), state) for state in saved[:2])
        if saved[2]:
            data.write_generators(saved[2])
        inside = None
        for epoch in train.epochs(3):
            if not train.progress.batches:
                torch.manual_seed(100 + epoch)
            for _ in train:
                torch.rand(3)
                inside = train.state_dict(), validation.state_dict(), data.read_generators()
            yield plain(validation), inside, (train.state_dict(), validation.state_dict(), data.read_generators())

    (_, _, after_first), (expected, _, _), _ = run(({}, {}, None))
    _, inside_second, _ = next(run(after_first))
    assert next(run(inside_second))[0] == expected


def test_zipped_loaders_that_get_one_seed_before_each_epoch_and_are_saved_just_after_it():
    def run(states):
        seed_all(0)
        first, second = (resumed(noisy(), state) for state in states)
        for _ in first.epochs(4):
            torch.manual_seed(7)
            states = first.state_dict(), second.state_dict()
            yield states, [(plain(pair), torch.rand(3))[0] for pair in zip(first, second, strict=False)]

    states, batches = zip(*run(({}, {})), strict=True)
    assert tuple(each for _, each in run(states[2])) == batches[2:]


def seeded_run(before_epoch, before_step=lambda step: None, state=None, after_load=lambda: None, shuffle=True):
    """Yields each batch, and None at each epoch's end, with the state there."""
    seed_all(42)
    loader = DataLoader(range(16), 4, shuffle=shuffle)
    if state is not None:
        loader.load_state_dict(state)
        after_load()
    for epoch in loader.epochs(4):
        before_epoch(epoch)
        batches = iter(loader)
        for step in range(loader.progress.batches, 4):
            before_step(4 * epoch + step)
            yield next(batches).tolist(), loader.state_dict()
            torch.rand(1)
        assert not list(batches)
        yield None, loader.state_dict()


def test_a_habit_that_was_taken_for_the_start_up_at_the_first_epochs_end_is_warned_of_an_epoch_later():
    run = functools.partial(seeded_run, lambda epoch: seed_all(42))
    batches, states = zip(*run(), strict=True)
    with pytest.warns(ResumeWarning, match="end of the first epoch"):
        assert [batch for batch, _ in run(state=states[4])] != list(batches[5:])
    assert [batch for batch, _ in run(state=states[9])] == list(batches[10:])


@pytest.mark.parametrize("saved", [4, 9])
def test_a_new_start_up_seed_that_was_taken_for_a_habit_there_is_logged(saved, caplog):
    run = functools.partial(seeded_run, lambda epoch: None, after_load=lambda: seed_all(7))
    batches, states = zip(*run(), strict=True)
    is_exact = [batch for batch, _ in run(state=states[saved])] == list(batches[saved + 1 :])
    assert is_exact == (saved == 9) == (not caplog.text)


def test_neither_is_if_the_data_draws_nothing():
    batches, states = zip(*seeded_run(lambda epoch: seed_all(42), shuffle=False), strict=True)
    rest = seeded_run(lambda epoch: seed_all(42), state=states[4], shuffle=False)
    assert [batch for batch, _ in rest] == list(batches[5:])


@pytest.mark.parametrize("number", [lambda step: 1234, lambda step: 1000 + step])
def test_seeding_now_and_then_is_logged_if_a_resume_has_taken_it_for_the_start_up(number, caplog):
    def before_step(step):
        if step % 4 == 2:
            torch.manual_seed(number(step))

    batches, states = zip(*seeded_run(lambda epoch: None, before_step), strict=True)
    for saved in range(8):
        caplog.clear()
        rest = [batch for batch, _ in seeded_run(lambda epoch: None, before_step, states[saved])]
        assert rest == list(batches[saved + 1 :]) or "seeds before some" in caplog.text, saved
        assert saved % 5 == 1 or "seeds before some" not in caplog.text, saved


@pytest.mark.parametrize("saved", [4, 14])
@pytest.mark.parametrize("number", [lambda epoch: 7, lambda epoch: 50 + epoch])
def test_the_start_up_does_not_pass_for_the_seeding_before_every_other_epoch(number, saved):
    run = functools.partial(seeded_run, lambda epoch: epoch % 2 or seed_all(number(epoch)))
    batches, states = zip(*run(), strict=True)
    assert [batch for batch, _ in run(state=states[saved])] == list(batches[saved + 1 :])


def test_a_step_that_lacks_the_saved_runs_seeding_is_logged(caplog):
    _, states = zip(*seeded_run(lambda epoch: None, lambda step: torch.manual_seed(1000 + step)), strict=True)
    list(seeded_run(lambda epoch: None, state=states[7]))
    assert "seeds before some" in caplog.text
