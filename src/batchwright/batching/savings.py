"""The work that each layout would do for one step."""

from collections.abc import Sequence

from batchwright.batching.grouping import computed_tokens, group_examples
from batchwright.batching.plan import LAYOUTS, Layout, LayoutPlan
from batchwright.example import Example, Objective


def computed_tokens_by_layout(examples: Sequence[Example], objective: Objective, max_tokens: int) -> dict[Layout, int]:
    """`shared` is listed for the causal objective only."""
    plans = [
        LayoutPlan(layout=layout, objective=objective)
        for layout in reversed(LAYOUTS)
        if layout != "shared" or objective == "causal"
    ]
    return {
        plan.layout: sum(computed_tokens(group, plan) for group in group_examples(examples, plan, max_tokens))
        for plan in plans
    }
