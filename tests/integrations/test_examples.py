import runpy

import pytest

from tests.support import ROOT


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
