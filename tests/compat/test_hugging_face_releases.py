"""What decides whether a release's own state is trusted: each kind of source under each step, resumed twice."""

import copy
import functools
import itertools
import json
import warnings

import pytest

from stateful_dataloader import DataLoader, ResumeWarning
from stateful_dataloader.compat.hugging_face import NEWEST
from tests.compat.support import loaded
from tests.support import through_disk

datasets = pytest.importorskip("datasets")
pa = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")
split_dataset_by_node = pytest.importorskip("datasets.distributed").split_dataset_by_node
pytestmark = pytest.mark.filterwarnings("ignore:The dataset's own state is not used")

SHARD = 7


def examples(shards):
    return ({"x": first + row} for first in shards for row in range(SHARD))


def tables(shards):
    for first in shards:
        yield f"{first}a", pa.table({"x": range(first, first + 4)})
        yield f"{first}b", pa.table({"x": range(first + 4, first + SHARD)})


def firsts(first):
    return list(range(first, first + 4 * SHARD, SHARD))


def of_examples(first):
    return datasets.IterableDataset.from_generator(examples, gen_kwargs={"shards": firsts(first)})


def of_tables(first):
    """What the readers of files give, without their cost."""
    source = datasets.iterable_dataset.ArrowExamplesIterable(tables, {"shards": firsts(first)})
    return datasets.IterableDataset(source, datasets.DatasetInfo(features=datasets.Features(x=datasets.Value("int64"))))


def of_files(kind, folder):
    paths = [folder / f"{first}.{kind}" for first in firsts(0)[:2]]
    for first, path in zip(firsts(0), paths, strict=False):
        if kind == "parquet":
            parquet.write_table(pa.Table.from_pylist(list(examples([first]))), path, row_group_size=4)
        else:
            path.write_text("\n".join(map(json.dumps, examples([first]))))
    return datasets.load_dataset(kind, data_files=list(map(str, paths)), split="train", streaming=True)


def same(rows):
    return rows


def most(row):
    return row["x"] % 3


STEPS = {
    "plain": lambda a, b: a,
    "map": lambda a, b: a.map(same),
    "filter": lambda a, b: a.filter(most),
    "map, batched": lambda a, b: a.map(same, batched=True, batch_size=3),
    "map, growing": lambda a, b: a.map(lambda rows: {"x": 2 * rows["x"]}, batched=True, batch_size=3),
    "map, shrinking": lambda a, b: a.map(lambda rows: {"x": rows["x"][:2]}, batched=True, batch_size=5),
    "map with indices": lambda a, b: a.map(lambda row, index: {"x": row["x"] + 1000 * index}, with_indices=True),
    "filter, batched": lambda a, b: a.filter(lambda rows: [x % 3 > 0 for x in rows["x"]], batched=True, batch_size=3),
    "map and filter": lambda a, b: a.map(same, batched=True, batch_size=5).filter(most),
    "filter and map": lambda a, b: a.filter(most).map(same, batched=True, batch_size=5),
    "formatted": lambda a, b: a.with_format("torch"),
    "formatted and mapped": lambda a, b: a.with_format("torch").map(same),
    "mapped and formatted": lambda a, b: a.map(same).with_format("torch"),
    "mapped as tables": lambda a, b: a.with_format("arrow").map(same, batched=True, batch_size=3).with_format(None),
    "columns": lambda a, b: a.select_columns(["x"]),
    "skip": lambda a, b: a.skip(5).map(same),
    "take": lambda a, b: a.take(20),
    "batch": lambda a, b: a.batch(3),
    "a node's shards": lambda a, b: split_dataset_by_node(a, 1, 2),
    "a node's rows": lambda a, b: split_dataset_by_node(a.map(same), 1, 3),
    "in turn": lambda a, b: datasets.interleave_datasets([a, b]),
    "at random": lambda a, b: datasets.interleave_datasets([a, b], [0.7, 0.3], 1, stopping_strategy="all_exhausted"),
    "one after the other": lambda a, b: datasets.concatenate_datasets([a, b]),
    "side by side": lambda a, b: datasets.concatenate_datasets([a, b.rename_column("x", "y")], axis=1),
}


def loader_of(stream, workers=0, **options):
    return DataLoader(copy.deepcopy(stream), None, num_workers=workers, collate_fn=lambda row: str(row["x"]), **options)


def read(loader, count=None):
    with loader:
        return [(row, loader.state_dict()) for row in itertools.islice(loader, count)]


def assert_resumes_twice(stream, workers, cuts):
    make = functools.partial(loader_of, stream, workers)
    rows, states = zip(*read(make()), strict=True)
    for cut in cuts:
        rest = read(loaded(make, through_disk(states[cut - 1])))
        assert tuple(row for row, _ in rest) == rows[cut:], cut
        for more, (_, state) in list(enumerate(rest, 1))[:4:3]:
            assert tuple(row for row, _ in read(loaded(make, state))) == rows[cut + more :], (cut, more)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("source", [of_examples, of_tables])
def test_every_step_resumes_exactly(source, step):
    assert_resumes_twice(STEPS[step](source(0), source(100)), 0, cuts=(2, 5))


@pytest.mark.parametrize("step", ["plain", "map", "filter", "map and filter"])
def test_a_workers_share_resumes_exactly(step):
    assert_resumes_twice(STEPS[step](of_tables(0), None), 2, cuts=(3,))


@pytest.mark.parametrize("step", ["plain", "map", "filter"])
@pytest.mark.parametrize("kind", ["parquet", "json"])
def test_real_files_resume_exactly(kind, step, tmp_path):
    assert_resumes_twice(STEPS[step](of_files(kind, tmp_path), None), 0, cuts=(2,))


@pytest.mark.parametrize("version", ["2.20.0", "3.4.1", "3.6.0", "4.8.4", "5.0.0", "5.2.1", "6.0.0.dev0"])
def test_a_release_that_is_faulty_or_untested_is_replayed_and_named_once(version, monkeypatch):
    stream = of_tables(0).map(same)
    monkeypatch.setattr(datasets, "__version__", version)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        read(loader_of(stream, 2))
    [message] = [str(warning.message) for warning in caught if warning.category is ResumeWarning]
    assert version in message and "reads the epoch again" in message and NEWEST in message


@pytest.mark.filterwarnings("ignore:This resume is not checked")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_state_that_was_trusted_when_it_was_saved_is_not_used_on_a_faulty_release(workers, monkeypatch):
    make = functools.partial(loader_of, of_tables(0).map(same), workers)
    monkeypatch.setattr(datasets, "__version__", NEWEST)
    rows, states = zip(*read(make()), strict=True)
    monkeypatch.setattr(datasets, "__version__", "3.6.0")
    with pytest.warns(ResumeWarning, match="This resume is not checked"):
        rest = read(loaded(make, states[4]))
    assert tuple(row for row, _ in rest) == rows[5:]
    assert tuple(row for row, _ in read(loaded(make, rest[2][1]))) == rows[8:]
