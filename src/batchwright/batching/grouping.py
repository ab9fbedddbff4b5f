"""Cut a step's examples into shares for the ranks and groups for the micro-batches, and count their cost.

padded: sort by length, and start a new group at the budget or where padding would cost more than another pass.
packed: first fit, longest first.
shared: sort as in a dictionary, so that each example shares the most with the one before it and pays only for the rest.

An example over the budget gets a group to itself: the budget never cuts or drops anything.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from batchwright.example import IGNORE, Example
from batchwright.heads import Head

Layout = Literal["padded", "packed", "shared"]

LAYOUTS: tuple[Layout, ...] = ("shared", "packed", "padded")
"""In the order of fallback."""

CPU_PASS_COST = 64


@dataclass(frozen=True, kw_only=True)
class LayoutPlan:
    layout: Layout
    head: Head
    pad_id: int = 0
    alone_above: int | None = None
    """A longer example gets a micro-batch to itself, because its neighbours would change its result."""
    pass_cost: int = CPU_PASS_COST
    """One more forward and backward pass costs about as much as this many tokens."""
    keeps_every_token: bool = False
    """For a loss that reads even the tokens that predict no label."""
    sizes_per_doubling: int = 0
    """Streams are rounded up to so many sizes between one power of two and the next. 0 leaves them as they are."""

    def goes_alone(self, length: int) -> bool:
        return self.alone_above is not None and length > self.alone_above


def group_examples(examples: Sequence[Example], plan: LayoutPlan, max_tokens: int) -> list[list[Example]]:
    alone = [[example] for example in examples if plan.goes_alone(len(example.input_ids))]
    rest = [example for example in examples if not plan.goes_alone(len(example.input_ids))]
    group = {"padded": _by_length, "packed": _first_fit, "shared": _by_prefix}[plan.layout]
    return alone + group(rest, plan, max_tokens)


def computed_tokens(group: Sequence[Example], plan: LayoutPlan) -> int:
    """Tokens that one group sends through the model, padding included."""
    if plan.layout == "padded":
        return len(group) * sum(map(max, zip(*(_lengths(example, plan.head) for example in group), strict=True)))
    if plan.layout == "packed":
        return sum(plan.head.tokens(example) for example in group)
    return sum(new for _, _, new in in_prefix_order(group, plan))


def needed_length(example: Example, plan: LayoutPlan) -> int:
    """In the shared layout, tokens after the last one that predicts a label are left out: nothing reads them."""
    length = len(example.input_ids)
    if plan.layout != "shared" or not plan.head.predicts_next or plan.goes_alone(length) or plan.keeps_every_token:
        return length
    assert isinstance(example.labels, list)
    return next((index for index in range(length - 1, 0, -1) if example.labels[index] != IGNORE), 1)


def in_prefix_order(examples: Sequence[Example], plan: LayoutPlan) -> list[tuple[Example, int, int]]:
    """Each example with its length, and with how much of that the example before it does not already hold."""
    keyed = sorted(
        ((example.identities[: needed_length(example, plan)], example) for example in examples),
        key=lambda pair: pair[0],
    )
    ordered = []
    previous: list[int] = []
    for tokens, example in keyed:
        common = next((i for i, (a, b) in enumerate(zip(previous, tokens, strict=False)) if a != b), len(previous))
        ordered.append((example, len(tokens), len(tokens) - common))
        previous = tokens
    return ordered


def _lengths(example: Example, head: Head) -> tuple[int, int]:
    source = len(example.input_ids)
    return source, head.tokens(example) - source


def _by_length(examples: Sequence[Example], plan: LayoutPlan, max_tokens: int) -> list[list[Example]]:
    groups: list[list[Example]] = []
    source_width = target_width = padding = 0
    for example in sorted(examples, key=lambda example: _lengths(example, plan.head), reverse=True):
        source, target = _lengths(example, plan.head)
        target_width = max(target_width, target)
        padding += source_width - source
        has_room = groups and (len(groups[-1]) + 1) * (source_width + target_width) <= max_tokens
        if has_room and padding <= 3 * plan.pass_cost:
            groups[-1].append(example)
        else:
            groups.append([example])
            source_width = source
            target_width = target
            padding = 0
    return groups


def _first_fit(examples: Sequence[Example], plan: LayoutPlan, max_tokens: int) -> list[list[Example]]:
    groups: list[list[Example]] = []
    room: list[int] = []
    for example in sorted(examples, key=lambda example: plan.head.tokens(example), reverse=True):
        size = plan.head.tokens(example)
        index = next((index for index, free in enumerate(room) if size <= free), len(groups))
        if index == len(groups):
            groups.append([])
            room.append(max_tokens)
        groups[index].append(example)
        room[index] -= size
    return groups


def _by_prefix(examples: Sequence[Example], plan: LayoutPlan, max_tokens: int) -> list[list[Example]]:
    return cut_prefix_order(in_prefix_order(examples, plan), max_tokens)


def cut_prefix_order(ordered: Sequence[tuple[Example, int, int]], max_tokens: int) -> list[list[Example]]:
    groups: list[list[Example]] = []
    used = 0
    for example, length, new in ordered:
        if groups and used + new <= max_tokens:
            groups[-1].append(example)
            used += new
        else:
            groups.append([example])
            used = length
    return groups


def share_among_ranks(examples: Sequence[Example], plan: LayoutPlan, ranks: int) -> list[list[Example]]:
    """Every example goes to exactly one rank. A rank's share may be empty."""
    if ranks == 1:
        return [list(examples)]
    if plan.layout == "shared":
        return _keeping_prefixes_together(examples, plan, ranks)
    shares: list[list[Example]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for example in sorted(examples, key=lambda example: plan.head.tokens(example), reverse=True):
        lightest = loads.index(min(loads))
        shares[lightest].append(example)
        loads[lightest] += plan.head.tokens(example)
    return shares


def _keeping_prefixes_together(examples: Sequence[Example], plan: LayoutPlan, ranks: int) -> list[list[Example]]:
    ordered = in_prefix_order(examples, plan)
    loads = range(sum(new for _, _, new in ordered) + 1)
    least_load = bisect_left(loads, True, key=lambda load: len(cut_prefix_order(ordered, load)) <= ranks)
    shares = cut_prefix_order(ordered, least_load)
    return shares + [[] for _ in range(ranks - len(shares))]


def computed_tokens_by_layout(examples: Sequence[Example], head: Head, max_tokens: int) -> dict[Layout, int]:
    """`shared` is listed only where each token predicts the next."""
    plans = [
        LayoutPlan(layout=layout, head=head) for layout in reversed(LAYOUTS) if layout != "shared" or head.predicts_next
    ]
    return {
        plan.layout: sum(computed_tokens(group, plan) for group in group_examples(examples, plan, max_tokens))
        for plan in plans
    }


def economical_micro_batch(examples: Sequence[Example], head: Head, most: int) -> int:
    """Half of `most`, and so half the activations, unless that adds over 6% to the step's work on a CPU.

    It does where a long common prefix would be computed again in each micro-batch.
    """
    plan = LayoutPlan(layout="shared" if head.predicts_next else "packed", head=head)

    def cost(max_tokens: int) -> int:
        groups = group_examples(examples, plan, max_tokens)
        return sum(plan.pass_cost + computed_tokens(group, plan) for group in groups)

    return most // 2 if cost(most // 2) <= 1.06 * cost(most) else most


def whole_rows(
    rows: Sequence[list[Example]], plan: LayoutPlan, max_tokens: int, ranks: int
) -> list[list[list[Example]]] | None:
    """For each rank, groups that part no row. None if some row does not fit into one."""
    costs = [computed_tokens(row, plan) for row in rows]
    if max(costs) > max_tokens or any(plan.goes_alone(len(example.input_ids)) for row in rows for example in row):
        return None
    by_prefix = plan.layout == "shared"
    order = sorted(range(len(rows)), key=lambda row: rows[row][0].input_ids if by_prefix else [-costs[row]])
    shares: list[list[list[Example]]] = [[] for _ in range(ranks)]
    before = 0
    total = sum(costs)
    for row in order:
        groups = shares[(2 * before + costs[row]) * ranks // (2 * total)]
        before += costs[row]
        if groups and _has_room(groups[-1], rows[row], plan, max_tokens):
            groups[-1] += rows[row]
        else:
            groups.append(list(rows[row]))
    return shares


def _has_room(group: list[Example], row: list[Example], plan: LayoutPlan, max_tokens: int) -> bool:
    together = [*group, *row]
    if sum(map(plan.head.tokens, together)) <= max_tokens and plan.layout != "padded":
        return True
    cost = computed_tokens(together, plan)
    return cost <= max_tokens and cost <= computed_tokens(group, plan) + computed_tokens(row, plan) + plan.pass_cost
