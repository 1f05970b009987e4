"""Chooses the sequences that fill a row best."""

from __future__ import annotations

from collections.abc import Sequence

_SLACK = 0.008  # of a row. A gap this small is not worth a short sequence, which a later row will need more.


def slack_of(length: int) -> int:
    return int(_SLACK * length)


def choose_row(lengths: Sequence[int], length: int, needs_first: bool) -> list[int]:
    """The places of the sequences for one row. The first fits, and is among them unless it would leave a gap."""
    room = length - lengths[0]
    chosen = [0]
    if room > slack_of(length):
        others = lengths[1:]
        longest = max((each for each in others if each <= room), default=0)
        fillers = [others.index(longest)] if room - longest <= slack_of(length) else best_fit(others, room)
        chosen += [1 + place for place in fillers]
    if needs_first or length - sum(lengths[place] for place in chosen) <= slack_of(length):
        return chosen
    return best_fit(lengths, length)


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
