import argparse
import pickle
import re

import pytest
import torch

from stateful_dataloader import DataLoader, nodes
from stateful_dataloader.cli import main
from stateful_dataloader.distributed import DistributedState, merge_states
from stateful_dataloader.sampler import StatefulDistributedSampler
from tests.compat.test_torchdata import saved
from tests.data import Numbers, Rewinding, Stream
from tests.partitions import Job
from tests.support import body, cut


class Heavy(Rewinding):
    def state_dict(self):
        return super().state_dict() | {"buffer": torch.zeros(5000)}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "checkpoint.pt"


@pytest.fixture
def shown(file, capsys):
    def show(checkpoint, **options):
        torch.save(checkpoint, file, **options)
        assert main(["inspect", str(file)]) == 0
        return re.sub(" +", " ", capsys.readouterr().out)

    return show


@pytest.fixture
def error(capsys):
    def error_for(path):
        assert main(["inspect", str(path)]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return error_for


def test_finds_every_state_and_says_where_each_stands(shown):
    train = DataLoader(Heavy(40), 4, num_workers=2, snapshot_every_n_steps=1)
    train.set_epoch(3)
    validate = DataLoader(Numbers(10), 2, shuffle=True)
    list(validate)
    loops = [{"train": cut(train, 5)[1]}, (validate.state_dict(), cut(DataLoader(Stream(9)), 6)[1])]
    first, second, third = shown({"model": torch.nn.Linear(2, 2).state_dict(), "loops": loops}).split("\n\n")
    assert first.startswith("checkpoint['loops'][0]['train']\n data iterable\n epoch 3\n")
    assert "position after batch 5 (20 samples)\n workers 2\n ranks rank 0 of 1\n" in first
    assert re.search(r"largest parts 6\d,\d{3} bytes dataset.state_dict\(\)\['buffer'\]", first)
    assert "map-style, 10 samples, shuffled\n epoch 1\n position at its start" in second
    assert "a resume replays 6" in third


def rank_state(rank, batches):
    dataset = Numbers(40)
    return cut(DataLoader(dataset, 2, sampler=StatefulDistributedSampler(dataset, 2, rank)), batches)[1]


def test_merged_states(shown):
    assert "ranks rank 1 of 2" in shown(rank_state(1, 3))
    assert "ranks all 2, merged" in shown(merge_states([rank_state(0, 3), rank_state(1, 3)]))
    uneven = shown(merge_states([rank_state(0, 3), rank_state(1, 4)]))
    assert "position rank 0: after batch 3 (6 samples)\n rank 1: after batch 4 (8 samples)" in uneven


def test_the_state_of_a_distributed_checkpoint(shown):
    loader = DataLoader(Numbers(10))
    next(iter(loader))
    assert "after batch 1" in shown({"data": DistributedState(loader).state_dict()})


def test_a_state_of_torchdatas(shown):
    text = shown({"data": saved("shuffled", "interval")["state"]})
    assert "written by torchdata" in text and "position after batch 4\n workers 2" in text


def test_torchs_old_file_format_is_read_or_named(tmp_path, capsys):
    """The newest torch reads its old file format only with `weights_only=False`."""
    file = tmp_path / "old.pt"
    torch.save(DataLoader(Numbers(10)).state_dict(), file, _use_new_zipfile_serialization=False)
    try:
        torch.load(file, weights_only=True)
    except pickle.UnpicklingError:
        assert main(["inspect", str(file)]) == 2
        assert "old file format" in capsys.readouterr().err
    else:
        assert main(["inspect", str(file)]) == 0


def test_a_file_that_is_not_a_checkpoint(file, error):
    assert "No such file" in error(file)
    assert "is a folder" in error(file.parent)
    torch.save(DataLoader(Numbers(3)).state_dict(), file)
    whole = file.read_bytes()
    for content in (b"", b"epoch: 3\n", b'{"epoch": 3}', whole[:40], whole[: len(whole) // 2], whole[:-10]):
        file.write_bytes(content)
        assert "is truncated, or was not written by torch.save" in error(file)


def test_a_checkpoint_without_a_usable_state(file, error):
    looped = [torch.zeros(2)]
    looped.append(looped)
    torch.save(looped, file)
    assert "holds no loader state" in error(file)
    state = DataLoader(Numbers(3)).state_dict()
    torch.save({"arguments": argparse.Namespace(), "data": state}, file)
    assert "argparse.Namespace, which weights_only=True refuses" in error(file)
    body(state)["loader"]["next_epoch"] = 5
    torch.save({"data": state}, file)
    assert "checkpoint['data']: the state was changed" in error(file)


def test_a_mixtures_sources_are_summed_over_ranks(shown):
    def mixture():
        return nodes.Mixture({"web": ["ab"] * 8, "code": ["c"] * 99}, {"web": 2, "code": 1}, size_fn=len)

    job = Job(mixture, count=4, batch_size=None)
    job.run(2, 0, 12)
    assert "partitioned into 4 copies" in shown(job.state)
    assert "sources code: 12 items, 12 tokens, 0.00 epochs\n web: 12 items, 24 tokens, 1.00 epochs" in shown(job.state)
    loader = nodes.Loader(mixture())
    next(iter(loader))
    assert "rank 0 of 1\n sources code: 1 items, 1 tokens" in shown({"data": loader.state_dict()})
