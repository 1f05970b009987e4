"""How much a pipeline's mixtures have taken from each source, read from the live pipeline or from a state.

`Tallies` are one worker's counts: a dict from each source's name to its items, tokens and finished epochs.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..checkpoint import codec
from ..checkpoint.frozen import Frozen
from ..checkpoint.worker_state import Tallies, Tally
from ..errors import StateError
from ..ranks import Rank
from . import format
from .graph import NodeHooks, sources_of


class SourceCounts(NamedTuple):
    """What has been taken from one source of a `Mixture`."""

    items: int
    tokens: int  # the sum of the mixture's `size_fn` over those items, or 0 if it has no `size_fn`
    epochs: float  # how many times the source was read to its end, averaged over all workers of all ranks


def mixture_counts(states: Mapping[str, Any] | Iterable[Mapping[str, Any]]) -> dict[str, SourceCounts]:
    """Return the `items`, `tokens` and `epochs` taken from each source of a `Mixture`, over all ranks and workers.

    `states` is the state of a `nodes.Loader`, or of a `StatefulDataLoader` whose dataset is the pipeline, bare or in
    `Partitioned`. It may also be a merged state, or a list with one state for each rank. A source of a mixture inside
    another is named "outer/inner".

    The counts include items that a later node has buffered. If a later node has a `snapshot_frequency` other than 1,
    they are as of its last snapshot. Each copy of the pipeline (there is one for each worker of each rank) that
    finishes its share of a source adds that share to `epochs`: when 3 of 12 copies have finished, it is 0.25.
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


def _ranks_in(state: Mapping[str, Any]) -> list[tuple[Rank | None, list[Tallies]]]:
    """Return each rank in a saved state, with each of its workers' counts of items, tokens and epochs by source."""
    if format.is_state(state):
        root = format.decode(state)
        return [(format.rank_in(state), [tallies_in(root)])]
    checkpoints = codec.decode(state).checkpoints
    return [(each.signature.ranks, [worker.tallies for worker in each.state.workers]) for each in checkpoints]


def summed(readers: list[Tallies]) -> dict[str, SourceCounts]:
    """Combine several workers' counts for each source: add up their items and tokens, and average their epochs."""
    total = _added(readers)
    return {name: SourceCounts(*total[name][:2], total[name].epochs / len(readers)) for name in sorted(total)}


def tallies_of(node: object) -> Tallies:
    """Return the counts of the mixtures in a live pipeline, as of the last item that `node` has delivered."""
    own = node._tallies() if isinstance(node, NodeHooks) else None
    return _added(map(tallies_of, sources_of(node))) if own is None else own


def tallies_in(snapshot: Any) -> Tallies:
    """Return the counts of the mixtures in a node's snapshot or state."""
    if isinstance(snapshot, Frozen):  # the pickled state of a user's own node, or of a dropped source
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
    """Return one mixture's counts by source. Each of `accounts` starts with a source's items, tokens and epochs.

    `inner` has the counts of any mixtures nested in those sources, which are included under names like "outer/inner".
    """
    own = {name: Tally(*account[:3]) for name, account in accounts.items()}
    return own | {f"{outer}/{name}": tally for outer, tallies in inner.items() for name, tally in tallies.items()}


def _added(parts: Iterable[Tallies]) -> Tallies:
    total: Tallies = {}
    for tallies in parts:
        for name, tally in tallies.items():
            total[name] = Tally(*map(sum, zip(total[name], tally, strict=True))) if name in total else tally
    return total
