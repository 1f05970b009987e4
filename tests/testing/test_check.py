import collections
import dataclasses
import itertools
import sys

import numpy as np
import pytest
import torch

from stateful_dataloader import DataLoader
from stateful_dataloader.cli import main
from stateful_dataloader.testing import ResumeMismatch, check_resume
from stateful_dataloader.testing.batches import record
from tests import data
from tests.support import ROOT, global_states, run
from tests.testing import flawed
from tests.testing.flawed import loader_of


@pytest.mark.slow
@pytest.mark.parametrize(
    "make_loader",
    [
        flawed.sound,
        loader_of(flawed.SavesGenerator),
        loader_of(flawed.OmitsGenerator),
        loader_of(flawed.Augments),
        lambda: DataLoader(data.Numbers(20, noisy=True), 3, shuffle=True),
        lambda: DataLoader(data.Counting(20), None, sampler=data.Shuffled(20)),
        lambda: DataLoader(data.Deferred(20, noisy=True), 4),
        lambda: DataLoader(data.Rewinding(12, noisy=True), 4, num_workers=2, persistent_workers=True),
    ],
)
def test_a_sound_loader_passes_and_the_programs_generators_are_left_alone(make_loader):
    before = global_states()
    report = check_resume(make_loader)
    assert report.cuts > 10 and report.reached_end and not report.longest_replay
    assert global_states() == before


def test_the_report_says_what_was_replayed_and_what_was_not_reached():
    class Endless(data.Stream):
        def __iter__(self):
            return itertools.count()

    report = check_resume(lambda: DataLoader(Endless(0), 2), max_batches=12)
    assert (report.batches, report.reached_end, report.longest_replay) == (12, False, 12)
    assert "end of an epoch was not checked" in str(report)


@pytest.mark.parametrize(
    ("dataset_class", "where", "cause"),
    [
        (flawed.OmitsOrder, r"Batch 2 of epoch 0 .* batch\['id'\]", "leaves out the shuffle order"),
        (flawed.OmitsEpoch, "Batch . of epoch 1", "shuffle order.*epoch count"),
        (flawed.LocalGenerator, r"batch 1 of epoch 0.*Batch 2 .* batch\['noise'\]", "local variable of __iter__"),
        (flawed.Lags, r"\[4, 5, 6, 7\].*\[3, 4, 5, 6\]", r"1 sample\(s\) came again"),
        (flawed.Restarts, "Batch 2 of epoch 0", "The epoch started again"),
        (flawed.OmitsBuffer, "Batch 2 of epoch 0", "5 samples were lost.*buffer"),
        (flawed.CountsFromTheLoad, "had itself resumed", "counting from a loaded position"),
    ],
)
def test_names_the_cut_the_batch_the_field_and_the_cause(dataset_class, where, cause):
    with pytest.raises(ResumeMismatch, match=f"(?s){where}.*Likely cause: .*{cause}"):
        check_resume(loader_of(dataset_class))


def test_a_flaw_in_workers():
    with pytest.raises(ResumeMismatch, match=r"batch\['noise'\] differs.*local variable of __iter__"):
        check_resume(loader_of(flawed.LocalGenerator, num_workers=2))


def test_a_stream_with_a_local_seed_sequence():
    class Spawns(flawed.Sound):
        def __iter__(self):
            seeds = np.random.SeedSequence(0)
            generator = np.random.default_rng(seeds)
            for sample in super().__iter__():
                yield sample | {"noise": generator.random()}

    with pytest.raises(ResumeMismatch, match=r"batch\['noise'\] differs"):
        check_resume(loader_of(Spawns))


class NestsState(DataLoader):
    def state_dict(self):
        return {"loader": super().state_dict(), "extra": 1}

    def load_state_dict(self, state):
        assert state["extra"] == 1
        super().load_state_dict(state["loader"])


class ExtendsState(DataLoader):
    def state_dict(self):
        return super().state_dict() | {"extra": 1}

    def load_state_dict(self, state):
        assert state["extra"] == 1
        super().load_state_dict(state)


@pytest.mark.parametrize("loader_class", [NestsState, ExtendsState])
def test_a_subclass_that_adds_to_the_state_is_checked_like_any_loader(loader_class):
    assert check_resume(lambda: loader_class(flawed.Sound(), 4), epochs=1, cuts=2).reached_end
    with pytest.raises(ResumeMismatch, match="5 samples were lost"):
        check_resume(lambda: loader_class(flawed.OmitsBuffer(), 4))
    assert check_resume(lambda: loader_class(flawed.Sound(), 4, resume="replay"), epochs=1, cuts=2).longest_replay


def test_an_error_in_the_resumed_run_is_reported_with_its_cut():
    class Misreads(flawed.Sound):
        def load_state_dict(self, state):
            self.at = state["position"]

    with pytest.raises(ResumeMismatch, match=r"(?s)after batch 1 of epoch 0.*raised KeyError: 'position'"):
        check_resume(loader_of(Misreads))


Pair = collections.namedtuple("Pair", ["left", "right"])


@dataclasses.dataclass
class Box:
    content: object


@pytest.mark.parametrize(
    "wrap",
    [
        lambda last: torch.cat([torch.zeros(100_001), torch.tensor([last])]).to(torch.bfloat16),
        lambda last: torch.tensor([[0, last], [0, 0]]).T.to_sparse(),
        lambda last: torch.tensor(last, dtype=torch.bool),
        lambda last: np.array([[0, 0], [0, last]])[:, 1],
        lambda last: np.array([None, [last]], object),
        lambda last: Pair(torch.empty(0, 3), Box({"text": [b"", str(last)]})),
        lambda last: [float("nan"), {last}],
        lambda last: torch.zeros(2, dtype=[torch.int32, torch.float32][last]),
    ],
)
def test_any_difference_in_a_batch_is_seen(wrap):
    first, same, other = (record(wrap(last), 0, 1) for last in (0, 0, 1))
    assert first == same
    assert len(first.differing_fields(other)) == 1


SHARED = flawed.Sound()


@pytest.mark.parametrize(
    ("make_loader", "options", "message"),
    [
        (lambda: torch.utils.data.DataLoader(range(3)), {}, "got torch.utils.data"),
        (lambda: DataLoader(SHARED), {}, "anew"),
        (lambda: DataLoader([]), {}, "no batch"),
        (loader_of(flawed.Sound, num_workers=1, in_order=False), {}, "in_order=True"),
        (flawed.sound, {"cuts": 0}, "cuts must be"),
    ],
)
def test_a_check_that_would_mean_nothing_is_refused(make_loader, options, message):
    with pytest.raises(ValueError, match=message):
        check_resume(make_loader, **options)


@pytest.mark.slow
def test_the_command(capsys):
    assert main(["check", "tests.testing.flawed:sound", "--epochs", "1", "--cuts", "2"]) == 0
    assert "Resume is exact" in capsys.readouterr().out
    result = run(
        [sys.executable, "-m", "stateful_dataloader", "check", "tests/testing/flawed.py:omits_order"], cwd=ROOT
    )
    assert (result.returncode, result.stderr) == (1, "")
    assert "shuffle order" in result.stdout


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("tests.testing.flawed", "expected module:function"),
        ("no_such_module:make", "No module named"),
        ("tests.testing.flawed:absent", "no attribute 'absent'"),
        ("tests.testing.flawed:LENGTH", "must be a function"),
        ("tests.testing.flawed:loader_of", "needs no arguments"),
        ("tests.testing.flawed:Sound", "to return a stateful_dataloader"),
    ],
)
def test_a_wrong_name_gets_one_line(capsys, name, message):
    assert main(["check", name]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
