"""Language-model pre-training that is killed on 2 ranks and resumed on 3, with the same global batches.

Prose in Parquet and code in .jsonl.zst are tokenised for GPT-2, mixed by tokens in two stages, and packed. It needs
`pip install ".[files,parquet]" tokenizers`, and downloads the tokenizer. Run these one after another:

    python examples/pretrain_language_model.py corpus
    torchrun --standalone --nproc-per-node 2 examples/pretrain_language_model.py corpus --checkpoints a --crash-at 4
    torchrun --standalone --nproc-per-node 3 examples/pretrain_language_model.py corpus --checkpoints a
    torchrun --standalone --nproc-per-node 1 examples/pretrain_language_model.py corpus --checkpoints b

The first writes a corpus out of Python's own library. The second kills itself, which torchrun reports at length.
Runs a and b end by printing the same hash of all their batches.
"""

import argparse
import ast
import functools
import hashlib
import json
import os
import signal
import sysconfig
from pathlib import Path

import fsspec
import numpy as np
import pyarrow.parquet
import torch
import torch.distributed as dist
from tokenizers import Tokenizer

from stateful_dataloader import ShardedStream, StatefulDataLoader, nodes
from stateful_dataloader.distributed import gather_state
from stateful_dataloader.streams import JsonLines, ParquetRows, Partitioned

COPIES = 6  # so it runs on 1, 2, 3 or 6 ranks; an optimizer step takes one batch from each
STAGES = [(0, {"prose": 0.7, "code": 0.3}), (40_000, {"prose": 0.4, "code": 0.6})]  # from these totals of tokens
VOCABULARY, END_OF_TEXT = 50257, 50256
CONTEXT, BATCH_SIZE = 1024, 2
STEPS, SAVE_EVERY = 8, 3
SHARDS = 12  # of each corpus


@functools.cache
def tokenizer():
    """One for the process. As an attribute of the pipeline, it would be copied with it."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The loader's workers are the parallelism.
    return Tokenizer.from_pretrained("openai-community/gpt2")


def encode(text):
    [encoding] = tokenizer().encode_batch_fast([text])  # which skips the work of finding offsets
    return encoding.ids


def tokenise(document):
    return {"tokens": np.fromiter(encode(document["text"]), np.int32), "id": document["id"]}


def count_tokens(document):
    return len(document["tokens"])


def build_loader(corpus, stages=STAGES, batch_size=BATCH_SIZE, num_workers=1):
    tokenizer()  # before the workers start, so that forked ones share it
    streams = {
        "prose": ShardedStream(ParquetRows, sorted(corpus.glob("prose/*.parquet")), shuffle=True),
        "code": ShardedStream(JsonLines, sorted(corpus.glob("code/*.jsonl.zst")), shuffle=True),
    }
    sources = {name: nodes.Mapper(nodes.IterableWrapper(stream), tokenise) for name, stream in streams.items()}
    mixed = nodes.Mixture(sources, stages, size_fn=count_tokens)
    rows = nodes.Packer(mixed, CONTEXT, buffer_size=32, eos_id=END_OF_TEXT, origin="id")
    return StatefulDataLoader(Partitioned(rows, COPIES), batch_size, num_workers=num_workers)


class Bigrams(torch.nn.Module):
    """Tells each token's successor from those of the others in its row, which is cheap enough for a CPU."""

    def __init__(self):
        super().__init__()
        self.before = torch.nn.Embedding(VOCABULARY, 8)
        self.after = torch.nn.Embedding(VOCABULARY, 8)

    def forward(self, batch):
        tokens, segments = batch["tokens"], batch["segment_ids"]
        scores = self.before(tokens[:, :-1]) @ self.after(tokens[:, 1:]).mT
        losses = -scores.log_softmax(-1).diagonal(dim1=1, dim2=2)
        is_in_one_document = (segments[:, 1:] == segments[:, :-1]) & (segments[:, 1:] > 0)
        return losses[is_in_one_document].mean()


def train(corpus, folder, crash_at):
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(Bigrams())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    loader = build_loader(corpus)
    path, hashes = folder / "checkpoint.pt", []  # one for each step
    if path.exists():
        saved = torch.load(path, weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["data"])
        hashes = saved["hashes"]
    say(f"Starting after step {len(hashes)} on {dist.get_world_size()} ranks")

    batches = iter(loader)
    for step in range(len(hashes) + 1, STEPS + 1):
        own = [next(batches) for _ in range(COPIES // dist.get_world_size())]
        optimizer.zero_grad()
        for batch in own:
            loss = model(batch)
            (loss / len(own)).backward()
        optimizer.step()
        hashes.append(hash_of_step(own))
        origin = own[0]["origins"][0].splitlines()[0]
        say(f"Step {step}: batches {hashes[-1]}; on rank 0, loss {loss.item():.2f}, from {origin}")
        if step % SAVE_EVERY == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "hashes": hashes}
            save(state | {"data": gather_state(loader)}, path)
        if step == crash_at:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    for name, counts in nodes.mixture_counts(gather_state(loader)).items():
        say(f"{name}: {counts.items} documents, {counts.tokens} tokens")
    say(f"All batches: {digest(''.join(hashes).encode())}")


def hash_of_step(own):
    """Of every rank's batches, in their global order."""
    ranks = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, [batch["tokens"].numpy().tobytes() for batch in own])
    return digest(b"".join(batch for turn in zip(*ranks, strict=True) for batch in turn))


def digest(data):
    return hashlib.sha256(data).hexdigest()[:12]


def save(state, path):
    if dist.get_rank() == 0:
        path.parent.mkdir(exist_ok=True)
        torch.save(state, path.with_suffix(".new"))
        path.with_suffix(".new").replace(path)  # so that a kill never leaves half a file


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def documents_from(paths):
    """Each class or function is one document of code, and its docstrings are one of prose."""
    prose, code = [], []
    for path in sorted(paths):
        name, source = path.name, path.read_text("utf-8")
        lines = source.split("\n")
        for part in filter(is_definition, ast.parse(source).body):
            text = "\n".join(lines[part.lineno - 1 : part.end_lineno])
            code.append({"id": f"the code of {part.name} in {name}", "text": text})
            docstrings = map(ast.get_docstring, filter(is_definition, [part, *part.body]))
            if text := "\n\n".join(filter(None, docstrings)):
                prose.append({"id": f"the docs of {part.name} in {name}", "text": text})
    return prose, code


def write_corpus(corpus, prose, code):
    (corpus / "prose").mkdir(parents=True)
    for shard in range(SHARDS):
        table = pyarrow.Table.from_pylist(prose[shard::SHARDS])
        pyarrow.parquet.write_table(table, corpus / f"prose/{shard:02}.parquet")
        with fsspec.open(str(corpus / f"code/{shard:02}.jsonl.zst"), "wt", compression="infer") as file:
            file.writelines(json.dumps(document) + "\n" for document in code[shard::SHARDS])


def is_definition(part):
    return isinstance(part, ast.ClassDef | ast.FunctionDef)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--checkpoints", type=Path, help="a folder; without it, the corpus is written")
    parser.add_argument("--crash-at", type=int, help="the step after which every rank is killed")
    arguments = parser.parse_args()
    if arguments.checkpoints is None:
        write_corpus(arguments.corpus, *documents_from(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    else:
        dist.init_process_group("gloo")
        train(arguments.corpus, arguments.checkpoints, arguments.crash_at)
        dist.destroy_process_group()
