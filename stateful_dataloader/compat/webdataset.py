"""webdataset's pipelines."""

from __future__ import annotations

from typing import Any

from .library import LibraryAdapter

_CLOCK = (
    "This webdataset cannot be resumed in mid-epoch: {stage} is seeded by the clock, so a replay gives other "
    "samples. Use {remedy}"
)
_SEEDS = (
    "Give WebDataset a seed=, use webdataset.detshuffle(size, seed=...) for .shuffle(size), and resample only with "
    'ResampledShards(urls, deterministic=True); or pass resume="best_effort" to go on regardless'
)


class WebDatasetAdapter(LibraryAdapter):
    """The adapter for webdataset's pipelines. They have no `state_dict()`, so a resume reads the epoch again.

    A stage seeded from the clock would give other samples on that second read, so the user is warned of such a stage at
    the start of training.
    """

    package = "webdataset"
    epoch_attribute = "epoch"
    first_count = -1

    def __init__(self, target: Any) -> None:
        super().__init__(target)
        self._as_copied = self.read_epochs()

    def why_unrepeatable(self) -> str | None:
        for stage in self._objects.values():
            if _is_unseeded_shuffle(stage):
                return _CLOCK.format(stage=".shuffle(size)", remedy=".compose(webdataset.detshuffle(size, seed=...))")
            if getattr(stage, "deterministic", True) is False:
                return _CLOCK.format(stage="resampling", remedy="ResampledShards(urls, deterministic=True)")
        return None

    def why_split_by_rank(self) -> str | None:
        stages = [stage for part in self._objects.values() for stage in getattr(part, "pipeline", ())]
        names = {getattr(stage, "__name__", "") for stage in stages} & {"split_by_node", "single_node_only"}
        return f"its pipeline has webdataset's {min(names)}; pass nodesplitter=None" if names else None

    def replay_remedies(self) -> str | None:
        return _SEEDS if self._objects else None

    def _count_in_epoch_0(self, path: str, is_new_copy: bool) -> int:
        # A stage can be built with any count, as by `detshuffle(epoch=10)`. A new copy still has that count.
        return self._as_copied.get(path, -1) if is_new_copy else -1


def _is_unseeded_shuffle(stage: Any) -> bool:
    """Whether `stage` is a `.shuffle(size)` with no seed. A stage keeps its function in `f` and keywords in `kw`."""
    function = getattr(stage, "f", None)
    return getattr(function, "__name__", "") == "_shuffle" and stage.kw.get("seed") is None
