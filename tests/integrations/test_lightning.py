"""Every resumed `fit` must see the batches, and end with the weights, of the unbroken one."""

import importlib
import logging
import os
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from stateful_dataloader import DataLoader, ResumeWarning, StateError
from stateful_dataloader.distributed import in_step
from stateful_dataloader.sampler import ShardedSampler, TokenBudgetSampler
from tests.data import Counting, Flawed, HoldsOneBack, Numbers, Rewinding, Shuffled, Stream
from tests.integrations import support
from tests.integrations.support import RANK, WORLD_SIZE, Audited, ByEpoch, Endless, Replayed, Sized, noisy_numbers
from tests.support import ENVIRONMENT, output_of, seed_all

L = pytest.importorskip(os.environ.get("TEST_LIGHTNING_PACKAGE", "lightning.pytorch"))
ModelCheckpoint, CombinedLoader = L.callbacks.ModelCheckpoint, L.utilities.CombinedLoader

from stateful_dataloader.integrations.lightning import ExactResume  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "ignore:::lightning", "ignore:::pytorch_lightning", "error::stateful_dataloader.ResumeWarning"
)
logging.getLogger(L.__name__).setLevel(logging.ERROR)


class Seen(NamedTuple):
    epoch: int
    index: int
    step: int
    logger_step: int
    batch: list


class Model(L.LightningModule):
    def __init__(self, make_loader, stop_epoch_at=None):
        super().__init__()
        self.make_loader, self.stop_epoch_at = make_loader, stop_epoch_at
        self.net, self.seen = support.tiny_model(), []

    def train_dataloader(self):
        return self.make_loader()

    def val_dataloader(self):
        return torch.utils.data.DataLoader(noisy_numbers(2))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    def on_train_epoch_start(self):
        dataset = getattr(self.trainer.train_dataloader, "dataset", None)
        if isinstance(dataset, ByEpoch):
            dataset.set_epoch(self.current_epoch)

    def on_train_batch_start(self, batch, index):
        return -1 if index == self.stop_epoch_at else None

    def training_step(self, batch, index):
        batch = torch.cat(batch) if isinstance(batch, list) else batch
        logger_step = self.trainer.fit_loop.epoch_loop._batches_that_stepped
        self.seen.append(Seen(self.current_epoch, index, self.global_step, logger_step, batch.tolist()))
        return support.loss_of(self.net, batch)

    def validation_step(self, batch, index):
        pass


class SaveEverywhere(L.Callback):
    """Saves from every hook, and notes how many batches the saved weights had learnt from."""

    def __init__(self, folder):
        self.folder, self.learnt, self._stepped = folder, {}, 0

    def save(self, trainer, name):
        name = f"{trainer.current_epoch}-{name}"
        self.learnt[name] = self._stepped
        trainer.save_checkpoint(self.folder / name)

    def on_before_optimizer_step(self, trainer, model, optimizer):
        self._stepped = len(model.seen)

    def on_train_epoch_start(self, trainer, model):
        self.save(trainer, "start")

    def on_train_batch_start(self, trainer, model, batch, index):
        self.save(trainer, f"during{index}")

    def on_train_batch_end(self, trainer, model, outputs, batch, index):
        self.save(trainer, "last" if trainer.is_last_batch else f"after{index}")

    def on_validation_batch_end(self, trainer, *arguments):
        if not trainer.sanity_checking:
            self.save(trainer, "validating")

    def on_train_epoch_end(self, trainer, model):
        self.save(trainer, "end")


class WithoutOurs(L.Callback):
    """Takes out the callback that joins by itself, which leaves plain Lightning."""

    def on_fit_start(self, trainer, model):
        trainer.callbacks = [each for each in trainer.callbacks if "stateful_dataloader" not in type(each).__module__]


def trainer_with(*callbacks, **options):
    options = {"max_epochs": 3, "limit_val_batches": 0, "enable_checkpointing": False} | options
    return L.Trainer(
        accelerator="cpu",
        devices=WORLD_SIZE,
        callbacks=list(callbacks),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def fit(make_loader, *callbacks, checkpoint=None, stop_epoch_at=None, kind=Model, data_version=None, **options):
    seed_all(RANK + (100 if checkpoint else 0))
    model = kind(make_loader, stop_epoch_at)
    trainer = trainer_with(*callbacks, ExactResume(data_version=data_version), **options)
    trainer.fit(model, ckpt_path=checkpoint, **support.accepted(trainer.fit, weights_only=True))
    return model


def numbers(**options):
    return lambda: DataLoader(noisy_numbers(9 * WORLD_SIZE), 2, **{"shuffle": True} | options)


def stream(kind, **options):
    return lambda: DataLoader(kind(9, noisy=True), 2, **options)


def pair(mode, *makers):
    return lambda: CombinedLoader([make() for make in makers], mode)


class Restarting(torch.utils.data.Sampler):
    """It has no length, and its `set_epoch` takes it back to its start."""

    epoch = position = 0

    def set_epoch(self, epoch):
        self.epoch, self.position = epoch, 0

    def __iter__(self):
        while self.position < 9:
            self.position += 1
            yield (self.position + self.epoch) % 9
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


VALIDATED = {"limit_val_batches": 2, "val_check_interval": 2}
SCENARIOS = {
    "map-style": (numbers(), {}),
    "map-style, workers, accumulation": (numbers(num_workers=2), {"accumulate_grad_batches": 2}),
    "seed=": (numbers(seed=3), {}),
    "stream": (stream(Replayed), {}),
    "stateful stream, accumulation": (stream(Rewinding), {"accumulate_grad_batches": 2}),
    "stateful stream, workers": (stream(Rewinding, num_workers=2), {}),
    "persistent workers": (numbers(num_workers=2, persistent_workers=True), {}),
    "custom sampler": (lambda: numbers(shuffle=False, sampler=Shuffled(9 * WORLD_SIZE))(), {}),
    "stateful dataset, limit": (lambda: DataLoader(Counting(12), 2, True), {"limit_train_batches": 4}),
    "endless stream, limit": (stream(Endless), {"limit_train_batches": 4}),
    "sized stream": (stream(Sized), {}),
    "set_epoch in a hook": (stream(ByEpoch), {}),
    "max_steps": (numbers(), {"max_steps": 13, "max_epochs": -1}),
    "max_steps, stream": (stream(Rewinding), {"max_steps": 13, "max_epochs": -1}),
    "validation": (numbers(), VALIDATED),
    "validation after each epoch": (stream(Replayed), {"limit_val_batches": 2}),
    "validation, accumulation": (
        stream(Rewinding),
        VALIDATED | {"val_check_interval": 3, "accumulate_grad_batches": 2},
    ),
    "epochs cut short": (stream(Endless), {"stop_epoch_at": 3}),
    "reloaded loaders": (numbers(), {"reload_dataloaders_every_n_epochs": 1}),
    "loaders reloaded now and then": (stream(Rewinding), {"reload_dataloaders_every_n_epochs": 2}),
    "cycled loaders": (pair("max_size_cycle", numbers(), lambda: DataLoader(noisy_numbers(4), 2, True)), {}),
    "zipped loaders": (pair("min_size", numbers(), lambda: DataLoader(noisy_numbers(20), 2, True)), {}),
    "stream with seed=": (stream(Stream, seed=3), {}),
    "sampler without a length": (lambda: DataLoader(Numbers(9), 2, sampler=Restarting()), {}),
    "subclass that reads ahead": (lambda: HoldsOneBack(Numbers(9), 2, True), {}),
    "in step": (lambda: in_step(stream(Rewinding)()), {}),
}
ON_TWO_RANKS = list(SCENARIOS)[:6]
CUTS = {"0-end", "1-start", "1-after0", "1-after1", "1-during3", "1-validating", "1-last", "1-end"}
CUTS_WITH_WORKERS = {"1-after1", "1-last", "1-end"}


def check_scenario(name, folder):
    (make_loader, options), saver = SCENARIOS[name], SaveEverywhere(folder)
    unbroken = fit(make_loader, saver, **options)
    assert unbroken.seen[-1].epoch == 2
    for cut in sorted((CUTS_WITH_WORKERS if "workers" in name else CUTS) & saver.learnt.keys()):
        resumed = fit(make_loader, checkpoint=folder / cut, **options)
        assert resumed.seen == unbroken.seen[saver.learnt[cut] :], (name, cut)
        assert support.weights_of(resumed) == support.weights_of(unbroken), (name, cut)
    return unbroken


@pytest.mark.parametrize("name", SCENARIOS)
def test_resume_equals_the_unbroken_run(name, tmp_path):
    check_scenario(name, tmp_path)


@pytest.mark.parametrize("make_loader", [numbers(), stream(Rewinding)], ids=["map-style", "stream"])
def test_a_restart_after_every_batch_changes_nothing(make_loader, tmp_path):
    """Each run ends at `max_steps`, as the end of a time slice would have it, and `ModelCheckpoint` saves."""
    seen, checkpoint = [], None
    for steps in range(1, 13):
        saver = ModelCheckpoint(tmp_path / str(steps), every_n_train_steps=steps % 2 or None)
        seen += fit(make_loader, saver, checkpoint=checkpoint, max_steps=steps, enable_checkpointing=True).seen
        checkpoint = saver.best_model_path
    assert seen == fit(make_loader, max_steps=12).seen


@pytest.mark.parametrize("make_loader", [numbers(), stream(Rewinding)], ids=["map-style", "stream"])
def test_the_callback_leaves_an_unbroken_run_alone(make_loader):
    seed_all(0)
    bare = Model(make_loader)
    trainer_with(WithoutOurs()).fit(bare)
    assert fit(make_loader).seen == bare.seen


def test_a_checkpoint_saved_after_fit_goes_on_with_more_epochs(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    fit(numbers(), max_epochs=1).trainer.save_checkpoint(first)
    fit(numbers(), checkpoint=first, max_epochs=1).trainer.save_checkpoint(second)
    assert fit(numbers(), checkpoint=second).seen == fit(numbers()).seen[5:]


def test_a_checkpoint_saved_on_an_exception_retries_the_step(tmp_path):
    class Crash(L.Callback):
        def on_before_backward(self, trainer, model, loss):
            if trainer.global_step == 7:
                raise MemoryError

    saver = L.callbacks.OnExceptionCheckpoint(tmp_path, "crash")
    if support.accepted(ModelCheckpoint, save_on_exception=True):
        saver = ModelCheckpoint(tmp_path, "crash", save_on_exception=True, every_n_epochs=0)
    with pytest.raises(MemoryError):
        fit(stream(Rewinding), Crash(), saver, enable_checkpointing=True)
    assert fit(stream(Rewinding), checkpoint=tmp_path / "crash.ckpt").seen == fit(stream(Rewinding)).seen[7:]


def test_loaders_that_were_set_up_early_resume(tmp_path):
    class Estimate(L.Callback):
        def on_fit_start(self, trainer, model):
            assert trainer.estimated_stepping_batches == 15

    unbroken = fit(numbers(), Estimate(), SaveEverywhere(tmp_path))
    assert fit(numbers(), Estimate(), checkpoint=tmp_path / "1-after1").seen == unbroken.seen[7:]


def test_a_scheduled_accumulation_holds_in_a_resumed_epoch(tmp_path):
    def schedule():
        return L.callbacks.GradientAccumulationScheduler({0: 1, 1: 2})

    unbroken = fit(numbers(), schedule(), SaveEverywhere(tmp_path))
    assert fit(numbers(), schedule(), checkpoint=tmp_path / "1-after1").seen == unbroken.seen[7:]


def test_steps_stay_whole_under_a_limit_when_the_accumulation_changes(tmp_path):
    options = {"max_epochs": 1, "limit_train_batches": 8}
    fit(stream(Endless), SaveEverywhere(tmp_path), **options)
    seen = fit(stream(Endless), checkpoint=tmp_path / "0-after4", accumulate_grad_batches=2, **options).seen
    assert [batch.step for batch in seen] == [5, 5, 6, 6]


def test_a_stateful_stream_is_not_read_again(tmp_path):
    fit(lambda: DataLoader(Audited(10)), SaveEverywhere(tmp_path), max_epochs=1)
    dataset = Audited(10)
    fit(lambda: DataLoader(dataset), checkpoint=tmp_path / "0-after5", max_epochs=1)
    # Lightning reads one batch before any hook can load the state, and the resume makes the last one again as a check.
    assert dataset.read == [0, 5, 6, 7, 8, 9]


def test_a_state_is_taken_once_an_epoch_and_not_for_each_batch():
    loader = support.Asked(Rewinding(100))
    assert len(fit(lambda: loader, max_epochs=2).seen) == 200
    assert loader.calls <= 3


@pytest.mark.parametrize("kind", [Rewinding, Numbers])
def test_a_checkpoint_amid_a_long_accumulation_goes_back_to_the_last_step(kind, tmp_path):
    class Save(L.Callback):
        def on_train_batch_end(self, trainer, model, outputs, batch, index):
            if index == 57:
                trainer.save_checkpoint(tmp_path / "amid")

    def make_loader():
        return DataLoader(kind(70, noisy=True))

    options = {"accumulate_grad_batches": 30, "max_epochs": 1}
    unbroken = fit(make_loader, Save(), **options)
    resumed = fit(make_loader, checkpoint=tmp_path / "amid", **options)
    assert resumed.seen == unbroken.seen[30:]
    assert support.weights_of(resumed) == support.weights_of(unbroken)


@pytest.mark.parametrize("make_new", [lambda: DataLoader(Rewinding(7), 2), lambda: DataLoader(Numbers(7), 2)])
@pytest.mark.parametrize(("cut", "epoch"), [("0-after1", 0), ("1-after1", 1), ("0-end", 1), ("0-last", 1)])
@pytest.mark.parametrize("saved_by", [ExactResume, WithoutOurs], ids=["ours", "plain"])
def test_the_model_resumes_on_new_data_when_asked_to(make_new, cut, epoch, saved_by, tmp_path):
    saver = SaveEverywhere(tmp_path)
    trainer_with(saver, saved_by(), max_epochs=2).fit(Model(numbers()))
    if saved_by is ExactResume:
        with pytest.raises(StateError, match="data_version"):
            fit(make_new, checkpoint=tmp_path / cut)
    later = SaveEverywhere(tmp_path / "new")
    seen = fit(make_new, later, checkpoint=tmp_path / cut, data_version="new").seen
    assert (seen[0].epoch, seen[0].index, seen[0].step, seen[-1].epoch) == (epoch, 0, saver.learnt[cut], 2)
    assert [batch.batch for batch in seen[:4]] == [batch.tolist() for batch in make_new()]
    for again in (f"{epoch}-during0", f"{epoch}-after1"):
        rest = fit(make_new, checkpoint=tmp_path / "new" / again, data_version="new").seen
        assert rest == seen[later.learnt[again] :]
    with pytest.warns(ResumeWarning, match="is for data_version='new' and this is None"):
        fit(make_new, checkpoint=tmp_path / "new" / again, max_epochs=epoch + 1)


@pytest.mark.parametrize("ballast", [0, 100_000], ids=["small state", "large state"])
def test_a_change_to_a_stream_before_its_first_step_is_saved(ballast, tmp_path):
    class Raise(L.Callback):
        def on_train_start(self, trainer, model):
            trainer.train_dataloader.dataset.level = 7

    def make_loader():
        return DataLoader(support.StreamedCurriculum(ballast))

    unbroken = fit(make_loader, Raise(), SaveEverywhere(tmp_path), max_epochs=1)
    for done in (1, 4):
        assert fit(make_loader, checkpoint=tmp_path / f"0-after{done - 1}", max_epochs=1).seen == unbroken.seen[done:]


def test_the_other_package_takes_the_same_callback(tmp_path):
    other = pytest.importorskip("pytorch_lightning" if L.__name__ == "lightning.pytorch" else "lightning.pytorch")
    assert isinstance(ExactResume(), other.Callback) and isinstance(ExactResume(), L.Callback)
    tests = f"{__file__}::test_a_restart_after_every_batch_changes_nothing"
    environment = ENVIRONMENT | {"TEST_LIGHTNING_PACKAGE": other.__name__}
    assert "2 passed" in output_of([sys.executable, "-m", "pytest", f"--basetemp={tmp_path}", tests], env=environment)


def test_a_checkpoint_without_the_callback_warns(tmp_path):
    trainer_with(SaveEverywhere(tmp_path), WithoutOurs(), max_epochs=1).fit(Model(numbers()))
    with pytest.warns(ResumeWarning, match="saved without ExactResume"):
        assert len(fit(numbers(), checkpoint=tmp_path / "0-after1").seen) == 13


def test_what_cannot_be_exact_is_refused(tmp_path):
    class OwnFetching(Model):
        def training_step(self, dataloader_iter):
            pass

    with pytest.raises(TypeError, match="every training loader"):
        fit(lambda: torch.utils.data.DataLoader(Numbers(4)))
    with pytest.raises(ValueError, match="1 iterable datasets"):
        fit(pair("max_size_cycle", stream(Replayed), numbers()))
    with pytest.raises(TypeError, match="dataloader_iter"):
        trainer_with(ExactResume()).fit(OwnFetching(numbers()))
    fit(numbers(), SaveEverywhere(tmp_path), max_epochs=1)
    with pytest.raises(StateError, match="1 training loaders, and there are 2"):
        fit(pair("min_size", numbers(), numbers()), checkpoint=tmp_path / "0-after1")
    with pytest.raises(StateError, match="dataset length"):
        fit(lambda: DataLoader(Numbers(10), 2, True), checkpoint=tmp_path / "0-after1")


ELASTIC = {
    "sampler": lambda: DataLoader(Numbers(24), 2, sampler=distributed_sampler()),
    "shards": lambda: DataLoader(support.sharded_stream(), 2),
    "partitioned": lambda: DataLoader(support.partitioned_stream(), 2),
    "batches": lambda: DataLoader(Numbers(24), batch_sampler=ShardedSampler(TokenBudgetSampler([1] * 24, 2))),
}


def distributed_sampler():
    return torch.utils.data.DistributedSampler(range(24), WORLD_SIZE, RANK)


class Padding(Model):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return torch.tensor([[-1, 0]]) if batch is None else batch


class Syncing(Model):
    def training_step(self, batch, index):
        self.log("mean", batch.float().mean(), sync_dist=True)
        return super().training_step(batch, index)


class Measuring(Model):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.mean = importlib.import_module("torchmetrics").MeanMetric()

    def training_step(self, batch, index):
        self.log("largest", batch.max().float(), on_step=False, on_epoch=True, sync_dist=True, reduce_fx="max")
        self.log("size", float(len(batch)), on_step=False, on_epoch=True, sync_dist=True)
        self.mean(batch.float())
        self.log("mean", self.mean, on_epoch=True)
        return super().training_step(batch, index)


class SaveSteps(SaveEverywhere):
    """Notes optimizer steps, since a rank that sits one out sees no batch."""

    def save(self, trainer, name):
        super().save(trainer, name)
        self.learnt[f"{trainer.current_epoch}-{name}"] = trainer.global_step


def check_unequal_ranks(folder):
    def uneven(rows=(4, 13), drop_rest=False, **options):
        return lambda: in_step(DataLoader(support.uneven_stream(rows), 2, **options), drop_rest=drop_rest)

    everything = [*range(4), *range(100, 113)]
    for name, (make_loader, options, rows) in {
        "sitting out": (uneven(), {}, everything),
        "workers, accumulation": (uneven(num_workers=1), {"accumulate_grad_batches": 2}, everything),
        "metrics": (uneven(), {"kind": Measuring}, everything),
        "limit": (uneven(), {"limit_train_batches": 5}, None),
        "padding": (uneven(), {"kind": Padding}, [-1] * 5 + everything),
        "dropping": (uneven((10, 90), drop_rest=True), {"accumulate_grad_batches": 2}, None),
    }.items():
        saver = SaveSteps(folder / name)
        unbroken = fit(make_loader, saver, max_epochs=2, **options)
        ranks = support.from_all_ranks([row[0] for seen in unbroken.seen if seen.epoch == 1 for row in seen.batch])
        assert sorted(ranks[0] + ranks[1]) == rows if rows else len(ranks[1]) == 10
        assert len(set(map(str, support.from_all_ranks(support.weights_of(unbroken))))) == 1
        for cut in ("0-after1", "0-after3", "0-during4", "0-last", "0-end", "1-after2"):
            resumed = fit(make_loader, checkpoint=folder / name / cut, max_epochs=2, **options)
            assert resumed.seen == [seen for seen in unbroken.seen if seen.step >= saver.learnt[cut]], (name, cut)
            assert support.weights_of(resumed) == support.weights_of(unbroken), (name, cut)
    with pytest.raises(ValueError, match="logs 'mean' with sync_dist=True"):
        fit(uneven(), kind=Syncing)


def check_a_wrapped_sampler_is_not_shared_out_again():
    seen = fit(lambda: DataLoader(Numbers(24), 2, sampler=support.WrapsASampler(24)), max_epochs=1).seen
    ranks = support.from_all_ranks([row[0] for each in seen for row in each.batch])
    assert sorted(ranks[0] + ranks[1]) == list(range(24))


def on_two_ranks(folder):
    check_unequal_ranks(folder)
    check_a_wrapped_sampler_is_not_shared_out_again()
    for name in ON_TWO_RANKS:
        first, second = support.from_all_ranks(check_scenario(name, folder / name).seen)
        assert first != second

    options = {"seed": 3, "resume": "best_effort", "on_error": "skip", "max_worker_restarts": 7}
    rebuilt = fit(numbers(**options), max_epochs=1).trainer.train_dataloader
    assert isinstance(rebuilt.sampler, torch.utils.data.DistributedSampler)
    assert {name: getattr(rebuilt, name) for name in options} == options

    fit(ELASTIC["partitioned"], SaveEverywhere(folder / "three steps"), max_epochs=1)
    assert len(fit(lambda: DataLoader(Flawed(8, {2}), on_error="skip"), max_epochs=1).seen) == 4

    for name, make_loader in ELASTIC.items():
        seen = fit(make_loader, SaveEverywhere(folder / name), checkpoint=folder / f"one-{name}", max_epochs=1).seen
        assert [batch.index for batch in seen[1:]] == [batch.index + 1 for batch in seen[:-1]]
        torch.save([tuple(batch) for batch in seen], folder / f"{name}{RANK}.pt")


@pytest.mark.timeout(420)
def test_two_ranks_and_a_change_of_their_number(tmp_path):
    before = {}
    for name, make_loader in ELASTIC.items():
        before[name] = fit(make_loader, SaveEverywhere(tmp_path), max_epochs=1).seen[:4]
        (tmp_path / "0-after3").rename(tmp_path / f"one-{name}")
    support.launch(2, "-m", __name__, tmp_path)

    for name, make_loader in ELASTIC.items():
        ranks = [[Seen(*batch) for batch in torch.load(tmp_path / f"{name}{rank}.pt")] for rank in range(2)]
        after = fit(make_loader, checkpoint=tmp_path / name / f"0-after{ranks[0][1].index}", max_epochs=1).seen
        batches = before[name] + ranks[0][:2] + ranks[1][:2] + after
        assert sorted(sample[0] for seen in batches for sample in seen.batch) == list(range(24))
        next_epoch = fit(make_loader, checkpoint=tmp_path / name / "0-last", max_epochs=2).seen
        assert [seen.batch for seen in next_epoch] == [seen.batch for seen in fit(make_loader, max_epochs=2).seen[12:]]
    # Three steps on two ranks, and then one rank that accumulates two batches.
    checkpoint = tmp_path / "three steps" / "0-after2"
    seen = fit(ELASTIC["partitioned"], checkpoint=checkpoint, max_epochs=1, accumulate_grad_batches=2).seen
    assert [batch.step for batch in seen] == [3, 3, 4, 4, 5, 5]
    with pytest.raises(StateError, match="same world size"):
        fit(stream(Replayed), checkpoint=tmp_path / "stream" / "1-after1")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="lightning")
    on_two_ranks(Path(sys.argv[1]))
