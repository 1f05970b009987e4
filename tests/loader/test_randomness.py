"""Where random numbers come from, and which of the program's generators a state holds."""

import random

import numpy as np
import pytest
import torch

from stateful_dataloader import StatefulDataLoader
from stateful_dataloader.sampler import PermutationSampler
from tests import data
from tests.support import cut, epochs, global_states, indices, plain, resumed, seed_all, take, through_disk


def shuffled(kind=StatefulDataLoader, workers=0, **options):
    return kind(data.Numbers(12, noisy=workers > 0), 3, shuffle=True, num_workers=workers, **options)


def test_building_and_saving_draw_nothing():
    before = global_states()
    shuffled(workers=2).state_dict()
    assert global_states() == before


@pytest.mark.parametrize("workers", [0, 2])
def test_later_epochs_do_not_depend_on_what_the_program_draws(workers):
    def train(draws):
        seed_all(0)
        loader, seen = shuffled(workers=workers), []
        for _ in range(3):
            seen.append(plain(loader))
            torch.rand(draws)
        return seen

    first, second, third = train(0)
    assert train(7) == [first, second, third]
    assert first != second != third


def test_a_new_epoch_advances_the_global_generator_as_torch_would_and_a_resumed_pass_does_not():
    ends = []
    for kind in (StatefulDataLoader, torch.utils.data.DataLoader):
        seed_all(0)
        loader = shuffled(kind)
        for _ in range(3):
            plain(loader)
            torch.rand(5)
        ends.append(global_states())
    assert ends[0] == ends[1]
    for batches in (0, 2):
        state = cut(shuffled(workers=1), batches)[1]
        seed_all(3 + batches)  # The run's own seed would be used up.
        before = global_states()
        plain(resumed(shuffled(workers=1), state))
        assert global_states() == before


@pytest.mark.parametrize("seed", [0, 5])
@pytest.mark.parametrize("draws", [0, 3])
def test_seeding_between_epochs_renews_the_order_once(seed, draws):
    results = []
    for kind in (StatefulDataLoader, torch.utils.data.DataLoader):
        seed_all(0)
        loader = shuffled(kind)
        plain(loader)
        torch.manual_seed(seed)
        torch.rand(draws if seed else 0)
        results.append(epochs(loader, 2))
    assert results[0] == results[1]


def seeded_for_each_epoch(seeds, **options):
    loader = shuffled(**options)
    for seed in seeds:
        if seed is not None:
            torch.manual_seed(seed)
        plain(loader)
    return loader


@pytest.mark.filterwarnings("error::stateful_dataloader.ResumeWarning")
@pytest.mark.parametrize(
    ("seeds", "options"),
    [
        ((7, 7), {}),
        ((7, 8, 7), {}),
        ((7, 8), {}),
        ((7, None), {}),
        ((7, 7), {"seed": 0}),
        ((7, None), {"generator": torch.Generator()}),
    ],
)
def test_seeding_resumes_without_a_warning(seeds, options):
    loader = seeded_for_each_epoch(seeds, **options)
    state = loader.state_dict()
    expected = (torch.manual_seed(9), plain(loader))[1] if seeds[1] else plain(loader)
    loader = resumed(shuffled(**options), state)
    assert ((torch.manual_seed(9), plain(loader))[1] if seeds[1] else plain(loader)) == expected


@pytest.mark.filterwarnings("error::stateful_dataloader.ResumeWarning")
def test_a_start_up_seed_that_nothing_draws_from_is_not_taken_for_a_second_one():
    def build():
        torch.manual_seed(7)
        return StatefulDataLoader(range(4), num_workers=1, persistent_workers=True)

    loader = resumed(build(), cut(build(), 2)[1])
    torch.manual_seed(7)
    assert [len(plain(loader)) for _ in loader.epochs(3)] == [2, 4, 4]
    loader.state_dict()


@pytest.mark.parametrize("cut_after", [2, 4, 5])
@pytest.mark.parametrize("startup", ["before the load", "after the load", "another seed before", "restored"])
def test_seeding_at_start_up_does_not_repeat_an_old_shuffle(startup, cut_after):
    seed_all(0)
    loader = shuffled()
    plain(loader)
    iterator = iter(loader)
    take(iterator, cut_after)
    state, generator = loader.state_dict(), torch.get_rng_state()
    expected = [plain(iterator)] * (cut_after < 5) + epochs(loader, 2)
    torch.manual_seed(0 if startup == "before the load" else 99)
    loader = resumed(shuffled(), state)
    if startup == "after the load":
        torch.manual_seed(0)
    if startup == "restored":
        torch.set_rng_state(generator)
    assert epochs(loader, len(expected)) == expected


@pytest.mark.parametrize("noisy", [False, True])
@pytest.mark.parametrize("cut_after", [1, 4, 6, 8])
def test_a_script_that_seeds_every_epoch_resumes(noisy, cut_after):
    def train(state=None):
        seed_all(0)
        loader = resumed(StatefulDataLoader(data.Numbers(12, noisy), 3, shuffle=True), state or {})
        for epoch in range(loader.epoch, 3):
            seed_all(100 + epoch)
            for batch in loader:
                torch.rand(2)
                yield batch.tolist(), loader.state_dict()

    batches, states = zip(*train(), strict=True)
    assert [batch for batch, _ in train(states[cut_after - 1])] == list(batches[cut_after:])


def test_a_state_from_before_the_first_epoch_fixes_its_order():
    loader = shuffled(workers=1)
    state = loader.state_dict()
    expected = epochs(loader, 2)
    assert epochs(resumed(shuffled(workers=1), state), 2) == expected


def test_a_generator_shared_with_the_program_resumes_as_it_stood():
    def train(seed, state=None):
        generator = torch.Generator().manual_seed(seed)
        loader = resumed(shuffled(workers=2, generator=generator), state or {})
        for _ in range(loader.epoch, 3):
            for batch in loader:
                yield (batch.tolist(), torch.rand(1, generator=generator).item()), loader.state_dict()

    steps, states = zip(*train(0), strict=True)
    for done in (1, 3, 4, 6):
        assert [step for step, _ in train(1, states[done - 1])] == list(steps[done:])


class Draws(data.Numbers):
    def __init__(self, draw):
        self.length, self.draw = 40, draw

    def __getitem__(self, index):
        return float(self.draw())


DRAWS = {
    "python": lambda: random.gauss(0, 1),
    "numpy": lambda: np.random.randn(),
    "torch": lambda: torch.randn(()),
}


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", DRAWS)
def test_each_generator_resumes_with_its_spare_gaussian_and_the_programs_are_left_alone(name, workers):
    loader = StatefulDataLoader(Draws(DRAWS[name]), 1, num_workers=workers)
    iterator, states, batches = iter(loader), [], []
    for batch in iterator:
        data.noise()  # the model's dropout
        batches.append(batch.tolist())
        states.append(through_disk(loader.state_dict()))
    for done in (21, 22, 23):
        seed_all(done)
        before = global_states()
        loader = resumed(StatefulDataLoader(Draws(DRAWS[name]), 1, num_workers=workers), states[done - 1])
        assert global_states() == before
        assert [(batch.tolist(), data.noise())[0] for batch in loader] == batches[done:]


def test_numpy_may_have_another_bit_generator():
    def use_pcg(worker):
        np.random.set_bit_generator(np.random.PCG64(worker))

    def build():
        return StatefulDataLoader(Draws(DRAWS["numpy"]), 3, num_workers=2, worker_init_fn=use_pcg)

    first, state = cut(build(), 3)
    assert first + plain(resumed(build(), state)) == plain(build())


def test_with_a_seed_the_order_is_a_permutation_sampler_that_follows_the_epoch():
    loader = StatefulDataLoader(data.Numbers(50, noisy=True), 5, shuffle=True, seed=3)
    assert type(loader.sampler) is PermutationSampler
    first, second, third = epochs(loader, 3)
    assert indices(first) == list(PermutationSampler(50, 3)) != indices(second)
    assert not {noise for batch in first for _, noise in batch} & {noise for batch in second for _, noise in batch}
    loader.set_epoch(1)
    assert epochs(loader, 2) == [second, third]
    assert plain(StatefulDataLoader(data.Numbers(50, noisy=True), 5, shuffle=True, seed=4)) != second


def test_with_a_seed_collate_getitems_subsets_and_users_samplers_are_seeded_too():
    class AtOnce(data.Numbers):
        def __getitems__(self, chosen):
            return [self[index] for index in chosen]

    def collate(samples):
        return torch.stack(samples) + data.noise()

    def run(dataset, workers, batch_size=2, collate_fn=None):
        seed_all(workers)
        before = global_states()
        loader = StatefulDataLoader(
            dataset, batch_size, sampler=data.Shuffled(8), num_workers=workers, collate_fn=collate_fn, seed=0
        )
        samples = [sample for epoch in epochs(loader, 2) for batch in epoch for sample in batch]
        assert global_states() == before
        return samples

    assert run(AtOnce(8, True), 0, collate_fn=collate) == run(AtOnce(8, True), 2, collate_fn=collate)
    subset = torch.utils.data.Subset(data.Numbers(20, True), range(5, 13))
    assert run(subset, 0, 2) == run(subset, 1, 3)


@pytest.mark.parametrize("workers", [0, 2])
def test_with_a_seed_a_stream_has_generators_of_its_own_for_each_rank_worker_and_epoch(workers):
    def noises(rank, program_seed):
        seed_all(program_seed)
        before, dataset = global_states(), data.Stream(8, noisy=True)
        dataset.rank, dataset.world_size = rank, 2
        loader = StatefulDataLoader(dataset, None, num_workers=workers, persistent_workers=workers > 0, seed=0)
        drawn = [noise for epoch in epochs(loader, 2) for _, noise in epoch]
        assert global_states() == before
        return drawn

    assert noises(0, 1) == noises(0, 2)
    assert len(set(noises(0, 1) + noises(1, 1))) == 32


def test_a_state_from_between_the_first_iter_and_next_has_the_shuffle_that_the_models_draws_led_to():
    loader = StatefulDataLoader(range(20), 2, True)
    iterator = iter(loader)
    torch.nn.Linear(3, 3)
    state = loader.state_dict()
    expected = [plain(iterator), plain(loader)]
    seed_all(5)
    assert epochs(resumed(StatefulDataLoader(range(20), 2, True), state), 2) == expected


@pytest.mark.parametrize(("batches", "seed"), [(1, 0), (1, 7), (4, 0)])
def test_a_state_saved_after_a_load_and_start_up_seeding_is_the_loaded_one(batches, seed):
    def build():
        return StatefulDataLoader(data.Numbers(6, noisy=True), 2, shuffle=True)

    seed_all(0)
    _, state = cut(build(), batches)
    expected = epochs(resumed(build(), state), 2)
    loader = resumed(build(), state)
    seed_all(seed)
    assert epochs(resumed(build(), loader.state_dict()), 2) == expected
