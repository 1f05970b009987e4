"""Lightning with nothing but the import swapped: the callback that joins through the entry point."""

import functools
import importlib.metadata
import pickle

import pytest
import torch

from stateful_dataloader import DataLoader, ResumeWarning, StateError
from tests.data import Flawed, HoldsOneBack, Numbers
from tests.integrations import support
from tests.integrations.support import Replayed
from tests.integrations.test_lightning import SCENARIOS, L, Model, SaveEverywhere, numbers, pair, stream, trainer_with
from tests.support import output_of, script, seed_all

from stateful_dataloader.integrations.lightning import ExactResume  # isort: skip

pytestmark = pytest.mark.filterwarnings(
    "ignore:::lightning", "ignore:::pytorch_lightning", "error::stateful_dataloader.ResumeWarning"
)


def fit(make_loader, *callbacks, checkpoint=None, kind=Model, **options):
    seed_all(100 if checkpoint else 0)
    model, trainer = kind(make_loader), trainer_with(*callbacks, **options)
    trainer.fit(model, ckpt_path=checkpoint, **support.accepted(trainer.fit, weights_only=True))
    return model


def test_the_entry_points_are_installed():
    groups = {point.group for point in importlib.metadata.distribution("stateful_dataloader").entry_points}
    assert groups == {"lightning.pytorch.callbacks_factory", "pytorch_lightning.callbacks_factory"}


@pytest.mark.parametrize(
    "name", ["map-style", "stateful stream, accumulation", "validation", "reloaded loaders", "in step"]
)
def test_resume_equals_the_unbroken_run(name, tmp_path):
    (make_loader, options), saver = SCENARIOS[name], SaveEverywhere(tmp_path)
    unbroken = fit(make_loader, saver, **options)
    for cut in ("0-end", "1-after1", "1-last"):
        resumed = fit(make_loader, checkpoint=tmp_path / cut, **options)
        assert resumed.seen == unbroken.seen[saver.learnt[cut] :], cut
        assert support.weights_of(resumed) == support.weights_of(unbroken), cut


def test_it_gives_way_to_the_users_callback_wherever_that_is_passed(tmp_path):
    class Configuring(Model):
        def configure_callbacks(self):
            return ExactResume(data_version="books")

    fit(numbers(), SaveEverywhere(tmp_path), kind=Configuring, max_epochs=1)
    assert torch.load(tmp_path / "0-after1")["stateful_dataloader"][0]["data_version"] == "books"
    assert len(fit(numbers(), ExactResume(data_version="books"), checkpoint=tmp_path / "0-after1").seen) == 13


def test_a_list_of_callbacks_may_serve_several_trainers(tmp_path):
    callbacks = [SaveEverywhere(tmp_path)]  # Lightning adds its own to this very list.
    runs = [Model(numbers(seed=0)) for _ in range(2)]
    for model, checkpoint in zip(runs, (None, tmp_path / "0-after1"), strict=True):
        options = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
        trainer = L.Trainer(callbacks=callbacks, max_epochs=2, limit_val_batches=0, logger=False, **options)
        assert type(pickle.loads(pickle.dumps(callbacks[-1]))) is type(callbacks[-1])  # as a spawned trainer is
        trainer.fit(model, ckpt_path=checkpoint)
    assert runs[1].seen == runs[0].seen[2:]


def test_it_does_nothing_for_torchs_loader(tmp_path):
    def torchs():
        return torch.utils.data.DataLoader(Numbers(4), 2)

    fit(torchs, SaveEverywhere(tmp_path / "theirs"), max_epochs=1)
    assert "stateful_dataloader" not in torch.load(tmp_path / "theirs" / "0-end")
    assert len(fit(torchs, checkpoint=tmp_path / "theirs" / "0-end", max_epochs=2).seen) == 2
    with pytest.warns(ResumeWarning, match="saved without ExactResume"):
        fit(numbers(), checkpoint=tmp_path / "theirs" / "0-end")
    fit(numbers(), SaveEverywhere(tmp_path / "ours"), max_epochs=1)
    with pytest.warns(ResumeWarning, match="this run cannot use"):
        assert len(fit(torchs, checkpoint=tmp_path / "ours" / "0-end", max_epochs=2).seen) == 2


class OwnFetching(Model):
    def training_step(self, dataloader_iter):
        return super().training_step(next(dataloader_iter)[0], 0)


@pytest.mark.parametrize(
    ("make_loader", "kind", "cause"),
    [
        (pair("min_size", stream(Replayed), numbers()), Model, "1 iterable datasets"),
        (
            pair("min_size", numbers(), lambda: torch.utils.data.DataLoader(Numbers(9), 2)),
            Model,
            "every training loader",
        ),
        (numbers(), OwnFetching, "dataloader_iter"),
    ],
)
def test_what_cannot_be_exact_still_trains_and_says_so_at_a_save(make_loader, kind, cause, tmp_path):
    model = fit(make_loader, kind=kind, max_epochs=1)
    assert len(model.seen) == 5
    with pytest.warns(ResumeWarning, match=f"may lose or repeat batches.*{cause}"):
        model.trainer.save_checkpoint(tmp_path / "last")


@pytest.mark.parametrize("bad", [{0}, {4}, {8}])
def test_a_batch_that_loses_its_samples_changes_no_count(bad, tmp_path):
    class Validating(Model):
        def validation_step(self, batch, index):
            self.seen.append(f"validated after step {self.global_step}")

    def make_loader():
        return DataLoader(Flawed(9, bad), on_error="skip")

    options = {"kind": Validating, "max_epochs": 2, "limit_val_batches": 1, "num_sanity_val_steps": 0}
    seen = fit(make_loader, SaveEverywhere(tmp_path), accumulate_grad_batches=2, **options).seen
    assert (seen[9], seen[19]) == ("validated after step 5", "validated after step 10")
    assert fit(make_loader, checkpoint=tmp_path / "0-after7", accumulate_grad_batches=2, **options).seen == seen[8:]


@pytest.mark.parametrize("reloads", [0, 1])
@pytest.mark.parametrize(("step", "size"), [(2, 2), (2, 8), (6, 2), (6, 8)])
def test_a_batch_size_that_a_hook_sets_resumes_with_lightnings_counts(step, size, reloads, tmp_path):
    class Resizing(Model):
        def __init__(self, make_loader):
            super().__init__(functools.cache(make_loader))

        def on_train_batch_end(self, *arguments):
            if self.global_step == step:
                self.trainer.train_dataloader.batch_sampler.batch_size = size

    def make_loader():
        return DataLoader(Numbers(24), 4)

    saver, options = SaveEverywhere(tmp_path), {"kind": Resizing, "reload_dataloaders_every_n_epochs": reloads}
    unbroken = fit(make_loader, saver, **options)
    for cut in ("0-after2", "1-start", "1-after1"):
        assert fit(make_loader, checkpoint=tmp_path / cut, **options).seen == unbroken.seen[saver.learnt[cut] :], cut


def test_a_size_that_is_set_on_a_batch_sampler_between_epochs_resumes_with_lightnings_counts(tmp_path):
    class Resizing(Model):
        def on_train_batch_end(self, *arguments):
            if self.global_step == 6:
                self.trainer.train_dataloader.batch_sampler.batch_size = 2

    def make_loader():
        return DataLoader(Numbers(24), batch_sampler=torch.utils.data.BatchSampler(range(24), 4, drop_last=True))

    saver = SaveEverywhere(tmp_path)
    unbroken = fit(make_loader, saver, kind=Resizing)
    for cut in ("0-end", "1-after1"):
        assert fit(make_loader, checkpoint=tmp_path / cut, kind=Resizing).seen == unbroken.seen[saver.learnt[cut] :], (
            cut
        )


@pytest.mark.parametrize(("size", "limit"), [(8, 2), (2, None)])
def test_a_resumed_scripts_own_size_and_limit_hold(size, limit, tmp_path):
    def with_size(size):
        loader = DataLoader(Numbers(24), 4)
        loader.batch_sampler.batch_size = size
        return loader

    fit(lambda: with_size(8), SaveEverywhere(tmp_path), max_epochs=1, limit_train_batches=limit)
    seen = fit(lambda: with_size(size), checkpoint=tmp_path / "0-end", max_epochs=2).seen
    assert [len(each.batch) for each in seen] == [size] * (24 // size)


def test_a_subclass_whose_batches_cannot_be_counted_warns_at_a_save(tmp_path):
    class Copying(HoldsOneBack):
        def __iter__(self):
            yield from map(torch.clone, super().__iter__())

    model = fit(lambda: Copying(Numbers(12), 2), max_steps=3)
    with pytest.warns(ResumeWarning, match="reads ahead, and its batches cannot be counted"):
        model.trainer.save_checkpoint(tmp_path / "last")


def test_a_loader_that_cannot_be_saved_trains_until_it_is(tmp_path):
    class Bypassing(DataLoader):
        def __iter__(self):
            return iter(torch.utils.data.DataLoader(self.dataset, 2))

    model = fit(lambda: Bypassing(Numbers(4), 2), max_epochs=2)
    assert len(model.seen) == 4
    with pytest.raises(StateError, match="has never called super"):
        model.trainer.save_checkpoint(tmp_path / "last")


def test_it_joins_when_a_reload_first_brings_our_loader(tmp_path):
    class Changing(Model):
        def train_dataloader(self):
            return numbers(seed=0)() if self.current_epoch else torch.utils.data.DataLoader(Numbers(10), 2)

    options = {"kind": Changing, "reload_dataloaders_every_n_epochs": 1}
    unbroken = fit(None, SaveEverywhere(tmp_path), **options)
    assert fit(None, checkpoint=tmp_path / "1-after1", **options).seen == unbroken.seen[7:]


TWO_RANKS_LATE_IMPORT = """
import lightning.pytorch as L, torch

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []
    def train_dataloader(self):
        from stateful_dataloader import DataLoader, sampler
        sharded = DataLoader(range(16), 2, sampler=sampler.ShardedSampler(range(16)))
        return [sharded, DataLoader(range(16), 2, shuffle=True, seed=5)]
    def training_step(self, batch, index):
        self.seen += batch[0].tolist() + batch[1].tolist()
        return self.weight.sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

class Switching(Model):
    def train_dataloader(self):
        return super().train_dataloader() if self.current_epoch else [torch.utils.data.DataLoader(range(16), 2)] * 2

class Theirs(torch.utils.data.DataLoader):
    pass

class Converting(Model):
    def train_dataloader(self):
        from stateful_dataloader import make_stateful
        return [make_stateful(kind(range(16), 2), seed=5) for kind in (torch.utils.data.DataLoader, Theirs)]

def fit(model, *loaders):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(max_epochs=2, devices=2, reload_dataloaders_every_n_epochs=1, **quiet)
    trainer.fit(model, *loaders)
    assert (len(model.seen), trainer.train_dataloader[1].seed) == (32, 5), type(model)
    assert all(loader.state_dict() for loader in trainer.train_dataloader)

for kind in (Model, Switching, Converting):
    fit(kind())
Model.train_dataloader = L.LightningModule.train_dataloader
fit(Model(), Converting().train_dataloader())
print("all whole")
"""


def test_two_ranks_split_each_loader_once_and_keep_its_arguments(tmp_path):
    (tmp_path / "late.py").write_text(TWO_RANKS_LATE_IMPORT)
    assert support.launch(2, tmp_path / "late.py").count("all whole") == 2


LATE_IMPORT = """
    import importlib, sys, torch
    L, folder = importlib.import_module(sys.argv[1]), sys.argv[2]

    class Model(L.LightningModule):
        def __init__(self, module):
            super().__init__()
            self.weight, self.seen, self.module = torch.nn.Parameter(torch.ones(1)), [], module
        def train_dataloader(self):
            return importlib.import_module(self.module).DataLoader(range(12), 4, True)
        def training_step(self, batch, index):
            self.seen.append(batch.tolist())
            return self.weight.sum()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(module, epochs, checkpoint=None):
        torch.manual_seed(0)
        model, trainer = Model(module), L.Trainer(max_epochs=epochs, default_root_dir=folder, logger=False)
        trainer.fit(model, ckpt_path=checkpoint)
        return model.seen, trainer.checkpoint_callback.best_model_path

    fit("torch.utils.data", 1)
    assert "stateful_dataloader" not in sys.modules
    _, checkpoint = fit("stateful_dataloader", 2)
    assert fit("stateful_dataloader", 4, checkpoint)[0] == fit("stateful_dataloader", 4)[0][6:]
    print("all exact")
"""


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_a_run_without_us_imports_nothing_and_a_late_import_is_enough(package, tmp_path):
    assert "all exact" in output_of([*script(LATE_IMPORT), package, tmp_path])
