"""Share one step's examples among processes, so that the slowest has as little to do as possible."""

from bisect import bisect_left
from collections.abc import Sequence

from batchwright.batching.grouping import cut_prefix_order, in_prefix_order
from batchwright.batching.plan import LayoutPlan
from batchwright.example import Example, token_count


def share_among_ranks(examples: Sequence[Example], plan: LayoutPlan, ranks: int) -> list[list[Example]]:
    """Every example goes to exactly one rank. A rank's share may be empty."""
    if ranks == 1:
        return [list(examples)]
    if plan.layout == "shared":
        return _keeping_prefixes_together(examples, plan, ranks)
    shares: list[list[Example]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for example in sorted(examples, key=lambda example: token_count(example, plan.objective), reverse=True):
        lightest = loads.index(min(loads))
        shares[lightest].append(example)
        loads[lightest] += token_count(example, plan.objective)
    return shares


def _keeping_prefixes_together(examples: Sequence[Example], plan: LayoutPlan, ranks: int) -> list[list[Example]]:
    ordered = in_prefix_order(examples, plan)
    loads = range(sum(new for _, _, new in ordered) + 1)
    least_load = bisect_left(loads, True, key=lambda load: len(cut_prefix_order(ordered, load)) <= ranks)
    shares = cut_prefix_order(ordered, least_load)
    return shares + [[] for _ in range(ranks - len(shares))]
