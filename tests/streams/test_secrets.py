"""No planted secret shows in what any failure of any reader leaves behind."""

import logging
import socket
import traceback

import pytest
import torch

from stateful_dataloader import ShardedStream, StateError, StatefulDataLoader
from stateful_dataloader.cli import main
from stateful_dataloader.errors import redact, without_secrets
from stateful_dataloader.streams import JsonLines, ParquetRows, TextLines, connections
from tests.flaky_server import CUT, SILENT, serving
from tests.streams.conftest import s3_options
from tests.streams.support import errors_in, outcomes, rows_of, write
from tests.support import resumed

SECRET = "PLANTED"[::-1]  # Reversed, since tracebacks show source lines.
QUERY = f"?X-Amz-Signature={SECRET}1&Key=a%2F{SECRET}2"
HEADERS = {"headers": {"Authorization": f"Bearer {SECRET}3", "X-Api-Key": f"{SECRET}4"}}
READERS = {JsonLines: "a.jsonl", TextLines: "a.jsonl.gz", ParquetRows: "a.parquet"}


@pytest.fixture(autouse=True)
def shown(caplog, recwarn, capfd, monkeypatch):
    """A list for the test's errors. Afterwards they, the DEBUG log and the warnings are searched for the secret."""
    monkeypatch.setattr(connections, "sleep", lambda seconds: None)
    caplog.set_level(logging.DEBUG)
    for library in "botocore", "aiobotocore", "s3fs":  # We make no promise about these libraries' DEBUG lines.
        caplog.set_level(logging.INFO, library)
    caplog.handler.setLevel(logging.DEBUG)
    errors = []
    yield errors
    assert errors
    texts = [*map(caplog.handler.format, caplog.get_records("call")), *map(str, recwarn), *capfd.readouterr()]
    while errors:
        error = errors.pop()
        texts += ["".join(traceback.format_exception(error)), repr(error), repr(vars(error))]
        errors += filter(None, [error.__cause__, error.__context__])
    assert [text for text in texts if SECRET in text] == []


FAULTS = {
    "busy": (503, {}),
    "forbidden": (403, {}),
    "missing": (404, {}),
    "bad request": (400, {}),
    "endless redirects": (302, {"Location": f"/b{QUERY}"}),
    "bad redirect": (302, {"Location": f"ftp://127.0.0.1/b{QUERY}"}),
    "bad header": (200, {"Bad\tHeader": SECRET}),
    "cut": CUT,
    "silent": SILENT,
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("chain", ["", "simplecache::", "zip://a::"])
def test_a_servers_fault(tmp_path, shown, monkeypatch, reader, fault, chain):
    monkeypatch.setattr(connections, "SILENCE_TIMEOUT", 0.02 if fault == "silent" else 60)
    path = write(tmp_path / READERS[reader], rows_of(0))
    with serving(tmp_path) as server:
        server.fault = lambda request: FAULTS[fault]
        url = f"{chain}{server.url}/{path.name}{QUERY}"
        shown += errors_in(outcomes(reader(url, retries=1, storage_options={"http": HEADERS}), 1))
    assert path.name in str(shown[0])


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("damage", [lambda data: data[:-1500], lambda data: b"\xff" + data[::-1]])
def test_a_damaged_file_and_a_changed_one(tmp_path, shown, reader, damage):
    path = write(tmp_path / READERS[reader], rows_of(0))
    with serving(tmp_path) as server:
        url = f"{server.url.replace('//', f'//me:{SECRET}@')}/{path.name}{QUERY}"
        first = reader(url)
        next(first)
        write(path, rows_of(1, 300))
        with pytest.raises(StateError) as changed:
            reader(url).load_state_dict(first.state_dict())
        path.write_bytes(damage(path.read_bytes()))
        shown += [changed.value, errors_in(outcomes(reader(url)))[0]]


def test_a_missing_column(tmp_path, shown):
    write(tmp_path / "a.parquet", rows_of(0))
    with serving(tmp_path) as server, pytest.raises(KeyError) as missing:
        next(ParquetRows(f"{server.url}/a.parquet{QUERY}", ["typo"], storage_options=HEADERS))
    shown.append(missing.value)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("http://me:{secret}@{closed}/a{query}", {}),
        ("http://me:{secret}@{closed}/a", HEADERS),
        ("http://me:a/{secret}@{closed}/a", {}),
        ("http://{host}:port/a{query}", {}),
        ("https://{open}/a{query}", HEADERS),
        ("http://{open}/a", {"headers": {"Authorization": f"Bearer {SECRET}\n"}}),
        ("http://{open}/a", {"auth": SECRET}),
        ("http://{open}/a", {"token": SECRET}),
        ("http://{open}/a", {"proxy": f"//me:{SECRET}@"}),
        ("nosuch://me:{secret}@{open}/a{query}", {"key": SECRET}),
        ("ftp://me:{secret}@{closed}/a", {}),
    ],
)
def test_what_is_wrong_with_an_address_or_an_option(tmp_path, shown, reader, url, options):
    with serving(tmp_path) as server, socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        hosts = {"open": server.url[7:], "closed": f"127.0.0.1:{unheard.getsockname()[1]}", "host": "127.0.0.1"}
        url = url.format(secret=SECRET, query=QUERY, **hosts)
        shown += errors_in(outcomes(reader(url, retries=1, storage_options=options), 1))


@pytest.mark.slow
@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("status", [400, 403, 404])
def test_a_fault_of_s3(tmp_path, shown, reader, status):
    with serving(tmp_path) as server:
        server.fault = lambda request: (status, {})
        options = s3_options(server.url, SECRET) | {"token": SECRET}
        shown += errors_in(outcomes(reader("s3://bucket/a", storage_options=options)))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_and_its_resume(tmp_path, shown, workers):
    path = write(tmp_path / "a.jsonl", rows_of(0, 5))

    def read(url, options):
        yield from JsonLines(url, retries=1, storage_options=options)

    with serving(tmp_path) as server:
        shards = {"url": [f"{server.url}/{name}{QUERY}" for name in ("a.jsonl", "b")], "options": [HEADERS] * 2}
        streams = [ShardedStream(read, shards), ShardedStream(lambda url: read(url, HEADERS), shards["url"])]
        for stream in streams:
            write(path, rows_of(0, 5))
            loader = StatefulDataLoader(stream, None, num_workers=workers)
            outcomes(loader, 3)
            state = loader.state_dict()
            write(path, rows_of(1, 5))
            [changed] = outcomes(resumed(StatefulDataLoader(stream, None, num_workers=workers), state), 1)
            [missing] = errors_in(outcomes(loader))
            assert isinstance(changed, StateError) and isinstance(missing, FileNotFoundError)
            shown += changed, missing


def test_a_shard_that_is_a_command_line(shown):
    with pytest.raises(ZeroDivisionError) as caught:
        list(ShardedStream(lambda shard: [1 / 0], [f"pipe:curl -H 'Authorization:Bearer {SECRET}' a.tar"]))
    assert "the shard at index 0" in caught.value.__notes__[0]
    shown.append(caught.value)


def test_a_skipped_sample(tmp_path, shown, caplog):
    class Remote:
        def __len__(self):
            return 1

        async def __getitem__(self, index):
            import aiohttp

            async with aiohttp.ClientSession(raise_for_status=True, **HEADERS) as session:
                await session.get(f"{server.url}/a{QUERY}")

    with serving(tmp_path) as server:
        server.fault = lambda request: (302, {"Location": f"/b{QUERY}"})
        assert list(StatefulDataLoader(Remote(), on_error="skip")) == []
    assert "Skipped the sample" in caplog.text
    shown.append(Exception())


def test_inspect(tmp_path, shown, capfd):
    class Offsets(list):
        def state_dict(self):
            return {f"https://me:{SECRET}@data.invalid/a{QUERY}": list(range(9999))}

        def load_state_dict(self, state):
            pass

    torch.save({f"https://data.invalid/b{QUERY}": StatefulDataLoader(Offsets([1])).state_dict()}, tmp_path / "a")
    assert main(["inspect", str(tmp_path / "a")]) == 0
    printed = capfd.readouterr().out
    assert "'https://data.invalid/a'" in printed
    shown.append(Exception(printed))


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://me:p@ss@host:80/a.gz?b=c@d", "https://host:80/a.gz"),
        ("s3://key:a/b?c@bucket/a", "s3://bucket/a"),
        ("ftp://me@work.invalid:a/b@host/a", "ftp://host/a"),
        ("https://token@host/a", "https://host/a"),
        ("http://host:80/a@b", "http://host:80/a@b"),
        ("hf://datasets/a/b@main/c", "hf://datasets/a/b@main/c"),
        ("zip://a.gz::https://me:pw@host/b.zip?c", "zip://a.gz::https://host/b.zip"),
        ("/data/what?.jsonl", "/data/what?.jsonl"),
    ],
)
def test_what_is_left_of_a_url(shown, url, expected):
    assert without_secrets(url) == expected
    shown.append(Exception())


@pytest.mark.parametrize("url", ["my file?sig={}", "a?name*=UTF-8''a&sig={}", 'a?name="my file"&sig={}', "a?{}"])
def test_a_url_in_a_text_may_hold_spaces_and_quotes(shown, url):
    text = redact(f"Why? Reading 'https://host/{url.format(SECRET)}', it failed")
    assert text.startswith("Why? Reading 'https://host/") and text.endswith("', it failed")
    shown.append(Exception(text))
