"""Ultralytics' datasets, whose mosaics are made of the images that the same worker has loaded lately."""

from __future__ import annotations

from typing import Any

from torch.utils.data import ConcatDataset

from ..engine.adapter import StateAdapter
from ..introspection.probing import attribute
from .library import is_from


class UltralyticsAdapter(StateAdapter):
    """Saves the indices of those images, which a dataset keeps in `buffer`, and loads the images again at a resume."""

    def __init__(self, target: Any) -> None:
        parts = attribute(target, "datasets", ()) if issubclass(type(target), ConcatDataset) else [target]
        self._datasets = [part for part in parts if _keeps_recent_images(part)]

    def has_hidden_state(self) -> bool:
        return bool(self._datasets)

    def read_hidden_state(self) -> dict[str, Any]:
        return {"buffers": [list(map(int, dataset.buffer)) for dataset in self._datasets]} if self._datasets else {}

    def write_hidden_state(self, state: dict[str, Any]) -> None:
        for dataset, indices in zip(self._datasets, state.get("buffers", ()), strict=False):
            # `load_image` adds an index to the buffer only if that image is not in memory, so the two must agree.
            for index in set(dataset.buffer) - set(indices):
                dataset.ims[index] = dataset.im_hw0[index] = dataset.im_hw[index] = None
            for index in indices:
                dataset.buffer.clear()  # A full buffer would drop an image from memory.
                dataset.load_image(index)
            dataset.buffer[:] = indices


def _keeps_recent_images(dataset: Any) -> bool:
    is_theirs = is_from(dataset, "ultralytics.data.base")
    return is_theirs and bool(getattr(dataset, "augment", False)) and dataset.cache != "ram"
