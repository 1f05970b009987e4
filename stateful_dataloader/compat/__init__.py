"""Support for other libraries' datasets and checkpoints, with one file for each library.

    hugging_face.py   streams of Hugging Face's `datasets`
    webdataset.py     webdataset's pipelines
    litdata.py        litdata's `StreamingDataset`
    datapipes.py      torch's DataPipes
    library.py        `LibraryAdapter`, the base class of the first three adapters
    accelerate.py     warnings for a plain `accelerator.prepare(loader)`
    torchdata/        loading the checkpoints of torchdata's `StatefulDataLoader`

A library needs an adapter only if its streams do not resume exactly as they are. Generators in attributes, such as a
`random.Random`, are saved without one. An adapter cannot give state to a map-style dataset: that takes a
`state_dict()`, on a subclass if need be. To add an adapter:

1. Write `compat/<library>.py`. For a library of streams, subclass `LibraryAdapter`, which finds the library's objects
   inside a user's dataset. Otherwise subclass `StateAdapter`. Do not import the library, which may not be installed.
2. Override the hooks that the library needs. `engine/adapter.py` says what each is for, and when it is called.
3. Add the class to `ADAPTERS` below. The loader, the nodes and the streams all take their adapters from there.
   If the library's streams split themselves by rank, also name it in `_SPLITTING_LIBRARIES` in `streams/ranked.py`.
4. Write `tests/compat/test_<library>.py` with `assert_resumes` from `support.py` there, as `test_litdata.py` does, and
   add the library to `docs/libraries.md`.

For example, say that the streams of a library `acme` count their epochs in an attribute `passes`, and that their
`state_dict()` leaves out a shuffle buffer:

    from .library import REPLAYED, LibraryAdapter

    class AcmeAdapter(LibraryAdapter):
        package = "acme"
        epoch_attribute = "passes"  # The base class saves and restores it.

        def why_replayed(self) -> str | None:
            if any(getattr(part, "buffer_size", 0) for part in self._objects.values()):
                return f"acme's state leaves out its buffer. {REPLAYED} For a fast resume, pass buffer_size=0"
            return None
"""

from .datapipes import DataPipesAdapter
from .hugging_face import HuggingFaceAdapter
from .litdata import LitDataAdapter
from .webdataset import WebDatasetAdapter

# The order matters: if a hook such as `why_replayed` returns something on two adapters, the earlier one's is used.
ADAPTERS = (WebDatasetAdapter, LitDataAdapter, HuggingFaceAdapter, DataPipesAdapter)
RANK_READERS = tuple(adapter.rank_of for adapter in ADAPTERS)

__all__ = ["ADAPTERS", "RANK_READERS"]
