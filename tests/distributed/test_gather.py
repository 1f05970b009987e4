"""Gathering states, and keeping ranks in step."""

import contextlib
import itertools
import os
import sys
import time
import types

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DistributedSampler

from stateful_dataloader import ShardedStream, StateError, StatefulDataLoader
from stateful_dataloader.distributed import DistributedState, data_parallel_rank, gather_state, in_step
from stateful_dataloader.distributed.groups import collective_device
from tests import data
from tests.distributed.support import on_ranks
from tests.shards import flat, seek, shards_of
from tests.support import ENVIRONMENT, LOOPBACK, ROOT, resumed, run, seed_all

pytestmark = pytest.mark.slow

EVERYTHING = list(range(72))


def sampled(rank=None, world_size=None, **options):
    sampler = DistributedSampler(EVERYTHING, world_size, rank)
    return StatefulDataLoader(EVERYTHING, 2, sampler=sampler, collate_fn=list, **options)


def streamed(rank=None, world_size=None, read=seek, **options):
    shards = shards_of([3, 20, 5, 16, 8, 9, 4, 7])
    stream = ShardedStream(read, shards, buffer_size=4, rank=rank, world_size=world_size)
    return StatefulDataLoader(stream, 2, collate_fn=list, **options)


class ByHand(data.Rewinding):
    """Shards itself, and does not show its rank. Its state grows, and gains a tensor."""

    def __init__(self, part, parts):
        self.items, self.seen = EVERYTHING[part::parts], {}

    def __iter__(self):
        for item in self.items[len(self.seen) :]:
            self.seen[str(item)] = torch.zeros(item)
            yield item

    def state_dict(self):
        return {"seen": self.seen or None}

    def load_state_dict(self, state):
        self.seen = state["seen"] or {}


def by_hand(*ranks, **options):
    return StatefulDataLoader(ByHand(*(ranks or data_parallel_rank())), 2, collate_fn=list, **options)


def take(loader, batches=None):
    return flat(itertools.islice(loader, batches))


@pytest.mark.parametrize("build", [sampled, streamed])
def test_the_checkpoint_package_resumes_on_other_world_sizes(tmp_path, build):
    def first():
        loader = build(num_workers=2)
        head = take(loader, 3)
        saving = dcp.async_save({"data": DistributedState(loader)}, checkpoint_id=tmp_path / "first")
        saving.result()
        return head

    def second():
        loader = build()
        dcp.load({"data": DistributedState(loader)}, checkpoint_id=tmp_path / "first")
        middle = take(loader, 4)
        dcp.save({"data": DistributedState(loader)}, checkpoint_id=tmp_path / "second")
        return middle

    def third():
        loader = build(num_workers=1)
        dcp.load({"data": DistributedState(loader)}, checkpoint_id=tmp_path / "second")
        return take(loader)

    assert sorted(flat(on_ranks(2, first) + on_ranks(3, second) + on_ranks(1, third))) == EVERYTHING


def test_every_rank_gets_its_own_stream_back_from_the_checkpoint_package(tmp_path):
    def save_and_load():
        loader, restored = by_hand(), by_hand()
        head = take(loader, 2 + dist.get_rank())
        dcp.save({"data": DistributedState(loader)}, checkpoint_id=tmp_path)
        dcp.load({"data": DistributedState(restored)}, checkpoint_id=tmp_path)
        return head + take(restored)

    def load():
        with pytest.raises(StateError, match="needs the same world size"):
            dcp.load({"data": DistributedState(by_hand())}, checkpoint_id=tmp_path)

    assert on_ranks(2, save_and_load) == [EVERYTHING[::2], EVERYTHING[1::2]]
    on_ranks(1, load)


def test_a_bare_loader_in_the_checkpoint_package_gets_its_own_ranks_state(tmp_path):
    def outcomes():
        found = []
        cases = itertools.product([sampled, streamed, by_hand], [{}, {"num_workers": 1, "seed": 1}], [0, 3], [0, 1])
        for number, (build, options, batches, used_before_load) in enumerate(cases):
            seed_all(dist.get_rank())
            options = options | {"worker_method": "thread"} if build is not by_hand else {}
            loader, restored = build(**options), build(**options)
            take(loader, batches), take(restored, used_before_load)
            dcp.save({"data": loader}, checkpoint_id=tmp_path / str(number))
            dcp.load({"data": restored}, checkpoint_id=tmp_path / str(number))
            found.append(take(restored) == take(resumed(build(**options), loader.state_dict())))
        return found

    assert set(flat(on_ranks(2, outcomes))) == {True}


def test_peers_in_a_mesh_read_the_same_data_and_resume_it(tmp_path):
    def save_and_load():
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        ranks = data_parallel_rank(mesh, "dp")
        assert ranks == data_parallel_rank(mesh["dp"]) == data_parallel_rank(mesh.get_group("dp"))
        assert ranks == (dist.get_rank() // 2, 2)
        assert data_parallel_rank(mesh, ("dp", "tp")) == data_parallel_rank() == (dist.get_rank(), 4)
        with pytest.raises(ValueError, match="cannot be guessed"):
            data_parallel_rank(mesh)
        with pytest.raises(ValueError, match="must name dimensions"):
            data_parallel_rank(mesh, "pp")
        heads = []
        cases = [(streamed, mesh["dp"]), (streamed, None), (sampled, None), (by_hand, mesh["dp"]), (by_hand, None)]
        for number, (build, group) in enumerate(cases):
            loader, restored = build(*ranks), build(*ranks)
            heads.append(take(loader, 3))
            dcp.save({"data": DistributedState(loader, group)}, checkpoint_id=tmp_path / str(number))
            dcp.load({"data": DistributedState(restored, group)}, checkpoint_id=tmp_path / str(number))
            assert heads[-1] + take(restored) == take(build(*ranks))
        loader = sampled(*ranks)
        take(loader, 1 + dist.get_rank())
        with pytest.raises(StateError, match="two processes have the data-parallel rank 0"):
            gather_state(loader)
        return heads

    def load_without_peers():
        loader = streamed()
        dcp.load({"data": DistributedState(loader)}, checkpoint_id=tmp_path / "0")
        return take(loader)

    heads = on_ranks(4, save_and_load)
    assert heads[0] == heads[1] != heads[2] == heads[3]
    assert sorted(heads[0][0] + heads[2][0] + flat(on_ranks(3, load_without_peers))) == EVERYTHING


class Unsavable(data.Rewinding):
    def state_dict(self):
        return {"callback": lambda: None} if dist.get_rank() else {}


def test_gathering_gives_all_ranks_one_state_or_one_error():
    def gather():
        loader = sampled()
        take(loader, 2)
        if dist.get_rank():
            loader.state_dict()  # would hang if it were a collective
        state = gather_state(loader)
        loader = sampled()
        loader.set_epoch(dist.get_rank())
        with pytest.raises(StateError, match="epoch is 0 on rank 0 and 1 on rank 1"):
            gather_state(loader)
        loader = StatefulDataLoader(Unsavable(8))
        take(loader, 1)
        with pytest.raises(StateError, match=r"rank 1 of the group could not take its state.*callback"):
            gather_state(loader)
        return state

    first, second = on_ranks(2, gather)
    assert first == second


def test_uneven_ranks_stay_in_step_across_a_checkpoint():
    def steps():
        loader = streamed()
        whole = list(in_step(loader))
        short = list(in_step(loader, drop_rest=True))
        assert loader.epoch == 2
        interrupted = streamed()
        head = list(itertools.islice(in_step(interrupted), 15))  # Rank 0 has run out by then.
        restored = resumed(streamed(), gather_state(interrupted))
        assert (restored.epoch, head + list(in_step(restored))) == (0, whole)
        with pytest.raises(StateError, match="different epochs, from 0 to 1"):
            next(in_step(resumed(streamed(), interrupted.state_dict())))
        with contextlib.closing(in_step(streamed())) as closed:
            next(closed)
        (unread := in_step(streamed())).close()
        assert list(closed) == list(unread) == []
        return whole, short

    (whole_0, short_0), (whole_1, short_1) = on_ranks(2, steps)
    assert (len(whole_0), len(whole_1), whole_0.count(None), len(short_0), len(short_1)) == (26, 26, 16, 10, 10)
    assert sorted(flat(filter(None, whole_0 + whole_1))) == EVERYTHING


@pytest.mark.parametrize("in_a_subgroup", [False, True])
def test_steps_and_gathering_go_on_during_an_asynchronous_save(tmp_path, in_a_subgroup):
    def train():
        group = dist.new_group([0, 1]) if in_a_subgroup else None
        if dist.get_rank() == 2:
            return 100
        loader = StatefulDataLoader(range(200), 2)
        saving = None
        for step, _ in enumerate(in_step(loader, group), 1):
            time.sleep(0.002)
            if step % 20 == 10:
                saving and saving.result()
                state = {"data": DistributedState(loader, group)}
                saving = dcp.async_save(state, checkpoint_id=tmp_path / str(step), process_group=group)
                gather_state(loader, group)
        saving.result()
        return step

    assert set(on_ranks(2 + in_a_subgroup, train)) == {100}


def test_under_nccl_the_groups_bound_device_is_used():
    group = types.SimpleNamespace(bound_device_id=torch.device("cuda", 3))  # No NCCL group can be made without GPUs.
    assert collective_device(group, "cuda:nccl") == torch.device("cuda", 3)
    assert collective_device(group, "cpu:gloo,cuda:nccl") == torch.device("cpu")


def test_a_stream_finds_its_rank_late_and_takes_it_to_a_spawned_worker():
    stream = ShardedStream(list, [[0], [1], [2], [3]])

    def read():
        context = "spawn" if dist.get_rank() else "fork"
        return take(StatefulDataLoader(stream, collate_fn=list, num_workers=1, multiprocessing_context=context))

    assert on_ranks(2, read) == [[0, 2], [1, 3]]


IN_LONG_RUNS = pytest.mark.skipif(os.environ.get("HYPOTHESIS_PROFILE") != "long", reason="nine more imports of torch")


@pytest.mark.timeout(450)
@pytest.mark.parametrize("kind", ["stream", pytest.param("indexed", marks=IN_LONG_RUNS)])
def test_the_example_is_killed_on_two_ranks_and_on_three_and_ends_on_one(tmp_path, kind):
    def torchrun(ranks, *arguments):
        rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        command = [sys.executable, "-m", "torch.distributed.run", *rendezvous, f"--nproc-per-node={ranks}"]
        return run(
            [*command, ROOT / "examples/ddp.py", tmp_path, f"--data={kind}", *arguments], env=ENVIRONMENT | LOOPBACK
        )

    for ranks, start, crash in [(2, 0, 13), (3, 10, 18)]:
        result = torchrun(ranks, f"--crash-at={crash}")
        assert result.stdout == f"Starting at step {start} of epoch 0 on {ranks} ranks\n", result.stderr
        assert "SIGKILL" in result.stderr
    result = torchrun(1)
    assert result.returncode == 0, result.stderr
    assert result.stdout == "Starting at step 15 of epoch 0 on 1 ranks\n360 samples were trained on 2 times\n"
