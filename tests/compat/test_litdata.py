import pytest

from stateful_dataloader import DataLoader, ResumeWarning
from tests.compat.support import WORKERS, assert_resumes, rows

litdata = pytest.importorskip("litdata")
pytestmark = pytest.mark.filterwarnings("ignore:The dataset's own state is not used")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = [str(tmp_path_factory.mktemp("chunks")) for _ in range(2)]
    for number, folder in enumerate(folders):
        cache = litdata.streaming.Cache(folder, chunk_size=4)
        for row in range(16):
            cache[row] = 100 * number + row
        cache.done()
        cache.merge()
    return folders


def single(folders):
    return litdata.StreamingDataset(folders[0], shuffle=True)


def combined(folders):
    return litdata.CombinedStreamingDataset([litdata.StreamingDataset(folder, shuffle=True) for folder in folders])


def loader_of(dataset, workers="0"):
    return DataLoader(dataset, batch_size=5, collate_fn=rows, **WORKERS[workers])


@pytest.mark.parametrize("make", [single, combined])
@pytest.mark.parametrize("workers", WORKERS)
def test_resumes_exactly(folders, make, workers):
    batches = assert_resumes(lambda: loader_of(make(folders), workers))
    half = len(batches) // 2
    assert batches[:half] != batches[half:]


@pytest.mark.parametrize("make", [single, combined])
@pytest.mark.parametrize("workers", ["0", "2"])
def test_resumes_with_set_epoch(folders, make, workers):
    assert_resumes(lambda: loader_of(make(folders), workers), set_epoch=lambda loader, e: loader.set_epoch(e))


def test_says_why_it_is_replayed(folders):
    with pytest.warns(ResumeWarning, match="takes arguments.*reads the epoch again"):
        iter(loader_of(single(folders)))
