"""SpeechBrain's `SaveableDataLoader`, after `make_stateful`.

It saves its iterator's `_num_yielded`, and resumes by having torch's iterator skip that many batches.
"""

from __future__ import annotations

from typing import Any

from .host import Host

_SKIP = "_speechbrain_recovery_skip_to"  # the attribute in which SpeechBrain's checkpointer leaves the count


class SpeechBrainHost(Host):
    """Makes that skip, unless one of our states has been loaded, which has the position already."""

    @classmethod
    def before_iter(cls, loader: Any) -> None:
        if batches := vars(loader).get(_SKIP):
            vars(loader)[_SKIP] = None
            if loader._loader_resumes_from() is None:
                loader.skip(batches)
