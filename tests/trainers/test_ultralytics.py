"""Ultralytics' own loader and dataset, with mosaics, on images that are made here."""

import importlib
import importlib.util
import multiprocessing
import zlib

import numpy as np
import pytest

from stateful_dataloader import make_stateful
from tests.support import eventually, resumed, seed_all, through_disk

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("ultralytics"), reason="needs ultralytics"),
    pytest.mark.filterwarnings("error::stateful_dataloader.ResumeWarning"),
]


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("yolo")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("YOLO_CONFIG_DIR", str(folder))
        data, config = (importlib.import_module(f"ultralytics.{name}") for name in ("data", "cfg"))
    generator, image_library = np.random.default_rng(0), importlib.import_module("PIL.Image")
    for name in ("images", "labels"):
        (folder / name).mkdir()
    for number in range(24):
        image_library.fromarray(generator.integers(256, size=(40, 40, 3), dtype=np.uint8)).save(
            folder / f"images/{number}.png"
        )
        (folder / f"labels/{number}.txt").write_text("0 0.5 0.5 0.5 0.5\n")

    def build(workers):
        options = config.get_cfg(overrides={"imgsz": 32})
        dataset = data.build_yolo_dataset(options, str(folder / "images"), 2, {"names": {0: "thing"}, "channels": 3})
        return make_stateful(data.build_dataloader(dataset, 2, workers, device="cpu")), options

    return build


def train(loader, options):
    """Three epochs, the last without mosaics, as Ultralytics' trainer has them."""
    batches, states = [], []
    for epoch in loader.epochs(3):
        if epoch == 2:
            loader.dataset.close_mosaic(options)
            loader.reset()
        for batch in loader:
            batches.append(zlib.crc32(batch["img"].numpy().tobytes()))
            states.append(through_disk(loader.state_dict()))
    loader.close()
    return batches, states


@pytest.mark.parametrize("workers", [0, 2])
def test_it_resumes_with_its_mosaics(build, workers):
    seed_all(0)
    batches, states = train(*build(workers))
    assert len(set(batches)) == 36
    for done in (1, 11, 12, 17, 24, 30):
        seed_all(1)
        loader, options = build(workers)
        assert train(resumed(loader, states[done - 1]), options)[0] == batches[done:], done


def test_its_own_close_stops_the_workers(build):
    (loader, _), others = build(2), set(multiprocessing.active_children())
    assert len(list(loader)) == 12
    assert len(set(multiprocessing.active_children()) - others) == loader.num_workers > 0
    loader.close()
    assert eventually(lambda: set(multiprocessing.active_children()) <= others)
