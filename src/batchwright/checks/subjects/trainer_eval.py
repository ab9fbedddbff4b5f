"""Run a Trainer's evaluation, `compute_metrics` included, on a few batches of different widths."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from batchwright.checks.findings import Finding, first_line, worked
from batchwright.checks.patching import Patches
from batchwright.checks.places import here, written_by_user
from batchwright.checks.scanning.ledger import Ledger
from batchwright.checks.subject import Subject

_DECODE_FIX = """predictions = np.where(predictions != -100, predictions, tokenizer.pad_token_id)
labels = np.where(labels != -100, labels, tokenizer.pad_token_id)"""


def try_evaluation(subject: Subject, trainer: Any, ledger: Ledger, batches: list[Any]) -> None:
    name = ledger.split.name
    skipped = f"A pass over {name} batches, and compute_metrics: other faults came first."
    if not batches:
        subject.not_covered(skipped)
        return
    failures: list[Exception] = []
    with Patches() as patches:
        evaluate = _stock_evaluate(subject, trainer, patches)
        loader = torch.utils.data.DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)  # type: ignore[arg-type,var-annotated]
        patches.set(trainer, "get_eval_dataloader", lambda *args, **kwargs: loader)
        patches.set(trainer, "eval_dataset", batches)
        patches.set(trainer, "log", lambda *args, **kwargs: None)
        if trainer.compute_metrics is not None:
            patches.set(trainer, "compute_metrics", _guarded(subject, trainer.compute_metrics, failures))
        try:
            metrics = evaluate()
        except Exception as error:
            subject.step_crashes.append(error)
            subject.not_covered(skipped)
            return
        measured = trainer.compute_metrics is not None and not trainer.args.batch_eval_metrics
        subject.covered(f"Evaluation{' with compute_metrics' * measured} on {len(batches)} {name} batch(es).")
        whole = not (failures or trainer.args.batch_eval_metrics or written_by_user(trainer.evaluate))
    _judge_failures(subject, failures)
    if whole and name == "eval":
        _judge_best_metric(subject, trainer.args, metrics)


def _stock_evaluate(subject: Subject, trainer: Any, patches: Patches) -> Callable[[], Any]:
    methods = (vars(cls)["evaluate"] for cls in type(trainer).__mro__ if "evaluate" in vars(cls))
    stock = next(method for method in methods if not written_by_user(method))
    if written_by_user(trainer.evaluate):
        subject.not_covered("Your own evaluate() and its metrics: they may need every row.")
        patches.set(trainer, "compute_metrics", None)
    return lambda: stock(trainer)


def _guarded(subject: Subject, compute_metrics: Callable[..., Any], failures: list[Exception]) -> Callable[..., Any]:
    def decode(original: Callable[..., Any], tokenizer: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(tokenizer, *args, **kwargs)
        except Exception as error:
            if not args or not _has_ignore_index(args[0]):
                raise
            text = original(tokenizer, _without_negatives(args[0]), *args[1:], **kwargs)
            message = "compute_metrics decodes -100, which Trainer pads labels and predictions with."
            evidence = f"it crashes at the first evaluation: {first_line(error)}"
            finding = Finding(
                "metrics-decode-ignore-index", "error", message, evidence, str(here()), worked(_DECODE_FIX)
            )
            subject.findings.append(finding)
            return text

    def guarded(*args: Any, **kwargs: Any) -> Any:
        with Patches() as patches:
            for name in ("decode", "batch_decode", "convert_ids_to_tokens"):
                patches.wrap(PreTrainedTokenizerBase, name, decode)
            try:
                return compute_metrics(*args, **kwargs)
            except Exception as error:
                failures.append(error)
                return {}

    return guarded


def _has_ignore_index(ids: Any) -> bool:
    return any(map(_has_ignore_index, ids)) if isinstance(ids, list | tuple) else bool(np.any(np.asarray(ids) == -100))


def _without_negatives(ids: Any) -> Any:
    return [_without_negatives(part) for part in ids] if np.iterable(ids) else max(int(ids), 0)


def _judge_failures(subject: Subject, failures: list[Exception]) -> None:
    for error in failures[:1]:
        if isinstance(error, KeyError | IndexError) and error.args == (-100,):
            message = "compute_metrics looks up the label -100, which marks positions that are to be left out."
            fix = "kept = labels != -100\npredictions, labels = predictions[kept], labels[kept]"
            location = subject.place("metrics")
            subject.findings.append(
                Finding("metrics-decode-ignore-index", "error", message, first_line(error), location, fix)
            )
        elif isinstance(error, ValueError) and "class" in str(error) and "multiclass" not in str(error):
            subject.not_covered(f"compute_metrics seems to need rows of every class: {first_line(error)}")
        else:
            subject.other_crashes.append(error)


def _judge_best_metric(subject: Subject, args: Any, metrics: Mapping[str, Any]) -> None:
    wanted = args.metric_for_best_model
    if wanted and args.eval_strategy != "no" and f"eval_{wanted.removeprefix('eval_')}" not in metrics:
        message = f"metric_for_best_model is {wanted!r}, but the evaluation gives no such metric."
        names = [name for name in metrics if not name.endswith(("runtime", "per_second", "_time"))]
        fix = f"metric_for_best_model={names[-1]!r}" if names else 'label_names=["labels"]'
        evidence = f"it gives: {', '.join(names) or 'only timings'}"
        subject.findings.append(Finding("metric-missing", "error", message, evidence, subject.place("arguments"), fix))
