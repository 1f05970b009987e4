"""Saves and restores the stateful *parts* of a dataset or sampler: objects inside it with their own `state_dict()`.

    class Tokenized(IterableDataset):      # It has no `state_dict()` of its own, so the loader saves its parts.
        def __init__(self):
            self.lines = StatefulLines()   # saved as "dataset/lines"
            self.masker = Masker()         # saved as "dataset/masker"

A part that is iterated, such as `lines`, is called a *source*. Loading a state that was saved between epochs may make a
source continue the old epoch. `BoundaryRestore` makes it begin the next one as the saved run would have.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Collection
from typing import Any

from torch.utils.data import Sampler

from ...checkpoint.equality import is_equal
from ...checkpoint.fingerprint import fingerprint
from ...errors import StateError
from ...introspection.probing import call_or_default
from ...protocols import read_epoch
from ..messages import END
from .search import Search
from .set_epoch_draws import BeforeCall

ENDED_TWICE = (
    "{} was saved after its last item. Once loaded, it found nothing left and ran the code after its loop a second "
    "time, which changed its state, as `self.epoch += 1` would"
)
REWIND = "Have it rewind when it runs out, as with `self.position = 0` after its loop"


class Parts:
    """The *parts* of one dataset or sampler: objects inside it with their own `state_dict()`, keyed by path."""

    def __init__(self, search: Search, role: str) -> None:
        self.awaited: dict[str, Any] = {}  # loaded states of parts that the dataset has not created yet
        self._search = search
        self._role = role

    @property
    def found(self) -> dict[str, Any]:
        return self._search.findings.parts

    def has_source(self) -> bool:
        """Whether any inner object with a `state_dict()` is read by iterating it, as an inner stream or sampler is."""
        return any(map(_is_source, self.found.values()))

    def has_any_inside(self) -> bool:
        """Whether any stateful object is inside the dataset or sampler itself, and not only in `collate_fn`."""
        return any(path.startswith(f"{self._role}/") for path in self.found)

    def read(self, with_sources: bool = True) -> dict[str, Any]:
        """Return each inner object's `state_dict()`, and the loaded states of any that do not exist yet.

        `with_sources=False` leaves out the objects that are iterated, such as an inner stream.
        """
        self._search.poll()
        if self.awaited.keys() & self.found.keys():
            self.load(self.awaited)
        states = dict(self.awaited)
        for path, part in self.found.items():
            if with_sources or not _is_source(part):
                try:
                    states[path] = part.state_dict()
                except NotImplementedError:  # It only inherits an unimplemented `state_dict()`.
                    continue
                except Exception as error:
                    raise StateError(f"the state_dict() of {path} raised {error!r}") from error
        return {path: state for path, state in states.items() if state is not None}

    def load(self, states: dict[str, Any]) -> None:
        """Load each state into the object at its path, or keep it in `awaited` if that does not exist yet."""
        self._search.poll()
        self.awaited = {path: state for path, state in states.items() if path not in self.found}
        for path, state in states.items():
            if path in self.found:
                self.found[path].load_state_dict(state)

    def settle(self, states: dict[str, Any], after_end: bool) -> None:
        """Load `states` from between epochs into the inner objects. Skip any object that has its state already.

        `after_end` says that the outer dataset had been read to its end. After a plain load, an inner stream might then
        resume the old epoch instead of starting the next, so it is restored through `BoundaryRestore`.
        """
        self._search.poll()
        others = {}
        for path, state in states.items():
            part: Any = self.found.get(path)
            if part is not None and _is_in_state(part, state):
                continue
            if not (after_end and _is_source(part)):
                others[path] = state
                continue
            restore = BoundaryRestore(part, functools.partial(_load_copy, part, state), part.state_dict)
            if not restore.is_at_end():
                restore.settle(ended=False)
            elif not _is_in_state(part, state, keys_in_any_order=True):  # A JSON writer may have sorted the keys.
                raise StateError(
                    f"cannot resume exactly: {ENDED_TWICE.format(path)}. "
                    f"{REWIND}, or give the {self._role} a state_dict() of its own"
                )
        self.load(others)

    def read_epochs(self) -> dict[str, int]:
        shown = {path: read_epoch(part) for path, part in self._search.findings.with_epoch.items()}
        return {path: epoch for path, epoch in shown.items() if epoch is not None}

    def write_epochs(self, epochs: dict[str, int], again: Collection[str], before_call: BeforeCall | None) -> None:
        """Call `set_epoch(epochs[path])` on each inner object that is not at that epoch already.

        One that `again` names is called anyway, unless it is inside another with `set_epoch`. Outer objects go first,
        since their `set_epoch` may pass the epoch on to the objects inside them.
        """
        findings = self._search.findings
        for path, part in findings.with_epoch.items():
            if path in epochs and (read_epoch(part) != epochs[path] or (path in again and path in findings.outermost)):
                if before_call:
                    before_call(path)
                part.set_epoch(epochs[path])


class BoundaryRestore:
    """Restores an iterable from a state saved between epochs, so that its next `iter()` behaves as in the saved run.

    Say that the epoch was left after 3 items, and the state is `{"position": 3}`. One kind of iterable keeps its
    position from epoch to epoch, so the next `iter()` must start at 3. Another starts every epoch at 0, except in the
    first `iter()` after a load, so one `iter()` must be made and discarded. The only way to tell the two apart is to
    try them.
    """

    def __init__(self, iterable: Any, load: Callable[[], None], show: Callable[[], Any], draws: bool = False) -> None:
        """`load` loads the saved state into `iterable`, and `show` returns the state that it has.

        `draws` says that it holds random generators. Each `iter()` may then give other items, so trial iterations are
        compared by their states only.
        """
        self._draws = draws
        self._iterable = iterable
        self._load = load
        self._show = show

    def settle(self, ended: bool) -> None:
        """Load the state, so that the next `iter()` begins where the saved run's next epoch would have begun.

        `ended` says that the state is known to have been saved after the iterable's last item.
        """
        if ended:
            # If there is an item, the iterable had rewound itself before the save, and keeps its position between
            # `iter()` calls. Load again, or the next epoch would miss that item.
            if self._step() is not END:
                self._load()
        elif self._continues():
            self._load()
        else:
            self._step()

    def is_at_end(self) -> bool:
        """Load the state, and return whether no item is left.

        Finding no item also ends the saved epoch, so the iterable is then ready for the next one without `settle`.
        """
        return self._step() is END

    def _continues(self) -> bool:
        """Whether a new iterator goes on where the last one was left, instead of starting again."""

        def second_step(anew: bool) -> list[Any]:
            # From a state with no item left, every iterable starts again, which would tell us nothing. So finish that
            # epoch, and run the test in the next.
            if is_last:
                self._step()
            else:
                self._load()
            iterator = iter(self._iterable)
            next(iterator, END)
            if anew:
                del iterator  # lets a generator's `finally` run, as leaving a loop would
                iterator = iter(self._iterable)
            item = next(iterator, END)
            item = None if self._draws else item
            # Copy the item and the state, since iterating further may change them. Use a checksum if copying fails.
            return [call_or_default(fingerprint(part), copy.deepcopy, part) for part in (item, self._show())]

        is_last = self.is_at_end()
        return is_equal(second_step(anew=False), second_step(anew=True))

    def _step(self) -> Any:
        """Load the state, and return the first item of a new iterator, or `END`."""
        self._load()
        return next(iter(self._iterable), END)


def _is_source(part: object) -> bool:
    """Whether `part` is read by iterating it: a sampler, an iterator, or an iterable that cannot be indexed."""
    kind = type(part)
    if issubclass(kind, Sampler):
        return True
    return hasattr(kind, "__iter__") and (hasattr(kind, "__next__") or not _is_indexed(kind))


def _is_indexed(kind: type) -> bool:
    """Whether the class has a real `__getitem__`. Every `IterableDataset` inherits one that only raises."""
    method = getattr(kind, "__getitem__", None)
    return method is not None and not str(getattr(method, "__module__", "")).startswith("torch.utils.data.")


def _is_in_state(part: Any, state: Any, keys_in_any_order: bool = False) -> bool:
    try:
        return is_equal(part.state_dict(), state, keys_in_any_order)
    except Exception:  # An inner stream's `state_dict()` may raise before its first `iter()`.
        return False


def _load_copy(part: Any, state: Any) -> None:
    part.load_state_dict(copy.deepcopy(state))
