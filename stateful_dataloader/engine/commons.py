"""What all the passes of one loader have in common."""

from __future__ import annotations

import threading
import warnings

from ..errors import ResumeWarning
from ..probing import attribute
from ..transport.staging import Streams
from .epochs import Epochs, samplers_of
from .lanes.source import Source
from .order import layout_of, sampler_source
from .program import Program
from .seeding import Seeding
from .settings import Settings
from .stats import Meter


class Commons:
    def __init__(self, settings: Settings) -> None:
        self.lock = threading.RLock()  # reentrant, for a signal handler that interrupts its holder
        self.epochs = Epochs(settings)
        self.seeding = Seeding()
        self.meter = Meter()
        self.salt = 0
        self.streams: Streams = {}
        self.dataset = Source(settings.dataset, "dataset")
        self.program = Program(shares_globals=settings.seed is None)
        self._warned: set[str] = set()
        self._bound_sampler: object = None
        self.bind(settings)

    def bind(self, settings: Settings) -> bool:
        """Take up samplers and generators that were swapped in after construction. True if the sampler is new."""
        layout = layout_of(settings)
        is_new = layout.sampler is not self._bound_sampler
        if is_new:
            self.sampler, self._bound_sampler = sampler_source(settings, layout), layout.sampler
        self.epochs.bind(settings)
        self.program.give("generator", settings.generator)
        for name, sampler in samplers_of(settings).items():
            self.program.give(f"{name}.generator", attribute(sampler, "generator"))
        return is_new

    def warn(self, message: str) -> None:
        """Warn once of each kind of trouble, however many workers and batches meet it."""
        kind = message.partition(":")[0]
        if kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(message, ResumeWarning, stacklevel=2)
