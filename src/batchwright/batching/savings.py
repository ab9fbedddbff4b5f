"""The work that each layout, and each size of micro-batch, would do for one step."""

from collections.abc import Sequence

from batchwright.batching.grouping import PASS_COST, computed_tokens, group_examples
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


def economical_micro_batch(examples: Sequence[Example], objective: Objective, most: int) -> int:
    """Half of `most`, and so half the activations, unless that adds over 6% to the step's work on a CPU.

    It does where a long common prefix would be computed again in each micro-batch.
    """
    plan = LayoutPlan(layout="shared" if objective == "causal" else "packed", objective=objective)

    def cost(max_tokens: int) -> int:
        return sum(PASS_COST + computed_tokens(group, plan) for group in group_examples(examples, plan, max_tokens))

    return most // 2 if cost(most // 2) <= 1.06 * cost(most) else most
