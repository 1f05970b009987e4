"""Several iterators of one loader: each owns its place, and the state follows the training loop."""

import itertools

import numpy as np
import pytest
import torch

from stateful_dataloader import DataLoader, ResumeWarning, ShardedStream, StateError, make_stateful
from stateful_dataloader.distributed import merge_states
from tests import data
from tests.compat.support import WORKERS
from tests.support import cut, epochs, plain, resumed, seed_all, take

pytestmark = pytest.mark.filterwarnings("error::stateful_dataloader.ResumeWarning", "ignore:All workers draw the same")


def build(dataset=data.Numbers, workers="0", **options):
    seed_all(0)
    return DataLoader(dataset(16, noisy=True), 2, shuffle=hasattr(dataset, "__len__"), **WORKERS[workers], **options)


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("dataset", [data.Numbers, data.Jittered, data.Stream])
def test_a_pass_inside_the_loop_changes_neither_it_nor_the_next_epoch(dataset, workers):
    with build(dataset, workers) as loader:
        expected = epochs(loader, 2)
    with build(dataset, workers) as loader:
        found, inside = [], []
        for step, batch in enumerate(loader, 1):
            found.append(batch.tolist())
            if step in (2, 5):
                inside.append(take(loader, 3))
                assert loader.progress[:2] == (0, step)
                state = loader.state_dict()
        assert [found, plain(loader)] == expected
    assert inside[0] != inside[1]
    with resumed(build(dataset, workers), state) as loader:
        assert epochs(loader, 2) == [expected[0][5:], expected[1]]


def test_a_loop_that_breaks_after_such_a_pass_keeps_the_state():
    loader = build()
    for step, _ in enumerate(loader, 1):
        if step == 3:
            take(loader, 2)
            break
    state = loader.state_dict()
    assert plain(resumed(build(), state)) == plain(build())[3:]


def test_an_iterator_that_is_used_now_and_then_never_has_the_state():
    loader = build()
    plots = iter(loader)
    take(plots, 2)
    loop = iter(loader)
    for _ in range(3):
        next(loop), next(plots)
        state = loader.state_dict()
    assert plain(resumed(build(), state)) == plain(loop)


@pytest.mark.parametrize("overtake", [plain, lambda loader: (loader.set_epoch(1), take(loader, 2))])
def test_a_loop_that_goes_on_after_an_epoch_for_good_is_warned_of_at_a_save(overtake):
    loader = build()
    loop = iter(loader)
    take(loop, 2)
    overtake(loader)
    loader.state_dict()
    assert take(loop, 3) == plain(build())[2:5]
    with pytest.warns(ResumeWarning, match=r"epochs\(n\)"):
        loader.state_dict()


@pytest.mark.parametrize(("step", "is_told"), [(1, True), (2, False)])
def test_a_save_that_proves_to_have_described_another_pass_is_logged(step, is_told, caplog):
    loader = build()
    for taken, _ in enumerate(loader, 1):
        if taken == step:
            take(loader, 2)
            loader.state_dict()
            assert not caplog.text
    assert caplog.text.count("described a further pass") == is_told


@pytest.mark.parametrize(("looks", "is_told"), [(2, False), (5, True)])
def test_so_is_a_loop_of_looks_that_is_saved(looks, is_told, caplog):
    loader = build()
    for _ in range(looks):
        next(iter(loader))
        loader.state_dict()
    assert caplog.text.count("loader.cycle()") == is_told


def test_a_cycle_says_nothing_of_an_epoch_that_was_saved_on_its_last_batch(caplog):
    assert take(resumed(build(), cut(build(), 8)[1]).cycle(), 2) == take(build().cycle(), 10)[8:]
    assert not caplog.text


def test_a_save_inside_a_further_pass_of_a_body_warns():
    loader = build()
    for _ in loader.epochs(1):
        take(loader, 3)
        loop = iter(loader)
        take(loop, 2)
        with pytest.warns(ResumeWarning, match="the first loop over the loader is the epoch"):
            loader.state_dict()


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("dataset", [data.Numbers, data.Jittered])
def test_further_passes_under_epochs_and_cycle_are_new_and_do_not_count(dataset, seed):
    loader = build(dataset, seed=seed)
    expected = [plain(loader) for _ in loader.epochs(2)]
    loader = build(dataset, seed=seed)
    passes = [epochs(loader, 3) for _ in loader.epochs(2)]
    assert [first for first, *_ in passes] == expected
    assert len({str(each) for three in passes for each in three}) == 6
    loader = build(dataset, seed=seed)
    found = [(batch.tolist(), plain(loader))[0] for batch in itertools.islice(loader.cycle(), 16)]
    assert found == expected[0] + expected[1]


@pytest.mark.parametrize("seed", [None, 1])
def test_a_look_at_every_step_of_a_body_gives_new_batches(seed):
    loader = DataLoader(range(1000), 4, shuffle=True, seed=seed)
    for _ in loader.epochs(1):
        assert len({str(take(loader, 1)) for _ in range(6)}) == 5  # The first does not count, and comes again.


def test_two_looks_in_each_body_resume():
    def run(loader):
        for _ in loader.epochs(2):
            take(loader, 1), take(loader, 1)
            for batch in loader:
                yield batch.tolist(), loader.state_dict()

    steps = list(run(build(seed=1)))
    assert [batch for batch, _ in run(resumed(build(seed=1), steps[2][1]))] == [batch for batch, _ in steps[3:]]


@pytest.mark.parametrize("options", [{"dataset": data.Rewinding(12)}, {"sampler": data.RewindingSampler(12)}])
def test_a_save_that_two_passes_over_one_position_have_spoilt_raises(options):
    loader = DataLoader(**{"dataset": range(12)} | options)
    for _ in loader.epochs(1):
        loop = iter(loader)
        take(loop, 2)
        take(loader, 2)
        with pytest.raises(StateError, match="another iterator has read"):
            loader.state_dict()
        plain(loop)
        loader.state_dict()


def test_two_iterators_that_are_zipped_never_draw_alike():
    loader = DataLoader(data.Numbers(4, noisy=True), None)
    noise = [int(sample[1]) for _ in range(3) for pair in zip(loader, loader, strict=True) for sample in pair]
    assert len(set(noise[:8])) == len(set(noise[8:16])) == len(set(noise[16:])) == 8


# Iterators that were dropped:


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("dataset", [data.Numbers, data.Counting, data.Stream, data.Rewinding, data.Deferred])
@pytest.mark.parametrize("names_first", [False, True])
def test_a_capped_epoch_is_over_once_a_later_one_is_named(dataset, workers, names_first):
    with build(dataset, workers) as loader:
        take(loader, 3)
        state = loader.state_dict()
        loader.set_epoch(1)
        state = loader.state_dict() if names_first else state
        expected = plain(loader)
    with resumed(build(dataset, workers), state) as loader:
        if not names_first:
            loader.set_epoch(1)
        assert (loader.epoch, plain(loader)) == (1, expected)


def test_what_the_trainer_changes_after_a_cap_is_saved():
    loader = build(data.Counting)
    take(loader, 3)
    loader.dataset.load_state_dict(data.Counting(16).state_dict())
    state = loader.state_dict()
    loader.set_epoch(1)
    expected = plain(loader)
    loader = resumed(build(data.Counting), state)
    loader.set_epoch(1)
    assert plain(loader) == expected


@pytest.mark.parametrize("dataset", [data.Numbers, data.Stream, data.Deferred])
def test_one_with_no_batch_left_starts_the_next_epoch_unless_its_own_is_named(dataset):
    loader = build(dataset)
    take(loader, 8)
    state = loader.state_dict()
    expected = plain(loader)
    assert plain(resumed(build(dataset), state)) == expected
    loader = resumed(build(dataset), state)
    loader.set_epoch(0)
    assert plain(loader) == []


def test_a_rank_with_nothing_left_stays_in_the_epoch_of_the_others():
    def of_rank(rank):
        return DataLoader(ShardedStream(range, [6, 2], rank=rank, world_size=2))

    loaders = [of_rank(0), of_rank(1)]
    for loader in loaders:
        take(loader, 2)
    state = merge_states([loader.state_dict() for loader in loaders])
    assert [len(plain(resumed(of_rank(rank), state))) for rank in (0, 1)] == [4, 0]


# Loads:


@pytest.mark.parametrize("workers", WORKERS)
def test_an_iterator_that_has_given_no_batch_goes_on_from_a_load(workers):
    with build(workers=workers) as loader:
        first, state = cut(loader, 3)
    with build(workers=workers) as loader, build(workers=workers) as whole:
        expected = plain(whole)
        early = iter(loader)
        loader.load_state_dict(state)
        assert first + plain(early) == expected


def through_a_generator(loader):
    yield from loader


@pytest.mark.parametrize("wrap", [iter, through_a_generator, enumerate])
def test_a_resume_in_mid_epoch_under_itertools_cycle_is_refused(wrap):
    state = cut(build(), 3)[1]
    with pytest.raises(StateError, match=r"loader\.cycle\(\)"):
        list(itertools.islice(itertools.cycle(wrap(resumed(build(), state))), 6 if wrap is through_a_generator else 1))
    other = itertools.cycle(build())
    assert len([next(other) for _ in wrap(resumed(build(), state))]) == 5


# peek():


def test_peek_goes_through_a_subclasss_iterator():
    class Finishing(torch.utils.data.DataLoader):
        def _get_iterator(self):
            return map(torch.neg, super()._get_iterator())

    loader = make_stateful(Finishing(range(1, 5)))
    peeked = [loader.peek().item()] + [loader.peek().item() for _ in loader]
    assert peeked == [-1, -2, -3, -4, -1]


def test_peek_never_runs_an_object_with_state():
    loader = build(data.Counting)
    loop = iter(loader)
    for _ in range(3):
        before = loader.dataset.state_dict()
        peeked = loader.peek()
        assert loader.dataset.state_dict() == before
        assert torch.equal(peeked, next(loop))


def test_peek_at_a_sampler_that_can_be_read_only_once_warns():
    class Endless:
        def __init__(self):
            self.order = (number % 20 for number in itertools.count())

        def __iter__(self):
            yield from self.order

    with pytest.warns(ResumeWarning, match=r"peek\(\) has changed the sampler"):
        DataLoader(range(20), sampler=Endless()).peek()


def test_a_second_iterator_on_persistent_workers_does_not_stop_the_first():
    with build(workers="persistent") as loader:
        pairs = [plain(pair) for pair in zip(loader, loader, strict=True)]
    with build(workers="persistent") as loader:
        assert [first for first, _ in pairs] == plain(loader) != [second for _, second in pairs]


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("stop", [3, 11, 19])
def test_a_look_after_set_epoch_does_not_use_up_the_named_epoch(stop, seed):
    def train(loader, stop=None):
        found = []
        for epoch in range(loader.epoch, 3):
            loader.set_epoch(epoch)
            next(iter(loader))
            for batch in loader:
                assert loader.epoch == epoch
                found.append(batch.tolist())
                if len(found) == stop:
                    return found, loader.state_dict()
        return found, None

    expected, _ = train(build(seed=seed))
    before, state = train(build(seed=seed), stop)
    assert before + train(resumed(build(seed=seed), state))[0] == expected


def test_a_peek_on_the_last_batch_logs_nothing(caplog):
    loader = build()
    for _ in loader:
        loader.peek()
    assert not caplog.records


class MadeAtFirstUse(torch.utils.data.Dataset):
    rng = None

    def __len__(self):
        return 4

    def __getitems__(self, indices):
        if self.rng is None:
            self.rng = np.random.default_rng()
        return [int(self.rng.integers(10**9)) for _ in indices]


def test_a_generator_made_in_getitems_resumes_in_later_epochs_too():
    seed_all(0)
    with DataLoader(MadeAtFirstUse(), num_workers=1) as loader:
        batches = iter(loader)
        take(batches, 2)
        state = loader.state_dict()
        expected = [plain(batches), plain(loader)]
    with resumed(DataLoader(MadeAtFirstUse(), num_workers=1), state) as loader:
        assert epochs(loader, 2) == expected


@pytest.mark.parametrize("every", [3, 4])
def test_looks_inside_a_named_loop_resume_from_every_step(every):
    def train(loader, step=0):
        found, states = [], []
        for epoch in range(loader.epoch, 3):
            loader.set_epoch(epoch)
            for batch in loader:
                step += 1
                found.append(batch.tolist())
                if step % every == 0:
                    next(iter(loader))
                if step % 8 not in (0, 1):
                    states.append((step, loader.state_dict()))
        return found, states

    expected, states = train(build())
    for step, state in states:
        assert train(resumed(build(), state), step)[0] == expected[step:], step


def test_a_resume_under_a_cycle_of_a_zip_is_refused():
    loader = build()
    batches = iter(loader)
    take(batches, 2)
    with pytest.raises(StateError, match=r"loader\.cycle\(\)"):
        next(itertools.cycle(zip(resumed(build(), loader.state_dict()), range(9), strict=False)))


@pytest.mark.parametrize("estimated", [3, 100])
@pytest.mark.parametrize("stop", [2, 6, 8, 14])
def test_a_pass_before_a_resumed_cycles_first_batch_does_not_count(stop, estimated):
    def train(loader, start):
        batches = loader.cycle()
        for step in range(start, 20):
            if step % 2 == 0:
                list(itertools.islice(loader, estimated))
            yield next(batches).tolist(), loader.state_dict()

    expected, states = zip(*train(build(), 0), strict=True)
    assert tuple(batch for batch, _ in train(resumed(build(), states[stop - 1]), stop)) == expected[stop:]


@pytest.mark.parametrize("over", [dict.keys, dict.values, lambda both: tuple(both.values())])
def test_a_cycle_over_several_iterators_resumes(over):
    loader = build()
    expected = plain(build())[2:4]
    both = {"saved": iter(resumed(loader, cut(build(), 2)[1])), "other": iter(range(9))}
    turns = itertools.cycle(over(both))
    found = [next(both.get(turn, turn)) for turn in itertools.islice(turns, 4)]
    assert plain(found[::2]) == expected


def test_an_abandoned_use_of_epochs_may_be_finalised_in_a_later_one():
    def run(is_dropped):
        loader, found = build(), []
        old = loader.epochs(10)
        next(old), plain(loader)
        for _ in loader.epochs(3):
            old = None if is_dropped else old
            found.append(plain(loader))
            plain(loader)
        return found

    assert run(True) == run(False)


def test_a_capped_epoch_with_a_pass_inside_is_followed_by_the_epoch_that_the_sampler_is_told():
    def build():
        seed_all(0)
        return DataLoader(data.Numbers(20, noisy=True), 2, sampler=torch.utils.data.DistributedSampler(range(20), 1, 0))

    def rest(loader, iterator):
        take(iterator, 2)
        loader.sampler.set_epoch(1)
        return plain(loader)

    iterator = iter(loader := build())
    take(iterator, 2), take(loader, 2), take(iterator, 2)
    state = loader.state_dict()
    expected = rest(loader, iterator)
    again = resumed(build(), state)
    assert rest(again, iter(again)) == expected


def test_a_pass_inside_a_loop_on_persistent_workers_names_no_later_epoch():
    with build(workers="persistent", seed=3) as loader:
        for step, _ in enumerate(loader, 1):
            if step == 2:
                take(loader, 2)
            state = loader.state_dict()
        expected = [[], plain(loader)]
    with resumed(build(workers="persistent", seed=3), state) as loader:
        assert epochs(loader, 2) == expected


def test_an_iterator_that_a_newer_one_overtakes_after_a_load_gives_a_whole_pass():
    loader = resumed(build(), cut(build(), 2)[1])
    older, newer = iter(loader), iter(loader)
    with pytest.warns(ResumeWarning, match="only the newest"):
        assert len(plain(older)) == 8
    assert plain(newer) == plain(build())[2:]


def test_epoch_and_progress_agree_after_loading_a_stream_that_was_dropped_on_its_last_batch():
    saved = build(data.Stream)
    take(saved, 8)
    loader = resumed(build(data.Stream), saved.state_dict())
    assert (loader.progress[:2], loader.epoch) == ((1, 0), 1)


def named_epochs(loader, first, before, after):
    """The batches of each epoch, with the state after it."""
    for epoch in range(first, 3):
        loader.set_epoch(epoch)
        before(loader)
        batches = plain(loader)
        after(loader)
        yield batches, loader.state_dict()


def look(loader):
    next(iter(loader), None)


@pytest.mark.parametrize("habit", [(look, id), (id, look)], ids=["before", "after"])
def test_a_look_in_each_epoch_that_set_epoch_names_is_logged_at_a_save(habit, caplog):
    list(named_epochs(build(), 0, *habit))
    assert "has counted as a pass" in caplog.text


def test_so_is_one_in_a_plain_loop_unless_it_is_the_loaders_first(caplog):
    loader = build()
    for epoch in range(2):
        look(loader), plain(loader), loader.state_dict()
        assert ("has counted as a pass" in caplog.text) == bool(epoch)


def test_a_look_does_not_use_up_the_empty_loop_that_set_epoch_names():
    loader = resumed(build(), cut(build(), 8)[1])
    look(loader)
    assert [len(each) for each, _ in named_epochs(loader, 0, id, id)] == [0, 8, 8]


def test_one_number_for_every_epoch_gives_only_one_empty_loop():
    loader = resumed(build(), cut(build(), 8)[1])
    assert [loader.set_epoch(0) or len(plain(loader)) for _ in range(3)] == [0, 8, 8]


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("dataset", [data.Numbers, data.Counting, data.Stream, data.Deferred])
def test_the_manuals_cap_resumes_from_any_step_and_from_after_the_loop(dataset, workers):
    def run(state):
        with resumed(build(dataset, workers), state) as loader:
            for _ in loader.epochs(3):
                for batch in itertools.islice(loader, 3 - loader.progress.batches):
                    yield batch.tolist(), loader.state_dict()
                yield None, loader.state_dict()

    steps = list(run({}))
    for place in (1, 2, 3, 6):
        expected = [batch for batch, _ in steps[place + 1 :] if batch]
        again = list(run(steps[place][1]))
        assert [batch for batch, _ in again if batch] == expected, place
        assert [batch for batch, _ in run(again[0][1]) if batch] == expected[bool(again[0][0]) :], place


def test_another_cap_is_logged_if_the_save_came_after_its_break(caplog):
    take(loader := build(), 3)
    loader = resumed(build(), loader.state_dict())
    for _ in loader.epochs(2):
        take(loader, 3)
    assert "If that break was a cap" in caplog.text


def test_naming_a_skipped_epoch_again_does_not_go_back_to_the_load():
    _, state = cut(DataLoader(range(6), 2), 1)
    loader = resumed(DataLoader(range(6), 2), state)
    plain(loader)
    loader.skip(3)
    assert plain(loader) == []
    loader.set_epoch(1)
    assert (loader.epoch, plain(loader)) == (1, [[0, 1], [2, 3], [4, 5]])


@pytest.mark.parametrize(
    "build",
    [
        lambda: DataLoader(range(6), 2),
        lambda: DataLoader(range(6), batch_sampler=[[0, 1], [2, 3], [4, 5]]),
        lambda: DataLoader(data.Rewinding(6), 2),
    ],
)
def test_skipping_all_that_is_left_after_a_break_ends_that_epochs_loop(build):
    next(iter(loader := build()))
    again = resumed(build(), loader.state_dict())
    again.skip(2)
    assert (again.epoch, len(plain(again)), again.epoch, len(plain(again))) == (0, 0, 1, 3)
