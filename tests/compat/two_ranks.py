"""Run by torchrun: each rank resumes its share of Hugging Face streams."""

import multiprocessing
import warnings

import torch.distributed as dist
from datasets.distributed import split_dataset_by_node

from stateful_dataloader import ResumeWarning
from tests.compat.support import assert_resumes
from tests.compat.test_hugging_face import ROWS, STREAMS, loader_of, tell_dataset

if __name__ == "__main__":
    multiprocessing.set_start_method("fork")  # as conftest.py does under pytest
    warnings.simplefilter("ignore", ResumeWarning)
    dist.init_process_group("gloo")
    for name, workers in [("plain", "0"), ("plain", "persistent"), ("shuffled", "2")]:

        def make_loader(name=name, workers=workers):
            return loader_of(split_dataset_by_node(STREAMS[name](), dist.get_rank(), 2), workers)

        batches, gathered = assert_resumes(make_loader, set_epoch=tell_dataset), [None, None]
        dist.all_gather_object(gathered, [row for batch in batches for row in batch])
        assert sorted(gathered[0] + gathered[1]) == sorted(2 * list(range(ROWS))), (name, gathered)
    print(f"rank {dist.get_rank()} resumed exactly", flush=True)
    dist.destroy_process_group()
