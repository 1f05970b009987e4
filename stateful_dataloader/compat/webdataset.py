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
    """A pipeline has no state, so it is replayed. The stages that no replay can repeat are warned of at once."""

    package = "webdataset"
    epoch_attribute = "epoch"

    def why_unrepeatable(self) -> str | None:
        for stage in self._found.values():
            if _is_unseeded_shuffle(stage):
                return _CLOCK.format(stage=".shuffle(size)", remedy=".compose(webdataset.detshuffle(size, seed=...))")
            if getattr(stage, "deterministic", True) is False:
                return _CLOCK.format(stage="resampling", remedy="ResampledShards(urls, deterministic=True)")
        return None

    def why_split_by_rank(self) -> str | None:
        stages = [stage for part in self._found.values() for stage in getattr(part, "pipeline", ())]
        names = {getattr(stage, "__name__", "") for stage in stages} & {"split_by_node", "single_node_only"}
        return f"its pipeline has webdataset's {min(names)}; pass nodesplitter=None" if names else None

    def replay_remedies(self) -> str | None:
        return _SEEDS if self._found else None


def _is_unseeded_shuffle(stage: Any) -> bool:
    function = getattr(stage, "f", None)
    return getattr(function, "__name__", "") == "_shuffle" and stage.kw.get("seed") is None
