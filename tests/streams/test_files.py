"""Compressed, Parquet and remote shards, and those that are missing or damaged."""

import bz2
import gzip
import importlib
import itertools
import lzma
import sys

import pytest

from stateful_dataloader import StateError
from stateful_dataloader.streams import JsonLines, ParquetRows, TextLines, lines
from tests.flaky_server import serving
from tests.streams.support import ENDINGS, SMALL_BLOCKS, errors_in, loader_of, outcomes, read, rows_of, write
from tests.support import through_disk

zstd = importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_reader_resumes_anywhere(tmp_path, ending):
    rows = rows_of(0)
    path = write(tmp_path / f"a[1].{ending}", rows)
    for count in 0, 1, 256, 270, 271, 599, 600:
        reader, other = read(path), read(path)
        assert list(itertools.islice(reader, count)) == rows[:count]
        other.load_state_dict(through_disk(reader.state_dict()))
        assert other.state_dict() == reader.state_dict()
        assert list(other) == rows[count:]


@pytest.mark.parametrize("ending", ENDINGS[1:5])
def test_files_that_were_joined_are_read_whole(tmp_path, ending):
    parts = [write(tmp_path / f"{shard}.{ending}", rows_of(shard, 3)).read_bytes() for shard in range(2)]
    (tmp_path / f"both.{ending}").write_bytes(b"".join(parts))
    assert list(JsonLines(tmp_path / f"both.{ending}")) == rows_of(0, 3) + rows_of(1, 3)


@pytest.mark.slow
@pytest.mark.parametrize("has_ranges", [True, False])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_server_that_fails_and_cuts_requests_changes_no_batch(tmp_path, workers, has_ranges):
    paths = [write(tmp_path / f"{shard}.{ending}", rows_of(shard, 150)) for shard, ending in enumerate(4 * ENDINGS)]
    expected = list(loader_of(paths, 50, workers))
    with serving(tmp_path, 0.05 if has_ranges else 0.15, 0.05 if has_ranges else 0.25, has_ranges) as server:
        urls = [f"{server.url}/{path.name}" for path in paths]
        state, batches = {}, []
        for count in 17, 25, 26, None:
            with loader_of(urls, 50, workers, storage_options=SMALL_BLOCKS) as loader:
                loader.load_state_dict(state)
                batches += itertools.islice(loader, count)
                state = loader.state_dict()
    assert batches == expected
    assert server.failed
    assert server.cut


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
def test_a_resume_does_not_fetch_what_lies_before_it(tmp_path, ending):
    path = write(tmp_path / f"a.{ending}", rows_of(0, 8000))
    reader = read(path)
    list(itertools.islice(reader, 7900))
    with serving(tmp_path) as server:
        other = read(f"{server.url}/{path.name}", storage_options=SMALL_BLOCKS)
        other.load_state_dict(reader.state_dict())
        assert list(other) == list(reader)
    assert server.sent < path.stat().st_size / 3


@pytest.mark.parametrize(("status", "tries"), [(503, 3), (429, 3), (403, 1)])
def test_retries_are_bounded_and_only_for_faults_that_may_pass(tmp_path, status, tries):
    write(tmp_path / "a.jsonl", rows_of(0, 1))
    with serving(tmp_path, failing=1, status=status) as server:
        [error] = outcomes(loader_of([f"{server.url}/a.jsonl"], retries=2), 1)
    assert "a.jsonl" in str(error) and f"HTTP status {status}" in str(error)
    assert isinstance(error, PermissionError if status == 403 else ConnectionError)
    assert server.requests == 2 * tries  # a HEAD and a GET


def test_compression_goes_by_the_path_of_a_signed_url_or_by_what_is_said(tmp_path):
    write(tmp_path / "a.txt.gz", [1, 2])
    with serving(tmp_path) as server:
        assert list(TextLines(f"{server.url}/a.txt.gz?key=*")) == ["1", "2"]
    assert list(JsonLines((tmp_path / "a.txt.gz").rename(tmp_path / "a"), compression="gzip")) == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("damage", ["missing", "truncated"])
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_bad_shard_gives_one_error_that_names_it_and_then_the_next_shard(tmp_path, ending, damage, is_remote):
    paths = [write(tmp_path / f"{shard}.{ending}", rows_of(shard, 200)) for shard in range(3)]
    if damage == "missing":
        paths[1].unlink()
    else:
        paths[1].write_bytes(paths[1].read_bytes()[:-1500])
    with serving(tmp_path) as server:
        seen = outcomes(loader_of([f"{server.url}/{path.name}" for path in paths] if is_remote else paths))
    [error] = errors_in(seen)
    assert paths[1].name in str(error)
    assert isinstance(error, FileNotFoundError) == (damage == "missing")
    at = seen.index(error)
    assert seen[:at] == (rows_of(0, 200) + rows_of(1, 200))[: max(200, at)]
    assert seen[at + 1 :] == rows_of(2, 200)


@pytest.mark.parametrize("ending", ["jsonl.gz", "parquet"])
@pytest.mark.filterwarnings("ignore:This resume is not exact, by its own check")
def test_a_shard_that_has_gone_by_the_resume_gives_one_error_and_a_later_state_is_past_it(tmp_path, ending):
    paths = [write(tmp_path / f"{shard}.{ending}", rows_of(shard, 5)) for shard in range(2)]
    loader, second, third = (loader_of(paths) for _ in range(3))
    outcomes(loader, 2)
    paths[0].unlink()
    second.load_state_dict(loader.state_dict())
    error, row = outcomes(second, 2)
    third.load_state_dict(second.state_dict())
    assert (type(error).__name__, [row, *third]) == ("MissingShard", rows_of(1, 5))


def test_a_line_that_is_too_long_costs_only_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE_BYTES", 10)
    (tmp_path / "a").write_text("1\n" + "9" * 35 + "\r\n3\n")
    reader, other = JsonLines(tmp_path / "a"), JsonLines(tmp_path / "a")
    assert next(reader) == 1
    with pytest.raises(ValueError, match="line 2: longer than 10 bytes"):
        next(reader)
    other.load_state_dict(reader.state_dict())
    assert list(reader) == list(other) == [3]
    assert other.state_dict()["line"] == 3


def test_parquet_columns(tmp_path):
    path = write(tmp_path / "a.parquet", rows_of(0, 2))
    assert list(ParquetRows(path, ["id"])) == [{"id": 0}, {"id": 1}]
    with pytest.raises(KeyError, match=r"a\.parquet has no columns \['txt'\], only \['id', 'text'\]"):
        next(ParquetRows(path, ["id", "txt"]))
    with pytest.raises(TypeError, match="a list of names"):
        ParquetRows(path, "id")


@pytest.mark.parametrize("ending", ["jsonl.zst", "parquet"])
def test_a_file_that_has_changed_is_refused(tmp_path, ending):
    reader = read(write(tmp_path / f"a.{ending}", rows_of(0)))
    list(itertools.islice(reader, 300))
    with pytest.raises(StateError, match="has changed since the state was saved"):
        read(write(tmp_path / f"a.{ending}", rows_of(0)[1:])).load_state_dict(reader.state_dict())


@pytest.mark.parametrize(
    ("name", "error"),
    [("empty.gz", OSError), ("folder", IsADirectoryError), ("x" * 300, OSError)],
    ids=["empty", "folder", "long"],
)
def test_a_lasting_fault_is_raised_once_and_not_tried_again(tmp_path, name, error, caplog):
    (tmp_path / "empty.gz").touch()
    (tmp_path / "folder").mkdir()
    reader = JsonLines(bytes(tmp_path / name))
    with pytest.raises(error, match=name):
        next(reader)
    assert (list(reader), caplog.messages) == ([], [])


def test_an_interrupt_inside_a_row_group_loses_no_row(tmp_path):
    def interrupted():
        raise KeyboardInterrupt
        yield

    reader = ParquetRows(write(tmp_path / "a.parquet", rows_of(0)))
    rows = list(itertools.islice(reader, 256))
    reader._batches = interrupted()
    with pytest.raises(KeyboardInterrupt):
        next(reader)
    assert rows + list(reader) == rows_of(0)


PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1}),  # as the command
}


def streams_of(ending):
    return [PACKERS[ending](b"".join(b"%d\n" % (100 * part + row) for row in range(100))) for part in range(3)]


@pytest.mark.parametrize("ending", PACKERS)
@pytest.mark.parametrize("padding", [4, 200_000])
def test_zeros_between_and_after_compressed_streams_are_passed_over(tmp_path, ending, padding):
    (tmp_path / f"a.{ending}").write_bytes(b"".join(part + bytes(padding) for part in streams_of(ending)))
    assert list(JsonLines(tmp_path / f"a.{ending}")) == list(range(300))


@pytest.mark.parametrize("ending", PACKERS)
def test_no_damage_to_a_later_stream_ends_the_file_in_silence(tmp_path, ending):
    first, second, third = streams_of(ending)
    flipped = [second[:at] + bytes([second[at] ^ 0xFF]) + second[at + 1 :] + third for at in range(len(second))]
    cut = [second[:at] for at in range(1, len(second))]
    for rest in *flipped, *cut, b"junk" + second:
        (tmp_path / f"a.{ending}").write_bytes(first + rest)
        seen = outcomes(JsonLines(tmp_path / f"a.{ending}"))
        assert errors_in(seen) or seen == list(range(300))


@pytest.mark.parametrize("name", ["a.jsonl.zst", "a.jsonl.zstd", "A.JSONL.ZST"])
def test_zstd_with_the_longest_window(tmp_path, name):
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    (tmp_path / name).write_bytes(packer.compress(b"1\n2\n") + packer.flush())
    assert list(JsonLines(tmp_path / name)) == [1, 2]


@pytest.mark.parametrize("ending", ["jsonl", "jsonl.gz"])
@pytest.mark.parametrize("count", [1500, 3000, 6000])
def test_a_local_file_that_is_overwritten_in_mid_read_raises(tmp_path, ending, count):
    reader = read(write(tmp_path / f"a.{ending}", rows_of(0, 3000)))
    head = [next(reader)]
    write(tmp_path / f"a.{ending}", rows_of(1, count))
    *rows, error = outcomes(reader)
    assert head + rows == rows_of(0, 1 + len(rows))
    assert "overwritten or cut short" in str(error)


def test_a_local_file_may_be_appended_to_in_mid_read(tmp_path):
    reader = read(write(tmp_path / "a.jsonl", rows_of(0, 3000)))
    head = [next(reader)]
    with open(tmp_path / "a.jsonl", "a") as file:
        file.write("7\n")
    assert head + list(reader) == [*rows_of(0, 3000), 7]
