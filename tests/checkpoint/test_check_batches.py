"""Which of a map-style dataset's batches are recorded for a resume to make again."""

import pytest

from stateful_dataloader.checkpoint.check_batches import next_check_batch


@pytest.mark.parametrize("workers", [1, 3])
def test_each_worker_records_its_first_batches_and_then_ever_fewer(workers):
    turns = [*range(16), *range(64, 1024, 64), *range(1024, 2049, 256)]
    recorded = [turn * workers + worker for turn in turns for worker in range(workers)]
    for batch in range(2048 * workers):
        assert next_check_batch(batch, workers) == next(each for each in recorded if each >= batch)
