"""S3 against moto's server, and the statuses of Google's and Hugging Face's stores against a loopback server."""

import itertools
import json

import fsspec
import pyarrow.parquet as pq
import pytest
import s3fs

from stateful_dataloader.streams import JsonLines, ParquetRows
from tests.flaky_server import serving
from tests.streams.conftest import s3_options
from tests.streams.support import bytes_of_columns, loader_of, outcomes, read, rows_of, table_of_noise, write

pytestmark = pytest.mark.slow


def upload(bucket, path):
    bucket.system.pipe(f"{bucket.url}/{path.name}", path.read_bytes())
    return f"{bucket.url}/{path.name}"


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_reads_and_resumes_from_s3(tmp_path, bucket, workers):
    paths = [
        write(tmp_path / f"{n}.{ending}", rows_of(n)) for n, ending in enumerate(["jsonl", "jsonl.zst", "parquet"])
    ]
    urls = [upload(bucket, path) for path in paths]
    state, batches = {}, []
    for count in 4, 9, None:
        with loader_of(urls, 100, workers, storage_options=bucket.options) as loader:
            loader.load_state_dict(state)
            batches += itertools.islice(loader, count)
            state = loader.state_dict()
    assert batches == list(loader_of(paths, 100, workers))


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl/", "a.jsonl.gz", "a.parquet"])
@pytest.mark.parametrize("chain", ["", "simplecache::"])
def test_a_folder_is_not_an_empty_file(bucket, name, chain):
    bucket.system.pipe(f"{bucket.url}/{name.rstrip('/')}/part-0", b"1\n")
    with pytest.raises(IsADirectoryError):
        next(read(f"{chain}{bucket.url}/{name}", storage_options={"s3": bucket.options}))


def test_nor_is_a_folders_marker(bucket):
    bucket.system.call_s3("put_object", Bucket=bucket.url[5:], Key="a", ContentType="application/x-directory")
    with pytest.raises(IsADirectoryError):
        next(JsonLines(f"{bucket.url}/a", storage_options=bucket.options))


def test_an_empty_object_has_no_rows_and_a_missing_one_raises(bucket):
    bucket.system.pipe(f"{bucket.url}/a", b"")
    assert list(JsonLines(f"{bucket.url}/a", storage_options=bucket.options)) == []
    with pytest.raises(FileNotFoundError):
        next(JsonLines(f"{bucket.url}/b", storage_options=bucket.options))


@pytest.mark.parametrize("is_reopened", [False, True])
def test_an_object_that_is_replaced_in_mid_read_is_not_spliced(tmp_path, bucket, is_reopened):
    url = upload(bucket, write(tmp_path / "a.jsonl", rows_of(0)))
    reader = JsonLines(url, storage_options=bucket.options | {"default_block_size": 4096})
    seen = [next(reader)]
    bucket.system.pipe(url, (tmp_path / "a.jsonl").read_bytes()[:9000].ljust((tmp_path / "a.jsonl").stat().st_size))
    if is_reopened:
        reader.close()
    seen += outcomes(reader)
    assert seen[:-1] == rows_of(0)[: len(seen) - 1]
    assert "replaced while it was being read" in str(seen[-1])


def test_a_store_that_checks_nothing_itself_is_checked_after_each_read(tmp_path):
    system = fsspec.filesystem("memory")
    system.pipe(f"{tmp_path}/a", write(tmp_path / "a.jsonl", rows_of(0)).read_bytes())
    reader = JsonLines(f"memory://{tmp_path}/a", storage_options={"block_size": 4096})
    next(reader)
    system.pipe(f"{tmp_path}/a", b"1\n")
    assert "replaced while it was being read" in str(outcomes(reader)[-1])


def test_an_old_listing_does_not_cut_an_object_short(tmp_path, bucket):
    url = upload(bucket, write(tmp_path / "a.jsonl", rows_of(0, 2)))
    assert bucket.system.ls(bucket.url)
    writer = s3fs.S3FileSystem(**bucket.options, skip_instance_cache=True)
    writer.pipe(url, write(tmp_path / "a.jsonl", rows_of(0)).read_bytes())
    assert list(JsonLines(url, storage_options=bucket.options)) == rows_of(0)


@pytest.mark.parametrize("columns", [None, ["id"], ["b"]])
def test_parquet_fetches_little_more_than_its_columns(tmp_path, bucket, columns):
    pq.write_table(table_of_noise(), tmp_path / "a")
    url = upload(bucket, tmp_path / "a")
    sizes = []
    count = lambda parsed, **others: sizes.append(parsed["ContentLength"])  # noqa: E731
    bucket.system.s3.meta.events.register("after-call.s3.GetObject", count)
    try:
        assert len(list(ParquetRows(url, columns, storage_options=bucket.options))) == 6000
    finally:
        bucket.system.s3.meta.events.unregister("after-call.s3.GetObject", count)
    assert 1 <= sum(sizes) / bytes_of_columns(tmp_path / "a", columns) <= 1.2


def on_s3(server, monkeypatch):
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    return "s3://bucket/a", s3_options(server.url) | {"config_kwargs": {"retries": {"total_max_attempts": 1}}}


def on_gcs(server, monkeypatch):
    pytest.importorskip("gcsfs")
    return "gs://bucket/a", {"token": "anon", "endpoint_url": server.url, "project": "dummy"}


def on_hugging_face(server, monkeypatch):
    pytest.importorskip("huggingface_hub")
    return "hf://datasets/owner/name/a", {"token": "dummy", "endpoint": server.url}


@pytest.mark.parametrize(
    ("store", "status", "error"),
    [
        *((store, 403, PermissionError) for store in (on_s3, on_gcs, on_hugging_face)),
        *((store, 404, FileNotFoundError) for store in (on_s3, on_gcs, on_hugging_face)),
        (on_s3, 503, ConnectionError),
        (on_hugging_face, 500, ConnectionError),
    ],
)
def test_only_a_status_that_may_pass_is_retried(tmp_path, monkeypatch, caplog, store, status, error):
    with serving(tmp_path) as server:
        server.fault = lambda request: (status, {"Retry-After": 1})
        url, options = store(server, monkeypatch)
        [found] = outcomes(JsonLines(url, retries=1, storage_options=options), 1)
    assert isinstance(found, error)
    assert (
        caplog.text.count("Trying again in 1.00 s") == caplog.text.count("Trying again") == (error is ConnectionError)
    )


def test_a_file_on_hugging_face_is_read_from_one_commit_and_looked_up_once(tmp_path, monkeypatch):
    def serve(path, text):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)

    text = "".join(f"{row}\n" for row in range(9000))
    commit = {"id": "c" * 40, "title": "", "date": "2026-01-01T00:00:00.000Z"}
    about = {"type": "file", "path": "a", "size": len(text), "oid": "b" * 40, "lastCommit": commit}
    serve("api/datasets/owner/name/paths-info/main", json.dumps([about]))
    serve(f"api/datasets/owner/name/revision/{commit['id']}", '{"id": "owner/name"}')
    serve(f"api/datasets/owner/name/tree/{commit['id']}", json.dumps([about]))
    serve("api/datasets/owner/name/revision/main", '{"id": "owner/name"}')
    serve(f"datasets/owner/name/resolve/{commit['id']}/a", text)
    serve("datasets/owner/name/resolve/main/a", text[::-1])
    with serving(tmp_path) as server:
        _, options = on_hugging_face(server, monkeypatch)
        reader = JsonLines("hf://datasets/owner/name@main/a", retries=0, storage_options=options | {"block_size": 4096})
        assert list(reader) == list(range(9000))
    assert [request.path.startswith("/api") for request in server.seen].count(True) <= 4 < len(server.seen) - 4
