"""One logical worker. It can open from a track, take one step, and report what the step did.

The same class runs datasets in every kind of host, and users' samplers in the main process.
"""

from __future__ import annotations

import contextlib
from time import monotonic, perf_counter
from typing import Any

from ...errors import StateError, logger
from ...state.delta import size_of
from ...state.fingerprint import chain
from ...state.generators import derive_seed
from ...state.track import Report, Track, refresh
from ..messages import Cost, Open, Opening, Reply, Request, Task
from ..settings import Recipe
from . import datapipes
from .collate import quickened
from .failure import Failure, describe_indices
from .fetch import Cancellation, MapFetcher, StreamFetcher
from .reporter import FAILED, Reporter, fingerprint_step
from .scope import Scope
from .source import Source
from .worker_info import running

_LOG_REPLAY_EVERY = 10.0  # seconds
_REMEDIES = (
    "Give it state_dict() and load_state_dict() that cover all its randomness, or pass seed= to the loader, "
    'or pass resume="best_effort" to go on regardless'
)


class Lane:
    _fetcher: MapFetcher | StreamFetcher

    def __init__(
        self, number: int, recipe: Recipe, source: Source, scope: Scope, cancellation: Cancellation, remote: bool
    ) -> None:
        self.number, self.scope = number, scope
        self.reporter = Reporter(recipe, source, scope, remote)
        self._recipe, self._source, self._cancellation = recipe, source, cancellation
        self._opening = Opening()
        self._initialised = self._active = False
        self._warning: str | None = None
        self._collate = recipe.collate_fn
        self._where = ""
        self._fetched_at = 0.0

    def handle(self, request: Request) -> Reply:
        outer = running.lane
        try:
            running.lane = self.scope.context
            with self.scope:
                return self._open(request) if isinstance(request, Open) else self._step(request)
        finally:
            running.lane = outer  # here and not in the scope, where a Ctrl-C could get in before it

    def refreshed(self, track: Track) -> Track:
        """`track` with a snapshot taken now, which saves a replay. Only for a lane in this thread."""
        objects = self.reporter.capture_now() if track.opened and track.steps else None
        return track if objects is None else refresh(track, objects, self.scope.read_parked())

    def _open(self, request: Open) -> Reply:
        self._opening, self._active = request.opening, False
        self.scope.context.epoch = request.opening.number
        self.scope.context.seed = self._recipe.base_seed if request.opening.seed is None else request.opening.seed
        self.scope.context.best_effort = self._recipe.resume == "best_effort"
        try:
            self._prepare()
            report = self._open_from(request.track or Track())
        except Exception as error:
            return Reply(self.number, failure=self._failure(error, f"while starting the {self._recipe.role}"))
        return Reply(self.number, report=report, warning=self._take_warning())

    def _prepare(self) -> None:
        recipe, own, dataset = self._recipe, self.scope.own, self._source.target
        if not self._initialised:
            if own is not None:
                own.seed_like_torch(recipe.base_seed, self.number)
                self.scope.mark_seeded()
            datapipes.shard_pipe(dataset, self.number, recipe.workers, recipe.rank, recipe.world_size)
        datapipes.seed_pipe(dataset, self._opening.pipe_seed)
        if not self._initialised and recipe.workers and recipe.worker_init_fn is not None:
            recipe.worker_init_fn(self.number)
        self._initialised, self._collate = True, quickened(recipe.collate_fn)

    def _open_from(self, track: Track) -> Report | None:
        self._seed_pass()
        if track.opened:
            with contextlib.nullcontext() if _is_adopted(track) and not track.since else self.scope.rehearsal():
                self._rebuild(track, verify=True)
            self.reporter.follow(self._fetcher.iterator, track)
            self._active = True
            return None
        if track.lead_in or track.objects or track.generators or track.epoch is not None:
            with self.scope.rehearsal():
                self._settle(track)
            if track.generators and not self._recipe.seeded:
                self.scope.write(track.generators)
            self._seed_pass()
        if track.ended:
            return None
        self._source.begin_pass()
        self._source.put_epoch(self._opening.dataset_epoch)
        snapshot = self.reporter.before_opening(first_pass=not self._opening.number)
        self._iterate()
        self.reporter.follow(self._fetcher.iterator)
        self._active = True
        return Report(snapshot, leads_in=self.reporter.leads_in)

    def _seed_pass(self) -> None:
        if self._recipe.seeded and self._recipe.is_stream:
            self._seed(f"rank {self._recipe.rank}", self.number)
            self.scope.mark_seeded()

    def _seed(self, purpose: str, place: int) -> None:
        assert self.scope.own is not None
        assert self._opening.seed is not None
        self.scope.own.seed(derive_seed(self._opening.seed, purpose, place))

    def _iterate(self) -> None:
        recipe, target = self._recipe, self._source.target
        self._source.was_iterated = True
        if recipe.is_stream:
            self._fetcher = StreamFetcher(iter(target), recipe.batch_size, recipe.drop_last, self._cancellation)
        else:
            self._fetcher = MapFetcher(target, recipe.batched, recipe.skip_errors, self._cancellation, self._seed)

    def _settle(self, track: Track) -> None:
        """Come to the boundary between two passes."""
        if track.lead_in is not None:
            self._rebuild(track.lead_in, verify=False)
            del self._fetcher  # lets a generator's `finally` run, as leaving a loop did
        self._source.put_epoch(track.epoch)
        self._source.settle(track.objects, track.after_end)

    def _rebuild(self, track: Track, verify: bool) -> None:
        """Come to a point inside a pass."""
        source = self._source
        if track.inside:
            parts = track.objects.thaw() if track.objects else {}
            source.note_moved()
            source.put_epoch(track.epoch)
            source.load(parts, "object", source.target)
            if not _is_adopted(track):
                self.scope.write(track.opening)
            self._iterate()
            source.load(parts, "iterator", self._fetcher.iterator)
            if track.objects and not track.since:
                source.note_loaded(track.objects, self._fetcher.iterator)
            if not _is_adopted(track):
                self.scope.write(track.generators)
        else:
            if verify and self._cannot_go_back(track):
                self._mismatch(
                    "the dataset has been read from, and no snapshot says how it began",
                    'Resume with a new dataset object, or pass snapshot_every_n_steps="auto"',
                )
            self._settle(track)
            self.scope.write(track.generators)
            self._iterate()
        if isinstance(self._fetcher, StreamFetcher):
            self._fetcher.steps = track.steps - track.since
        checksum = self._replay(track)
        if verify and (self._fetcher.ended or track.fingerprint not in (None, checksum)):
            self._mismatch(
                f"replaying {track.since} batches of the {self._recipe.role} gave other data than the first "
                f"time (fingerprint {checksum}, saved {track.fingerprint})"
            )

    def _cannot_go_back(self, track: Track) -> bool:
        unsaved = not (self._recipe.interval or track.objects) and self._recipe.resume != "replay"
        return unsaved and self._source.was_iterated and self._source.has_state() and not self._source.quirks.is_bare

    def _replay(self, track: Track) -> int:
        checksum, draws, logged_at = 0, track.draws or [], monotonic()
        for step in range(track.since):
            if step < len(draws) and self.scope.program is not None:
                self.scope.program.write(draws[step])
            batch = FAILED
            with contextlib.suppress(Exception):  # It was raised to the user the first time round.
                batch, _ = self._produce(Task(self.number, *(track.tasks[step] if track.tasks else ())))
            checksum = chain(checksum, fingerprint_step(batch))
            if self._fetcher.ended:
                break
            if monotonic() - logged_at > _LOG_REPLAY_EVERY:
                logged_at = monotonic()
                logger.warning("Replaying the %s to resume: batch %d of %d", self._recipe.role, step, track.since)
        return checksum

    def _mismatch(self, what: str, remedies: str | None = None) -> None:
        if self._recipe.resume != "best_effort":
            raise StateError(f"cannot resume exactly: {what}. {remedies or self._source.quirks.remedies or _REMEDIES}")
        self._warning = f"This resume is not exact: {what}."

    def _step(self, task: Task) -> Reply:
        if not self._active:
            return Reply(self.number)
        draws, failure = self.reporter.before_step(), None
        started = self._fetched_at = perf_counter()
        try:
            batch, samples = self._produce(task)
        except Exception as error:
            batch, samples, failure = FAILED, 0, self._failure(error, self._where or self._fetcher.where)
        fetcher, collated_at = self._fetcher, perf_counter()
        self._active = not fetcher.ended
        report = self.reporter.after_step(batch, draws, fetcher.ended, bool(failure or fetcher.skipped))
        fetched_at, sent = self._fetched_at, _bytes_in(report) if report else 0
        cost = Cost(fetched_at - started, collated_at - fetched_at, perf_counter() - collated_at, sent)
        warning = self._take_warning()
        return Reply(self.number, None if failure else batch, samples, report, cost, failure, fetcher.skipped, warning)

    def _produce(self, task: Task) -> tuple[Any, int]:
        self._where = ""
        samples, count = self._fetch_after_load(task) if self._source.was_loaded else self._fetcher.fetch(task)
        self._fetched_at = perf_counter()
        if not count and (self._recipe.is_stream or self._fetcher.skipped):
            return None, 0
        if task.places:
            self._seed("collate", task.places[0])
        try:
            return self._collate(samples if self._recipe.batched else samples[0]), count or 1
        except Exception:
            self._where = f"while collating {describe_indices(task.indices)}"
            raise

    def _fetch_after_load(self, task: Task) -> tuple[Any, int]:
        source = self._source
        may_be_spent, before = source.may_be_spent, source.try_capture() if source.may_be_spent else None
        source.note_moved()
        fetched = self._fetcher.fetch(task)
        if not (may_be_spent and isinstance(self._fetcher, StreamFetcher) and self._fetcher.was_empty):
            return fetched
        # It took the loaded state as a place to carry on from, so that was the end of the old pass.
        if before is not None and not before.matches(source.try_capture()):
            self._mismatch(f"the {self._recipe.role}, loaded at the end of a pass, ended that pass again")
        self._iterate()
        self.reporter.follow(self._fetcher.iterator)
        return self._fetcher.fetch(task)

    def _take_warning(self) -> str | None:
        warning, self._warning = self._warning, None
        return warning or self.reporter.take_caveat()

    def _failure(self, error: Exception, where: str) -> Failure:
        return Failure(error, where, self.number if self._recipe.workers else None)


def _is_adopted(track: Track) -> bool:
    """A snapshot of torchdata's holds no generators, so those that `load_state_dict` sets must stay as it set them."""
    return track.inside and track.fingerprint is None


def _bytes_in(report: Report) -> int:
    snapshot = report.snapshot
    if snapshot is None:
        return 0
    return size_of(snapshot.objects or ()) + sum(map(len, snapshot.generators.values()))
