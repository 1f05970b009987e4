"""Every resumed `train` must see the batches, and end with the weights, of the unbroken one."""

import gc
import importlib.util
import logging
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from stateful_dataloader import DataLoader, StateError
from stateful_dataloader.sampler import ShardedSampler
from tests.data import Flawed, Numbers, Rewinding, Stream
from tests.integrations import support
from tests.integrations.support import RANK, WORLD_SIZE, Audited, ByEpoch, Replayed, Sized, noisy_numbers
from tests.support import indices, seed_all

pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")

from stateful_dataloader.integrations.accelerate import prepare  # noqa: E402
from stateful_dataloader.integrations.transformers import StatefulTrainer  # noqa: E402

LENGTH = 9 * WORLD_SIZE


@pytest.fixture(autouse=True, scope="module")
def cheap_collections():
    """`Trainer` collects garbage in every `train`, which with all that is imported takes longer than training."""
    gc.freeze()
    yield
    gc.unfreeze()


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.seen = support.tiny_model(), []

    def forward(self, input_ids):
        if self.training:
            self.seen.append(input_ids.tolist())
        return {"loss": support.loss_of(self.net, input_ids)}


class Cuts(transformers.TrainerCallback):
    def __init__(self):
        self.batches_before = {}

    def on_save(self, args, state, control, model, **others):
        self.batches_before[state.global_step] = len(model.seen)


class StopEpochs(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **others):
        control.should_epoch_stop = state.global_step % 3 == 0


class PreparesItsOwn(StatefulTrainer):
    def get_train_dataloader(self):
        return prepare(self.accelerator, DataLoader(self.train_dataset, 2, shuffle=True, collate_fn=collate))


class Run(NamedTuple):
    seen: list
    weights: list
    cuts: dict
    epoch: float


def collate(samples):
    return {"input_ids": torch.stack([s["input_ids"] if isinstance(s, dict) else s for s in samples])}


def train(dataset, folder, checkpoint=None, kind=StatefulTrainer, trainer=(), callbacks=(), **options):
    defaults = {"per_device_train_batch_size": 2, "save_steps": 1, "learning_rate": 0.1, "logging_strategy": "no"}
    options = defaults | options | ({"ddp_backend": "gloo"} if WORLD_SIZE > 1 else {})
    arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to="none", disable_tqdm=True, **options)
    seed_all(100 if checkpoint else 0)
    model, cuts = Model(), Cuts()
    trainer = kind(model, arguments, collate, dataset, noisy_numbers(2), callbacks=[cuts, *callbacks], **dict(trainer))
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(checkpoint and str(checkpoint))
    trainer.accelerator.wait_for_everyone()
    return Run(model.seen, support.weights_of(model), cuts.batches_before, trainer.state.epoch)


def numbers():
    return noisy_numbers(LENGTH)


def stream(kind):
    return lambda: kind(LENGTH, noisy=True)


def rows():
    return [{"input_ids": torch.full((3,), index)} for index in range(LENGTH)]


ACCUMULATED, WORKERS, BY_EPOCH = (
    {"gradient_accumulation_steps": 2},
    {"dataloader_num_workers": 2},
    {"save_strategy": "epoch"},
)
GROUPED = support.accepted(
    transformers.TrainingArguments, train_sampling_strategy="group_by_length", group_by_length=True
)
REBALANCES = hasattr(transformers.trainer_pt_utils, "BatchRebalanceSampler")
SCENARIOS = {
    "map-style": (numbers, {}),
    "map-style, accumulation, workers": (numbers, ACCUMULATED | WORKERS),
    "map-style, saved between epochs": (numbers, BY_EPOCH | {"eval_strategy": "epoch"}),
    "stream": (stream(Replayed), {"max_steps": 12}),
    "stateful stream, accumulation": (stream(Rewinding), ACCUMULATED | {"max_steps": 8}),
    "stateful stream, workers": (stream(Rewinding), WORKERS | {"max_steps": 12}),
    "stream with set_epoch, saved between epochs": (stream(ByEpoch), BY_EPOCH | {"max_steps": 12}),
    "grouped by length": (rows, GROUPED),
    "rebalanced": (rows, ACCUMULATED | ({"train_sampling_strategy": "batch_rebalance"} if REBALANCES else GROUPED)),
    "evaluation after each epoch": (numbers, {"eval_strategy": "epoch"}),
    "a loader of the user's": (numbers, {"kind": PreparesItsOwn}),
    "sized stream": (stream(Sized), ACCUMULATED),
    "seed=": (numbers, {"trainer": {"loader_options": {"seed": 1}}}),
    "persistent workers": (numbers, WORKERS | {"dataloader_persistent_workers": True}),
    "epochs cut short": (stream(Rewinding), BY_EPOCH | {"max_steps": 9, "callbacks": [StopEpochs]}),
}
ON_TWO_RANKS = list(SCENARIOS)[:9]


def check_scenario(name, folder):
    make_dataset, options = SCENARIOS[name]
    unbroken = train(make_dataset(), folder, **options)
    # Within the first two epochs and on their last batches, or else between all epochs.
    batches = {7, 10} if "workers" in name else {2, 5, 7, 9, 10}
    steps = [step for step, done in unbroken.cuts.items() if done in batches or len(unbroken.cuts) <= 3]
    assert steps
    for step in steps:
        resumed = train(make_dataset(), folder / "resumed", folder / f"checkpoint-{step}", **options)
        assert resumed.seen == unbroken.seen[unbroken.cuts[step] :], (name, step)
        assert (resumed.weights, resumed.epoch) == (unbroken.weights, unbroken.epoch), (name, step)
    return unbroken


@pytest.mark.parametrize("name", SCENARIOS)
def test_resume_equals_the_unbroken_run(name, tmp_path):
    check_scenario(name, tmp_path)


@pytest.mark.parametrize("make_dataset", [numbers, stream(Rewinding)], ids=["map-style", "stream"])
def test_a_restart_after_every_step_changes_nothing(make_dataset, tmp_path):
    seen = []
    for steps in range(1, 9):
        seen += train(
            make_dataset(), tmp_path, steps > 1 and tmp_path / f"checkpoint-{steps - 1}", max_steps=steps
        ).seen
    assert seen == train(make_dataset(), tmp_path, max_steps=8).seen


@pytest.mark.parametrize(("length", "accumulation"), [(13, 4), (9, 2), (16, 3), (7, 4)])
def test_every_batch_is_trained_on_and_every_step_resumes(length, accumulation, tmp_path):
    options = {"gradient_accumulation_steps": accumulation, "max_steps": 6}
    unbroken = train(noisy_numbers(length), tmp_path, **options)
    assert sorted(indices(unbroken.seen[: -(-length // 2)])) == list(range(length))
    for step, done in unbroken.cuts.items():
        resumed = train(noisy_numbers(length), tmp_path / "resumed", tmp_path / f"checkpoint-{step}", **options)
        assert resumed.seen == unbroken.seen[done:], step
        assert (resumed.weights, resumed.epoch) == (unbroken.weights, unbroken.epoch), step


@pytest.mark.parametrize("step", [0, 1, 2])
def test_a_checkpoint_from_inside_a_step_gives_that_steps_batches_again(step, tmp_path):
    """As `enable_jit_checkpoint` saves one on SIGTERM."""

    class Preempted(StatefulTrainer):
        def training_step(self, model, *arguments):
            if self.state.global_step == step and len(model.seen) == 20 * step:
                self._save_checkpoint(model, None)
            return super().training_step(model, *arguments)

    options = {"gradient_accumulation_steps": 20, "max_steps": 4, "save_strategy": "no"}
    unbroken = train(noisy_numbers(80), tmp_path, kind=Preempted, **options)
    resumed = train(noisy_numbers(80), tmp_path, tmp_path / f"checkpoint-{step}", **options)
    assert resumed.seen == unbroken.seen[20 * step :]


def test_other_callbacks_see_the_true_length_and_epoch(tmp_path, caplog):
    class Watching(transformers.TrainerCallback):
        def __init__(self):
            self.lengths, self.epochs = set(), []

        def on_train_begin(self, args, state, control, train_dataloader, **others):
            loader = state.train_dataloader if train_dataloader is None else train_dataloader  # as 4.49 has it
            self.lengths.add(len(loader))

        on_epoch_begin = on_epoch_end = on_train_begin

        def on_step_end(self, args, state, control, **others):
            self.epochs.append(state.epoch)

    unbroken = Watching()
    train(numbers(), tmp_path, callbacks=[unbroken])
    logging.getLogger("transformers.trainer").addHandler(caplog.handler)
    for step in (5, 7):
        resumed = Watching()
        train(numbers(), tmp_path / "resumed", tmp_path / f"checkpoint-{step}", callbacks=[resumed])
        assert (resumed.lengths, resumed.epochs) == ({5}, unbroken.epochs[step:])
    logging.getLogger("transformers.trainer").removeHandler(caplog.handler)
    assert "stopping training" not in caplog.text


def test_a_checkpoint_that_lacks_gradients_says_so(tmp_path):
    options = ACCUMULATED | BY_EPOCH | {"max_steps": 4}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        unbroken = train(stream(Rewinding)(), tmp_path, **options)
    step = min(unbroken.cuts)
    resumed = train(stream(Rewinding)(), tmp_path / "resumed", tmp_path / f"checkpoint-{step}", **options)
    assert indices(resumed.seen[:3]) == indices(unbroken.seen[5:8])
    assert any("lacks the gradients" in str(each.message) for each in caught) == (resumed.weights != unbroken.weights)


def test_a_stateful_stream_is_not_read_again(tmp_path):
    train(Audited(20), tmp_path, max_steps=3, **ACCUMULATED)
    dataset = Audited(20)
    train(dataset, tmp_path, tmp_path / "checkpoint-3", max_steps=5, **ACCUMULATED)
    assert dataset.read == list(range(10, 20))  # The last batch is made again, as a check.


def check_steps_hold_the_samples_of_a_plain_trainer(folder):
    def steps(dataset, **options):
        ranks = support.from_all_ranks(train(dataset, folder, save_strategy="no", max_steps=6, **options).seen)
        return [sorted(sample for batch in batches for sample in batch) for batches in zip(*ranks, strict=True)]

    for dataset in (Numbers(8 * WORLD_SIZE), Stream(8 * WORLD_SIZE)):
        assert steps(dataset) == steps(dataset, kind=transformers.Trainer)


def test_steps_hold_the_samples_of_a_plain_trainer(tmp_path):
    check_steps_hold_the_samples_of_a_plain_trainer(tmp_path)


def test_it_mixes_with_another_subclass_and_drops_unused_columns(tmp_path):
    class Other(transformers.Trainer):
        pass

    class Mixed(StatefulTrainer, Other):
        pass

    table = pytest.importorskip("datasets").Dataset.from_dict({"input_ids": [[n] for n in range(9)], "text": ["a"] * 9})
    table = table.with_format("torch")
    unbroken = train(table, tmp_path, kind=Mixed)
    assert train(table, tmp_path, tmp_path / "checkpoint-7", kind=Mixed).seen == unbroken.seen[7:]


def hugging_face_stream(split=False):
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict({"input_ids": [[n] for n in range(8 * WORLD_SIZE)]})
    shuffled = table.to_iterable_dataset(num_shards=4).shuffle(seed=1, buffer_size=3).with_format("torch")
    split_by_node = pytest.importorskip("datasets.distributed").split_dataset_by_node
    return split_by_node(shuffled, RANK, WORLD_SIZE) if split else shuffled


def check_hugging_face_stream(folder, split):
    unbroken = train(hugging_face_stream(split), folder, max_steps=10)
    first_epoch = [index for seen in support.from_all_ranks(unbroken.seen[:4]) for index in indices(seen)]
    assert sorted(first_epoch) == list(range(8 * WORLD_SIZE))
    for step in (4, 6):
        resumed = train(hugging_face_stream(split), folder / "resumed", folder / f"checkpoint-{step}", max_steps=10)
        assert resumed.seen == unbroken.seen[step:]


@pytest.mark.filterwarnings("ignore::stateful_dataloader.ResumeWarning")
def test_a_shuffled_hugging_face_stream_resumes(tmp_path):
    check_hugging_face_stream(tmp_path, split=False)


def test_what_cannot_be_exact_is_refused(tmp_path):
    class OwnLoader(StatefulTrainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(self.train_dataset)

    with pytest.raises(TypeError, match="returned a DataLoader"):
        train(numbers(), tmp_path, kind=OwnLoader)
    train(numbers(), tmp_path, kind=transformers.Trainer, max_steps=2)
    with pytest.raises(StateError, match="has no loader state"):
        train(numbers(), tmp_path, tmp_path / "checkpoint-2")
    assert len(train(numbers(), tmp_path, tmp_path / "checkpoint-2", max_steps=4, ignore_data_skip=True).seen) == 2


ELASTIC = {"sampler": lambda: Numbers(24), "shards": support.sharded_stream, "partitioned": support.partitioned_stream}


def check_unequal_shares_by_epochs(folder):
    """The shares have 2 and 7 steps."""
    options = {"max_steps": 16, "save_strategy": "epoch", "logging_strategy": "epoch", "eval_strategy": "epoch"}
    unbroken = train(support.uneven_stream(), folder, **options)
    assert list(unbroken.cuts) == [7, 14, 16]
    assert unbroken.seen == train(support.uneven_stream(), folder / "by steps", max_steps=16, save_steps=99).seen
    for step in (7, 14):
        resumed = train(support.uneven_stream(), folder / "resumed", folder / f"checkpoint-{step}", **options)
        assert resumed.seen == unbroken.seen[step:]
        assert list(resumed.cuts) == [later for later in unbroken.cuts if later > step]

    class Unpadded(StatefulTrainer):
        def get_train_dataloader(self):
            sampler = ShardedSampler(range(5), pad=False)
            return prepare(self.accelerator, DataLoader(self.train_dataset, sampler=sampler, collate_fn=collate))

    with pytest.raises(ValueError, match="Pass max_steps"):
        train(Numbers(5), folder, kind=Unpadded)


def test_a_batch_that_loses_its_samples_changes_no_count(tmp_path):
    run = train(
        Flawed(5, {2}), tmp_path, trainer={"loader_options": {"on_error": "skip"}}, per_device_train_batch_size=1
    )
    assert (len(run.seen), run.epoch) == (15, 3)


def on_two_ranks(folder):
    check_unequal_shares_by_epochs(folder / "unequal")
    for name in ON_TWO_RANKS:
        first, second = support.from_all_ranks(check_scenario(name, folder / name).seen)
        assert first != second
    check_steps_hold_the_samples_of_a_plain_trainer(folder)
    unbroken = train(support.uneven_stream(), folder / "uneven", max_steps=9)  # whose ranks are in different epochs
    for step in (4, 7):
        checkpoint = folder / "uneven" / f"checkpoint-{step}"
        assert train(support.uneven_stream(), folder / "resumed", checkpoint, max_steps=9).seen == unbroken.seen[step:]
    with pytest.warns(UserWarning, match="will never be read.*StatefulTrainer"):
        train(support.sharded_stream(), folder, kind=transformers.Trainer, max_steps=1, save_strategy="no")
    if importlib.util.find_spec("datasets"):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*different sources")
            check_hugging_face_stream(folder / "dispatched", split=False)
        if hasattr(hugging_face_stream(), "shard"):
            with pytest.warns(UserWarning, match="different sources"):
                table = sys.modules["datasets"].Dataset.from_dict({"input_ids": [[n] for n in range(16)]})
                train(table.to_iterable_dataset(4).shard(2, RANK).with_format("torch"), folder, max_steps=1)
        check_hugging_face_stream(folder / "split", split=True)
    for name, make_dataset in ELASTIC.items():
        seen = train(make_dataset(), folder / name, folder / f"one-{name}" / "checkpoint-2", max_steps=4).seen
        torch.save(seen, folder / f"{name}{RANK}.pt")


@pytest.mark.timeout(420)
def test_two_processes_and_a_change_of_their_number(tmp_path):
    before = {
        name: train(make(), tmp_path / f"one-{name}", max_steps=2, **ACCUMULATED) for name, make in ELASTIC.items()
    }
    support.launch(2, "-m", __name__, tmp_path)

    for name, make_dataset in ELASTIC.items():
        after = train(make_dataset(), tmp_path, tmp_path / name / "checkpoint-4", max_steps=6, **ACCUMULATED)
        batches = before[name].seen + after.seen
        batches += torch.load(tmp_path / f"{name}0.pt") + torch.load(tmp_path / f"{name}1.pt")
        assert sorted(indices(batches)) == list(range(24))


if __name__ == "__main__":
    gc.freeze()
    # Older releases of `Trainer` load their optimizer onto the device "cpu:0", which torch does not know.
    torch.serialization.register_package(99, lambda _: None, lambda storage, at: storage if at == "cpu:0" else None)
    on_two_ranks(Path(sys.argv[1]))
