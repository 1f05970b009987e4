"""The arithmetic of sharing an epoch's global order among ranks, and of sharing the rest of it again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .records import Deal, Place


class Hand(NamedTuple):
    """One rank's share of a deal: every `world_size`-th card, starting at `rank`."""

    deal: Deal
    length: int  # of the global order
    rank: int = 0
    world_size: int = 1
    drop_last: bool = False

    @property
    def cards(self) -> int:
        return len(self.deal.holes) + self.length - self.deal.start

    @property
    def size(self) -> int:
        return self.cards // self.world_size if self.drop_last else -(-self.cards // self.world_size)

    def places(self, positions: Sequence[int]) -> Sequence[int]:
        """Where this rank's positions lie in the global order. Padding wraps round to its start."""
        deal, rank, step = self.deal, self.rank, self.world_size
        if isinstance(positions, range) and not deal.holes:
            first = deal.start + rank
            places = range(first + positions.start * step, first + positions.stop * step, step)
            if not places or places[-1] < self.length:
                return places
        return [self.place_of(position * step + rank) % self.length for position in positions]

    def place_of(self, card: int) -> int:
        holes = self.deal.holes
        return holes[card] if card < len(holes) else self.deal.start + card - len(holes)


def deal_again(places: Sequence[Place], length: int) -> Deal:
    """What is left of the global order, given every rank's place in rank order."""
    world_size, hand = len(places), Hand(places[0].deal, length)
    furthest = max(place.pulled for place in places)
    behind = sorted(
        position * world_size + rank
        for rank, place in enumerate(places)
        for position in (*place.owed, *range(place.pulled, furthest))
    )
    dealt, old_holes = furthest * world_size, hand.deal.holes
    holes = [hand.place_of(card) for card in behind if card < hand.cards]
    start = min(length, hand.deal.start + max(0, dealt - len(old_holes)))
    return Deal(start, (*holes, *old_holes[dealt:]))
