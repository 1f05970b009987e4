"""How much of each source a pipeline's mixtures have given, read from the pipeline or from a state."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..checkpoint import codec
from ..checkpoint.frozen import Frozen
from ..checkpoint.worker_state import Tallies, Tally
from ..errors import StateError
from ..ranks import Rank
from . import format
from .base import sources_of
from .stage import Stage


class SourceCounts(NamedTuple):
    """What has been taken from one source of a `Mixture`."""

    items: int
    tokens: int  # as `size_fn` counts them, or 0 without one
    epochs: float  # each reader that has finished its share of an epoch adds that share


def mixture_counts(states: Mapping[str, Any] | Iterable[Mapping[str, Any]]) -> dict[str, SourceCounts]:
    """The `items`, `tokens` and `epochs` of each source of a `Mixture`, summed over the ranks and workers in `states`.

    It takes the state of a `StatefulDataLoader` whose dataset is the pipeline, bare or in `Partitioned`, or that of a
    `nodes.Loader`, a merged one, or a list with one for each rank. A source of an inner mixture is named "outer/inner".

    The counts include what a later node still holds. After a `snapshot_frequency` other than 1, they are as of the last
    snapshot. A reader that has finished its share of a source adds that share to `epochs`: 3 of 12 copies give 0.25.
    """
    ranks = [rank for state in ([states] if isinstance(states, Mapping) else states) for rank in _ranks_in(state)]
    if len({rank for rank, _ in ranks}) < len(ranks):
        raise StateError("a rank comes twice among the states, and would be counted twice; pass one for each")
    readers = [tallies for _, workers in ranks for tallies in workers]
    if not any(readers):
        raise StateError(
            "the state has no counts: its epoch has given no batch yet, or its dataset is not a pipeline with a Mixture"
        )
    return summed(readers)


def summed(readers: list[Tallies]) -> dict[str, SourceCounts]:
    total = _added(readers)
    return {name: SourceCounts(*total[name][:2], total[name].epochs / len(readers)) for name in sorted(total)}


def tallies_of(node: object) -> Tallies:
    """As of the last item that `node` has delivered."""
    own = node._tallies() if isinstance(node, Stage) else None
    return _added(map(tallies_of, sources_of(node))) if own is None else own


def tallies_in(snapshot: Any) -> Tallies:
    """Of a node's snapshot or state."""
    if isinstance(snapshot, Frozen):  # of a node of the user's, or of a dropped source
        return tallies_in(snapshot.thaw())
    if not isinstance(snapshot, dict):
        return _added(map(tallies_in, snapshot)) if type(snapshot) in (list, tuple) else {}
    kind = snapshot.get("node")
    if not isinstance(kind, str):
        return _added(map(tallies_in, snapshot.values()))
    if kind != "mixture":
        return tallies_in([snapshot.get("source"), snapshot.get("sources")])
    inner = {name: tallies_in(snapshot["sources"][name]["source"]) for name in snapshot["names"]}
    return of_mixture(snapshot["accounts"], inner)


def of_mixture(accounts: Mapping[str, Sequence[int]], inner: Mapping[str, Tallies]) -> Tallies:
    own = {name: Tally(*account[:3]) for name, account in accounts.items()}
    return own | {f"{outer}/{name}": tally for outer, tallies in inner.items() for name, tally in tallies.items()}


def _added(parts: Iterable[Tallies]) -> Tallies:
    total: Tallies = {}
    for tallies in parts:
        for name, tally in tallies.items():
            total[name] = Tally(*map(sum, zip(total[name], tally, strict=True))) if name in total else tally
    return total


def _ranks_in(state: Mapping[str, Any]) -> list[tuple[Rank | None, list[Tallies]]]:
    """Each with the tallies of its readers."""
    if format.is_state(state):
        root = format.decode(state)
        return [(format.rank_in(state), [tallies_in(root)])]
    checkpoints = codec.decode(state).checkpoints
    return [(each.signature.ranks, [worker.tallies for worker in each.state.workers]) for each in checkpoints]
