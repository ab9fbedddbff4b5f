"""`batchwright.speed_up`"""

import warnings
from typing import Any, TypeVar

from batchwright.errors import BatchwrightError
from batchwright.example import Example, Objective
from batchwright.model_info import position_limit
from batchwright.training.versions import refuse_old_libraries

Model = TypeVar("Model")


def speed_up(model: Model) -> Model:
    """Give a transformers or PEFT model the packed and shared layouts, in place, and return it.

    Padded batches go in as before. The loss, the gradients, and the hidden states and logits of real tokens come out
    the same; values at padded positions mean nothing. Generation and saving are unchanged. Where the probe rejects the
    model, a warning says why and the model is left as it was.
    """
    refuse_old_libraries()  # before the imports that they would break
    from batchwright.modeling.lending import is_lent, lend
    from batchwright.modeling.loss import ModelWithLoss
    from batchwright.modeling.probe import choose_layout

    objective = _objective(model)
    if is_lent(model):
        return model
    module = ModelWithLoss(model, objective)
    config = module.model.config
    examples = _examples(config, objective)
    verdict = choose_layout(module, examples, "auto", longest=position_limit(config) or 0)
    if verdict.plan.layout == "padded":
        reasons = " ".join(notice for notice in verdict.notices if "packed" in notice)
        warnings.warn(f"batchwright.speed_up leaves this model as it is. {reasons}", stacklevel=2)
    else:
        lend(model, verdict.plan, module.shortcuts)
    return model


def _objective(model: Any) -> Objective:
    from batchwright.modeling.anatomy import without_adapter
    from batchwright.modeling.loading import has_head

    heads: tuple[Objective, ...] = ("seq2seq", "causal", "masked", "tag", "classify")
    if hasattr(model, "config") and (found := [head for head in heads if has_head(without_adapter(model), head)]):
        return found[0]
    raise BatchwrightError(
        f"speed_up was given a {type(model).__name__}.",
        "Pass a transformers model with a language-model or classification head, before wrapping it for devices.",
    )


def _examples(config: Any, objective: Objective) -> list[Example]:
    """No data is at hand, so the probe gets ordinary ids from the middle of the vocabulary."""
    text_config = config.get_text_config()
    end = getattr(text_config, "eos_token_id", None)
    middle = text_config.vocab_size // 2
    rows = [[(middle + n + 7 * i) % text_config.vocab_size for i in range(n)] for n in (17, 15)]
    rows = [[*row, end] if isinstance(end, int) else row for row in rows]
    return [Example(row, 0 if objective == "classify" else row) for row in rows]
