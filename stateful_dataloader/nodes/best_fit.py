"""Chooses the sequences that fill a row best."""

from __future__ import annotations

from collections.abc import Sequence


def best_fit(lengths: Sequence[int], room: int) -> list[int]:
    """The places of the lengths whose sum comes nearest to `room` without passing it.

    Among equally good choices it takes long ones, since short ones are what will fill later rows.
    """
    candidates = sorted((place for place, length in enumerate(lengths) if length <= room), key=lambda at: -lengths[at])
    within_room = (2 << room) - 1
    sums = [1]  # Bit n of entry k says that some of the first k candidates add up to n.
    for place in candidates:
        sums.append((sums[-1] | sums[-1] << lengths[place]) & within_room)
        if sums[-1] >> room:
            break
    left = sums[-1].bit_length() - 1
    chosen = []
    for before in reversed(range(len(sums) - 1)):
        if not sums[before] >> left & 1:
            chosen.append(candidates[before])
            left -= lengths[candidates[before]]
    return sorted(chosen)
