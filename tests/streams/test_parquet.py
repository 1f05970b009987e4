"""What `ParquetRows` checks, what it fetches, and that all it yields can be saved."""

import datetime
import decimal
import random
import uuid

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from stateful_dataloader import ShardedStream, StatefulDataLoader
from stateful_dataloader.checkpoint.values import pack, unpack
from stateful_dataloader.streams import ParquetRows
from tests.flaky_server import serving
from tests.streams.support import bytes_of_columns, table_of_noise
from tests.support import resumed, through_disk

NESTED = pa.table({"text": ["a"], "meta": [{"url": "u", "more": {"n": 1}}], "dotted.name": [2]})


@pytest.mark.parametrize("name", ["meta.typo", "meta.more.typo", "text.part", "dotted", "meta."])
def test_a_nested_column_that_is_not_there_is_refused(tmp_path, name):
    pq.write_table(NESTED, tmp_path / "a")
    with pytest.raises(KeyError, match=rf"has no columns \['{name}'\], only .*'meta.more.n'"):
        next(ParquetRows(tmp_path / "a", ["text", name]))


def test_nested_columns_can_be_chosen(tmp_path):
    pq.write_table(NESTED, tmp_path / "a")
    rows = ParquetRows(tmp_path / "a", ["meta.more", "dotted.name"])
    assert list(rows) == [{"meta": {"more": {"n": 1}}, "dotted.name": 2}]


@pytest.mark.parametrize("use_dictionary", [True, False])
def test_a_page_that_fails_its_checksum_is_refused(tmp_path, use_dictionary):
    path = tmp_path / "a"
    options = {"compression": None, "write_statistics": False, "use_dictionary": use_dictionary}
    pq.write_table(pa.table({"text": ["a", "MARKER"]}), path, write_page_checksum=True, **options)
    path.write_bytes(path.read_bytes().replace(b"MARKER", b"BROKEN"))
    with pytest.raises(OSError, match="checksum"):
        list(ParquetRows(path))


@pytest.mark.slow
def test_nested_rows_of_9_mb(tmp_path):
    table = pa.table({"media": pa.chunked_array([pa.array([[{"clip": "a" * (9 << 20)}]])] * 250)})
    pq.write_table(table, tmp_path / "a", compression="zstd", dictionary_pagesize_limit=1 << 26, write_statistics=False)
    assert [len(row["media"][0]["clip"]) for row in ParquetRows(tmp_path / "a")] == [9 << 20] * 250


@pytest.mark.parametrize("group_size", [50, 1000, 6000])
@pytest.mark.parametrize("columns", [None, ["id"], ["a", "c"]])
def test_only_the_columns_that_are_read_are_fetched(tmp_path, group_size, columns):
    table = table_of_noise()
    pq.write_table(table, tmp_path / "a", row_group_size=group_size)
    with serving(tmp_path) as server:
        assert list(ParquetRows(f"{server.url}/a", columns)) == table.select(columns or table.column_names).to_pylist()
    footer = pq.read_metadata(tmp_path / "a").serialized_size
    assert server.sent - footer <= 1.11 * bytes_of_columns(tmp_path / "a", columns)
    assert columns or server.requests < 15


def test_a_server_without_ranges_sends_the_file_once(tmp_path):
    pq.write_table(table_of_noise(), tmp_path / "a", row_group_size=1000)
    with serving(tmp_path, has_ranges=False) as server:
        assert list(ParquetRows(f"{server.url}/a")) == table_of_noise().to_pylist()
    # The first GET asks for a range, and is dropped.
    assert [request.headers["Range"] is None for request in server.seen if request.command == "GET"] == [False, True]


def test_whatever_it_yields_passes_torch_load(tmp_path, recwarn):
    moments = [datetime.datetime(2020, 3 + row % 9, 1 + row, 2, 30, 0, 7) for row in range(20)]
    zones = [None, "UTC", "+05:30", "Europe/Paris"]
    columns = {f"{unit} {zone}": pa.array(moments, pa.timestamp(unit, zone)) for zone in zones for unit in ("us", "ns")}
    columns |= {
        "date": [moment.date() for moment in moments],
        "time": [moment.time() for moment in moments],
        "span": [moment - moments[3] for moment in moments],
        "nanoseconds": pa.array(range(0, 20_000, 1000), pa.duration("ns")),
        "price": [decimal.Decimal(row) / 8 for row in range(20)],
        "uuid": pa.array([uuid.UUID(int=row).bytes for row in range(20)], getattr(pa, "uuid", pa.binary)()),
        "bytes": [random.Random(row).randbytes(row) for row in range(20)],
        "map": pa.array([[(row, moments[row])] for row in range(20)], pa.map_(pa.int8(), pa.timestamp("us"))),
    }
    pq.write_table(pa.table(columns), tmp_path / "a")

    def build():
        return StatefulDataLoader(ShardedStream(ParquetRows, [tmp_path / "a"], buffer_size=8), 4, collate_fn=list)

    loader = build()
    batches = iter(loader)
    next(batches)
    assert repr(list(resumed(build(), through_disk(loader.state_dict())))) == repr(list(batches))
    assert not [warning for warning in recwarn if "torch.load" in str(warning.message)]


def test_the_time_that_is_no_time_passes_torch_load():
    pandas = pytest.importorskip("pandas")
    assert unpack(through_disk(pack([pandas.NaT]))) == [pandas.NaT]
