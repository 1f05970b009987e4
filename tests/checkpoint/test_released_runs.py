"""Programs give the same batches as under an earlier release, both unbroken and resumed from its state."""

import itertools

import pytest

from tests.data import noise
from tests.fixtures.released import archive, runs
from tests.support import resumed, seed_all

RELEASES = [release for release in archive.RELEASES if archive.path_of(release, "runs").exists()]

# Without workers, these datasets draw from torch's generator. That changes their later shuffles as it does under torch,
# but did not in those releases, so only the first epoch of an unbroken run is compared.
SHUFFLED_AS_BY_TORCH = {
    f"{name}/inline"
    for name in [
        "shuffled",
        "unbatched",
        "collate",
        "getitems",
        "overlapped",
        "skipping",
        "subset",
        "concat",
        "view",
        "weighted",
        "subset-sampler",
    ]
}

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("release", RELEASES),
    pytest.mark.parametrize("name", runs.RUNS),
    pytest.mark.filterwarnings("error::stateful_dataloader.ResumeWarning", "ignore:All workers draw the same"),
]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_an_unbroken_run(release, name):
    same = slice(1 if name in SHUFFLED_AS_BY_TORCH else None)
    assert runs.record(runs.RUNS[name])["batches"][same] == archive.read(release, "runs", name)["batches"][same]


def test_a_resumed_run(release, name):
    saved = archive.read(release, "runs", name)
    assert runs.resume(runs.RUNS[name], saved["state"]) == runs.after_the_cut(saved["batches"])


@pytest.mark.parametrize("batches", [0, 1])
def test_a_resumed_run_that_is_saved_again(release, name, batches):
    saved = archive.read(release, "runs", name)
    expected = runs.after_the_cut(saved["batches"])
    seed_all(0)
    with resumed(runs.RUNS[name](), saved["state"]) as loader:
        taken = len(list(itertools.islice(iterator := iter(loader), batches))) if batches else 0  # noqa: F841
        noise()
        state = loader.state_dict()
    assert runs.resume(runs.RUNS[name], state) == [expected[0][taken:], *expected[1:]]
