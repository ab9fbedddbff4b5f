"""Few sets of switches that between them show every pair of settings that can occur together."""

import random
from itertools import combinations


def pairs_in(subject, chosen, switches):
    """Each two of: the subject, and each switch with whether it is on."""
    return set(combinations([subject, *((switch, switch in chosen) for switch in switches)], 2))


def covering_array(switches_of, is_possible, seed=0):
    """A list of (subject, the switches that are on). `switches_of` gives each subject's, always in one order.

    Any pair that can occur must be possible with at most three switches on.
    """
    rng = random.Random(seed)
    witnesses = {}
    for subject, switches in switches_of.items():
        for chosen in filter(is_possible, (some for count in range(4) for some in combinations(switches, count))):
            witnesses |= dict.fromkeys(pairs_in(subject, chosen, switches) - witnesses.keys(), (subject, chosen))
    missing = set(witnesses)
    rows = []
    while missing:
        starts = [witnesses[pair] for pair in rng.choices(sorted(missing, key=repr), k=8)]
        climbed = [_climb(*start, switches_of[start[0]], is_possible, missing) for start in starts]
        _, subject, chosen = max(climbed)
        rows.append((subject, chosen))
        missing -= pairs_in(subject, chosen, switches_of[subject])
    return rows


def _climb(subject, chosen, switches, is_possible, missing):
    """Flip switches, one at a time, while that shows more of the missing pairs."""
    best = len(pairs_in(subject, chosen, switches) & missing)
    for flipped in switches * 2:
        other = tuple(switch for switch in switches if (switch in chosen) != (switch == flipped))
        gain = len(pairs_in(subject, other, switches) & missing) if is_possible(other) else 0
        if gain > best:
            best = gain
            chosen = other
    return best, subject, chosen
