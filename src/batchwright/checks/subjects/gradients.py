"""Does a backward pass reach anything that the optimizer would change?"""

from collections.abc import Sequence
from typing import Any

from batchwright.checks.findings import Finding, first_line
from batchwright.checks.subject import Subject


def judge_gradients(subject: Subject, model: Any, optimizers: Sequence[Any], *, cut_off: bool) -> None:
    """To be called after a backward pass. `model` may be None, and `optimizers` empty, where they are unknown."""
    fault = _frozen(subject, model) or (_cut_off(model, subject.step_crashes[0]) if cut_off else None)
    if fault is None and not subject.step_crashes:
        fault = _not_updated(model, optimizers)
    if fault is not None:
        subject.findings.append(Finding("nothing-trainable", "error", *fault[:2], subject.place("model"), fault[2]))


def _frozen(subject: Subject, model: Any) -> tuple[str, str, str] | None:
    parameters = list(model.parameters()) if model is not None else []
    adapted = hasattr(model, "peft_config")
    if parameters and subject.asked.get("quantized") and not any(hasattr(m, "peft_config") for m in model.modules()):
        fix = 'model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM"))'
        return "Quantized weights cannot be trained, and the model has no adapter.", "it is loaded in 4 or 8 bits", fix
    if not parameters or any(parameter.requires_grad for parameter in parameters):
        return None
    fix = (
        "model = PeftModel.from_pretrained(base, adapter, is_trainable=True)  # a new LoraConfig: inference_mode=False"
    )
    evidence = f"none of its {len(parameters)} parameter tensors has requires_grad"
    return "Every parameter of the model is frozen.", evidence, fix if adapted else "model.requires_grad_(True)"


def _cut_off(model: Any, error: Exception) -> tuple[str, str, str]:
    if getattr(model, "is_gradient_checkpointing", False):
        message = "With gradient checkpointing and frozen embeddings, the loss does not depend on any trainable weight."
        return message, first_line(error), "model.enable_input_require_grads()"
    fix = "# Compute the loss from the logits, with no argmax, detach(), item() or torch.no_grad() between."
    return "The loss does not depend on any trainable weight.", first_line(error), fix


def _not_updated(model: Any, optimizers: Sequence[Any]) -> tuple[str, str, str] | None:
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    held = [parameter for group in groups for parameter in group["params"]]
    candidates = held or (list(model.parameters()) if model is not None else [])
    if not candidates or any(parameter.grad is not None for parameter in candidates):
        return None
    evidence = f"after a backward pass, none of its {len(candidates)} parameter tensors has a gradient"
    if not held:
        return "The loss does not depend on the model's weights.", evidence, "# Compute the loss from the logits."
    fix = "optimizer = torch.optim.AdamW(model.parameters(), lr=learning_rate)  # after the model's last change"
    return "The optimizer holds other parameters than those that the loss depends on.", evidence, fix
