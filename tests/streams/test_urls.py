"""Files over HTTP, in archives and in caches."""

import email.utils
import itertools
import multiprocessing
import random
import re
import tarfile
import time
import zipfile

import fsspec
import pytest
from torch.utils.data import IterableDataset

from stateful_dataloader import ShardedStream, StateError, StatefulDataLoader, nodes
from stateful_dataloader.distributed import merge_states
from stateful_dataloader.streams import JsonLines, Partitioned, connections
from tests.flaky_server import CUT, EMPTY, SILENT, on_gets, serving
from tests.streams.support import ENDINGS, SMALL_BLOCKS, errors_in, outcomes, read, rows_in, rows_of, write
from tests.support import resumed, through_disk

BUSY = (503, {})


@pytest.fixture
def server(tmp_path):
    with serving(tmp_path) as server:
        yield server


@pytest.fixture
def pauses(monkeypatch):
    """The pauses between a reader's retries, which are recorded and not waited for."""
    asked = []
    monkeypatch.setattr(connections, "sleep", asked.append)
    return asked


def test_a_signed_url_and_its_redirect_go_out_as_they_are(tmp_path, server):
    write(tmp_path / "lang=en.jsonl", [1])
    first = "/go%3Dthere?role=arn:aws:iam::1&a=%2f%7E+"
    second = "/lang%3Den.jsonl?disposition=a%2Fb&Signature=x~%2B"
    server.fault = lambda request: (302, {"Location": second}) if request.path == first else None
    assert list(JsonLines(server.url + first)) == [1]
    assert {request.path for request in server.seen} == {first, second}


@pytest.mark.parametrize("name", ["a b.jsonl", "é語.jsonl", "100%.jsonl"])
def test_what_cannot_be_sent_is_escaped(tmp_path, server, name):
    write(tmp_path / name, [1])
    assert list(JsonLines(f"{server.url}/{name}")) == [1]


@pytest.mark.parametrize("headers", [{}, {"accept-encoding": "gzip"}])
def test_a_server_that_gzips_on_request(tmp_path, headers):
    write(tmp_path / "a.jsonl", rows_of(0))
    with serving(tmp_path, gzips=True) as server:
        reader, other = (read(f"{server.url}/a.jsonl", storage_options={"headers": headers}) for _ in range(2))
        head = list(itertools.islice(reader, 100))
        other.load_state_dict(reader.state_dict())
        assert head + list(other) == rows_of(0)


@pytest.mark.parametrize("ending", ["jsonl", "jsonl.gz", "parquet"])
@pytest.mark.parametrize("after_an_outage", [False, True])
def test_a_file_that_is_replaced_in_mid_read_is_not_spliced(tmp_path, server, ending, after_an_outage):
    rows = [{"text": f"{row:05}" * 3000} for row in range(900)] if ending == "parquet" else rows_of(0, 9000)
    path = write(tmp_path / f"a.{ending}", rows, **{"compression": None} if ending == "parquet" else {})
    reader = read(f"{server.url}/{path.name}", retries=0, storage_options=SMALL_BLOCKS)
    seen = [next(reader)]
    if after_an_outage:
        server.fault = lambda request: BUSY
        while not errors_in(seen[-1:]):
            seen += outcomes(reader, 1)
        server.fault = on_gets()
    path.write_bytes(path.read_bytes().replace(b"0", b"1"))  # of the same size
    seen += outcomes(reader)
    assert rows_in(seen) == rows[: len(rows_in(seen))]
    assert "replaced while it was being read" in str(seen[-1])


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("has_ranges", [True, False])
def test_after_an_outage_a_reader_goes_on_where_it_was(tmp_path, ending, has_ranges):
    path = write(tmp_path / f"a.{ending}", rows_of(0, 2000))
    with serving(tmp_path, has_ranges=has_ranges) as server:
        server.fault = on_gets(BUSY, CUT, None, CUT, BUSY, None, None, CUT)
        seen = outcomes(read(f"{server.url}/{path.name}", retries=0, storage_options={"block_size": 30_000}))
    assert rows_in(seen) == rows_of(0, 2000)
    assert errors_in(seen) and all(isinstance(error, ConnectionError) for error in errors_in(seen))


def test_a_load_in_an_outage_is_not_forgotten(tmp_path, server):
    reader = read(write(tmp_path / "a.jsonl", rows_of(0)))
    next(reader)
    other = read(f"{server.url}/a.jsonl", retries=0)
    server.fault = on_gets(BUSY)
    with pytest.raises(ConnectionError, match="tries again"):
        other.load_state_dict(reader.state_dict())
    assert other.state_dict() == reader.state_dict()
    assert list(other) == rows_of(0)[1:]


def seeking(url):
    return read(url, retries=0, storage_options=SMALL_BLOCKS)


def generating(url):
    yield from seeking(url)


STREAMS = {
    "seeking": lambda urls: ShardedStream(seeking, urls),
    "generating": lambda urls: ShardedStream(generating, urls),
    "buffered": lambda urls: ShardedStream(seeking, urls, buffer_size=9),
    "pipeline": lambda urls: nodes.Shuffler(nodes.IterableWrapper(ShardedStream(seeking, urls)), 5),
    "partitioned": lambda urls: Partitioned(ShardedStream(generating, urls), 2),
}


@pytest.mark.parametrize("kind", STREAMS)
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.filterwarnings("error::stateful_dataloader.ResumeWarning")
def test_an_outage_costs_a_loader_no_row_even_across_resumes(tmp_path, server, kind, workers):
    urls = [f"{server.url}/{write(tmp_path / f'{shard}.jsonl', rows_of(shard, 200)).name}" for shard in range(2)]
    failed = set()

    def fails_each_third_block_once(request):
        block = request.path, int(re.match(r"\D*(\d*)", request.headers.get("Range", "0"))[1]) // 4096
        if block[1] % 3 == 1 and block not in failed:
            failed.add(block)
            return BUSY

    server.fault = fails_each_third_block_once
    state, seen = {}, []
    for count in 7, 7, 7, 5000:
        with StatefulDataLoader(STREAMS[kind](urls), 7, collate_fn=list, num_workers=workers) as loader:
            seen += outcomes(resumed(loader, state), count)
            state = through_disk(loader.state_dict())
    assert errors_in(seen)
    assert sorted(row["id"] for batch in rows_in(seen) for row in batch) == [*range(200), *range(1000, 1200)]


@pytest.mark.parametrize(
    ("header", "least", "most"),
    [("7", 7, 7), (40, 30, 40), ("86400", 300, 300), ("soon", 0.05, 0.05), (-60, 0.05, 0.05)],
)
def test_retry_after_is_heeded(tmp_path, server, pauses, header, least, most):
    write(tmp_path / "a.jsonl", [1])
    value = header if isinstance(header, str) else email.utils.formatdate(time.time() + header, usegmt=True)
    server.fault = on_gets((429, {"Retry-After": value}))
    assert list(JsonLines(f"{server.url}/a.jsonl")) == [1]
    [pause] = pauses
    assert least <= pause <= most


def test_a_silent_server_is_given_up_and_asked_again(tmp_path, server, monkeypatch, caplog):
    assert connections.SILENCE_TIMEOUT == 60
    monkeypatch.setattr(connections, "SILENCE_TIMEOUT", 0.5)
    write(tmp_path / "a.jsonl", [1])
    server.fault = on_gets(SILENT)
    assert list(JsonLines(f"{server.url}/a.jsonl")) == [1]
    assert "Timeout" in caplog.text


def archive_of(folder, name, *members):
    if name.endswith(".zip"):
        with zipfile.ZipFile(folder / name, "w", zipfile.ZIP_DEFLATED) as archive:
            for member in members:
                archive.write(member, f"in/{member.name}")
    else:
        with tarfile.open(folder / name, "w" if name.endswith(".tar") else "w:gz") as archive:
            for member in members:
                archive.add(member, f"in/{member.name}")
    return "zip" if name.endswith(".zip") else "tar"


@pytest.mark.parametrize("name", ["x.zip", "x.tar", "x.tar.gz", "x.tgz"])
@pytest.mark.parametrize("ending", ["jsonl", "jsonl.gz", "parquet"])
@pytest.mark.parametrize("where", ["{folder}/{name}", "{url}/{name}?sig=a::b", "simplecache::{url}/{name}"])
def test_a_member_of_an_archive_reads_and_resumes(tmp_path, server, pauses, name, ending, where):
    members = [write(tmp_path / f"{shard}.{ending}", rows_of(shard)) for shard in range(3)]
    kind = archive_of(tmp_path, name, *members)
    url = f"{kind}://in/1.{ending}::" + where.format(folder=tmp_path, url=server.url, name=name)
    server.fault = on_gets(CUT, BUSY)
    reader, other = read(url), read(url)
    head = list(itertools.islice(reader, 300))
    other.load_state_dict(reader.state_dict())
    assert head + list(other) == rows_of(1)


@pytest.mark.parametrize("name", ["x.zip", "x.tar", "x.tar.gz"])
def test_what_is_wrong_with_an_archive_is_raised(tmp_path, server, name):
    kind = archive_of(tmp_path, name, write(tmp_path / "a.jsonl", rows_of(0)))
    with pytest.raises(FileNotFoundError):
        next(JsonLines(f"{kind}://in/b.jsonl::{tmp_path / name}"))
    with pytest.raises(IsADirectoryError):
        next(JsonLines(f"{kind}://in::{tmp_path / name}"))
    server.fault = on_gets(None, BUSY)
    seen = outcomes(JsonLines(f"{kind}://in/a.jsonl::{server.url}/{name}", retries=0))
    assert isinstance(seen[0], ConnectionError) and seen[1:] == rows_of(0)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:20_000])
    assert isinstance(outcomes(JsonLines(f"{kind}://in/a.jsonl::{tmp_path / name}"))[-1], OSError)


def cached(kind, server, folder, **options):
    options = {kind: {"cache_storage": str(folder / "cache"), **options}, "http": {"headers": {"X-Mark": "1"}}}
    return JsonLines(f"{kind}::{server.url}/a.jsonl", retries=1, storage_options=options)


@pytest.mark.parametrize("kind", ["simplecache", "filecache", "blockcache"])
@pytest.mark.parametrize("faults", [[CUT], [BUSY], [CUT] * 3], ids=["cut", "busy", "outage"])
def test_a_cache_holds_only_whole_files_and_then_needs_no_server(tmp_path, server, pauses, kind, faults):
    write(tmp_path / "a.jsonl", rows_of(0))
    server.fault = on_gets(*faults)
    seen = outcomes(cached(kind, server, tmp_path))
    assert (rows_in(seen), len(errors_in(seen))) == (rows_of(0), len(faults) // 2)
    assert all(request.headers["X-Mark"] for request in server.seen)
    server.fault = lambda request: BUSY
    assert list(cached(kind, server, tmp_path)) == rows_of(0)
    assert not list(tmp_path.glob("cache/*.partial"))


def test_a_copy_that_another_program_has_left_cut_is_fetched_again(tmp_path, server):
    write(tmp_path / "a.jsonl", rows_of(0))
    with fsspec.open(f"simplecache::{server.url}/a.jsonl", cache_storage=str(tmp_path / "cache")):
        [copy] = (tmp_path / "cache").iterdir()
    for _ in range(2):  # without a receipt, and with one
        copy.write_bytes(copy.read_bytes().splitlines(keepends=True)[0])
        assert list(cached("simplecache", server, tmp_path)) == rows_of(0)


def test_a_file_cache_heeds_its_options(tmp_path, server):
    for count, options in enumerate([{}, {"expiry_time": 1e-9}, {"check_files": True}, {"check_files": True}], 1):
        write(tmp_path / "a.jsonl", rows_of(0, count))
        assert list(cached("filecache", server, tmp_path, **options)) == rows_of(0, count)


def count_cached(url, folder):
    return len(list(JsonLines(url, storage_options={"cache_storage": folder, "http": SMALL_BLOCKS})))


def test_processes_that_fill_one_cache_at_once_each_get_every_row(tmp_path, server):
    write(tmp_path / "a.jsonl", rows_of(0, 2000))
    with multiprocessing.get_context("fork").Pool(3) as pool:
        arguments = [(f"simplecache::{server.url}/a.jsonl", str(tmp_path / "cache"))] * 6
        assert pool.starmap(count_cached, arguments, 1) == [2000] * 6


def numbers_in(url, count=4):
    url = url if isinstance(url, str) else url[0]
    return [10 * int(re.search(r"part-(\d)", url)[1]) + row for row in range(count)]


SIGNED = {
    "plain": lambda urls: urls,
    "chained": lambda urls: [f"simplecache::{url}" for url in urls],
    "tuples": lambda urls: [(url, 4) for url in urls],
    "keywords": lambda urls: {"url": urls, "count": 4},
}


@pytest.mark.parametrize("form", SIGNED)
@pytest.mark.parametrize("count", [1, 4])
def test_a_stream_resumes_and_merges_once_its_urls_are_signed_again(form, count):
    def build(signature, parts=range(count), **ranks):
        urls = [f"https://me:{signature}@data.invalid/part-{part}?Signature={signature}/{part}" for part in parts]
        return StatefulDataLoader(
            ShardedStream(numbers_in, SIGNED[form](urls), shuffle=True, **ranks), 2, collate_fn=list
        )

    loader = build("a")
    batches = iter(loader)
    next(batches)
    state = loader.state_dict()
    assert list(resumed(build("b"), state)) == list(batches)
    with pytest.raises(StateError):
        build("b", range(1, count + 1)).load_state_dict(state)
    merged = merge_states([build(str(rank), rank=rank, world_size=2).state_dict() for rank in range(2)])
    assert list(resumed(build("c"), merged)) == list(build("c"))


def test_a_query_that_names_the_shard_is_compared():
    def build(parts):
        return StatefulDataLoader(ShardedStream(numbers_in, [f"https://data.invalid/get?part-{n}" for n in parts]))

    with pytest.raises(StateError):
        build([1, 0]).load_state_dict(build([0, 1]).state_dict())


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
def test_an_outage_costs_no_row_where_a_reader_is_the_streams_iterator(tmp_path, ending):
    class Stream(IterableDataset):
        def __iter__(self):
            return read(url, retries=0, storage_options={"block_size": 1 << 16})

    def build():
        return StatefulDataLoader(Stream(), 7, collate_fn=list)

    path = write(tmp_path / f"a.{ending}", [{"text": random.Random(row).randbytes(9000).hex()} for row in range(600)])
    with serving(tmp_path) as server:
        url = f"{server.url}/{path.name}"
        loader = build()
        batches = iter(loader)
        rows = next(batches)
        server.fault = on_gets(BUSY)
        with pytest.raises(ConnectionError):
            for batch in batches:
                rows += batch
        rows += next(batches)
        state = loader.state_dict()
        assert sum(batches, rows) == sum(resumed(build(), state), rows) == list(read(path))


def test_an_error_says_that_it_has_ended_the_streams_generator(tmp_path):
    class Stream(IterableDataset):
        def __iter__(self):
            yield from JsonLines(tmp_path / "a")

    (tmp_path / "a").write_text("?\n1\n")
    with pytest.raises(ValueError, match="whose generator has ended with that"):
        list(StatefulDataLoader(Stream()))


def test_a_missing_file_is_no_outage_whatever_its_error_came_from():
    reader = JsonLines("reference://a.jsonl", storage_options={"fo": {"b": "1"}})
    assert [isinstance(each, FileNotFoundError) for each in outcomes(reader, 3)] == [True]


def test_a_file_url_may_name_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write(tmp_path / "a.jsonl", [1])
    assert list(JsonLines("file://~/a.jsonl")) == [1]


@pytest.mark.slow
def test_a_long_download_into_a_cache_is_no_stall(tmp_path):
    path = write(tmp_path / "a.jsonl", rows_of(0, 6000))
    options = {"simplecache": {"cache_storage": str(tmp_path / "cache")}, "http": {"block_size": 4096}}
    with serving(tmp_path) as server:
        server.fault = lambda request: time.sleep(0.3)
        stream = ShardedStream(
            lambda url: JsonLines(url, storage_options=options), [f"simplecache::{server.url}/{path.name}"]
        )
        loader = StatefulDataLoader(stream, 6000, collate_fn=len, num_workers=1, stall_timeout=2, max_worker_restarts=0)
        assert list(loader) == [6000]


class Wrapped(IterableDataset):
    def __init__(self, wrap, stream):
        self.wrap, self.stream = wrap, stream

    def __iter__(self):
        return self.wrap(self.stream)


def relayed(stream):
    yield from stream


WRAPPED = {
    "bare": lambda stream: stream,
    "generator": lambda stream: Wrapped(relayed, stream),
    "map": lambda stream: Wrapped(lambda rows: map(dict, rows), stream),
    "chain": lambda stream: stream + stream,
    "nodes": lambda stream: nodes.Shuffler(nodes.IterableWrapper(Wrapped(relayed, stream), sharded=True), 9, seed=0),
}


def stream_on(server, folder, **options):
    urls = [f"{server.url}/{write(folder / f'{shard}.jsonl', rows_of(shard, 200)).name}" for shard in range(2)]
    return ShardedStream(lambda url: JsonLines(url, retries=0, storage_options=SMALL_BLOCKS), urls, **options)


@pytest.mark.parametrize("kind", WRAPPED)
@pytest.mark.parametrize("workers", [0, 2])
def test_an_outage_changes_no_batch_whatever_wraps_the_stream(tmp_path, server, kind, workers):
    def run():
        return outcomes(StatefulDataLoader(WRAPPED[kind](stream), 7, collate_fn=list, num_workers=workers))

    stream = stream_on(server, tmp_path)
    unbroken = run()
    server.fault = on_gets(None, None, BUSY, None, BUSY, *[None] * 6, BUSY)
    seen = run()
    assert errors_in(seen) and rows_in(seen) == unbroken


@pytest.mark.parametrize("kind", ["bare", "generator", "map"])
def test_an_outage_changes_no_item_of_a_pipeline(tmp_path, server, kind):
    stream = WRAPPED[kind](stream_on(server, tmp_path))
    server.fault = on_gets(None, None, BUSY, None, BUSY, BUSY)
    seen = outcomes(nodes.Loader(nodes.IterableWrapper(stream)))
    assert len(errors_in(seen)) == 3 and rows_in(seen) == rows_of(0, 200) + rows_of(1, 200)


def test_an_outage_in_a_replay_is_not_taken_for_other_data(tmp_path, server):
    def build():
        return StatefulDataLoader(Wrapped(relayed, stream), 7, collate_fn=list)

    stream = stream_on(server, tmp_path)
    loader = build()
    batches = iter(loader)
    outcomes(batches, 20)
    state, rest = loader.state_dict(), list(batches)
    server.fault = on_gets(None, BUSY)
    error, *seen = outcomes(resumed(build(), state))
    assert isinstance(error, ConnectionError) and seen == rest


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
def test_a_head_that_says_no_bytes_is_not_believed(tmp_path, server, ending):
    path = write(tmp_path / f"a.{ending}", rows_of(0))
    server.fault = lambda request: EMPTY if request.command == "HEAD" else None
    assert list(read(f"{server.url}/{path.name}")) == rows_of(0)


@pytest.mark.parametrize("status", [202, 204, 302, 304])
def test_an_answer_without_the_file_is_no_empty_file(tmp_path, server, status):
    server.fault = lambda request: (status, {"Content-Length": 0})
    with pytest.raises(OSError, match=f"HTTP status {status}"):
        next(JsonLines(f"{server.url}/a", retries=0))


def test_a_redirect_is_escaped_only_where_it_must_be(tmp_path, server):
    write(tmp_path / "a b.jsonl", [1])
    server.fault = lambda request: (302, {"Location": "/a b.jsonl?s=%2F%7E"}) if request.path == "/c" else None
    assert list(JsonLines(f"{server.url}/c")) == [1]
    assert server.seen[-1].path == "/a%20b.jsonl?s=%2F%7E"


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
def test_a_server_whose_etags_vary_can_be_read_in_one_request(tmp_path, server, ending):
    url = f"{server.url}/{write(tmp_path / f'a.{ending}', rows_of(0)).name}"
    server.changes_etags = True
    with pytest.raises(OSError, match="its ETag has changed"):
        list(read(url, storage_options=SMALL_BLOCKS))
    assert list(read(url, storage_options={"block_size": 0})) == rows_of(0)


def test_cached_shards_of_one_name_stay_apart(tmp_path, server):
    options = {"simplecache": {"cache_storage": str(tmp_path / "cache"), "same_names": True}}
    readers = []
    for shard in range(2):
        (tmp_path / str(shard)).mkdir()
        write(tmp_path / f"{shard}/a.jsonl", rows_of(shard))
        readers.append(JsonLines(f"simplecache::{server.url}/{shard}/a.jsonl", storage_options=options))
    assert [next(reader)["id"] for reader in readers] == [0, 1000]
    assert len(list(tmp_path.glob("cache/*.whole"))) == 2
