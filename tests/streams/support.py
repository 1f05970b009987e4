"""Files of rows, and loops over them that go on after errors."""

import functools
import json
import random

import fsspec
import pyarrow
import pyarrow.parquet

from stateful_dataloader import ShardedStream, StatefulDataLoader
from stateful_dataloader.streams import JsonLines, ParquetRows

ENDINGS = ["jsonl", "jsonl.gz", "jsonl.zst", "jsonl.bz2", "jsonl.xz", "parquet"]
SMALL_BLOCKS = {"block_size": 4096}


def rows_of(shard, count=600):
    draw = random.Random(shard)
    return [{"id": 1000 * shard + row, "text": draw.randbytes(40).hex() + "é"} for row in range(count)]


def write(path, rows, **options):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=270, **options)
    else:
        with fsspec.open(str(path), "wt", compression="infer") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def table_of_noise():
    draw = random.Random(0)
    return pyarrow.table({"id": range(6000)} | {name: [draw.randbytes(900) for _ in range(6000)] for name in "abc"})


def bytes_of_columns(path, columns):
    metadata = pyarrow.parquet.read_metadata(path)
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = [group.column(number) for group in groups for number in range(group.num_columns)]
    return sum(chunk.total_compressed_size for chunk in chunks if columns is None or chunk.path_in_schema in columns)


def read(path, **options):
    return (ParquetRows if ".parquet" in str(path) else JsonLines)(path, **options)


def loader_of(paths, batch_size=None, num_workers=0, **options):
    stream = ShardedStream(functools.partial(read, **options), paths)
    return StatefulDataLoader(stream, batch_size, collate_fn=lambda rows: rows, num_workers=num_workers)


def outcomes(loader, limit=5000):
    """Return the batches and the errors, in order, that a loop sees if it goes on after each error."""
    batches, seen = iter(loader), []
    for _ in range(limit):
        try:
            seen.append(next(batches))
        except StopIteration:
            break
        except (OSError, ValueError) as error:
            seen.append(error)
    return seen


def errors_in(seen):
    return [each for each in seen if isinstance(each, Exception)]


def rows_in(seen):
    return [each for each in seen if not isinstance(each, Exception)]
