"""Support for other libraries, with one file for each. Only these files and `integrations/` name a library.

Adapters, for a library's datasets and samplers:

    hugging_face.py   streams of Hugging Face's `datasets`
    webdataset.py     webdataset's pipelines
    litdata.py        litdata's `StreamingDataset`
    mosaic.py         MosaicML's `StreamingDataset`
    library.py        `LibraryAdapter`, the base class of those four
    datapipes.py      torch's DataPipes
    ultralytics.py    the recent images of which Ultralytics makes its mosaics

Hosts, for a library that wraps or replaces the loader itself. The first three have an adapter too:

    accelerate/       a plain `accelerator.prepare(loader)`, and `use_stateful_dataloader=True`
    fabric.py         Lightning Fabric's count of epochs
    opacus.py         the signals that `BatchMemoryManager` queues
    ray.py            Ray Train's `prepare_data_loader`
    speechbrain.py    SpeechBrain's own checkpoints
    host.py           `Host`, their base class. List a new one in `HOSTS` below.

`torchdata/` loads the checkpoints of torchdata's `StatefulDataLoader`.

A library needs an adapter only if its streams do not resume exactly as they are. Generators in attributes, such as a
`random.Random`, are saved without one. To add an adapter:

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

from .accelerate import AccelerateAdapter, AccelerateHost
from .datapipes import DataPipesAdapter
from .fabric import FabricAdapter, FabricHost
from .hugging_face import HuggingFaceAdapter
from .litdata import LitDataAdapter
from .mosaic import MosaicAdapter
from .opacus import OpacusAdapter, OpacusHost
from .ray import RayHost
from .speechbrain import SpeechBrainHost
from .ultralytics import UltralyticsAdapter
from .webdataset import WebDatasetAdapter

# The order matters: if a hook such as `why_replayed` returns something on two adapters, the earlier one's is used.
ADAPTERS = (
    WebDatasetAdapter,
    MosaicAdapter,
    LitDataAdapter,
    HuggingFaceAdapter,
    DataPipesAdapter,
    UltralyticsAdapter,
    OpacusAdapter,
    AccelerateAdapter,
    FabricAdapter,
)
HOSTS = (AccelerateHost, FabricHost, OpacusHost, RayHost, SpeechBrainHost)
RANK_READERS = tuple(adapter.rank_of for adapter in ADAPTERS)

__all__ = ["ADAPTERS", "HOSTS", "RANK_READERS"]
