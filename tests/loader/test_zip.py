"""Loaders that run side by side in `zip`, which drops the others as soon as one ends."""

import gc
import logging

import pytest
import torch

from stateful_dataloader import DataLoader, ResumeWarning
from tests import data
from tests.compat.support import WORKERS
from tests.support import plain, resumed, seed_all, take, through_disk

pytestmark = pytest.mark.filterwarnings("error::stateful_dataloader.ResumeWarning", "ignore:All workers draw the same")


def noisy(length=8, kind=data.Numbers, **options):
    return DataLoader(kind(length, noisy=True), 2, shuffle=hasattr(kind, "__len__"), **options)


def check_every_step(build, names_epochs=False, after_step=lambda step: None, strict=False, keeps_zip=False):
    def run(states, step, first_epoch):
        seed_all(0)
        loaders = list(map(resumed, build(), through_disk(states)))
        for epoch in range(first_epoch, 3):
            for loader in loaders if names_epochs else ():
                loader.set_epoch(epoch)
            pairs = zip(*loaders, strict=strict)
            for pair in pairs:
                step += 1
                after_step(step)
                yield plain(pair), ([loader.state_dict() for loader in loaders], step, epoch)
            if not keeps_zip:  # until the next epoch's iterators are open
                del pairs

    pairs, saves = zip(*run([{}, {}], 0, 0), strict=True)
    for save in saves[:8]:
        assert tuple(pair for pair, _ in run(*save)) == pairs[save[1] :], save[1]


@pytest.mark.parametrize("names_epochs", [False, True])
@pytest.mark.parametrize("lengths", [(8, 8), (8, 12), (12, 8)])
@pytest.mark.parametrize("keeps_zip", [False, True])
def test_a_save_at_any_step_resumes(lengths, names_epochs, keeps_zip):
    check_every_step(lambda: map(noisy, lengths), names_epochs, keeps_zip=keeps_zip)


def test_so_does_one_in_a_strict_zip():
    check_every_step(lambda: [noisy(), noisy()], strict=True)


def on_last_batch():
    loaders = noisy(), noisy()
    *_, states = ([loader.state_dict() for loader in loaders] for _ in zip(*loaders, strict=False))
    return states, [plain(pair) for pair in zip(*loaders, strict=False)]


def test_a_save_after_the_empty_loop_resumes_too():
    states, expected = on_last_batch()
    loaders = [resumed(noisy(), state) for state in states]
    assert not list(zip(*loaders, strict=False))
    loaders = [resumed(noisy(), loader.state_dict()) for loader in loaders]
    assert [plain(pair) for pair in zip(*loaders, strict=False)] == expected


def test_the_end_of_a_loader_that_is_not_zipped_with_it_changes_nothing():
    loader = noisy()
    batches = iter(loader)
    take(batches, 1)
    loader = resumed(noisy(), loader.state_dict())
    unused = iter(loader)
    assert not list(resumed(noisy(), on_last_batch()[0][0]))
    del unused
    assert plain(loader) == plain(batches)


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize(
    "kind", [data.Counting, data.Jittered, data.Stream, data.OnIterator, data.Deferred, data.HidesDeferred]
)
def test_whatever_the_dropped_loader_reads(kind, workers):
    check_every_step(lambda: [noisy(), noisy(28, kind, **WORKERS[workers])])


@pytest.mark.parametrize("sampler", [data.Shuffled, data.SamplerWithCursor])
def test_whatever_its_sampler(sampler):
    check_every_step(lambda: [noisy(), DataLoader(data.Numbers(28), 2, sampler=sampler(28))])


@pytest.mark.parametrize(
    "build",
    [
        lambda: noisy(kind=data.Deferred, resume="state"),
        lambda: DataLoader(range(8), 2, sampler=data.DeferredSampler(8)),
    ],
)
def test_a_loaded_position_that_was_never_read_from_is_warned_of(build):
    loaders = noisy(), build()
    *_, states = ([loader.state_dict() for loader in loaders] for _ in zip(*loaders, strict=False))
    loaders = list(map(resumed, (noisy(), build()), states))
    assert not list(zip(*loaders, strict=False))
    with pytest.warns(ResumeWarning, match="zip"):
        iter(loaders[1])


@pytest.mark.parametrize("names_epochs", [False, True])
def test_seeding_just_before_each_save(names_epochs):
    check_every_step(lambda: [noisy(), noisy()], names_epochs, lambda step: seed_all(100 + step))


def test_a_look_is_still_one_though_another_loader_ends_while_it_is_held():
    loader, other = noisy(), noisy()
    batches = iter(loader)
    take(batches, 1)
    states = loader.state_dict(), other.state_dict()
    expected = plain(batches)
    loader, other = (resumed(noisy(), state) for state in states)
    look, others = iter(loader), iter(other)
    next(look), plain(others)
    del look
    assert plain(loader) == expected


@pytest.mark.parametrize("looks", [0, 1])
def test_two_equal_loaders_that_were_saved_before_their_first_batch_still_draw_apart(looks):
    seed_all(0)
    loaders = noisy(), noisy()
    states = [loader.state_dict() for loader in loaders]
    expected = [plain(pair) for pair in zip(*loaders, strict=True)]
    seed_all(1)
    loaders = [resumed(noisy(), state) for state in states]
    if looks:
        next(iter(loaders[1]))
    assert [plain(pair) for pair in zip(*loaders, strict=True)] == expected


def test_two_that_load_one_dict_give_the_same_batches():
    state = noisy().state_dict()
    seed_all(1)
    first, second = (resumed(noisy(), state) for _ in range(2))
    assert all(one.equal(other) for one, other in zip(first, second, strict=True))


@pytest.mark.parametrize(("draws", "is_random"), [(3, True), (0, True), (3, False)])
def test_draws_between_such_a_load_and_the_first_batch_are_logged_if_they_could_matter(draws, is_random, caplog):
    seed_all(0)
    loader = DataLoader(range(8), 2, shuffle=is_random)
    state = loader.state_dict()
    expected = plain(loader)
    seed_all(1)
    loader = resumed(DataLoader(range(8), 2, shuffle=is_random), state)
    torch.rand(draws)
    with caplog.at_level(logging.WARNING):
        assert plain(loader) == expected
    assert ("has drawn random numbers since the load" in caplog.text) == bool(draws and is_random)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [data.Numbers, data.Stream, data.OnIterator])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("collected", [None, 0, 2])
def test_the_longer_loaders_epoch_is_over_once_the_zip_has_ended(kind, order, workers, collected):
    def epoch(loaders):
        pairs = zip(*loaders, strict=False)
        collected is None or gc.collect(collected)
        return list(map(plain, pairs))

    def build():
        return [noisy(), noisy(28, kind, num_workers=workers)][::order]

    loaders = build()
    epoch(loaders)
    again = [resumed(new, through_disk(old.state_dict())) for new, old in zip(build(), loaders, strict=True)]
    assert epoch(again) == epoch(loaders)


def test_a_zip_that_is_left_with_break_goes_on_where_it_was():
    loaders = noisy(), noisy(28)
    for _ in zip(*loaders, strict=False):
        break
    assert len(list(resumed(noisy(28), loaders[1].state_dict()))) == 13


def saved_after_the_loop(loaders, loop):
    """The batches of the next epoch in the run that goes on, and in one that resumes."""
    kept = loop(*loaders[:2])
    again = [resumed(new, old.state_dict()) for old, new in zip(loaders[:2], loaders[2:], strict=True)]
    return [list(map(plain, zip(*each, strict=False))) for each in (loaders[:2], again)], kept


@pytest.mark.parametrize("length", [4, 8, 28])
def test_so_it_is_while_the_zip_is_still_held(length):
    def loop(*loaders):
        return list(pairs := zip(*loaders, strict=False)), pairs

    (expected, found), _ = saved_after_the_loop([noisy(8), noisy(length), noisy(8), noisy(length)], loop)
    assert found == expected != []


def test_so_it_is_beside_an_iterator_that_had_been_read_from():
    def loop(first, second):
        next(batches := iter(first))
        list(zip(batches, second, strict=False))

    (expected, found), _ = saved_after_the_loop([noisy(8), noisy(28), noisy(8), noisy(28)], loop)
    assert found == expected


def test_an_iterator_of_the_programs_own_goes_on_after_its_zip():
    batches = iter(longer := noisy(28))
    list(zip(noisy(), batches, strict=False))
    assert plain(resumed(noisy(28), longer.state_dict())) == plain(batches) != []


@pytest.mark.parametrize(("length", "is_logged"), [(28, True), (8, False)])
def test_a_save_after_a_zip_over_a_wrapper_says_that_the_epoch_goes_on(length, is_logged, caplog):
    list(zip((batch for batch in noisy()), longer := noisy(length), strict=False))
    longer.state_dict()
    assert ("left as another loader ended" in caplog.text) == is_logged


def test_an_epoch_in_which_the_other_loader_is_empty_counts_after_a_load():
    def later(loaders):
        return [plain(pair) for _ in range(2) for pair in zip(*loaders, strict=False)]

    def build():
        return DataLoader(data.Stream(6), 2), noisy(4)

    list(zip(*(loaders := build()), strict=False))
    again = [resumed(new, old.state_dict()) for new, old in zip(build(), loaders, strict=True)]
    assert later(again) == later(loaders)


def test_the_loaders_own_sampler_is_no_cause_for_a_warning_on_the_last_step():
    check_every_step(lambda: [noisy(seed=1), noisy(seed=2)])


def test_a_zip_does_not_end_an_iterator_that_a_subclass_keeps():
    class KeepsItsIterator(DataLoader):
        kept = None

        def __iter__(self):
            self.kept = self.kept or super().__iter__()
            return self.kept

    list(zip(noisy(), longer := KeepsItsIterator(range(28), 2), strict=False))
    assert plain(resumed(KeepsItsIterator(range(28), 2), longer.state_dict())) == plain(longer) != []


def test_nor_one_of_the_programs_own_once_the_zip_is_gone():
    shorter, batches = iter(noisy()), iter(longer := noisy(28))
    next(zip(shorter, batches, strict=False))
    list(shorter)
    assert plain(resumed(noisy(28), longer.state_dict())) == plain(batches) != []
