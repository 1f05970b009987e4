"""Language-model pre-training data that survives being killed.

Two JSON Lines corpora are mixed by weight, shuffled, tokenised in worker processes and packed. The script trains
a tiny model three times: unbroken, killed with SIGKILL, and resumed. It then checks that the resumed run saw the
batches of the unbroken one and ended with the same weights.

    python examples/pretrain_language_model.py
"""

from __future__ import annotations

import json
import multiprocessing
import os
import random
import signal
import tempfile
import zlib
from pathlib import Path
from typing import Any

import torch

from stateful_dataloader import nodes
from stateful_dataloader.streams import JsonLines, ShardedStream

WEIGHTS = {"prose": 0.7, "code": 0.3}
END_OF_TEXT = 256
CONTEXT, BATCH_SIZE = 128, 8
STEPS, SAVE_EVERY, KILL_AT = 60, 10, 37


def tokenise(document: dict[str, str]) -> list[int]:
    """Bytes stand in for a tokeniser. The random crop resumes exactly, as every draw in a worker process does."""
    return list(document["text"][random.randrange(4) :].encode())


def build_loader(folder: Path) -> nodes.Loader[dict[str, torch.Tensor]]:
    # SamplerWrapper calls set_epoch, so a corpus that runs out starts again with its files in a new order.
    corpora = {
        name: nodes.SamplerWrapper(ShardedStream(JsonLines, sorted(folder.glob(f"{name}-*.jsonl")), shuffle=True))
        for name in WEIGHTS
    }
    mixed = nodes.MultiNodeWeightedSampler(corpora, WEIGHTS, nodes.StopCriteria.CYCLE_FOREVER)
    shuffled = nodes.Shuffler(mixed, buffer_size=256, seed=0)
    tokenised = nodes.ParallelMapper(shuffled, tokenise, num_workers=2, method="process", prebatch=16, seed=0)
    rows = nodes.Packer(tokenised, CONTEXT + 1, eos_id=END_OF_TEXT)
    return nodes.Loader(nodes.Prefetcher(nodes.Collator(rows, BATCH_SIZE), prefetch_factor=2))


def loss_of(model: torch.nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    tokens, segments = batch["tokens"], batch["segment_ids"]
    same_document = segments[:, 1:] == segments[:, :-1]  # Nothing is predicted across a boundary.
    return torch.nn.functional.cross_entropy(model(tokens[:, :-1])[same_document], tokens[:, 1:][same_document])


def train(corpus: Path, run: Path, kill_at: int | None = None) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = torch.nn.Embedding(END_OF_TEXT + 1, END_OF_TEXT + 1)  # a bigram model
    optimiser = torch.optim.SGD(model.parameters(), lr=30, momentum=0.5)
    with build_loader(corpus) as loader:
        parts: dict[str, Any] = {"model": model, "optimiser": optimiser, "loader": loader}
        checkpoint, seen = run / "checkpoint.pt", []
        if checkpoint.exists():
            saved = torch.load(checkpoint, weights_only=True)
            seen = saved["seen"]
            for name, part in parts.items():
                part.load_state_dict(saved[name])
            print(f"{run.name}: resumed after step {len(seen)}", flush=True)
        for step, batch in zip(range(len(seen) + 1, STEPS + 1), loader, strict=False):
            optimiser.zero_grad()
            (loss := loss_of(model, batch)).backward()
            optimiser.step()
            seen.append(zlib.crc32(batch["tokens"].numpy().tobytes()))
            if step % SAVE_EVERY == 0:
                torch.save({name: part.state_dict() for name, part in parts.items()} | {"seen": seen}, run / "new.pt")
                (run / "new.pt").replace(checkpoint)  # so that a kill never leaves half a file
                print(f"{run.name}: step {step}, loss {loss.item():.4f}", flush=True)
            if step == kill_at:
                print(f"{run.name}: killed at step {step}", flush=True)
                os.kill(os.getpid(), signal.SIGKILL)


def write_corpus(folder: Path) -> None:
    words = {"prose": "the a quiet river crosses every valley before dawn", "code": "def x = ( ) : return if y + 1"}
    generator = random.Random(0)
    for name in WEIGHTS:
        for shard in range(4):
            texts = (" ".join(generator.choices(words[name].split(), k=generator.randint(3, 60))) for _ in range(60))
            (folder / f"{name}-{shard}.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))


def train_in_process(corpus: Path, run: Path, kill_at: int | None = None) -> dict[str, Any]:
    run.mkdir(exist_ok=True)
    process = multiprocessing.Process(target=train, args=(corpus, run, kill_at))
    process.start()
    process.join()
    if process.exitcode != (0 if kill_at is None else -signal.SIGKILL):
        raise SystemExit(f"the {run.name} run ended with code {process.exitcode}")
    return torch.load(run / "checkpoint.pt", weights_only=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_corpus(folder)
        unbroken = train_in_process(folder, folder / "unbroken")
        train_in_process(folder, folder / "interrupted", KILL_AT)
        resumed = train_in_process(folder, folder / "interrupted")
    if resumed["seen"] != unbroken["seen"] or not torch.equal(resumed["model"]["weight"], unbroken["model"]["weight"]):
        raise SystemExit("The resumed run differs from the unbroken one.")
    print(f"All {len(resumed['seen'])} batches and the final weights are identical.")


if __name__ == "__main__":
    main()
