"""Cut a step's examples into groups, one for each micro-batch.

padded: sort by length, and start a new group at the budget or where padding would cost more than another pass.
packed: first fit, longest first.
shared: sort as in a dictionary, so that each example shares the most with the one before it and pays only for the rest.

An example over the budget gets a group to itself: the budget never cuts or drops anything.
"""

from collections.abc import Sequence

from batchwright.batching.plan import LayoutPlan
from batchwright.example import IGNORE, Example, Objective, token_count

# One more forward and backward pass costs about as much as this many tokens.
PASS_COST = 64


def group_examples(examples: Sequence[Example], plan: LayoutPlan, max_tokens: int) -> list[list[Example]]:
    alone = [[example] for example in examples if plan.goes_alone(len(example.input_ids))]
    rest = [example for example in examples if not plan.goes_alone(len(example.input_ids))]
    group = {"padded": _by_length, "packed": _first_fit, "shared": _by_prefix}[plan.layout]
    return alone + group(rest, plan, max_tokens)


def computed_tokens(group: Sequence[Example], plan: LayoutPlan) -> int:
    """Tokens that one group sends through the model, padding included."""
    if plan.layout == "padded":
        return len(group) * sum(map(max, zip(*(_lengths(example, plan.objective) for example in group), strict=True)))
    if plan.layout == "packed":
        return sum(token_count(example, plan.objective) for example in group)
    return sum(new for _, _, new in in_prefix_order(group, plan))


def needed_length(example: Example, plan: LayoutPlan) -> int:
    """In the shared layout, tokens after the last one that predicts a label are left out: nothing reads them."""
    length = len(example.input_ids)
    if plan.layout != "shared" or plan.objective != "causal" or plan.goes_alone(length):
        return length
    assert isinstance(example.labels, list)
    return next((index for index in range(length - 1, 0, -1) if example.labels[index] != IGNORE), 1)


def in_prefix_order(examples: Sequence[Example], plan: LayoutPlan) -> list[tuple[Example, int, int]]:
    """Each example with its length, and with how much of that the example before it does not already hold."""
    keyed = sorted(((_prefix_key(example, plan), example) for example in examples), key=lambda pair: pair[0])
    ordered = []
    previous: list[int] = []
    for tokens, example in keyed:
        common = next((i for i, (a, b) in enumerate(zip(previous, tokens, strict=False)) if a != b), len(previous))
        ordered.append((example, len(tokens), len(tokens) - common))
        previous = tokens
    return ordered


def _prefix_key(example: Example, plan: LayoutPlan) -> list[int]:
    tokens = example.input_ids[: needed_length(example, plan)]
    if example.token_type_ids is None:
        return tokens
    return [token + (kind << 32) for token, kind in zip(tokens, example.token_type_ids, strict=False)]


def _lengths(example: Example, objective: Objective) -> tuple[int, int]:
    source = len(example.input_ids)
    return source, token_count(example, objective) - source


def _by_length(examples: Sequence[Example], plan: LayoutPlan, max_tokens: int) -> list[list[Example]]:
    groups: list[list[Example]] = []
    source_width = target_width = padding = 0
    for example in sorted(examples, key=lambda example: _lengths(example, plan.objective), reverse=True):
        source, target = _lengths(example, plan.objective)
        target_width = max(target_width, target)
        padding += source_width - source
        if groups and padding <= 3 * PASS_COST and (len(groups[-1]) + 1) * (source_width + target_width) <= max_tokens:
            groups[-1].append(example)
        else:
            groups.append([example])
            source_width, target_width, padding = source, target, 0
    return groups


def _first_fit(examples: Sequence[Example], plan: LayoutPlan, max_tokens: int) -> list[list[Example]]:
    groups: list[list[Example]] = []
    room: list[int] = []
    for example in sorted(examples, key=lambda example: token_count(example, plan.objective), reverse=True):
        size = token_count(example, plan.objective)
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
