import itertools
import re
import runpy
import sysconfig
from pathlib import Path

import fsspec
import pytest

from tests.integrations import support
from tests.support import ROOT, run


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize(
    ("framework", "batches"), [("lightning", "10 + 15"), ("accelerate", "14 + 16"), ("transformers", "22 + 18")]
)
def test_the_example_resumes_exactly(framework, batches, capsys, monkeypatch):
    pytest.importorskip(framework)
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):  # so that they are taken away again afterwards
        monkeypatch.setenv(name, "0")
    runpy.run_path(str(ROOT / "examples" / f"{framework}_resume.py"), run_name="__main__")
    assert f"{batches} batches, the same as the unbroken run: True" in capsys.readouterr().out


@pytest.mark.timeout(420)
def test_pre_training_is_killed_on_two_ranks_and_gives_the_same_batches_on_three(tmp_path):
    pytest.importorskip("tokenizers")
    if "zstd" not in fsspec.available_compressions():
        pytest.skip("old releases of datasets hold fsspec back")
    path = ROOT / "examples" / "pretrain_language_model.py"
    example = runpy.run_path(str(path))
    example["write_corpus"](tmp_path, *example["documents_from"](Path(sysconfig.get_path("stdlib")).glob("[a-f]*.py")))
    batches = (batch["tokens"].numpy().tobytes() for batch in example["build_loader"](tmp_path, num_workers=0))
    steps = [example["digest"](b"".join(itertools.islice(batches, example["COPIES"]))) for _ in range(example["STEPS"])]

    killed = support.launch(2, path, tmp_path, "--checkpoints", tmp_path / "a", "--crash-at", 4, run=run)
    assert "SIGKILL" in killed.stderr
    assert re.findall(r"batches (\w+)", killed.stdout) == steps[:4]
    output = support.launch(3, path, tmp_path, "--checkpoints", tmp_path / "a")
    assert "Starting after step 3 on 3 ranks" in output
    assert re.findall(r"batches (\w+)", output) == steps[3:]
