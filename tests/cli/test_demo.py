import sys

import pytest

from stateful_dataloader.cli import demo, main
from stateful_dataloader.cli.demo import MAX_BYTES, Step, read_corpus
from tests.support import output_of


@pytest.mark.slow
def test_the_demo_survives_sigkill_on_the_standard_library(tmp_path):
    output = output_of([sys.executable, "-m", "stateful_dataloader", "demo"], cwd=tmp_path)
    assert "SIGKILL after step 75" in output
    assert "Identical: all 240 batches" in output


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (None, "does not exist"),
        ({}, "no text files"),
        ({"a.bin": b"\0\1" * 99}, "no text files"),
        ({"a": b"hi"}, "only 2 bytes"),
    ],
)
def test_a_folder_without_enough_text_gets_a_one_line_error(files, message, tmp_path, capsys):
    for name, content in (files or {}).items():
        (tmp_path / name).write_bytes(content)
    assert main(["demo", str(tmp_path / "missing" if files is None else tmp_path)]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


def test_the_corpus_is_any_text_in_any_encoding_up_to_a_limit(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "latin.txt").write_bytes("café\r\n".encode("latin-1"))
    (tmp_path / ".hidden").write_text("secret")
    (tmp_path / "broken link").symlink_to("nowhere")
    assert read_corpus(tmp_path) == (b"caf\xe9\r\n", 1)
    (tmp_path / "long.txt").write_bytes(b"x" * (MAX_BYTES + 5))
    assert len(read_corpus(tmp_path / "long.txt").text) == MAX_BYTES


@pytest.mark.parametrize("restarted", [[Step(1, 8, 0.5)], [Step(1, 7, 0.25)], []])
def test_any_difference_fails_the_demo(restarted, capsys):
    assert demo._compare([Step(1, 7, 0.5)], restarted) == 1
    assert "DIFFERENT" in capsys.readouterr().out
