"""What a run is about to do, and what it came to."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.text import Text

from batchwright.reports.console import console, printable
from batchwright.reports.examples import counted, print_summary

if TYPE_CHECKING:
    from batchwright.preparation.summary import DataSummary
    from batchwright.training.planning import Plan
    from batchwright.training.settings import Settings


def print_plan(model: str, summary: "DataSummary", plan: "Plan", notices: Sequence[str]) -> None:
    out, settings, budget = console(stderr=True), plan.settings, plan.budget
    print_summary(out, summary)
    epochs = settings.max_steps / math.ceil(summary.train.rows / settings.batch_size)
    steps = (
        f"{settings.max_steps:,} of {settings.batch_size:,} rows ({epochs:.3g} {'epoch' if epochs == 1 else 'epochs'})"
    )
    facts = {
        "Model": f"{model}, {budget.size.parameters:,} parameters, {_trained_part(settings)}",
        "Steps": f"{steps}{_evaluations(settings)}",
        "Updates": _optimizer(settings, has_head=summary.objective not in ("causal", "seq2seq", "masked")),
        "Device": f"{budget.hardware.name}, {settings.precision}, {settings.micro_batch_tokens:,} tokens a micro-batch",
        "Memory": f"about {plan.memory / 2**30:,.1f} of {budget.hardware.device_memory / 2**30:,.1f} GiB",
    }
    out.print()
    for name, fact in facts.items():
        out.print(fact_line(name, fact))
    for notice in notices:
        out.print(printable(notice))


def fact_line(name: str, fact: str) -> Text:
    return Text.assemble((f"{name:<9}", "bold"), printable(fact))


def print_result(folder: Path, metrics: Mapping[str, Any]) -> None:
    out = console()
    if "train_loss" in metrics:
        out.print(
            fact_line("Trained", f"loss {metrics['train_loss']:.4f} at the end of {counted(metrics['steps'], 'step')}")
        )
    if "eval_loss" in metrics:
        before = f"{metrics['eval_loss_before']:.4f} before, " if "eval_loss_before" in metrics else ""
        when = f"at step {metrics['best_step']:,}, whose weights were kept" if "best_step" in metrics else "after"
        out.print(fact_line("Held out", f"eval loss {before}{metrics['eval_loss']:.4f} {when}"))
    out.print(fact_line("Saved to", str(folder)))


def _trained_part(settings: "Settings") -> str:
    if not settings.lora:
        return "full fine-tuning"
    return f"LoRA of rank {settings.lora}{' over 4-bit weights' if settings.four_bit else ''}"


def _evaluations(settings: "Settings") -> str:
    every = f", evaluating every {settings.eval_every:,}" if settings.eval_every else ""
    return every + (" and keeping the best" if settings.keep_best else "")


def _optimizer(settings: "Settings", *, has_head: bool) -> str:
    head = has_head and settings.head_learning_rate != settings.learning_rate
    rate = f"{settings.learning_rate:g}" + (f" ({settings.head_learning_rate:g} for a new head)" if head else "")
    warmup = f" after {settings.warmup:,} steps of warm-up" if settings.warmup else ""
    return f"{settings.optimizer}, learning rate {rate}, {settings.schedule}{warmup}"
