"""A resume's check of itself: its first batches against those that were waiting when the state was saved."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from time import monotonic

from ..checkpoint.fingerprint import describe_unread, fingerprint
from ..checkpoint.records import Waiting
from ..errors import logger
from .messages import Reply

ANY_WORKER = 1 << 32  # in a `Waiting`, where the batch does not depend on who makes it
_EAGER_SAVES = 64  # in an epoch
_PAUSE = 0.025  # seconds between the later ones

_DIFFERS = (
    "This resume is not exact, by its own check: worker {worker} made another batch than it had ready when the state "
    "was saved ({where}). Likely causes and their remedies: {causes}. check_resume() shows which field differs."
)
_CAUSES = (
    "a generator that Python cannot see, such as OpenCV's or the system's (seed it for each sample from a global one)",
    "a counter in a module, or in an object without state_dict() (put it in a state_dict())",
    "files or code that have changed (restore them, if that was not meant)",
)
_LOSSY = 'a state_dict() that leaves out a buffer or an order (add it, or pass resume="replay" to a stream\'s loader)'


class WaitingBatches:
    """The fingerprints of one epoch's waiting batches, by worker and place. Each batch is read once."""

    def __init__(self) -> None:
        self.known: dict[tuple[int, int], Waiting] = {}
        self._saves = 0
        self._gathered_at = 0.0

    def is_due(self) -> bool:
        """A program that saves thousands of times a second would spend a third of its time here."""
        return self._saves < _EAGER_SAVES or monotonic() - self._gathered_at >= _PAUSE

    def gather(self, replies: Iterable[tuple[int, Reply]]) -> None:
        """Each comes with its place."""
        for place, reply in replies:
            if (reply.worker, place) not in self.known:
                self.known[reply.worker, place] = Waiting(reply.worker, place, fingerprint(reply.batch))
        self._saves += 1
        self._gathered_at = monotonic()

    def waiting(self) -> tuple[Waiting, ...]:
        return tuple(sorted(self.known.values())) if self.known else ()


class ResumeCheck:
    """It looks only at batches that are delivered anyway, and has nothing to do once those have passed."""

    def __init__(self, expected: Iterable[Waiting], has_state: bool, warn: Callable[[str], None]) -> None:
        self.expected = {(waiting.worker, waiting.place): waiting.fingerprint for waiting in expected}
        self._causes = (_LOSSY, *_CAUSES) if has_state else _CAUSES
        self._warn = warn

    def check(self, reply: Reply, place: int, where: str) -> None:
        saved = self.expected.pop((reply.worker, place), self.expected.pop((ANY_WORKER, place), None))
        if reply.failure:  # The samples of a failed batch may move into this worker's next ones.
            self.expected = {key: value for key, value in self.expected.items() if key[0] != reply.worker}
        if saved is None or reply.failure or reply.skipped:  # Those have been reported.
            return
        unread: set[str] = set()
        if saved != (fingerprint(reply.batch, 0, unread) if reply.samples else None):
            self.expected.clear()
            self._warn(_DIFFERS.format(worker=reply.worker, where=where, causes="; ".join(self._causes)))
        elif unread and not self.expected:
            logger.warning("This resume is not fully checked: %s in its first batches.", describe_unread(unread))
