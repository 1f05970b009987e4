"""Checkpoints that a release's adapters wrote give the batches that they gave."""

import gc
import inspect
import json
import sys

import pytest

from tests.fixtures.released import archive, frameworks, loaders

pytestmark = [pytest.mark.parametrize("release", archive.RELEASES), pytest.mark.filterwarnings("ignore:::lightning")]

CASES = [(kind, name) for kind, framework in frameworks.FRAMEWORKS.items() for name in framework.cases]


@pytest.fixture(autouse=True)
def cheap_collections():
    """`Trainer` collects garbage in every `train`, which with all that is imported takes longer than training."""
    gc.freeze()
    yield
    gc.unfreeze()


def drop_newer_fields(file):
    """An older `Trainer` cannot read a newer one's own file."""
    known = inspect.signature(sys.modules["transformers"].TrainerState).parameters
    file.write_text(json.dumps({name: value for name, value in json.loads(file.read_text()).items() if name in known}))


@pytest.mark.parametrize("cut", frameworks.CUTS)
@pytest.mark.parametrize(("kind", "name"), CASES)
def test_an_adapters_checkpoint(release, kind, name, cut, tmp_path):
    pytest.importorskip(kind)
    framework, saved = frameworks.FRAMEWORKS[kind], archive.read(release, kind, f"{name}/{cut}")
    checkpoint = archive.unpack(saved["files"], tmp_path)
    if kind == "transformers":
        drop_newer_fields(checkpoint / "trainer_state.json")
    assert frameworks.resume(framework, framework.cases[name], checkpoint) == saved["expected"]


@pytest.mark.filterwarnings("ignore:The dataset's own state is not used")
@pytest.mark.parametrize("name", loaders.HUGGING_FACE)
def test_a_state_of_a_hugging_face_stream(release, name):
    pytest.importorskip("datasets")
    needed = "shuffled" if name == "shuffled" else "state"
    if loaders.hugging_face_alone()[needed] != archive.read(release, "hugging-face", "alone")[needed]:
        pytest.skip("this release of datasets has another state or order than the one that wrote the fixture")
    saved = archive.read(release, "hugging-face", name)
    assert loaders.resume(loaders.HUGGING_FACE[name], saved["state"]) == saved["expected"]
