"""An epoch that was losing samples under an earlier release ends as it would have there, and the next loses none."""

import pytest

from tests.fixtures.released import archive, mended
from tests.support import resumed

RELEASE = "0.1.0-d59e115"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.forks,
    pytest.mark.filterwarnings("error::stateful_dataloader.ResumeWarning"),
]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("case", mended.CASES)
def test_the_epoch_ends_as_it_would_have_even_if_it_is_saved_again(case):
    name, every, cut = mended.CASES[case]
    saved = archive.read(RELEASE, "mended", case)
    with resumed(mended.build(name, every), saved["state"]) as loader:
        if cut is not None:
            iterator = iter(loader)
            assert mended.steps(iterator, 2) == saved["expected"][:2]
            assert mended.resume(name, every, loader.state_dict()) == saved["expected"][2:]
            assert mended.steps(iterator) == saved["expected"][2:]
        between = loader.state_dict()
        whole = mended.steps(iter(loader))
    assert sorted(row for batch in whole for row in batch) == (
        mended.ROWS if name in mended.SPLIT else mended.GOOD_ROWS
    )
    assert mended.resume(name, every, between) == whole


@pytest.mark.parametrize(("name", "is_told"), [("partitioned", True), ("bad-inline", False)])
def test_the_user_is_told_if_read_asks_for_the_workers(name, is_told, caplog):
    from stateful_dataloader.engine.worker.shard_context import _log_old_split

    _log_old_split.cache_clear()
    mended.resume(name, 1, archive.read(RELEASE, "mended", f"{name}/1/1")["state"])
    assert caplog.text.count("rows are missing until the next epoch") == is_told


@pytest.mark.parametrize("every", [1, 100])
@pytest.mark.parametrize("batches", [1, 3, None])
def test_the_end_of_an_old_epoch_is_played_by_its_own_rules(every, batches):
    saved = archive.read(RELEASE, "mended", f"after-break/{every}")
    with resumed(mended.summing(every), saved["state"]) as loader:
        assert mended.steps(iter(loader), batches) == saved["expected"][:batches]
        loader.set_epoch(2)
        iterator = iter(loader)
        with resumed(mended.summing(every), loader.state_dict()) as again:
            assert mended.steps(iter(again)) == mended.steps(iterator) != []
