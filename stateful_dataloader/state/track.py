"""A lane's entry in the ledger: its last snapshot, and the steps to replay after it.

A snapshot taken *inside* a pass is simple to restore. One taken *between* passes is not, because after
`load_state_dict` one stream begins afresh while another carries on where its last pass stopped. So a
track keeps a *lead-in*, the end of the previous pass. Playing that brings any stream to the boundary the
way it first got there.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Annotated, Any, NamedTuple

from .delta import Delta, patch
from .fingerprint import chain
from .frozen import Frozen
from .generators import States

Count = Annotated[int, "not negative"]

MAX_AUTO_INTERVAL = 128
MAX_LEAD_INS = 8  # passes too short for a snapshot inside them lead into each other


class Track(NamedTuple):
    opened: bool = False  # the lane has begun this pass
    ended: bool = False  # its stream is exhausted
    steps: Count = 0
    epoch: int | None = None  # as the dataset or sampler itself has it
    # The snapshot:
    objects: Frozen | None = None
    generators: States = {}  # noqa: RUF012 - never changed in place
    inside: bool = False
    after_end: bool = False  # it was taken on an exhausted stream
    opening: States = {}  # noqa: RUF012 - the generators that `iter()` ran under, once `inside`
    lead_in: Track | None = None
    # What happened since. Successive tracks share the two lists, and each reads its first `since` entries.
    since: Count = 0
    fingerprint: Count | None = 0
    tasks: Any = None  # [indices, places] of a map-style dataset's steps
    draws: list[States] | None = None  # the program's generators at the start of each step
    mark: Count = 0  # the iterator's own count of progress, which unlike a snapshot is always current
    # Never saved:
    before: Track | None = None  # the track that the snapshot replaced, for use as a lead-in
    problem: str | None = None  # why the last snapshot failed


class Snapshot(NamedTuple):
    """A snapshot as it travels: only what differs from the lane's previous one."""

    objects: Delta | None
    generators: States
    epoch: int | None = None  # given between passes only


class Report(NamedTuple):
    """What one step did to a lane."""

    snapshot: Snapshot | None = None
    fingerprint: int = 0  # of the batch, if the step may have to be replayed
    draws: States | None = None
    ended: bool = False
    leads_in: bool = False  # the lane is a stream whose state outlives a pass
    mark: int = 0
    problem: str | None = None


def advance(track: Track, report: Report, task: list[Any] | None = None) -> Track:
    """The track after one more step."""
    snapshot = report.snapshot
    if snapshot is None or report.leads_in:
        stepped = _log_step(track, report, task)
        if snapshot is None:
            return stepped
    else:
        stepped = None
    if report.ended:
        problem = report.problem or (None if track.objects else track.problem)
        return _at_boundary(track, snapshot, _shorten(stepped))._replace(
            ended=True, after_end=True, steps=track.steps + 1, mark=report.mark, problem=problem
        )
    return Track(
        opened=True,
        steps=track.steps + 1,
        epoch=track.epoch,
        objects=_objects(track, snapshot),
        generators=track.generators | snapshot.generators if track.inside else snapshot.generators,
        inside=True,
        opening=track.opening if track.inside or task is not None else track.generators,
        mark=report.mark,
        before=stepped,
    )


def open_track(track: Track, report: Report) -> Track:
    """The track of a lane that has just begun a pass."""
    assert report.snapshot is not None
    lead_in = track.lead_in if report.leads_in else None
    return _at_boundary(track, report.snapshot, lead_in)._replace(opened=True, after_end=track.after_end)


def refresh(track: Track, objects: Frozen, generators: States) -> Track:
    """The track with a snapshot taken just now, between two steps."""
    return Track(
        opened=True,
        steps=track.steps,
        epoch=track.epoch,
        objects=objects,
        generators=generators,
        inside=True,
        opening=track.opening if track.inside else track.generators,
        mark=track.mark,
        before=track._replace(before=None) if track.since else track.before,
    )


def roll_over(track: Track) -> Track:
    """The track with which a lane that outlives its pass enters the next one."""
    if not track.opened or not (track.steps or track.inside):
        return track._replace(opened=False, ended=False, steps=0, mark=0)
    # A lead-in needs a step to play: a generator function does nothing until it is asked for an item.
    lead_in = track if track.since or track.before is None else track.before
    return Track(lead_in=_shorten(lead_in, keep_long=True))


def trim(track: Track, unseen: Collection[str] = ()) -> Track:
    """The part of a track that is saved. `unseen` names generators that nothing has drawn from."""

    def seen(states: States) -> States:
        return {name: state for name, state in states.items() if name not in unseen}

    draws = [seen(states) for states in (track.draws or [])[: track.since]]
    return track._replace(
        generators=seen(track.generators),
        opening=seen(track.opening),
        lead_in=track.lead_in and trim(track.lead_in, unseen),
        tasks=(track.tasks or [])[: track.since] or None,
        draws=draws if any(draws) else None,
        before=None,
    )


def replays_from_start(track: Track) -> bool:
    return track.since > 0 and not track.inside


def _log_step(track: Track, report: Report, task: list[Any] | None) -> Track:
    since = track.since
    return track._replace(
        steps=track.steps + 1,
        since=since + 1,
        fingerprint=None if track.fingerprint is None else chain(track.fingerprint, report.fingerprint),
        tasks=_logged(track.tasks, since, task),
        draws=_logged(track.draws, since, report.draws),
        mark=report.mark,
        before=None,
        problem=report.problem or track.problem,
    )


def _logged(log: list[Any] | None, position: int, entry: Any) -> list[Any] | None:
    if entry is None:
        return log
    log = log if log is not None and position else []
    del log[position:]  # steps that were made but never delivered
    log += [{}] * (position - len(log)) + [entry]
    return log


def _objects(track: Track, snapshot: Snapshot) -> Frozen | None:
    if snapshot.objects is None:
        return None
    return Frozen(patch(track.objects.data if track.objects else b"", snapshot.objects))


def _at_boundary(track: Track, snapshot: Snapshot, lead_in: Track | None) -> Track:
    objects = _objects(track, snapshot)
    return Track(epoch=snapshot.epoch, objects=objects, generators=snapshot.generators, lead_in=lead_in)


def _shorten(lead_in: Track | None, keep_long: bool = False) -> Track | None:
    if lead_in is None or (lead_in.since > MAX_AUTO_INTERVAL and not keep_long):
        return None
    depth, earlier = 1, lead_in.lead_in
    while earlier:
        depth, earlier = depth + 1, earlier.lead_in
    return lead_in._replace(before=None, lead_in=lead_in.lead_in if depth <= MAX_LEAD_INS else None)
