"""What other libraries' datasets and checkpoints need. One library a file, and none of them is imported."""

from .datapipes import DataPipesAdapter
from .hugging_face import HuggingFaceAdapter
from .litdata import LitDataAdapter
from .webdataset import WebDatasetAdapter

ADAPTERS = (WebDatasetAdapter, LitDataAdapter, HuggingFaceAdapter, DataPipesAdapter)
RANK_READERS = tuple(adapter.rank_of for adapter in ADAPTERS)

__all__ = ["ADAPTERS", "RANK_READERS"]
