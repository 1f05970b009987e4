"""What other libraries' datasets and checkpoints need. One library a file, and none of them is imported."""

from .datapipes import DataPipesAdapter
from .hugging_face import HuggingFaceAdapter
from .litdata import LitDataAdapter
from .webdataset import WebDatasetAdapter

ADAPTERS = (WebDatasetAdapter, LitDataAdapter, HuggingFaceAdapter, DataPipesAdapter)

__all__ = ["ADAPTERS"]
