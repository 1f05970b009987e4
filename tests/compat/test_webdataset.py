import itertools

import pytest

from stateful_dataloader import DataLoader, ResumeWarning, StateError
from stateful_dataloader.streams import Partitioned
from tests.compat.support import WORKERS, assert_resumes, loaded, rows, train
from tests.partitions import Job

wds = pytest.importorskip("webdataset")
pytestmark = pytest.mark.filterwarnings("error::stateful_dataloader.ResumeWarning")


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    paths = [str(tmp_path_factory.mktemp("shards") / f"{shard}.tar") for shard in range(4)]
    for shard, path in enumerate(paths):
        with wds.TarWriter(path) as writer:
            for row in range(6):
                writer.write({"__key__": f"{shard}-{row}", "cls": row})
    return paths


def reshuffled(shards):
    return wds.WebDataset(shards, shardshuffle=4, detshuffle=True, seed=1).compose(wds.detshuffle(8, seed=2))


def resampled(shards):
    urls = wds.ResampledShards(shards, deterministic=True, worker_seed=lambda: 0)
    return wds.DataPipeline(urls, wds.tarfile_to_samples()).with_epoch(14)


PIPELINES = {
    "plain": lambda shards: wds.WebDataset(shards, shardshuffle=False).decode(),
    "seeded": lambda shards: wds.WebDataset(shards, shardshuffle=4, seed=1).shuffle(8, seed=2),
    "reshuffled": reshuffled,
    "resampled": resampled,
}


def loader_of(dataset, workers="0"):
    return DataLoader(dataset, batch_size=4, collate_fn=rows, **WORKERS[workers])


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.parametrize("workers", ["0", "persistent"])
def test_resumes_exactly(shards, name, workers):
    batches = assert_resumes(lambda: loader_of(PIPELINES[name](shards), workers))
    half = len(batches) // 2
    assert (batches[:half] != batches[half:]) == (name in ("reshuffled", "resampled"))


def test_resumes_with_new_workers_each_epoch(shards):
    batches = assert_resumes(lambda: loader_of(reshuffled(shards), "2"))
    assert batches == train(loader_of(reshuffled(shards), "persistent"), 2)[0]


@pytest.mark.parametrize("workers", WORKERS)
def test_a_stage_that_counts_epochs_gets_the_loaders(shards, workers):
    loader, later = loader_of(reshuffled(shards), workers), loader_of(reshuffled(shards), workers)
    orders = [list(loader) for _ in loader.epochs(3)]
    later.set_epoch(2)
    assert orders[0] != orders[1] != orders[2] == list(later)


def test_a_stage_keeps_the_count_that_it_was_built_with(shards):
    def make():
        return wds.WebDataset(shards, shardshuffle=False).compose(wds.detshuffle(8, epoch=10))

    assert train(loader_of(make(), "2"), 2)[0] == train(loader_of(make(), "persistent"), 2)[0]


@pytest.mark.parametrize("options", [{"resume": "replay"}, {"snapshot_every_n_steps": None}])
def test_it_resumes_without_a_snapshot_of_the_counts(shards, options):
    assert_resumes(lambda: DataLoader(reshuffled(shards), 4, collate_fn=rows, num_workers=2, **options))


@pytest.mark.parametrize(
    ("make", "remedy"),
    [
        (lambda shards: wds.WebDataset(shards, shardshuffle=False).shuffle(20), "detshuffle"),
        (lambda shards: wds.WebDataset(shards, resampled=True, shardshuffle=False), "deterministic=True"),
    ],
)
def test_a_stage_seeded_by_the_clock_warns_at_once_and_is_refused_on_resume(shards, make, remedy):
    loader = loader_of(make(shards))
    with pytest.warns(ResumeWarning, match=f"seeded by the clock.*{remedy}"):
        iterator = iter(loader)
    list(itertools.islice(iterator, 5 if remedy == "detshuffle" else 40))
    with pytest.raises(StateError, match=f"gave other data.*{remedy}"):
        next(iter(loaded(lambda: loader_of(make(shards)), loader.state_dict())))


def test_partitioned_takes_a_pipeline_that_splits_by_worker_alone(shards):
    def job():
        return Job(lambda: wds.WebDataset(shards, shardshuffle=False, nodesplitter=None), count=4, collate_fn=rows)

    broken, expected = job(), job().run(1, 0)
    assert len(set(itertools.chain(*expected))) == 24
    assert broken.run(2, 1, 3) + broken.run(4, 0) == expected
    with pytest.raises(ValueError, match="split_by_node; pass nodesplitter=None"):
        Partitioned(wds.WebDataset(shards, shardshuffle=False, nodesplitter=wds.split_by_node), 4)
