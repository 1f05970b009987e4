"""The dataset and the sampler in the trainer's process, with their epochs and the generators that they hold."""

from __future__ import annotations

import contextlib

from ...checkpoint.frozen import Frozen
from ...introspection.probing import cache_by_class
from ...introspection.walk import Walk
from ...protocols import has_epoch, is_ours_or_torchs, is_stateful
from ..order import batching_of, needs_no_search, sampler_to_run
from ..settings import Settings
from ..user_state.epochs import ObjectEpochs
from ..user_state.identity import DataIdentity
from ..user_state.private_generators import MainPrivateGenerators
from ..user_state.sampler_attributes import ChangedAttributes
from ..user_state.set_epoch_draws import BeforeCall
from ..user_state.state import UserState


class UserObjects:
    """The state, epoch numbers and generators of a loader's dataset and sampler. All of its iterators share this."""

    sampler: UserState

    def __init__(self, settings: Settings, is_copy: bool = False) -> None:
        self.generators = MainPrivateGenerators(is_trial=is_copy)
        self.epochs = ObjectEpochs(self.generators)
        self.dataset = UserState(settings.dataset, "dataset", settings.adapters)
        self.identity = (
            DataIdentity(None) if is_copy else DataIdentity(settings.dataset, settings.samplers.get("sampler"))
        )
        self.length_is_relied_on = False  # whether a framework expects `len(loader)` batches in each epoch
        self.built_batch_size = settings.batch_size  # the size before the script set any on the batch sampler
        self.start_up_size: int | None = None  # see `resizing.start_up_size`
        self._bound_sampler: object = object()
        self._bound_outermost: object = object()
        self.bind(settings)
        self.epochs.note()

    def bind(self, settings: Settings) -> bool:
        """Adopt the loader's present sampler and `collate_fn`, and search them for generators and stateful objects.

        Returns whether the sampler is new.
        """
        batching = batching_of(settings)
        if settings.is_stream:
            self.built_batch_size = settings.batch_size
        elif settings.index_sampler is not self._bound_outermost:
            self.built_batch_size = batching.size
            self._bound_outermost = settings.index_sampler
        sampler = batching.sampler
        is_new = sampler is not self._bound_sampler
        if is_new:
            target = sampler_to_run(settings, sampler)
            self.sampler = UserState(target, "sampler", settings.adapters, attributes=_attributes_of(settings, sampler))
            self._bound_sampler = sampler
        samplers = settings.samplers
        self.dataset.search_in(settings.collate_fn, outside=samplers.values())
        if not needs_no_search(self.sampler.target):
            found = self.dataset.search.findings
            taken = [*samplers.values(), *found.parts.values(), *found.with_epoch.values()]
            self.sampler.search_in(outside=[settings.dataset, settings.generator], taken=taken)
        self.generators.bind(self.dataset.private, self.sampler.private)
        self._roots_with_epoch = {
            name: each for name, each in {"dataset": settings.dataset, **samplers}.items() if has_epoch(each)
        }
        self._bind_epochs()
        return is_new

    def search_again(self) -> None:
        """Search anew for generators and stateful objects, since the script may have replaced one, say a transform."""
        self.dataset.search.refresh()
        self.sampler.search.refresh()
        self._bind_epochs()

    def set_epoch(self, epoch: int, before_call: BeforeCall | None = None) -> None:
        """Pass on the user's `loader.set_epoch(epoch)`."""
        attributes = self.sampler.attributes
        reaches_sampler = self._roots_with_epoch.keys() - {"dataset"}
        with attributes.setting_epoch() if attributes and reaches_sampler else contextlib.nullcontext():
            self.epochs.set_all(epoch, before_call)

    def has_state(self) -> bool:
        return self.dataset.has_state() or self.sampler.carries_over()

    def has_state_here(self, settings: Settings) -> bool:
        """Whether making a batch changes the state of a dataset or a sampler in this process."""
        if settings.is_stream:
            return not settings.num_workers and self.dataset.has_state()
        is_iterated = batching_of(settings).seekable is None
        return (is_iterated and self.sampler.carries_over()) or (not settings.num_workers and self.dataset.has_state())

    def poll(self) -> None:
        """Search again for generators and stateful objects, but only if a cheap check shows a new or replaced one."""
        self.dataset.search.poll()
        self.sampler.search.poll()

    def names(self) -> set[str]:
        """Return the paths of the generators and the stateful objects found inside the dataset and the sampler."""
        findings = self.dataset.search.findings, self.sampler.search.findings
        return {name for found in findings for name in found.generators | found.parts}

    def gaps(self) -> tuple[str, ...]:
        """Describe each thing in the dataset and the sampler that a checkpoint is known to leave out."""
        running = self.sampler.attributes.gaps() if self.sampler.attributes else ()
        return self.dataset.search.findings.gaps + self.sampler.search.findings.gaps + running

    def _bind_epochs(self) -> None:
        objects = dict(self._roots_with_epoch)
        outermost = set(objects)
        for user in (self.dataset, self.sampler):
            found = user.search.findings
            objects |= found.with_epoch
            if user is self.dataset or self._roots_with_epoch.keys() <= {"dataset"}:
                outermost |= found.outermost
        self.epochs.bind(objects, outermost)

    def parts_alone(self, settings: Settings) -> Frozen | None:
        """Return a snapshot of a map-style dataset that has no `state_dict()` but holds objects that do, or else None.

        Many such objects, like a vocabulary, never change. If a worker's saved snapshot equals this one, a new worker
        starts in the same state anyway, so a resume can drop that snapshot.
        """
        is_in_parts = self.dataset.parts.found and not (settings.is_stream or self.dataset.has_own_state())
        return self.dataset.try_capture() if is_in_parts else None

    def main_dataset_state(self, settings: Settings) -> Frozen | None:
        """Return a snapshot of the trainer's dataset, which every new worker is a copy of."""
        if settings.resume == "replay" or not settings.snapshot_every_n_steps:
            return None
        return self.dataset.try_capture() if self.dataset.has_state() or settings.is_stream else None


def _attributes_of(settings: Settings, sampler: object) -> ChangedAttributes | None:
    """For the user's samplers that have no `state_dict()`, return a tracker that saves their attributes, or None."""
    if settings.is_stream or batching_of(settings).seekable or is_stateful(sampler):
        return None
    links = settings.samplers
    held = Walk({"held": settings.index_sampler}, outside=[settings.dataset]).found
    inner = {each.path: each.value for each in held if not each.is_global and _is_sampler(type(each.value))}
    links |= {path: each for path, each in inner.items() if all(each is not link for link in links.values())}
    owners = {name: link for name, link in links.items() if not (is_stateful(link) or is_ours_or_torchs(link))}
    return ChangedAttributes(owners, settings.dataset) if owners else None


@cache_by_class
def _is_sampler(kind: type) -> bool:
    """Whether `kind` looks like a sampler: iterable, but neither a container nor an iterator."""
    return hasattr(kind, "__iter__") and not (hasattr(kind, "__getitem__") or hasattr(kind, "__next__"))
