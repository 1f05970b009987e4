"""Stop in the middle of a shuffled Hugging Face stream's second epoch, and resume it exactly."""

import json
import tempfile
from pathlib import Path

import datasets
import torch

from stateful_dataloader import StatefulDataLoader

EPOCHS = 2


def make_loader(folder):
    files = sorted(str(path) for path in folder.glob("*.jsonl"))
    stream = datasets.load_dataset("json", data_files=files, split="train", streaming=True)
    # The stream's own state would drop the rows in this buffer, so the loader replays it, and says so once.
    return StatefulDataLoader(stream.shuffle(seed=0, buffer_size=50), batch_size=16)


def train(loader, checkpoint=None, stop_at=None):
    seen = []
    for _ in loader.epochs(EPOCHS):
        for batch in loader:
            seen.append(batch["id"].tolist())
            if len(seen) == stop_at:
                torch.save({"loader": loader.state_dict()}, checkpoint)
                return seen
    return seen


def main(folder):
    for shard in range(4):
        lines = (json.dumps({"id": 100 * shard + row}) for row in range(100))
        (folder / f"part-{shard}.jsonl").write_text("\n".join(lines))
    checkpoint = folder / "checkpoint.pt"
    before = train(make_loader(folder), checkpoint, stop_at=32)

    loader = make_loader(folder)
    loader.load_state_dict(torch.load(checkpoint)["loader"])
    after = train(loader)

    assert before + after == train(make_loader(folder))
    print(f"{len(before)} batches before the stop and {len(after)} after it: identical to an unbroken run")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
