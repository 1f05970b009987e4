"""The pre-training example's pipeline beside Zephon and beside the tokenizer alone: `python -m benchmarks.pretraining`.

All read a corpus made of torch's source, on every core, and count the tokens that are not padding.
Zephon is tried in several ways first, and is then run in its fastest.
"""

import argparse
import contextlib
import functools
import itertools
import multiprocessing
import os
import statistics
import tempfile
from pathlib import Path
from time import perf_counter, thread_time
from unittest import mock

import torch

from examples import pretrain_language_model as example
from stateful_dataloader.streams import JsonLines, ParquetRows

from .report import describe_machine
from .timing import Row, interleave, spread, table

CORES = len(os.sched_getaffinity(0))
WEIGHTS = {"prose": 0.5, "code": 0.5}
WARM_UP = 2.0  # seconds, in which buffers and the tokenizer's cache fill
ZEPHON_WAYS = list(itertools.product(["its tokenize", "the example's"], ["threads", "process"], [512, 2048]))


def steady(counts, seconds):
    """Tokens a second. `counts` gives those of each batch."""
    rate = 0.0
    for duration in (WARM_UP, seconds):
        next(counts)
        started, tokens = perf_counter(), 0
        while perf_counter() - started < duration:
            tokens += next(counts)
        rate = tokens / (perf_counter() - started)
    return rate


def ours(corpus, batch_size, seconds):
    with example.build_loader(corpus, WEIGHTS, batch_size, CORES) as loader:
        return steady((int(batch["segment_ids"].count_nonzero()) for batch in loader), seconds)


def share_in_tokenizer(corpus, batch_size, seconds):
    """Of all the cores' time while ours runs. Unlike a ratio of two rates, it holds if the machine's speed drifts."""
    spent, encode = multiprocessing.Value("d"), example.encode

    def timed(text):
        started = thread_time()
        ids = encode(text)
        with spent.get_lock():
            spent.value += thread_time() - started
        return ids

    def spent_in_each(batches):
        for _ in batches:
            with spent.get_lock():
                since, spent.value = spent.value, 0
            yield since

    with (
        mock.patch.object(example, "encode", timed),
        example.build_loader(corpus, WEIGHTS, batch_size, CORES) as loader,
    ):
        return steady(spent_in_each(loader), seconds) / CORES


def _tokenise_for(seconds, corpus):
    """It takes as many tokens from each corpus as the mixture does."""

    def counts():
        sources = {name: itertools.cycle(each) for name, each in documents_in(corpus).items()}
        taken = dict.fromkeys(sources, 0)
        while True:
            name = min(taken, key=lambda name: taken[name] / WEIGHTS[name])
            tokens = len(example.encode(next(sources[name])["text"]))
            taken[name] += tokens
            yield tokens

    return steady(counts(), seconds)


@functools.cache
def documents_in(corpus):
    return {
        "prose": [row for path in sorted(corpus.glob("prose/*.parquet")) for row in ParquetRows(path)],
        "code": [row for path in sorted(corpus.glob("code/*.zst")) for row in JsonLines(path)],
    }


@functools.cache
def weights_of_documents(corpus):
    """For Zephon, whose weights count those. They give it the same shares of tokens."""
    tokens = {
        name: [len(example.tokenise(each)["tokens"]) for each in rows] for name, rows in documents_in(corpus).items()
    }
    weights = {name: WEIGHTS[name] / statistics.mean(tokens[name]) for name in tokens}
    return {name: weight / sum(weights.values()) for name, weight in weights.items()}


def tokenizer_alone(corpus, seconds):
    with multiprocessing.Pool(CORES) as pool:
        return sum(pool.map(functools.partial(_tokenise_for, seconds), [corpus] * CORES, chunksize=1))


def _for_zephon(document):
    return {"input_ids": [*example.tokenise(document)["tokens"].tolist(), example.END_OF_TEXT]}


def zephon(corpus, batch_size, way, seconds):
    """Its rows are cut wherever they end, which is its quickest packing and leaves no padding."""
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import MixtureSpec, StaticMixtureWorkSource

    tokeniser, runner, chunk_size = way
    datasets = [Dataset.from_path(name, str(corpus / name)) for name in WEIGHTS]
    mixture = MixtureSpec(weights_of_documents(corpus))
    work = StaticMixtureWorkSource(datasets, mixture, chunk_size, exhausted_policy="repeat", stop_after_passes=None)
    if tokeniser == "its tokenize":
        options = {"field": "text", "add_attention_mask": False, "special_tokens": "eos", "parallelism": CORES}
        options["return_tensors"] = "np"
        pipeline = Pipeline(work).tokenize(tokenizer_id="openai-community/gpt2", **options)
    else:
        pipeline = Pipeline(work).map_transform(_for_zephon, parallelism=CORES)
    pipeline = pipeline.pack_flat(example.CONTEXT, algorithm="wrap").batch(batch_size)
    pipeline = pipeline.options(runner=runner, canonical_replicas=example.COPIES)
    threads = mock.patch.dict(os.environ, TOKENIZERS_PARALLELISM="true")  # as it is by default
    with threads, contextlib.closing(iter(pipeline)) as batches:
        return steady((batch.to_training()["input_ids"].numel() for batch in batches), seconds)


def seconds_to_resume(corpus, batch_size, positions):
    """From the load to a batch of every copy, after each of these numbers of batches."""
    states = []
    with example.build_loader(corpus, WEIGHTS, batch_size, CORES) as loader:
        for number, _ in zip(range(1, max(positions) + 1), loader, strict=False):
            if number in positions:
                states.append(loader.state_dict())

    def resume(state):
        with example.build_loader(corpus, WEIGHTS, batch_size, CORES) as loader:
            started = perf_counter()
            loader.load_state_dict(state)
            list(itertools.islice(loader, example.COPIES))
            return perf_counter() - started

    rounds = [[resume(state) for state in states] for _ in range(5)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def joined(documents, count):
    groups = (documents[start : start + count] for start in range(0, len(documents), count))
    return [{"id": group[0]["id"], "text": "\n\n".join(each["text"] for each in group)} for group in groups]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=5.0, help="for each measurement")
    parser.add_argument("--batch-size", type=int, default=32, help="rows of 1,024 tokens")
    parser.add_argument("--join", type=int, default=4, help="classes and functions in one document")
    options = parser.parse_args()
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork")
    with tempfile.TemporaryDirectory() as folder:
        corpus = Path(folder)
        sources = Path(torch.__file__).parent.rglob("*.py")
        parts = example.documents_from(path for path in sources if "testing" not in path.parts)
        example.write_corpus(corpus, *(joined(documents, options.join) for documents in parts))
        example.tokenizer()
        lengths = [len(example.tokenise(each)["tokens"]) for each in itertools.chain(*documents_in(corpus).values())]
        print(f"{len(lengths):,} documents of {statistics.mean(lengths):,.0f} tokens on average")
        trials = {way: zephon(corpus, options.batch_size, way, options.seconds) for way in ZEPHON_WAYS}
        contenders = {
            "ours": functools.partial(ours, corpus, options.batch_size),
            "Zephon": functools.partial(zephon, corpus, options.batch_size, max(trials, key=trials.get)),
            "tokenizer alone": functools.partial(tokenizer_alone, corpus),
        }
        runs = {name: functools.partial(run, options.seconds) for name, run in contenders.items()}
        rates = interleave(runs, options.rounds)
        shares = [100 * share_in_tokenizer(corpus, options.batch_size, options.seconds) for _ in range(options.rounds)]
        positions = (12, 120, 480)
        resumes = seconds_to_resume(corpus, options.batch_size, positions)
    print(f"Tokens a second: median (lowest to highest) of {options.rounds} rounds.\n{describe_machine()}\n")
    rows = [[name, spread(rates[name]), spread(Row(name, rates, baseline=name).ratios("ours"))] for name in rates]
    print(table(["", "tokens a second", "ours / that"], rows))
    print(f"\nPercent of the cores' time that ours spends inside the tokenizer: {spread(shares)}")
    print("Zephon:", "; ".join(f"{way} {rate:,.0f}" for way, rate in trials.items()))
    print(
        "Seconds to resume:", "; ".join(f"{s:.2f} after {n:,} batches" for n, s in zip(positions, resumes, strict=True))
    )


if __name__ == "__main__":
    main()
