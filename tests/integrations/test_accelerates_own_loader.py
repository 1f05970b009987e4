"""`accelerator.prepare` under `use_stateful_dataloader=True`, after `replace_torchdata()`.

That call must come before torchdata is imported, so the checks run in processes of their own.
"""

import copy
import gc
import importlib.util
import multiprocessing
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, WeightedRandomSampler

import stateful_dataloader
from stateful_dataloader import ResumeWarning, StateError
from tests.data import Counting, Flawed, Numbers, Rewinding
from tests.integrations import support
from tests.integrations.support import RANK, WORLD_SIZE, ByEpoch, noisy_numbers
from tests.support import output_of, seed_all, through_disk

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("accelerate"), reason="needs accelerate")

LENGTH = 10 * WORLD_SIZE


def numbers(**options):
    return lambda: DataLoader(noisy_numbers(LENGTH - 1), 2, True, **options)


def weighted(**options):
    return lambda: DataLoader(Numbers(9), 2, sampler=WeightedRandomSampler(range(1, 10), LENGTH), **options)


MAP_STYLE = {
    "shuffled": (numbers(), {}),
    "workers": (numbers(num_workers=1), {}),
    "weighted, workers": (weighted(num_workers=1), {}),
    "seedable": (numbers(), {"use_seedable_sampler": True, "data_seed": 0}),
    "split batches": (numbers(), {"split_batches": True}),
}
OTHERS = {
    "persistent workers": (numbers(num_workers=1, persistent_workers=True), {}),
    "stateful dataset": (lambda: DataLoader(Counting(LENGTH), 2), {}),
    "stateful stream": (lambda: DataLoader(Rewinding(LENGTH, noisy=True), 2), {}),
    "short last step": (lambda: DataLoader(Rewinding(LENGTH + 2 * WORLD_SIZE - 2), 2), {}),
    "padded last step": (lambda: DataLoader(ByEpoch(LENGTH - 1), 2), {}),
    "padded split batch": (lambda: DataLoader(ByEpoch(9), 2), {"split_batches": True}),
    "our arguments": (lambda: stateful_dataloader.DataLoader(Flawed(LENGTH, {3}, True), seed=1, on_error="skip"), {}),
    "set_epoch": (lambda: DataLoader(ByEpoch(LENGTH, noisy=True), 2), {}),
    "read by every process": (lambda: DataLoader(ByEpoch(LENGTH), 2), {"dispatch_batches": False}),
}


def accelerator_with(**config):
    import accelerate

    accelerate.state.GradientState._reset_state()
    config = accelerate.DataLoaderConfiguration(use_stateful_dataloader=True, **config)
    return accelerate.Accelerator(cpu=True, dataloader_config=config)


def train(make_loader, config, folder=None, checkpoint=None, first_epoch=0, on_main_only=False, looks=False):
    """The batches of three epochs, and for each checkpoint the batches before it and the epoch to go on with."""
    seed_all(0 if on_main_only else RANK + (100 if checkpoint else 0))
    accelerator = accelerator_with(**config)
    loader, seen, cuts = accelerator.prepare(make_loader()), [], {}
    assert isinstance(loader.base_dataloader, stateful_dataloader.DataLoader)

    def save(name, epoch):
        cuts[name] = len(seen), epoch
        if folder and (accelerator.is_main_process or not on_main_only):
            accelerator.save_state(folder / name)

    if checkpoint:
        accelerator.load_state(checkpoint)
    if looks:
        next(iter(loader))
    save("start", first_epoch)
    for epoch in range(first_epoch, 3):
        for index, batch in enumerate(loader):
            seen.append(batch.tolist())
            torch.rand(())  # as dropout would
            save(
                f"{epoch}-last" if loader.end_of_dataloader else f"{epoch}-after{index}",
                epoch + loader.end_of_dataloader,
            )
        save(f"{epoch}-end", epoch + 1)
    accelerator.wait_for_everyone()
    return seen, cuts


def check_scenario(name, make_loader, config, folder, **options):
    seen, cuts = train(make_loader, config, folder, **options)
    for cut in ("0-after0", "1-after1", "1-after3", "1-last", "1-end"):
        done, epoch = cuts[cut]
        rest, _ = train(make_loader, config, folder / "again", folder / cut, epoch, **options)
        assert rest == seen[done:], (name, cut, options)
    # A state that is saved straight after a load, and a look at one batch after the load.
    train(make_loader, config, folder / "again", folder / "1-after1", 1, **options)
    rest, _ = train(make_loader, config, None, folder / "again" / "start", 1, looks=True, **options)
    assert rest == seen[cuts["1-after1"][0] :], (name, options)


def check_what_rank_0_cannot_stand_for_is_refused(folder):
    make_loader = OTHERS["stateful dataset"][0]
    train(make_loader, {}, folder, on_main_only=True)
    accelerator = accelerator_with()
    accelerator.prepare(make_loader())
    if RANK:
        with pytest.raises(StateError, match="Save on every rank"):
            accelerator.load_state(folder / "1-after1")


def check_the_wrapper_can_be_saved_by_hand():
    loader, other = (accelerator_with().prepare(DataLoader(Rewinding(LENGTH), 2)) for _ in range(2))
    batches = iter(loader)
    next(batches)
    other.load_state_dict(copy.deepcopy(loader.state_dict()))
    assert [batch.tolist() for batch in batches] == [batch.tolist() for batch in other]


def check_padding_keeps_its_keys():
    class Mixed(ByEpoch):
        def sample(self, item, epoch):
            return {"x": item, "y": -item} if item in (0, 1, 2, 3, 12) else {"weight": 1, "y": -item, "x": item}

    loader, other = (accelerator_with().prepare(DataLoader(Mixed(13), 2)) for _ in range(2))
    batches = iter(loader)
    next(batches)
    other.load_state_dict(through_disk(loader.state_dict()))
    assert str(list(batches)) == str(list(other))


def check_our_arguments_are_kept():
    def epoch(seed):
        seed_all(seed)
        loader = accelerator_with().prepare(stateful_dataloader.DataLoader(noisy_numbers(LENGTH), 2, True, seed=5))
        return [batch.tolist() for batch in loader]

    assert epoch(0) == epoch(1)


def check_a_left_out_batch_leaves_the_ranks_in_step():
    from stateful_dataloader.integrations.accelerate import prepare

    loader = prepare(accelerator_with(), stateful_dataloader.DataLoader(Flawed(8, {2}), on_error="skip"))
    expected = [[0, 1, 3, 4, 5, 6, 7]] if WORLD_SIZE == 1 else [[0, 0, 4, 6], [1, 3, 5, 7]]
    assert support.from_all_ranks([int(batch[0, 0]) for batch in loader]) == expected


def main(folder):
    multiprocessing.set_start_method("fork", force=True)  # as conftest.py does under pytest
    stateful_dataloader.replace_torchdata()
    warnings.simplefilter("error", ResumeWarning)
    accelerator_with()
    gc.freeze()  # for speed: every new wrapper is looked for among the unfrozen objects
    for name, scenario in (MAP_STYLE | OTHERS).items():
        check_scenario(name, *scenario, folder / name)
    check_the_wrapper_can_be_saved_by_hand()
    check_a_left_out_batch_leaves_the_ranks_in_step()
    check_padding_keeps_its_keys()
    check_our_arguments_are_kept()
    if WORLD_SIZE > 1:
        for name, scenario in MAP_STYLE.items():
            check_scenario(name, *scenario, folder / f"{name} on main", on_main_only=True)
        check_what_rank_0_cannot_stand_for_is_refused(folder / "refused")
    print("all exact")


def test_one_process(tmp_path):
    assert "all exact" in output_of([sys.executable, "-m", __name__, tmp_path])


@pytest.mark.timeout(420)
def test_two_processes(tmp_path):
    assert support.launch(2, "-m", __name__, tmp_path).count("all exact") == 2


if __name__ == "__main__":
    main(Path(sys.argv[1]))
