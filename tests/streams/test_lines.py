import copy
import gzip
import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stateful_dataloader import StateError, Stateful
from stateful_dataloader.streams import JsonLines, TextLines, lines

BOM = b"\xef\xbb\xbf"


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    path = tmp_path_factory.mktemp("lines") / "part.txt"

    def write(data):
        path.write_bytes(data)
        return path

    return write


@given(
    rows=st.lists(st.text('aé語😀\u2028\x85\x0c "', max_size=5), max_size=6),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    bom=st.sampled_from([b"", BOM]),
    blank=st.sampled_from(["", " \t"]),
    last_newline=st.booleans(),
    as_json=st.booleans(),
)
def test_every_form_of_a_file_reads_alike_and_resumes_at_every_line(
    write, rows, ending, bom, blank, last_newline, as_json
):
    rows = [f"{row}." for row in rows]
    texts = [json.dumps(row, ensure_ascii=False) if as_json else row for row in rows]
    path = write(bom + (f"{ending}{blank}{ending}".join(texts) + ending * last_newline).encode())
    read = JsonLines if as_json else TextLines
    assert list(read(path)) == rows
    for done in range(len(rows) + 1):
        first, second = read(path), read(path)
        head = [next(first) for _ in range(done)]
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert second.state_dict() == first.state_dict()
        assert head + list(second) == rows


def test_blank_lines_can_be_kept(write):
    assert list(TextLines(write(BOM + b"\r\na\r\n \n\nb"), keep_blank=True)) == ["", "a", " ", "", "b"]
    assert list(TextLines(write(BOM), keep_blank=True)) == []


def test_null_is_a_value(write):
    assert list(JsonLines(write(b"null\n0\n"))) == [None, 0]


def test_a_resume_seeks_and_keeps_counting_lines(write):
    reader = JsonLines(write(b"1\n2\n\n3\noops\n4\n"))
    assert isinstance(reader, Stateful)
    assert [next(reader), next(reader)] == [1, 2]
    resumed = JsonLines(write(b"?\n2\n\n3\noops\n4\n"))  # would fail if it were read from the start
    resumed.load_state_dict(reader.state_dict())
    assert next(resumed) == 3
    with pytest.raises(ValueError, match=r"part\.txt, line 5: expected one JSON value, found 'oops'"):
        next(resumed)
    assert list(resumed) == [4]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'1\n"caf\xe9"\n', "line 2: not UTF-8"),
        ("1\n".encode("utf-16"), "line 1: not UTF-8"),
        (gzip.compress(b"1\n", mtime=0), "line 1: not UTF-8.*Decompress"),
        (b'1\n{"cut": "sho', "line 2: expected one JSON value"),
        (b"1 2\n", "line 1: expected one JSON value"),
        (b"[" * 100_000, "line 1: too large or too deeply nested"),
    ],
    ids=["latin-1", "utf-16", "gzip", "truncated", "two values", "nested"],
)
def test_a_bad_line_is_named(write, data, message):
    with pytest.raises(ValueError, match=rf"part\.txt, {message}"):
        list(JsonLines(write(data)))


def test_an_endless_line_is_refused(write, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE_BYTES", 8)
    with pytest.raises(ValueError, match="line 2: longer than 8 bytes"):
        list(TextLines(write(b"1234567\n12345678\n")))


@pytest.mark.parametrize("changed", [b"", b"one\n", b"zero\none\ntwo\n", b"one\r\ntwo\r\n"])
def test_a_changed_file_is_refused(write, changed):
    reader = TextLines(write(b"one\ntwo\nthree\n"))
    next(reader), next(reader)
    with pytest.raises(StateError, match=r"part\.txt has changed.*line 2 ended at byte 8"):
        TextLines(write(changed)).load_state_dict(reader.state_dict())


@pytest.mark.parametrize("state", [{}, {"offset": -1, "line": 0, "last_length": 0, "last_checksum": 0}])
def test_an_impossible_state_is_refused(write, state):
    with pytest.raises(StateError, match="needs counts"):
        TextLines(write(b"a\n")).load_state_dict(state)


def test_a_copy_goes_on_from_the_same_line(write):
    reader = TextLines(write(b"a\nb\nc\n"))
    next(reader)
    assert list(copy.deepcopy(reader)) == list(pickle.loads(pickle.dumps(reader))) == list(reader) == ["b", "c"]
