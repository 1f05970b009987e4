"""Resumes of data that lives on a GPU, or draws random numbers there."""

import io
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.utils.data import IterableDataset, TensorDataset

from stateful_dataloader import DataLoader, ResumeWarning, ShardedStream, StateError
from stateful_dataloader.distributed import DistributedState, gather_state, in_step
from stateful_dataloader.testing import check_resume
from tests.support import LOOPBACK, cut, epochs, output_of, plain, resumed, script, seed_all, take

pytestmark = pytest.mark.filterwarnings(
    "error::stateful_dataloader.ResumeWarning", "ignore:.*the GPU's global generator"
)
SPAWNED = {"num_workers": 1, "multiprocessing_context": "spawn"}


def onto_the_gpu(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, map_location="cuda")


def assert_resumes(build, stop=3, stored=lambda state: state):
    expected = epochs(build(), 2)
    first, state = cut(build(), stop)
    rest, second = epochs(resumed(build(), stored(state)), 2)
    assert [first + rest, second] == expected


class Cursor(IterableDataset):
    """Its state is tensors, which it keeps on `device`."""

    def __init__(self, device):
        self.position, self.generator = torch.zeros((), dtype=torch.int64, device=device), torch.Generator(device)

    def __iter__(self):
        while self.position < 12:
            self.position = self.position + 1
            yield (self.position + torch.rand((), generator=self.generator, device=self.position.device)).cpu()
        self.position = self.position * 0

    def state_dict(self):
        return {"position": self.position, "generator": self.generator.get_state()}

    def load_state_dict(self, state):
        self.position = state["position"]
        self.generator.set_state(state["generator"])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_checkpoint_may_be_loaded_onto_the_gpu(workers):
    def shuffled():
        seed_all(0)
        return DataLoader(torch.arange(12), 2, shuffle=True, num_workers=workers)

    assert_resumes(shuffled, stored=onto_the_gpu)
    assert_resumes(lambda: DataLoader(Cursor("cpu"), 2, num_workers=workers), stored=onto_the_gpu)


@pytest.mark.parametrize("workers", [{}, SPAWNED], ids=str)
def test_a_datasets_state_may_be_on_the_gpu(workers):
    assert_resumes(lambda: DataLoader(Cursor("cuda"), 2, **workers))


@pytest.mark.parametrize("options", [{}, {"seed": 1}, {"pin_memory": True}, {"device": "cuda"}], ids=str)
def test_a_dataset_may_be_on_the_gpu(options):
    def build():
        seed_all(0)
        dataset = TensorDataset(torch.arange(12, device="cuda"))
        return DataLoader(
            dataset, 2, shuffle=True, collate_fn=lambda rows: torch.stack([r for (r,) in rows]), **options
        )

    assert_resumes(build)
    assert_resumes(build, stop=6)


class Jitter:
    """Draws on the GPU, from the global generator or from one of its own."""

    def __init__(self, has_generator):
        self.generator = torch.Generator("cuda").manual_seed(5) if has_generator else None

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index + torch.rand((), device="cuda", generator=self.generator)


class JitterStream(IterableDataset):
    def __iter__(self):
        return (Jitter(False)[index].cpu() for index in range(12))


class RareJitter(Jitter):
    """Its worker starts CUDA only in mid-epoch."""

    def __getitem__(self, index):
        return super().__getitem__(index).cpu() if index % 5 == 4 else torch.tensor(float(index))


class OnGpuOrder(torch.utils.data.Sampler):
    def __iter__(self):
        return iter(torch.randperm(12, device="cuda").tolist())


@pytest.mark.parametrize("options", [{}, {"seed": 1}], ids=str)
def test_a_datasets_own_cuda_generator_is_saved(options):
    assert_resumes(lambda: DataLoader(Jitter(True), 2, **options))


@pytest.mark.parametrize("options", [{}, {"seed": 1}, {"persistent_workers": True}], ids=str)
@pytest.mark.parametrize("dataset", [RareJitter(False), JitterStream()], ids=["map", "stream"])
def test_a_worker_may_draw_from_the_global_cuda_generator(dataset, options):
    def build():
        seed_all(0)
        return DataLoader(dataset, 2, **SPAWNED, **options)

    assert_resumes(build)


@pytest.mark.parametrize("peeks", [False, True])
@pytest.mark.parametrize("stop", [1, 3, 6, None])
@pytest.mark.parametrize("dataset", [Jitter(False), RareJitter(False), JitterStream()], ids=["gpu", "map", "stream"])
def test_without_workers_the_data_may_draw_from_the_global_cuda_generator_beside_the_model(dataset, stop, peeks):
    def train(loader, steps):
        found = []
        for batch in loader:
            found.append([batch.tolist(), torch.rand((), device="cuda").item()])
            if len(found) == steps:
                break
        return found

    def build():
        seed_all(0)
        return DataLoader(dataset, 2)

    loader = build()
    expected = train(loader, None) + train(loader, None)
    loader = build()
    found = train(loader, stop)
    state, models = loader.state_dict(), torch.cuda.get_rng_state()
    loader = resumed(build(), state)
    torch.cuda.set_rng_state(models)
    if peeks:
        loader.peek()
    while len(found) < len(expected):
        found += train(loader, None)
    assert found == expected


@pytest.mark.parametrize(
    "options", [{}, {"seed": 1}, {"num_workers": 2}, {"num_workers": 2, "worker_method": "thread"}]
)
def test_the_loader_leaves_the_models_cuda_generator_alone(options):
    def build():
        return DataLoader(torch.arange(12), 2, shuffle=True, device="cuda", **options)

    torch.rand(1, device="cuda")
    before = torch.cuda.get_rng_state()
    loader = resumed(build(), cut(build(), 3)[1])
    loader.peek()
    epochs(loader, 2)
    assert torch.equal(torch.cuda.get_rng_state(), before)


class KeepsThingsOnTheGpu:
    """Only the trainer uses them. A forked worker that touched one would raise or crash."""

    def __init__(self):
        self.model, self.weights = torch.nn.Linear(2, 2).cuda(), torch.ones(12, device="cuda")
        self.generator, self.pinned = torch.Generator("cuda"), torch.ones(100_000).pin_memory()

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index + torch.rand(())


@pytest.mark.parametrize("options", [{}, {"seed": 1}, {"persistent_workers": True}], ids=str)
@pytest.mark.parametrize("kept", ["model", "weights", "generator", "pinned"])
def test_forked_workers_do_not_touch_what_a_dataset_keeps_on_the_gpu(kept, options):
    def build():
        seed_all(0)
        dataset = KeepsThingsOnTheGpu()
        dataset.__dict__ = {kept: getattr(dataset, kept)}
        return DataLoader(dataset, 2, num_workers=2, **options)

    assert_resumes(build)


def test_the_default_device_may_be_the_gpu():
    def build(kind=DataLoader):
        seed_all(0)
        return kind(torch.arange(12), 2, shuffle=True, generator=torch.Generator("cuda").manual_seed(3))

    with torch.device("cuda"):
        assert epochs(build(), 2) == epochs(build(torch.utils.data.DataLoader), 2)
        assert_resumes(build)
        assert_resumes(lambda: DataLoader(torch.arange(12), 2, shuffle=True, seed=1))


def test_a_samplers_weights_may_be_on_the_gpu():
    def build():
        seed_all(0)
        generator = torch.Generator("cuda").manual_seed(3)
        sampler = torch.utils.data.WeightedRandomSampler(torch.ones(12, device="cuda"), 12, generator=generator)
        return DataLoader(torch.arange(12), 2, sampler=sampler)

    assert_resumes(build)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stop", [3, 6])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_a_sampler_may_draw_from_the_global_cuda_generator(stop, workers, is_weighted):
    def build():
        seed_all(0)
        weights = torch.ones(12, device="cuda")
        sampler = torch.utils.data.WeightedRandomSampler(weights, 12) if is_weighted else OnGpuOrder()
        return DataLoader(torch.arange(12), 2, sampler=sampler, num_workers=workers)

    loader = build()
    iterator = iter(loader)
    take(iterator, stop)
    state, models = loader.state_dict(), torch.cuda.get_rng_state()
    expected = [plain(iterator), plain(loader)]
    loader = resumed(build(), state)
    torch.cuda.set_rng_state(models)
    assert epochs(loader, 2) == expected


def test_workers_draw_on_the_gpu_what_they_would_under_torch():
    def batches(kind):
        seed_all(0)
        return plain(kind(RareJitter(False), 2, num_workers=2, multiprocessing_context="spawn"))

    assert batches(DataLoader) == batches(torch.utils.data.DataLoader)


def test_under_seed_a_sample_draws_the_same_on_the_gpu_in_any_worker():
    def batches(workers):
        return plain(DataLoader(RareJitter(False), 1, num_workers=workers, multiprocessing_context="spawn", seed=1))

    assert batches(1) == batches(2)


@pytest.mark.parametrize("options", [{"dataset": Jitter(False)}, {"dataset": range(12), "sampler": OnGpuOrder()}])
def test_sharing_the_models_cuda_generator_is_pointed_out(options):
    with pytest.warns(UserWarning, match="save torch.cuda.get_rng_state"):
        list(DataLoader(**options))


def test_a_peek_in_mid_epoch_does_not_move_the_models_cuda_generator():
    def train(peeks):
        seed_all(0)
        loader, found = DataLoader(RareJitter(False), 2), []
        for step, batch in enumerate(loader):
            if peeks and step < 5:
                loader.peek()
            found.append([batch.tolist(), step % 2 and torch.rand((), device="cuda").item()])
        return found

    assert train(True) == train(False)


def seed_worker(worker):
    torch.manual_seed(123 + worker)


class SeedsThenDrawsLate(IterableDataset):
    position = 0

    def __iter__(self):
        if not self.position:
            torch.manual_seed(7)
        while self.position < 12:
            self.position += 1
            yield torch.rand((), device="cuda" if self.position > 8 else "cpu").cpu()
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def test_a_workers_seed_from_before_cuda_started_is_kept():
    assert_resumes(lambda: DataLoader(SeedsThenDrawsLate(), 2, **SPAWNED))
    assert_resumes(lambda: DataLoader(JitterOnCpu(False), 2, worker_init_fn=seed_worker, **SPAWNED), stop=1)


class JitterOnCpu(Jitter):
    def __getitem__(self, index):
        return super().__getitem__(index).cpu()


def read_with_jitter(shard):
    return (JitterOnCpu(False)[4 * shard + row] for row in range(4))


@pytest.mark.parametrize("workers", [{}, SPAWNED], ids=str)
def test_a_shards_read_may_draw_on_the_gpu(workers):
    assert_resumes(lambda: DataLoader(ShardedStream(read_with_jitter, range(3)), 2, seed=1, **workers))


class ShufflesOnGpu:
    epoch, order = 0, range(12)

    def set_epoch(self, epoch):
        self.epoch, self.order = epoch, torch.randperm(12, device="cuda").tolist()

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.order[index]


def test_persistent_workers_draw_the_trainers_order_on_the_gpu():
    dataset = ShufflesOnGpu()
    loader = DataLoader(dataset, 2, num_workers=2, persistent_workers=True, multiprocessing_context="spawn")
    for _ in loader.epochs(3):
        assert torch.cat(list(loader)).tolist() == dataset.order


class HoldsAGenerator(JitterOnCpu):
    def __init__(self):
        self.generator, self.other = None, torch.Generator()


class HoldsTheGlobalOne(JitterOnCpu):
    def __init__(self):
        self.generator = torch.cuda.default_generators[0]


@pytest.mark.parametrize("options", [{}, {"seed": 1}], ids=str)
@pytest.mark.parametrize("stop", [3, 9])
@pytest.mark.parametrize("kind", [ShufflesOnGpu, HoldsAGenerator, HoldsTheGlobalOne])
def test_the_model_and_the_data_go_on_from_a_restored_cuda_generator(kind, stop, options):
    def train(loader):
        for _ in loader.epochs(3):
            for batch in loader:
                yield batch.tolist(), torch.rand((), device="cuda").item()

    loader = DataLoader(kind(), 2, **options)
    steps = train(loader)
    for _ in range(stop):
        next(steps)
    state, models = loader.state_dict(), torch.cuda.get_rng_state()
    expected = list(steps)
    torch.cuda.set_rng_state(models)
    assert list(train(resumed(DataLoader(kind(), 2, **options), state))) == expected


class DrawsAtItsEnd(JitterStream):
    def __iter__(self):
        yield from super().__iter__()
        torch.rand((), device="cuda")


def test_skipping_a_finished_epoch_keeps_the_draws_of_its_end():
    loader = DataLoader(DrawsAtItsEnd(), 2)
    iterator = iter(loader)
    take(iterator, 6)
    state, models = loader.state_dict(), torch.cuda.get_rng_state()
    expected = plain(iterator) + plain(loader)
    torch.cuda.set_rng_state(models)
    assert plain(resumed(DataLoader(DrawsAtItsEnd(), 2), state, skip_finished_epoch=True)) == expected


def test_a_load_before_cuda_has_started_leaves_its_generator_as_seeded(tmp_path):
    loader = DataLoader(JitterOnCpu(False), 2)
    list(loader)
    torch.save(loader.state_dict(), tmp_path / "state")
    source = f"""
        import warnings, torch
        from stateful_dataloader import DataLoader, ResumeWarning
        from tests.cuda.test_resume import JitterOnCpu

        warnings.simplefilter("error", ResumeWarning)
        torch.manual_seed(5)
        DataLoader(JitterOnCpu(False), 2).load_state_dict(torch.load("{tmp_path}/state"))
        print(torch.equal(torch.cuda.get_rng_state(), torch.Generator("cuda").manual_seed(5).get_state()))
    """
    assert output_of(script(source)) == "True\n"


def test_a_streams_state_does_not_depend_on_the_models_draws():
    def state_after(draws):
        seed_all(0)
        for _ in range(draws):
            torch.rand((), device="cuda")
        return cut(DataLoader(Unrepeatable(0), 2), 3)[1]

    assert state_after(0) == state_after(2)


class Unrepeatable(IterableDataset):
    def __init__(self, start):
        self.start = start

    def __iter__(self):
        return iter(torch.arange(self.start, self.start + 12, device="cuda"))


def test_a_replay_that_gives_other_data_on_the_gpu_is_not_silent():
    with pytest.raises((StateError, ResumeWarning)), warnings.catch_warnings():
        warnings.simplefilter("error")
        list(resumed(DataLoader(Unrepeatable(100), 2), cut(DataLoader(Unrepeatable(0), 2), 3)[1]))


def test_check_resume_compares_batches_on_the_gpu():
    starts = iter(range(0, 10_000, 100))
    check_resume(lambda: DataLoader(torch.arange(12), 2, shuffle=True, device="cuda"))
    with pytest.raises(AssertionError):
        check_resume(lambda: DataLoader(torch.arange(12) + next(starts), 2, device="cuda"))


def test_states_are_merged_and_steps_agreed_over_nccl(tmp_path, monkeypatch):
    def build():
        return DataLoader(torch.arange(12), 2, shuffle=True, seed=1, num_workers=2, device="cuda")

    for name in (*LOOPBACK, "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1, device_id=torch.device("cuda", 0))
    try:
        expected, loader = plain(build()), build()
        steps = iter(in_step(loader))
        assert take(steps, 3) == expected[:3]
        assert plain(resumed(build(), gather_state(loader))) == expected[3:]
        dcp.save({"loader": DistributedState(loader)}, checkpoint_id=tmp_path / "saved")
        fresh = build()
        dcp.load({"loader": DistributedState(fresh)}, checkpoint_id=tmp_path / "saved")
        assert plain(fresh) == expected[3:]
    finally:
        dist.destroy_process_group()
